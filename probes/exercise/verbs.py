"""RDMA through libibverbs, on a queue pair that is connected to itself. Nothing goes to another host."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from ipaddress import IPv6Address
from typing import Any, NamedTuple

from probes.exercise import CheckError, InconclusiveError, UnsupportedError
from probes.exercise import verbs_abi as abi
from probes.exercise.verbs_abi import Record

QUEUE_DEPTH = 4
_ACCESS = abi.IBV_ACCESS_LOCAL_WRITE | abi.IBV_ACCESS_REMOTE_WRITE | abi.IBV_ACCESS_REMOTE_READ
_RELAXED = _ACCESS | abi.IBV_ACCESS_RELAXED_ORDERING  # as NCCL registers memory
_Errors = dict[int, type[CheckError]]
_ERRORS: _Errors = {errno.EOPNOTSUPP: UnsupportedError, errno.EPROTONOSUPPORT: UnsupportedError}
# A limit on locked memory, or on access to the device node, says nothing of the NIC.
_HOST_ERRORS: _Errors = _ERRORS | dict.fromkeys((errno.ENOMEM, errno.EPERM, errno.EACCES), InconclusiveError)


class Region(NamedTuple):
    address: int
    lkey: int
    rkey: int


class Loopback:
    def __init__(self, library: str, device: str, port: int) -> None:
        try:
            self._library = ctypes.CDLL(library, use_errno=True)
        except OSError as error:
            raise InconclusiveError(str(error)) from None
        self.link_local = False  # a RoCE port whose interface has no address of its own
        self._port = port
        self._context = self._create("ibv_open_device", self._find(device))
        self._domain = self._create("ibv_alloc_pd", self._context)
        self._completions = self._create("ibv_create_cq", self._context, QUEUE_DEPTH, None, None, 0)
        operations = Record("ibv_context", address=self._context.value or 0)
        self._post_send = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(operations["ops.post_send"])
        self._poll_cq = CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)(operations["ops.poll_cq"])
        self._route = self._route_to_itself()
        self._pair = c_void_p()

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Connects a new queue pair to itself. A failed transfer ruins one, so each test has its own."""
        limits = {"cap.max_send_wr": QUEUE_DEPTH, "cap.max_recv_wr": 1}
        limits |= {"cap.max_send_sge": 1, "cap.max_recv_sge": 1}
        queues = dict.fromkeys(("send_cq", "recv_cq"), self._completions.value)
        wanted = Record("ibv_qp_init_attr", {"qp_type": abi.IBV_QPT_RC, **queues, **limits})
        self._pair = self._create("ibv_create_qp", self._domain, wanted)
        try:
            for mask, values in self._transitions():
                attributes = Record("ibv_qp_attr", values)
                self._check("ibv_modify_qp", self._pair, attributes, abi.IBV_QP_STATE | mask)
            yield
        finally:
            self._library.ibv_destroy_qp(self._pair)

    @contextmanager
    def registered(self, address: int, size: int, *, on_host: bool = False) -> Iterator[Region]:
        """Registers a memory region. For an accelerator's memory, the kernel asks its peer-memory clients."""
        memory, errors = (self._domain, c_void_p(address), c_size_t(size)), _HOST_ERRORS if on_host else {}
        if hasattr(self._library, "ibv_reg_mr_iova2"):
            region = self._create("ibv_reg_mr_iova2", *memory, c_uint64(address), _RELAXED, errors=errors)
        else:  # before rdma-core 28
            region = self._create("ibv_reg_mr", *memory, _ACCESS, errors=errors)
        yield from self._keep(region, address)

    @contextmanager
    def imported(self, descriptor: int, offset: int, address: int, size: int) -> Iterator[Region]:
        """Registers a DMA-BUF as a memory region. Transfers refer to its start as `address`."""
        if not hasattr(self._library, "ibv_reg_dmabuf_mr"):
            raise InconclusiveError("this host's libibverbs is older than DMA-BUF")
        arguments = self._domain, c_uint64(offset), c_size_t(size), c_uint64(address), descriptor, _RELAXED
        yield from self._keep(self._create("ibv_reg_dmabuf_mr", *arguments, errors=_ERRORS), address)

    def write(self, source: Region, target: Region, size: int, times: int = 1) -> None:
        self._transfer(abi.IBV_WR_RDMA_WRITE, source, target, size, times)

    def read(self, source: Region, target: Region, size: int) -> None:
        self._transfer(abi.IBV_WR_RDMA_READ, target, source, size, 1)

    def _transfer(self, opcode: int, local: Region, remote: Region, size: int, times: int) -> None:
        """Posts the transfer `times` times and waits for all. Only the worker's deadline limits the wait."""
        piece = Record("ibv_sge", {"addr": local.address, "length": size, "lkey": local.lkey})
        values = {"sg_list": piece.address, "num_sge": 1, "opcode": opcode}
        values |= {"wr.rdma.remote_addr": remote.address, "wr.rdma.rkey": remote.rkey}
        request = Record("ibv_send_wr", {**values, "send_flags": abi.IBV_SEND_SIGNALED})
        for _ in range(times):
            if status := self._post_send(self._pair, request, ctypes.byref(c_void_p())):
                raise CheckError(f"ibv_post_send: {os.strerror(status)}")
        # Drain every completion, or the next test would see those that a failure has flushed.
        failures = [each for each in map(self._completion, range(times)) if each["status"]]
        if failures:
            verb = "read" if opcode == abi.IBV_WR_RDMA_READ else "write"
            status, vendor_error = failures[0]["status"], failures[0]["vendor_err"]
            words = self._text("ibv_wc_status_str", status)
            raise CheckError(
                f"an RDMA {verb} ended in status {status} ({words}), vendor error {vendor_error}"
            )

    def _completion(self, _: int) -> Record:
        completion = Record("ibv_wc")
        while not (count := self._poll_cq(self._completions, 1, completion)):
            os.sched_yield()  # a software device needs the CPU
        if count < 0:
            raise CheckError(f"ibv_poll_cq failed with {count}")
        return completion

    def _find(self, name: str) -> c_void_p:
        count = c_int()
        listed = self._create("ibv_get_device_list", ctypes.byref(count))
        for device in map(c_void_p, ctypes.cast(listed, ctypes.POINTER(c_void_p))[: count.value]):
            if self._text("ibv_get_device_name", device) == name:
                return device
        raise InconclusiveError(f"libibverbs does not list {name}, as when its provider is not installed")

    def _route_to_itself(self) -> dict[str, Any]:
        port = Record("ibv_port_attr")
        self._check("ibv_query_port", self._context, self._port, port)
        if port["state"] != abi.IBV_PORT_ACTIVE:
            raise CheckError(f"its port is not active, but in state {port['state']}")
        route = {"path_mtu": port["active_mtu"], "ah_attr.port_num": self._port, "ah_attr.dlid": port["lid"]}
        if port["link_layer"] == abi.IBV_LINK_LAYER_ETHERNET:
            index, gid = self._best_gid(port["gid_tbl_len"])
            self.link_local = gid.is_link_local
        elif port["flags"] & abi.IBV_QPF_GRH_REQUIRED:
            index, gid = self._best_gid(1)
        else:
            return route
        return route | {
            "ah_attr.is_global": 1,
            "ah_attr.grh.dgid": gid.packed,
            "ah_attr.grh.sgid_index": index,
            "ah_attr.grh.hop_limit": 1,
        }

    def _best_gid(self, count: int) -> tuple[int, IPv6Address]:
        """The index and GID to use, preferably IPv4. Of an address's two entries, the later is RoCE v2."""
        gids = {}
        for index in range(min(count, 256)):
            if not self._library.ibv_query_gid(self._context, self._port, index, gid := abi.Gid()) and any(
                gid
            ):
                gids[index] = IPv6Address(bytes(gid))
        if not gids:
            raise InconclusiveError("its port has no GID, as when its interface has no address")
        best = max(gids, key=lambda n: (bool(gids[n].ipv4_mapped), not gids[n].is_link_local, n))
        return best, gids[best]

    def _transitions(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The mask and attributes for INIT, RTR and RTS. The PKey index and sequence numbers stay 0."""
        yield (
            abi.IBV_QP_PKEY_INDEX | abi.IBV_QP_PORT | abi.IBV_QP_ACCESS_FLAGS,
            {"qp_state": abi.IBV_QPS_INIT, "port_num": self._port, "qp_access_flags": _ACCESS},
        )
        itself = {"dest_qp_num": Record("ibv_qp", address=self._pair.value or 0)["qp_num"], **self._route}
        path = abi.IBV_QP_AV | abi.IBV_QP_PATH_MTU | abi.IBV_QP_DEST_QPN
        yield (
            path | abi.IBV_QP_RQ_PSN | abi.IBV_QP_MAX_DEST_RD_ATOMIC | abi.IBV_QP_MIN_RNR_TIMER,
            {"qp_state": abi.IBV_QPS_RTR, "max_dest_rd_atomic": 1, "min_rnr_timer": 12, **itself},
        )
        retries = abi.IBV_QP_TIMEOUT | abi.IBV_QP_RETRY_CNT | abi.IBV_QP_RNR_RETRY
        yield (
            retries | abi.IBV_QP_SQ_PSN | abi.IBV_QP_MAX_QP_RD_ATOMIC,
            # The timeout is 4 microseconds times 2 to that power: a quarter of a second.
            {"qp_state": abi.IBV_QPS_RTS, "timeout": 16, "retry_cnt": 7, "rnr_retry": 7, "max_rd_atomic": 1},
        )

    def _keep(self, region: c_void_p, address: int) -> Iterator[Region]:
        keys = Record("ibv_mr", address=region.value or 0)
        try:
            yield Region(address, keys["lkey"], keys["rkey"])
        finally:
            self._library.ibv_dereg_mr(region)

    def _create(self, name: str, *arguments: object, errors: _Errors = _HOST_ERRORS) -> c_void_p:
        """Calls a function that returns a pointer, or NULL with errno set."""
        function = getattr(self._library, name)
        function.restype = c_void_p
        ctypes.set_errno(0)
        if pointer := function(*arguments):
            return c_void_p(pointer)
        number = ctypes.get_errno()
        raise errors.get(number, CheckError)(f"{name}: {os.strerror(number)}")

    def _check(self, name: str, *arguments: object) -> None:
        if number := getattr(self._library, name)(*arguments):
            raise _HOST_ERRORS.get(number, CheckError)(f"{name}: {os.strerror(number)}")

    def _text(self, name: str, argument: object) -> str:
        function = getattr(self._library, name)
        function.restype = c_char_p
        return os.fsdecode(function(argument) or b"")
