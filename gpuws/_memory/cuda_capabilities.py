"""Asking a device what it supports. Where drivers are known to promise more than they do, it is tried."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from .._errors import Error, OutOfMemory
from .capabilities import Capabilities

_Attribute = cu.CUdevice_attribute
_CONTEXT_EVENTS_SINCE = 12050


def _says(attribute: Any, device: int) -> bool:
    status, value = cu.cuDeviceGetAttribute(attribute, device)
    return bool(status == cu.CUresult.CUDA_SUCCESS and value)  # An older driver does not know every attribute.


def has_shareable_memory(device: int) -> bool:
    needs = (
        _Attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        _Attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    )
    return all(_says(need, device) for need in needs)


def peers_of(device: int, device_count: int) -> list[int]:
    """The other devices whose kernels can reach this one's memory."""
    return [peer for peer in range(device_count) if peer != device and cu.cuDeviceCanAccessPeer(peer, device)[1]]


def capabilities_of(device: int, device_count: int, trial: Callable[..., None], off: frozenset[str]) -> Capabilities:
    """`trial` makes, maps and frees a small block with the options of `VirtualMemory.trial`, or raises."""

    def own_memory() -> str | None:
        is_shared = _says(_Attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED, device)
        return "the GPU shares its memory with the processor" if is_shared else None

    def on_host(refusal: str, **options: bool) -> str | None:
        try:
            trial(on_host=True, **options)
        except Error as error:
            trial()  # If an ordinary block fails too, the fault lies elsewhere, and this raises.
            return None if isinstance(error, OutOfMemory) else refusal
        return None

    def rdma() -> str | None:
        if not _says(_Attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device):
            return "the device does not offer it"
        try:
            trial(rdma=True)
        except Error:
            trial()
            return "the driver offers it but refuses such memory, as it does under WSL 2"
        return None

    def context_events() -> str | None:
        return None if cu.cuDriverGetVersion()[1] >= _CONTEXT_EVENTS_SINCE else "the driver is older than CUDA 12.5"

    def peer_access() -> str | None:
        is_reached_by_all = len(peers_of(device, device_count)) == device_count - 1
        return None if is_reached_by_all else "not every other card can reach this one"

    return Capabilities(
        {
            "own_memory": own_memory,
            "host_blocks": lambda: on_host("the driver makes no blocks in host RAM"),
            "host_access": lambda: on_host("the processor cannot map a parked block", host_access=True),
            "context_events": context_events,
            "rdma": rdma,
            "peer_access": peer_access,
        },
        off,
    )
