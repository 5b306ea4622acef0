// The part of the stand-in NVML that says what a GPU is, and which fabric it has joined.
//
//   joining, no-fabric                      The fabric's state.
//   fabric-status=N, fabric-mask=MASK, fabric-summary=N    A healthy mask is 0x1aa, and 0x1a9 is degraded.
//   cluster=N, clique=N                     The last byte of its fabric's UUID, which is all zeros without it; its clique.
//   vgpu                                    It is a vGPU, in a guest.

int nvmlDeviceGetCudaComputeCapability(gpu g, int *major, int *minor) { MAY_FAIL(CudaComputeCapability, CARD); *major = 9; *minor = 0; return OK; }

ANSWER(VirtualizationMode, unsigned, HAS("vgpu") ? 2 : 0)

struct own_pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; };

int nvmlDeviceGetPciInfo_v3(gpu g, struct own_pci *pci)
{
	MAY_FAIL(PciInfo, CARD);
	*pci = (struct own_pci){ .domain = CARD >> 8, .bus = CARD & 0xff };
	sprintf(pci->address, "%08X:%02X:00.0", pci->domain, pci->bus);
	return OK;
}

struct fabric { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };
struct fabric_v { unsigned version; struct fabric fabric; unsigned mask; unsigned char summary; }; // 2 ends at the mask

int nvmlDeviceGetGpuFabricInfo(gpu g, struct fabric *fabric)
{
	MAY_FAIL(GpuFabricInfo, CARD);
	fabric->state = HAS("no-fabric") ? 0 : HAS("joining") ? 2 : 3;
	fabric->status = HAS("no-fabric") ? UNKNOWN : HAS("fabric-status");
	fabric->cluster[0] = (fabric->cluster[15] = HAS("cluster")) ? 0x7b : 0;
	fabric->clique = HAS("clique");
	return OK;
}

#if DRIVER >= 550
int nvmlDeviceGetGpuFabricInfoV(gpu g, struct fabric_v *out)
{
	if (out->version == 0x03000028 && DRIVER >= 580)
		out->summary = HAS("fabric-summary");
	else if (out->version != 0x02000024)
		return VERSION_MISMATCH;
	out->mask = HAS("fabric-mask") ?: 0x1aa;
	return nvmlDeviceGetGpuFabricInfo(g, &out->fabric);
}
#endif
