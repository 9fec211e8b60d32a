"""Finding memory for a checkpoint, without parking or freeing anything to get it."""

import contextlib
from typing import NamedTuple

from .._entries.blocks import Blocks
from .._entries.intake import Memory, batches
from .._entries.settings import WorkspaceSettings
from .._errors import out_of_memory
from .._memory import system
from .._memory.backend import RAM_CARD, Block
from .._memory.selection import LazyBackend
from .._units import format_size

_SHARE_LEFT_FREE = 0.1  # Of the device. PyTorch cannot make room for itself, so a copy must not take the last.


class _Place(NamedTuple):
    name: str
    room: int
    park_dir: str | None  # Set if a copy there counts as parked.


class Room:
    def __init__(self, settings: WorkspaceSettings, blocks: Blocks, backend: LazyBackend) -> None:
        self._settings = settings
        self._blocks = blocks
        self._backend = backend

    def allocate(self, wanted: list[tuple[int, str]], off_card: bool = False) -> list[Memory]:
        """A span for each size and card: on that card while there is room, and otherwise parked."""
        found: dict[int, Memory] = {}
        for card in dict.fromkeys(card for _, card in wanted):
            positions = [position for position, (_, other) in enumerate(wanted) if other == card]
            sizes = [wanted[position][0] for position in positions]
            found.update(zip(positions, self._for_card(sizes, card, off_card), strict=True))
        return [found[position] for position in range(len(wanted))]

    def _for_card(self, sizes: list[int], card: str, off_card: bool) -> list[Memory]:
        blocks = self._blocks

        def allocate(park_dir: str | None) -> list[Memory]:
            backend = self._backend().serving(card)
            device = backend.cards.index(card)

            def create(size: int) -> Block:
                return (
                    backend.create(size, device) if park_dir is None else backend.create_parked(size, device, park_dir)
                )

            return [each for part in batches(sizes) for each in blocks.allocate_apart(sizes[part], create)]

        needed = sum(blocks.size_for(sum(sizes[part])) for part in batches(sizes))
        places = self._places(card, needed)[-1 if off_card else 0 :]
        for place in places:
            if needed <= place.room:
                with contextlib.suppress(MemoryError):  # Another process took the room first.
                    return allocate(place.park_dir)
        spare = " and ".join(f"{place.name} has {format_size(place.room)}" for place in places)
        raise out_of_memory(
            f"The checkpoint needs {format_size(needed)}, and {spare} to spare. The last one is whole. "
            "Free something, drop another with %gpu free --checkpoint LABEL, or write to disk with %gpu dump."
        )

    def _places(self, card: str, needed: int) -> list[_Place]:
        if card == RAM_CARD:
            return [_Place("host RAM", system.available_ram(), None)]
        backend, park_dir = self._backend(), self._settings.park_dir
        state = backend.state(backend.cards.index(card))
        free = (state.free_bytes or 0) - int(_SHARE_LEFT_FREE * (state.total_bytes or 0))
        on_device = _Place("the device", max(min(free, needed - self._blocks.excess(needed)), 0), None)
        room, name = backend.parking_room(park_dir)
        return [on_device, _Place(name, room, park_dir)] if backend.shareable else [on_device]
