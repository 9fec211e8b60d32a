"""The reclaim ladder: ways to make room, cheapest first. None of them discards a user's array."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from .._errors import Error, out_of_memory
from .._memory import pools, system
from .._memory.backend import Block, wait_until
from .._memory.cupy_allocator import AllocatorHook
from .._memory.selection import LazyBackend
from .._process import renew_at_fork
from .._units import MiB, format_list, format_size
from .entry import Entry
from .notices import Notices
from .parking import Parking
from .settings import WorkspaceSettings
from .store import Store

T = TypeVar("T")

_PENDING_WAIT_SECONDS = 60.0
_DRIVER_SLACK = 64 * MiB  # The driver needs some room of its own, for page tables.
_RAM_NOISE = 4 * MiB  # Python gives back this much now and then without any array going.


class Need(NamedTuple, Generic[T]):
    attempt: Callable[[], T]  # Takes the memory, or raises MemoryError.
    what: str
    device: int
    on_device: int  # New bytes that the device must find.
    in_workspace: int  # Bytes that will count towards `capacity`.
    spare: frozenset[Block] = frozenset()  # Blocks that must not be parked for it.


class Ladder:
    """Its callers pass down the steps that they alone can take.

    `sweep` notices dropped names, and releases the hidden references to their arrays.
    `give_back` releases, without waiting for the device, all that has been dropped or left for later.
    `release_outputs` lets go of a device's large arrays that only old outputs hold, and says which.
    `explain` gives the message for a request, its device, and what stood in the way of parking.
    """

    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        notices: Notices,
        allocator: AllocatorHook,
        parking: Parking,
        sweep: Callable[[], None],
        give_back: Callable[[], None],
        release_outputs: Callable[[int], str | None],
        explain: Callable[[str, int, str | None], str],
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._notices = notices
        self._allocator = allocator
        self._parking = parking
        self._sweep = sweep
        self._give_back = give_back
        self._release_outputs = release_outputs
        self._explain = explain
        self._climbing = threading.RLock()
        renew_at_fork(self, "_climbing")

    def make_room(self, need: Need[T]) -> T:
        """Return what the need's attempt gives, making room for as long as it fails. All room is made here."""
        try:
            return need.attempt()
        except MemoryError:
            pass
        done: list[str] = []
        obstacles: list[str] = []
        with self._climbing:
            for note in self._rungs(need, obstacles):
                done += [note] if note else []
                try:
                    result = need.attempt()
                except MemoryError:
                    continue
                if done:
                    self._notices.say(f"to make room for {need.what}: {'; '.join(done)}.")
                return result
        if done:
            self._notices.say(f"trying to make room for {need.what}: {'; '.join(done)}.")
        raise out_of_memory(self._explain(need.what, need.device, obstacles[0] if obstacles else None))

    def make_room_for_cupy(self, attempt: Callable[[], T], nbytes: int) -> T:
        backend = self._backend()
        if backend.name != "cuda" or backend.fence(backend.current_device()) is None:
            return attempt()  # It is not the workspace's device, or a graph is being captured.
        return self.make_room(Need(attempt, format_size(nbytes), backend.current_device(), nbytes, 0))

    def unpark(self, entries: list[Entry]) -> list[Block]:
        """Bring entries back, parking others if need be, and return the blocks that moved."""
        for entry in entries:
            self._store.map(entry)
        self._store.note_use(entries)
        wanted, moved = frozenset(block for entry in entries for block in entry.blocks()), []
        for entry in entries:
            for block in [block for block in entry.blocks() if block.parked]:
                attempt = functools.partial(self._parking.unpark, [block])
                what = f"{entry.name} ({format_size(block.size)})"
                moved += self.make_room(Need(attempt, what, block.device or 0, block.size, block.size, wanted))
        return moved

    def _rungs(self, need: Need[T], obstacles: list[str]) -> Iterator[str | None]:
        """Take each step in turn, and yield what it did that is worth telling."""
        total = self._backend().state(need.device).total_bytes
        if total is not None and need.on_device > total:
            return
        yield from self._queued_frees()
        if not self._settings.reclaim:
            self.empty_caches(need.device, torch_too=False)  # CuPy does this much by itself.
            yield None
            return
        yield self.empty_caches(need.device)
        yield self._old_outputs(need)
        yield from self._queued_frees()
        while self._settings.auto_park:
            try:
                note = self._park(need)
            except Error as error:
                obstacles.append(str(error).rstrip("."))
                return
            if note is None:
                return
            yield note

    def _queued_frees(self) -> Iterator[None]:
        self._sweep()
        self._give_back()
        yield None
        if self._awaits_device():
            wait_until(lambda: not self._awaits_device(), _PENDING_WAIT_SECONDS)
            yield None

    def _awaits_device(self) -> bool:
        self._give_back()
        return self._store.blocks.awaits_device() and not self._backend.fatal_error()

    def _cached_bytes(self, device: int) -> int:
        uses = pools.pool_use(device, self._allocator.users_allocator()) if self._backend().has_context(device) else []
        return sum(use.used_bytes + use.cached_bytes for use in uses)

    def empty_caches(self, device: int, torch_too: bool = True) -> str | None:
        if not self._backend().has_context(device):
            return None
        before = self._cached_bytes(device)
        pools.empty_cupy_caches(device, self._allocator.users_allocator())
        if torch_too:
            pools.empty_torch_cache()
        freed = before - self._cached_bytes(device)
        return f"gave back {format_size(freed)} of caches" if freed > 0 else None

    def _old_outputs(self, need: Need[T]) -> str | None:
        device = need.device
        before = self._held_bytes(device)
        released = None
        # Ordinary arrays do not count towards `capacity`, so releasing outputs that hold them cannot bring the
        # workspace under it.
        if self._settings.release_history and (not need.in_workspace or self._device_shortfall(need) > 0):
            released = self._release_outputs(device)
        gc.collect()
        self._give_back()
        self.empty_caches(device)
        freed = before - self._held_bytes(device)
        return released or (f"collected {format_size(freed)} of garbage" if freed > 0 else None)

    def collect_garbage(self) -> None:
        gc.collect()
        for device in self._backend().active_devices():
            self.empty_caches(device)

    def _held_bytes(self, *devices: int) -> int:
        return self._store.blocks.device_bytes + sum(map(self._cached_bytes, devices))

    def _device_shortfall(self, need: Need[T]) -> int:
        backend = self._backend()
        free, slack = backend.state(need.device).free_bytes, _DRIVER_SLACK if backend.name == "cuda" else 0
        return need.on_device + slack - free if need.on_device and free is not None else 0

    def _park(self, need: Need[T]) -> str | None:
        on_device = self._device_shortfall(need)
        shortfall = max(on_device, self._store.blocks.excess(need.in_workspace) if need.in_workspace else 0)
        if shortfall <= 0:
            return None
        blocks = self._parking.least_wanted(shortfall, need.device if on_device > 0 else None, need.spare)
        if not blocks:
            return None
        if reason := self._backend().why_no_parking():
            raise Error(reason)
        if obstacle := self._parking.obstacle_to_automatic():
            raise Error(f"{obstacle}. If it is safe, park entries yourself with %gpu park")
        parked = self._parking.park(blocks, automatic=True)
        names = [entry.title for entry in self._store.entries_on(parked)]
        return f"parked {format_list(names)} ({format_size(sum(b.size for b in parked))})" if parked else None

    def trim(self, release_models: Callable[[], None]) -> int:
        """Run the rungs that cost the user nothing, release deleted models, and return the bytes given back."""
        devices = list(self._backend().active_devices())
        before, private_before = self._held_bytes(*devices), self._private_ram()
        self._sweep()
        release_models()
        self.collect_garbage()
        self._give_back()
        system.return_free_heap()
        private = private_before - self._private_ram()
        return max(before - self._held_bytes(*devices), 0) + (private if private >= _RAM_NOISE else 0)

    def _private_ram(self) -> int:
        """On the host backend ordinary arrays are in no pool, so only the system can tell what they gave back."""
        backend = self._backend()
        if backend.name != "host":
            return 0
        return system.private_ram() - (0 if backend.shareable else self._store.blocks.device_bytes)
