"""CuPy's generators, neither of which can hand over its state in a few bytes.

A RandomState draws through cuRAND, which never tells its position. So the calls to cuRAND are counted from the
seeding on, and a position is reached by making the same calls again into scratch memory.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import xxhash

from ..._process import once
from .host_streams import seed_in_sequence
from .stream import UNREACHABLE, Stream, chosen

_CURAND = "cupy_backends.cuda.libs.curand"
# The functions that draw, with the arguments that they take after the count. Those do not affect the position.
_DRAWING: dict[str, tuple[float, ...]] = {
    "generate": (),
    "generateUniform": (),
    "generateUniformDouble": (),
    "generateNormal": (0.0, 1.0),
    "generateNormalDouble": (0.0, 1.0),
    "generateLogNormal": (0.0, 1.0),
    "generateLogNormalDouble": (0.0, 1.0),
}
_MOST_CALLS = 2000
_SCRATCH_ITEMS = 1 << 22


class _Calls:
    """Calls to cuRAND, for as long as they are few enough to make again."""

    def __init__(self) -> None:
        self.runs: list[list[Any]] = []  # The function, its count and its repeats.
        self.total = 0

    def add(self, function: str, count: int) -> None:
        self.total += 1
        if self.total > _MOST_CALLS:
            self.runs.clear()
        elif self.runs and self.runs[-1][:2] == [function, count]:
            self.runs[-1][2] += 1
        else:
            self.runs.append([function, count, 1])


class _History:
    """What one RandomState has drawn since it was seeded."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.digest = str(seed).encode()
        self.state_when_seeded: bytes | None = None
        self.since_seeding, self.in_evaluation = _Calls(), _Calls()
        self.is_complete = True  # False if it was seeded before gpuws could count.

    def add(self, function: str, count: int) -> None:
        self.digest = xxhash.xxh3_64_digest(self.digest + f"{function} {count}".encode())
        self.since_seeding.add(function, count)
        self.in_evaluation.add(function, count)


def _histories() -> "weakref.WeakValueDictionary[int, _History]":
    """By cuRAND's handle. Each is kept alive by its RandomState."""
    return once("cuRAND histories", weakref.WeakValueDictionary)


def _counting(name: str, draw: Callable[..., None]) -> Callable[..., None]:
    histories = _histories()

    @functools.wraps(draw)
    def counted(handle: int, address: int, count: int, *parameters: float) -> None:
        draw(handle, address, count, *parameters)
        if (history := histories.get(handle)) is not None:
            history.add(name, int(count))

    return counted


def _count_draws() -> dict[str, Callable[..., None]]:
    """Returns the functions as they were."""
    originals = {name: getattr(sys.modules[_CURAND], name) for name in _DRAWING}
    for name, draw in originals.items():
        setattr(sys.modules[_CURAND], name, _counting(name, draw))
    return originals


def _start_history(generator: Any, seed: int) -> _History:
    once("cuRAND functions", _count_draws)
    history = generator._gpuws_history = _histories()[generator._generator] = _History(seed)
    return history


def _state_of(generator: Any, history: _History) -> bytes:
    return history.digest + f" {generator._rk_seed} {generator.method}".encode()


def _notice_seeding(kind: Any) -> bool:
    original = kind.seed

    @functools.wraps(original)
    def seed(self: Any, seed: Any = None) -> None:
        earlier = getattr(self, "_gpuws_history", None)
        given_up = b"" if earlier is None else earlier.state_when_seeded or _state_of(self, earlier)
        original(self, seed)
        _start_history(self, int(self._rk_seed)).state_when_seeded = given_up

    kind.seed = seed
    return True


def follow_cupy() -> None:
    """Start to count CuPy's draws, if it is imported."""
    if (kind := getattr(sys.modules.get("cupy.random"), "RandomState", None)) is not None:
        once("CuPy seeding", lambda: _notice_seeding(kind))


class RandomStateStream(Stream):
    def __init__(self, cupy: Any, generator: Any, device: int | None = None) -> None:
        self._cupy, self._device = cupy, device
        self.core = self._generator = generator

    @property
    def _history(self) -> _History:
        """One that was seeded in the cell that imported CuPy is taken to have drawn nothing since."""
        known: _History | None = getattr(self._generator, "_gpuws_history", None)
        if known is None:
            known = _start_history(self._generator, int(self._generator._rk_seed))
            known.is_complete = False
        return known

    def _on_its_device(self) -> Any:
        return contextlib.nullcontext() if self._device is None else self._cupy.cuda.Device(self._device)

    def begin(self) -> None:
        self._history.in_evaluation, self._history.state_when_seeded = _Calls(), None

    def state(self) -> bytes:
        return _state_of(self._generator, self._history)

    def state_when_seeded(self) -> bytes | None:
        return self._history.state_when_seeded

    def seed(self) -> str | None:
        return chosen(self._history.seed)

    def is_unused(self) -> bool:
        return not self._history.in_evaluation.total and self._history.seed == self._generator._rk_seed

    def ending(self) -> Any:
        history = self._history
        return self._way_here(None if history.state_when_seeded is None else history.seed, history.in_evaluation)

    def position(self) -> Any:
        history = self._history
        return self._way_here(history.seed, history.since_seeding) if history.is_complete else UNREACHABLE

    def _way_here(self, seed: int | None, calls: _Calls) -> Any:
        if calls.total > _MOST_CALLS:
            return UNREACHABLE
        return {"seed": seed, "calls": [list(run) for run in calls.runs], "kernel_seed": int(self._generator._rk_seed)}

    def move_to(self, ending: dict[str, Any] | int) -> None:
        if isinstance(ending, int):  # Stored checkpoints may have a seed for a position.
            self.reseed(ending)
            return
        if ending["seed"] is not None:
            self.reseed(ending["seed"])
        history, functions = self._history, once("cuRAND functions", _count_draws)
        largest = max((count for _, count, _ in ending["calls"]), default=0)
        with self._on_its_device():
            scratch = self._cupy.empty(min(largest, _SCRATCH_ITEMS), "float64")
            for name, count, repeats in ending["calls"]:
                for _ in range(repeats):
                    for done in range(0, count, _SCRATCH_ITEMS):
                        part = min(count - done, _SCRATCH_ITEMS)
                        functions[name](self._generator._generator, scratch.data.ptr, part, *_DRAWING[name])
                    history.add(name, count)
            self._generator._rk_seed = ending["kernel_seed"]

    def reseed(self, seed: int) -> None:
        with self._on_its_device():
            self._generator.seed(seed)


class BitGeneratorStream(Stream):
    """Its state is megabytes on the device, which is too much to record."""

    def __init__(self, generator: Any) -> None:
        self.core = self._bits = getattr(generator, "bit_generator", generator)

    def state(self) -> bytes:
        return xxhash.xxh3_128_digest(self._bits._state.get())

    def seed(self) -> str | None:
        return seed_in_sequence(self._bits._seed_seq)

    def ending(self) -> str:
        return UNREACHABLE

    def move_to(self, ending: int) -> None:
        """Stored entries may have a seed for a position."""
        self.reseed(ending)

    def reseed(self, seed: int) -> None:
        with self._bits._state.device:
            self._bits._state[...] = type(self._bits)(seed, size=self._bits._size)._state
