"""The caches of the frameworks that the user has imported, and what else they hold for themselves."""

import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, cast

from .._process import THREAD_PREFIX
from . import captures

_plan_caches: dict[int, Any] = {}  # By device. Each thread has its own, and these are the main thread's.


class PoolUse(NamedTuple):
    framework: str
    used_bytes: int
    cached_bytes: int


def _cupy_pools(allocator: object) -> list[Any]:
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return []
    pools = [cupy.get_default_memory_pool()]
    own = getattr(allocator, "__self__", None)
    if own is not pools[0] and isinstance(own, cupy.cuda.MemoryPool | cupy.cuda.MemoryAsyncPool):
        pools.append(own)
    return pools


def _torch_cuda() -> Any:
    torch_cuda = sys.modules.get("torch.cuda")
    return torch_cuda if torch_cuda is not None and torch_cuda.is_initialized() else None


def _torch_use(device: int) -> PoolUse | None:
    """None if PyTorch does not use CUDA, or its allocator keeps no figures."""
    torch_cuda = _torch_cuda()
    if torch_cuda is None or torch_hides_its_use():
        return None
    stats = torch_cuda.memory_stats_as_nested_dict(device)
    used, reserved = (stats[key]["all"]["current"] for key in ("allocated_bytes", "reserved_bytes"))
    return PoolUse("PyTorch", used, reserved - used)


def torch_hides_its_use() -> bool:
    """Whether PyTorch has a pluggable allocator, such as RMM's, for which its statistics raise."""
    torch_cuda = _torch_cuda()
    return torch_cuda is not None and torch_cuda.get_allocator_backend() not in ("native", "cudaMallocAsync")


def _selected(device: int) -> AbstractContextManager[object]:
    selection = sys.modules["cupy"].cuda.Device(device)
    if not threading.current_thread().name.startswith(THREAD_PREFIX):
        return cast(AbstractContextManager[object], selection)
    return nullcontext(selection.use())  # Going back to a new thread's default would open device 0.


def cupy_limit(allocator: object) -> int:
    """The limit of the current device's pool, or 0."""
    return max((pool.get_limit() for pool in _cupy_pools(allocator)), default=0)


def pool_use(device: int, allocator: object) -> list[PoolUse]:
    """Read the pools of a device that has a context. `allocator` is the user's own for CuPy."""
    uses = []
    if pools := _cupy_pools(allocator):
        with _selected(device):
            used, cached = sum(p.used_bytes() for p in pools), sum(p.free_bytes() for p in pools)
        _note_plan_cache(device)
        uses.append(PoolUse("CuPy", used, cached))
    if torch_use := _torch_use(device):
        uses.append(torch_use)
    return uses


def empty_cupy_caches(device: int, allocator: object) -> None:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device):
        # Plans hold work areas from the pool. Clearing them runs a full garbage collection, even if there are none.
        if "cupy.fft" in sys.modules and (plans := cupy.fft.config.get_plan_cache()).get_curr_size():
            plans.clear()
        for pool in _cupy_pools(allocator):
            pool.free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def empty_torch_cache() -> None:
    if torch_cuda := _torch_cuda():
        torch_cuda.empty_cache()


def torch_reserved_bytes(device: int) -> int:
    use = _torch_use(device)
    return 0 if use is None else use.used_bytes + use.cached_bytes


def torch_headroom(device: int) -> int:
    """How much more than it has now PyTorch took at its peak."""
    torch_cuda = _torch_cuda()
    if torch_cuda is None or torch_hides_its_use():
        return 0
    reserved = torch_cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
    return int(reserved["peak"] - reserved["current"])


def torch_failures(device: int) -> int:
    """How many out-of-memory errors PyTorch has raised, including those that were caught."""
    torch_cuda = _torch_cuda()
    if torch_cuda is None or torch_hides_its_use():
        return 0
    return int(torch_cuda.memory_stats_as_nested_dict(device)["num_ooms"])


def torch_has_graphs() -> bool:
    """Whether PyTorch may hold a captured CUDA graph, each of which has a private pool."""
    torch_cuda = _torch_cuda()
    if torch_cuda is None:
        return False
    if torch_cuda.get_allocator_backend() != "native":  # The others cannot list their segments.
        return captures.of_process().has_seen_any
    return any(any(segment["segment_pool_id"]) for segment in torch_cuda.memory_snapshot())


@contextmanager
def expandable_torch_segments() -> Iterator[None]:
    """Have PyTorch allocate in segments that can be given back piece by piece, unless the user has a say on that.

    A model that is loaded with `device_map` otherwise lies in one segment, and is held twice while it moves.
    """
    core = getattr(sys.modules.get("torch"), "_C", None)
    configure = getattr(core, "_accelerator_setAllocatorSettings", None)
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    settings = getattr(core, "_accelerator_getAllocatorSettings", lambda: given)()
    is_wsl = "microsoft" in platform.release().lower()  # There PyTorch asks for RDMA, which some drivers then refuse.
    if configure is None or is_wsl or "expandable_segments" in settings or "backend" in settings:
        yield
        return
    try:
        configure(f"expandable_segments:True,{settings}".rstrip(","))  # Settings that are left out would be reset.
        yield
    finally:
        configure("expandable_segments:False")
        configure(settings)


class Reserve(NamedTuple):
    """Device memory that no array or variable accounts for."""

    label: str
    nbytes: int
    remedy: str


def _note_plan_cache(device: int) -> None:
    """Called on the main thread, this lets the panel's thread count its FFT plans. The device must have a context."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and device not in _plan_caches and "cupy.cuda.cufft" in sys.modules:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            _plan_caches[device] = cupy.fft.config.get_plan_cache()


def fft_plans(device: int) -> Reserve:
    """Their work areas count as in use in CuPy's pool."""
    nbytes = _plan_caches[device].get_curr_memsize() if device in _plan_caches else 0
    return Reserve("CuPy's FFT plans", nbytes, "%gpu trim gives it back")


def jax_pool(device: int) -> Reserve:
    """The part of JAX's pool that is not in use. JAX never gives it back."""
    # Every public way to list JAX's devices would start it, and so make the pool.
    client = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}).get("cuda")
    nbytes = 0
    for each in client.local_devices() if client else ():
        if each.local_hardware_id == device:
            try:
                figures = each.memory_stats() or {}
            except RuntimeError:  # Not all of its allocators keep figures.
                continue
            nbytes += max(figures.get("pool_bytes", 0) - figures.get("bytes_in_use", 0), 0)
    remedy = "JAX keeps it until a restart; set XLA_PYTHON_CLIENT_PREALLOCATE=false before JAX starts"
    return Reserve("JAX's preallocation", nbytes, remedy)
