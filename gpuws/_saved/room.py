"""Finding memory for a checkpoint, without parking or freeing anything to get it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from .._entries.intake import Memory, batches
from .._entries.parking import Parking
from .._entries.store import Store
from .._errors import Error, out_of_memory
from .._memory import pools, system
from .._memory.backend import HOST_CARD, RAM_CARD, Block
from .._memory.selection import LazyBackend
from .._units import format_size

# The card while it has room, and otherwise parked; parked; or host RAM, even where parked blocks lie on a disk.
Where: TypeAlias = Literal["anywhere", "parked", "RAM"]

_SHARE_LEFT_FREE = 0.1  # Of the device. PyTorch cannot make room for itself, so a copy must not take the last.


class _Place(NamedTuple):
    name: str
    room: int
    is_parked: bool


class Room:
    def __init__(self, store: Store, backend: LazyBackend, parking: Parking) -> None:
        self._store = store
        self._backend = backend
        self._parking = parking
        self._has_run_out = False
        self._failures_seen = 0

    def leave_card(self) -> list[Block]:
        """After an out-of-memory error: park the checkpoints, and keep later ones off the card. Returns what moved."""
        self._has_run_out = True
        blocks = [block for entry in self._store.checkpoints() for block in entry.blocks() if block.is_on_device]
        try:
            return self._parking.park(blocks, automatic=True) if blocks else []
        except Error:  # There is nowhere to park them, or the device is busy.
            return []

    def notice_caught_errors(self) -> None:
        """A script, or a search for the largest batch, catches the error before any cell ends with it."""
        if not self._has_run_out and self._pytorchs_failures() > self._failures_seen:
            self.leave_card()

    def _pytorchs_failures(self) -> int:
        backend = self._backend()
        return sum(map(pools.torch_failures, backend.active_devices())) if backend.name == "cuda" else 0

    def forget_errors_if_empty(self) -> None:
        """What did not fit beside the earlier entries says nothing of the next ones."""
        if (
            self._has_run_out
            and not (self._store.names() or self._store.checkpoints())
            and not self._backend.fatal_error()
        ):
            self._has_run_out, self._failures_seen = False, self._pytorchs_failures()

    def require_ram(self, nbytes: int, spare: Iterable[Block] = ()) -> None:
        """Automatic ones and their `spare` room take at most half of the RAM that would be free without them."""
        automatic = (entry for entry in self._store.checkpoints() if entry.checkpoint and entry.checkpoint.is_automatic)
        blocks = {*spare, *(block for entry in automatic for block in entry.blocks())}
        held = sum(block.size for block in blocks if block.users and (block.parked or block.card == RAM_CARD))
        if held + nbytes > (limit := (system.available_ram() + held) // 2):
            raise out_of_memory(
                f"Automatic checkpoints would need {format_size(held + nbytes)}, and may take only half of the "
                f"available RAM, which is {format_size(limit)}."
            )

    def allocate(self, wanted: list[tuple[int, str]], where: Where) -> list[Memory]:
        """A span for each size and card."""
        found: dict[int, Memory] = {}
        for card in dict.fromkeys(card for _, card in wanted):
            positions = [position for position, (_, other) in enumerate(wanted) if other == card]
            sizes = [wanted[position][0] for position in positions]
            found.update(zip(positions, self._for_card(sizes, card, where), strict=True))
        return [found[position] for position in range(len(wanted))]

    def _for_card(self, sizes: list[int], card: str, where: Where) -> list[Memory]:
        blocks, backend = self._store.blocks, self._backend().serving(card)
        device, directory = backend.cards.index(card), None if where == "RAM" else self._store.settings.park_dir
        needed = sum(blocks.size_for(sum(sizes[part])) for part in batches(sizes))
        tried = []
        for place in self._places(card, needed, where):
            create = functools.partial(backend.create, device=device)
            if place.is_parked:
                create = functools.partial(backend.create_parked, device=device, directory=directory)
            if needed <= place.room:
                with contextlib.suppress(MemoryError):  # Another process took the room first.
                    return [memory for part in batches(sizes) for memory in blocks.allocate_apart(sizes[part], create)]
            tried.append(f"{place.name} has {format_size(place.room)}")
        raise out_of_memory(
            f"The checkpoint needs {format_size(needed)}, and {' and '.join(tried)} to spare. The last one is whole. "
            "Free something, drop another with %gpu free --checkpoint LABEL, or write to disk with %gpu dump."
        )

    def _places(self, card: str, needed: int, where: Where) -> Iterator[_Place]:
        """In the order in which to try them."""
        backend = self._backend()
        if card == RAM_CARD or (card == HOST_CARD and where == "RAM"):
            yield _Place("host RAM", system.available_ram(), card == HOST_CARD)
            return
        prefers_card = (where == "anywhere" and not self._has_run_out) or (where != "RAM" and not backend.shareable)
        if prefers_card:
            yield self._on_card(card, needed)
        if backend.shareable or where == "RAM":
            room, name = backend.parking_room(self._store.settings.park_dir)
            yield _Place(name, room, True)
        if where == "anywhere" and not prefers_card:
            yield self._on_card(card, needed)

    def _on_card(self, card: str, needed: int) -> _Place:
        backend = self._backend()
        state = backend.state(device := backend.cards.index(card))
        headroom = pools.torch_headroom(device) if backend.name == "cuda" else 0
        free = (state.free_bytes or 0) - headroom - int(_SHARE_LEFT_FREE * (state.total_bytes or 0))
        return _Place("the device", max(min(free, needed - self._store.blocks.excess(needed)), 0), False)
