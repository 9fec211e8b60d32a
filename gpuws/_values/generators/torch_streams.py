"""PyTorch's generators, including those of a CUDA runtime that it has not started yet."""

import inspect
from collections.abc import Callable
from typing import Any

from .stream import Stream, chosen, packed, unpacked

_UNSEEDED = (-1, 0)


class TorchStream(Stream):
    has_marks = True

    def __init__(self, torch: Any, generator: Any) -> None:
        self._torch = torch
        self.core = self._generator = generator

    def state(self) -> bytes:
        return _bytes_of(self._generator)

    def seed(self) -> str | None:
        return chosen(self._generator.initial_seed())

    def ending(self) -> str:
        return packed(self.state())

    def move_to(self, ending: str) -> None:
        self.go_to(unpacked(ending))

    def mark(self) -> bytes:
        return self.state()

    def go_to(self, mark: bytes) -> None:
        self._generator.set_state(self._torch.frombuffer(bytearray(mark), dtype=self._torch.uint8))

    def reseed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def is_unused(self) -> bool:
        return self.state() == _bytes_of(self._torch.Generator().manual_seed(self._generator.initial_seed()))

    is_at_seed = is_unused


def _bytes_of(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())


class CudaStream(Stream):
    """Its whole state is a seed and an offset."""

    has_marks = True

    def __init__(self, generator: Any) -> None:
        self.core = self._generator = generator

    def _position(self) -> tuple[int, int]:
        return self._generator.initial_seed(), self._generator.get_offset()

    def state(self) -> bytes:
        return repr(self._position()).encode()

    def seed(self) -> str | None:
        return chosen(self._position()[0])

    def ending(self) -> list[int]:
        return list(self._position())

    def move_to(self, ending: list[int]) -> None:
        self._generator.manual_seed(ending[0])
        self._generator.set_offset(ending[1])

    def reseed(self, seed: int) -> None:
        self.move_to([seed, 0])

    def is_unused(self) -> bool:
        return self._position()[1] == 0


class _QueuedPositions:
    """Runs when PyTorch starts CUDA: first the seeding that it displaced from the queue, then the moves."""

    def __init__(self, cuda: Any, seedings: list[Callable[[], None]], positions: dict[int, list[int]]) -> None:
        self._cuda = cuda
        self.seedings = seedings
        self.positions = positions

    def __call__(self) -> None:
        for seeding in self.seedings:
            seeding()
        for device, generator in enumerate(self._cuda.default_generators):
            if device in self.positions:
                CudaStream(generator).move_to(self.positions[device])


class UnstartedCudaStream(CudaStream):
    """Until CUDA starts, PyTorch keeps the last seed in a queue. This reads and writes that queue."""

    has_marks = False

    def __init__(self, torch: Any, device: int) -> None:
        self._cuda, self._device = torch.cuda, device
        self.core = self

    def _queued(self) -> tuple[list[Callable[[], None]], dict[int, list[int]]]:
        seedings: list[Callable[[], None]] = []
        positions: dict[int, list[int]] = {}
        for call, _ in filter(None, self._cuda._lazy_seed_tracker.get_calls()):
            if hasattr(call, "positions"):  # After a reload of gpuws, it is of an earlier class.
                seedings, positions = list(call.seedings), dict(call.positions)
            else:
                seedings, positions = [*seedings[-1:], call], {}
        return seedings, positions

    def _position(self) -> tuple[int, int]:
        seedings, positions = self._queued()
        if self._device in positions:
            return positions[self._device][0], positions[self._device][1]
        seed = _seed_in(seedings[-1]) if seedings else None
        return _UNSEEDED if seed is None else (seed, 0)

    def move_to(self, ending: list[int]) -> None:
        # set_rng_state would be queued too, but PyTorch runs the seeding after it, whichever came first.
        seedings, positions = self._queued()
        self._cuda._lazy_call(_QueuedPositions(self._cuda, seedings, positions | {self._device: ending}), seed=True)

    def has_position(self) -> bool:
        return self._position() != _UNSEEDED

    def reseed(self, seed: int) -> None:
        if self.has_position():  # Otherwise it will be seeded by the system, and must stay unpredictable.
            super().reseed(seed)


def _seed_in(seeding: Callable[[], None]) -> int | None:
    if not inspect.isfunction(seeding):
        return None
    cell = dict(zip(seeding.__code__.co_freevars, seeding.__closure__ or (), strict=True)).get("seed")
    return None if cell is None else int(cell.cell_contents) % 2**64
