"""CuPy's allocator: wrapped so that a failed allocation makes room, and replaced while a declaration is evaluated."""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from .._errors import hide_own_frames
from .._library_internals import fits
from .._process import uninterrupted
from .._units import round_up
from .backend import Array, Backend, Block, Owner
from .heap import LARGEST_SMALL

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

Allocator = Callable[[int], Any]

_MOST_SPARES = 8
_MOST_OVERSIZE = 2


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY


class AllocatorHook:
    """`reclaim(attempt, nbytes)` makes room and returns what `attempt` gives, or raises."""

    def __init__(self, reclaim: Callable[[Callable[[], Any], int], Any]) -> None:
        self._reclaim = reclaim
        self._wrapper: Allocator | None = None
        self._wrapped: Allocator | None = None

    def users_allocator(self) -> Allocator | None:
        cuda = sys.modules.get("cupy.cuda")
        current = cuda.get_allocator() if cuda is not None and hasattr(cuda, "get_allocator") else None
        return self._wrapped if current is self._wrapper else current

    def set_enabled(self, enabled: bool) -> None:
        """Wrap whichever allocator is set now, or unwrap it. Neither initialises CUDA nor imports CuPy."""
        cupy = sys.modules.get("cupy")
        if cupy is None or not hasattr(cupy, "get_default_memory_pool") or not fits("CuPy's allocator"):
            return
        current = cupy.cuda.get_allocator()
        if enabled == (current is self._wrapper):
            return
        wrapper = self._wrap(current) if enabled else None
        # CuPy refuses this inside `using_allocator`. The next cell or declaration tries again.
        with contextlib.suppress(ValueError):
            cupy.cuda.set_allocator(wrapper or self._wrapped)
            self._wrapper, self._wrapped = wrapper, current if enabled else None

    def _wrap(self, allocate: Allocator) -> Allocator:
        def attempt(nbytes: int) -> Any:
            try:
                return allocate(nbytes)
            except RuntimeError as error:
                if _is_out_of_memory(error):
                    raise MemoryError(str(error)) from None
                raise

        def allocate_or_reclaim(nbytes: int) -> Any:
            try:
                return allocate(nbytes)
            except Exception as error:
                # The user may have built a newer allocator on top of this one.
                if not _is_out_of_memory(error) or self._wrapper is not allocate_or_reclaim:
                    raise
            try:
                return self._reclaim(lambda: attempt(nbytes), nbytes)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return allocate_or_reclaim


class _Temporary(weakref.ref[Owner]):
    __slots__ = ("block", "stream")
    block: Block
    stream: int


class Scratch:
    """Makes an evaluation's large temporaries on blocks, so that a fresh result is the workspace's where it lies.

    They are reused within the evaluation as a pool would, but never split. `with_room(attempt, size)` makes room until
    `attempt` gives a block. `retire(block, owner)` takes one back, with its owner if it is still in use.
    """

    def __init__(
        self,
        backend: Backend,
        device: int,
        with_room: Callable[[Callable[[], Block], int], Block],
        retire: Callable[[Block, Owner | None], None],
    ) -> None:
        self._backend = backend
        self._cuda = backend.xp.cuda
        self._device = device
        self._with_room = with_room
        self._retire = retire
        self._ordinary = self._cuda.get_allocator()
        self._blocks: set[Block] = set()  # Changed only with Ctrl-C held back, so that none is lost.
        self._temporaries: dict[int, _Temporary] = {}  # By address.
        self._returned: deque[_Temporary] = deque()
        self._spares: list[_Temporary] = []
        self._closed = False

    def malloc(self, nbytes: int) -> Any:
        cuda = self._cuda
        if nbytes <= LARGEST_SMALL or self._closed or cuda.runtime.getDevice() != self._device:
            return self._ordinary(nbytes)
        size = round_up(nbytes, self._backend.granularity)
        stream = cuda.get_current_stream().ptr
        block = self._take_spare(size, stream) or self._with_room(lambda: self._create(size), size)
        owner = self._backend.make_owner(block.address, nbytes)
        temporary = self._temporaries[block.address] = _Temporary(owner, self._returned.append)
        temporary.block, temporary.stream = block, stream
        return cuda.MemoryPointer(cuda.UnownedMemory(block.address, nbytes, owner, self._device), 0)

    def _create(self, size: int) -> Block:
        with uninterrupted():
            block = self._backend.create(size, self._device)
            self._blocks.add(block)
        return block

    def _gather(self) -> None:
        while self._returned:
            temporary = self._returned.popleft()
            if self._temporaries.get(temporary.block.address) is temporary:
                self._spares.append(self._temporaries.pop(temporary.block.address))

    def _take_spare(self, size: int, stream: int) -> Block | None:
        self._gather()
        # Work on one stream runs in order, so only there can a block be reused without a fence.
        fits = [s for s in self._spares if s.stream == stream and size <= s.block.size <= size * _MOST_OVERSIZE]
        if not fits:
            self.retire_spares(keep=_MOST_SPARES)
            return None
        best = min(fits, key=lambda spare: spare.block.size)
        self._spares = [spare for spare in self._spares if spare is not best]
        return best.block

    def retire_spares(self, keep: int = 0) -> None:
        self._gather()
        while len(self._spares) > keep:
            with uninterrupted():
                block = self._spares.pop(0).block
                self._blocks.remove(block)
                self._retire(block, None)

    def block_under(self, array: Array) -> Block | None:
        """The scratch block at whose start a contiguous array lies."""
        if not isinstance(array, self._backend.xp.ndarray):
            return None
        return self.block_at(array.data.ptr) if array.flags.c_contiguous or array.flags.f_contiguous else None

    def block_at(self, address: int) -> Block | None:
        temporary = self._temporaries.get(address)
        return None if temporary is None else temporary.block

    def owner_of(self, block: Block) -> Owner | None:
        """None if no array uses the block any more."""
        temporary = self._temporaries.get(block.address)
        return None if temporary is None else temporary()

    def hand_over(self, block: Block) -> None:
        """Give up a block. Like `close`, call it with Ctrl-C held back."""
        del self._temporaries[block.address]
        self._blocks.remove(block)

    def close(self) -> None:
        self._closed = True
        while self._blocks:
            block = self._blocks.pop()
            self._retire(block, self.owner_of(block))
        self._temporaries.clear()
        self._spares.clear()
