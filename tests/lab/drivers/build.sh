#!/bin/sh
# Runs in a chroot of the guest. Each variant is one directory of modules under /opt/variants.
set -eu
source=$(dirname "$0")
kernel=$(ls /lib/modules)

# variant NAME SYMBOLS MODULE:SOURCE[:FLAGS]...
variant() {
    directory=/tmp/build/$1 symbols=$2
    mkdir -p "$directory" "/opt/variants/$1"
    shift 2
    for entry; do
        IFS=: read -r module file flags <<END
$entry
END
        echo "#include \"$source/$file.c\"" >"$directory/$module.c"
        printf 'obj-m += %s.o\nCFLAGS_%s.o := %s\n' "$module" "$module" "$flags" >>"$directory/Kbuild"
    done
    make -s -j"$(nproc)" -C "/lib/modules/$kernel/build" M="$directory" KBUILD_EXTRA_SYMBOLS="$symbols" \
        CONFIG_DEBUG_INFO_BTF_MODULES= modules
    strip --strip-debug "$directory"/*.ko
    cp "$directory"/*.ko "/opt/variants/${directory##*/}"
}

nvidia_peermem=nvidia-peermem:peermem:-DGET_PAGES=nvidia_p2p_get_pages
cambricon_peermem=cambricon-peermem:peermem:"-DGET_PAGES=cn_p2p_get_pages -DCAMBRICON"
good=/tmp/build/good/Module.symvers

variant good "" labbus:labbus mlx5_core:nic_core mlx5_ib:nic_rdma nouveau:nouveau hycu:hycu unnamed:unnamed \
    nvidia:nvidia nvidia-uvm:nvidia_uvm "$nvidia_peermem -DCLIENT=nv_mem" \
    cambricon-drv:cambricon_drv "$cambricon_peermem -DCLIENT=mlu_peer_mem" \
    ionic:nic_core:-DPENSANDO ionic_rdma:nic_rdma:-DPENSANDO amdgpu:amdgpu \
    drv_pcie_host:ascend_pcie drv_devmng_host:ascend_chips drv_davinci_intf_host:ascend_node:-DNODE=davinci_manager \
    drv_devmm_host:ascend_node:-DNODE=devmm_svm drv_pcie_hdc_host:ascend_node:-DNODE=hisi_hdc
variant stub $good "$nvidia_peermem"
variant inbox $good mlx5_ib:nic_rdma:-DINBOX
# Built against an RDMA stack whose function has another checksum.
sed '/ib_register_peer_memory_client/s/^0x[0-9a-f]*/0x12345678/' $good >/tmp/build/other.symvers
variant stale /tmp/build/other.symvers "$nvidia_peermem -DCLIENT=nv_mem"
variant upgraded "" 'nvidia:nvidia:-DVERSION=\"580.82.07\"'
variant gdr $good cambricon-gdrdrv:cambricon_gdrdrv
variant other_drm "" drm:drm
variant legacy $good "nv_peer_mem:${nvidia_peermem#*:} -DCLIENT=nv_mem"
rm -r /tmp/build
