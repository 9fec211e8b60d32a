"""The caches of the frameworks that the user has imported."""

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

from .._process import THREAD_PREFIX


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
        uses.append(PoolUse("CuPy", used, cached))
    if torch_cuda := _torch_cuda():
        stats = torch_cuda.memory_stats_as_nested_dict(device)
        used, reserved = (stats[key]["all"]["current"] for key in ("allocated_bytes", "reserved_bytes"))
        uses.append(PoolUse("PyTorch", used, reserved - used))
    return uses


def empty_cupy_caches(device: int, allocator: object) -> None:
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(device):
        if "cupy.fft" in sys.modules:
            cupy.fft.config.get_plan_cache().clear()  # Plans hold work areas from the pool.
        for pool in _cupy_pools(allocator):
            pool.free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def empty_torch_cache() -> None:
    if torch_cuda := _torch_cuda():
        torch_cuda.empty_cache()
