"""Recording what an evaluation draws, judging the record later, and moving the generators on in its place."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import xxhash

from ..._process import identity, once
from ..call_hooks import listening
from . import kinds
from .stream import UNREACHABLE, Stream, derived_seed

_VARIABLE = "variable "
_UNKNOWN = "unknown"  # The digest of a generator that did not exist before the evaluation.


class Draw(TypedDict):
    before: str | None  # A digest of the state. None if the declaration seeded the generator before drawing.
    after: Any  # None for a variable that was read but not drawn from, as when a copy of it was.
    seed: str | None  # The seed in force, before the evaluation unless the declaration set it.
    seeding: NotRequired[str]  # Which seeding had come last when the declaration last ran.


Draws = dict[str, Draw]


class Judgement(NamedTuple):
    """The labels of the generators that are not where they were. All are empty if reuse is as good as evaluating."""

    reseeded: list[str]  # They have another seed.
    newly_seeded: list[str]  # They have a seed, and had none.
    out_of_step: list[str]  # They were seeded again, and reuse would not give the numbers of a clean run from there.
    elsewhere: list[str]  # They have only moved on, and one draw is as good as another.


def _streams(variables: Mapping[str, object], wanted: Mapping[str, Draw]) -> dict[str, Stream]:
    streams = kinds.global_streams(wanted)
    cores = {identity(stream.core) for stream in streams.values()}
    for label in sorted(variables):
        stream = kinds.stream_of(variables[label])
        if stream is not None and identity(stream.core) not in cores:
            cores.add(identity(stream.core))
            streams[_VARIABLE + label] = stream
    return streams


def _digest(state: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(state)


def _owner(key: str, stream: Stream) -> int | None:
    return identity(stream.core) if key.startswith(_VARIABLE) else None


def _last_seeds() -> dict[str, tuple[int | None, str | None]]:
    return once("last seeds", dict)


def _seed(key: str, stream: Stream) -> str | None:
    """The last seed that it was seen to have. Many draws hide the seed, and so does reseeding by gpuws."""
    if (shown := stream.seed()) is not None:
        _last_seeds()[key] = (_owner(key, stream), shown)
    owner, seed = _last_seeds().get(key, (None, None))
    return seed if owner == _owner(key, stream) else None


def _last_seeding() -> list[str]:
    return once("last seeding", lambda: [os.urandom(4).hex()])


def _seeding_of(key: str, stream: Stream) -> str:
    return f"{_last_seeding()[0]} {_owner(key, stream)}"


def note_seeds(source: str = "") -> None:
    """Call before each cell, so that a seed is seen before later draws hide it.

    Setting the same seed again leaves no trace in a generator, so any cell that speaks of a seed is taken to do that.
    """
    if "seed" in source.lower():
        _last_seeding()[0] = os.urandom(4).hex()
    for key, stream in kinds.global_streams().items():
        _seed(key, stream)


class DrawWatch:
    """The generators as they were when an evaluation began."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        self._streams = _streams(variables, {})
        self._before = {key: (stream.state(), _seed(key, stream)) for key, stream in self._streams.items()}
        self._when_seeded: dict[str, bytes] = {}
        self.draws: Draws = {}  # It is filled when the evaluation has succeeded.
        for stream in self._streams.values():
            stream.begin()

    def _seeding(self, prefix: str, _: object) -> None:
        prefixes = [prefix]
        if prefix == kinds.TORCH_CUDA and _is_within("torch.random"):  # torch.manual_seed seeds the CPU's next.
            prefixes.append(kinds.TORCH)
        for key, stream in kinds.global_streams().items():
            if key.rstrip("0123456789") in prefixes:
                self._when_seeded.setdefault(key, stream.state())

    def _restoring(self, prefix: str, _: object) -> None:
        """A seed that is set and then taken back, as within fork_rng, leaves nothing behind."""
        self._when_seeded = {k: state for k, state in self._when_seeded.items() if k.rstrip("0123456789") != prefix}

    def _listen(self, stack: contextlib.ExitStack) -> None:
        # Afterwards, a generator that was given the seed that it already had looks like one that was only drawn from.
        calls: list[tuple[str, Any, str, str]] = [
            (kinds.PYTHON, random, "seed", "setstate"),
            (kinds.NUMPY, np.random, "seed", "set_state"),
        ]
        if (torch := kinds.imported_torch()) is not None:
            calls.append((kinds.TORCH_CUDA, torch.cuda, "manual_seed_all", "set_rng_state"))
            stack.enter_context(listening(torch, "set_rng_state", functools.partial(self._restoring, kinds.TORCH)))
        for prefix, module, seeds, restores in calls:
            stack.enter_context(listening(module, seeds, functools.partial(self._seeding, prefix)))
            stack.enter_context(listening(module, restores, functools.partial(self._restoring, prefix)))

    def _finish(self) -> None:
        if not kinds.can_follow():  # It may have drawn anything.
            self.draws["a generator that cannot be followed"] = Draw(before=None, after=UNREACHABLE, seed=None)
        variables = {key: stream for key, stream in self._streams.items() if key.startswith(_VARIABLE)}
        for key, stream in (kinds.global_streams() | variables).items():
            if (draw := self._draw(key, stream)) is not None:
                self.draws[key] = draw | {"seeding": _seeding_of(key, stream)}

    def _draw(self, key: str, stream: Stream) -> Draw | None:
        first_device = f"{kinds.TORCH_CUDA}0"  # Before CUDA starts, it stands for all of them.
        alike = first_device if key.startswith(kinds.TORCH_CUDA) and key not in self._before else key
        if alike not in self._before:
            if (seed := _seed(key, stream)) is None and stream.is_unused():
                return None
            return Draw(before=_UNKNOWN if seed is None else None, seed=seed, after=stream.ending())
        before, seed = self._before[alike]
        when_seeded = self._when_seeded.get(alike, stream.state_when_seeded())
        if when_seeded is None and stream.state() == before:
            return Draw(before=_digest(before), seed=seed, after=None) if key.startswith(_VARIABLE) else None
        shown = stream.seed()
        if when_seeded == before or (when_seeded is None and None not in (seed, shown) and shown != seed):
            _last_seeds()[key] = (_owner(key, stream), shown)
            return Draw(before=None, seed=shown, after=stream.ending())
        if when_seeded is None and shown is None and key.startswith(kinds.TORCH_CUDA) and stream.is_unused():
            return None  # CUDA has started, and the system has seeded it.
        return Draw(before=_digest(before), seed=seed, after=stream.ending())


def _is_within(module: str) -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def watching(variables: Mapping[str, object]) -> Iterator[DrawWatch]:
    """Surround an evaluation. `variables` are the generators that it reads, by label."""
    watch = DrawWatch(variables)
    try:
        with contextlib.ExitStack() as stack:
            watch._listen(stack)
            yield watch
        watch._finish()
    finally:
        watch._streams = {}


def judge(draws: Mapping[str, Draw], variables: Mapping[str, object]) -> Judgement:
    """It changes no generator. A variable that is no longer defined is ignored."""
    found = Judgement([], [], [], [])
    streams = _streams(variables, draws) if draws else {}
    for key, draw in draws.items():
        stream, label = streams.get(key), key.removeprefix(_VARIABLE)
        if stream is None and key.startswith(_VARIABLE):
            continue
        seed = None if stream is None else _seed(key, stream)
        if draw["before"] is None or (stream is not None and _digest(stream.state()) == draw["before"]):
            found.out_of_step.extend([label] if draw["after"] == UNREACHABLE else [])
        elif seed not in (None, draw["seed"]):
            (found.newly_seeded if draw["seed"] is None else found.reseeded).append(label)
        elif draw["after"] is not None:
            was_seeded_again = stream and seed and draw.get("seeding") != _seeding_of(key, stream)
            (found.out_of_step if was_seeded_again else found.elsewhere).append(label)
    return found


def renewed(draws: Draws, variables: Mapping[str, object], takes_seeds: bool = False) -> Draws:
    """The record from now on, of draws that are being reused. `takes_seeds` makes the present seeds theirs."""
    streams, now = _streams(variables, draws), dict(draws)
    for key in draws.keys() & streams.keys():
        if (seed := _seed(key, streams[key])) is not None:
            now[key] = draws[key] | {"seeding": _seeding_of(key, streams[key])}
            if takes_seeds and draws[key]["before"] is not None:
                now[key]["seed"] = seed
    return now


def advance(draws: Mapping[str, Draw], variables: Mapping[str, object], entry_id: str) -> None:
    """Call once when a declaration is reused, however many names it has."""
    streams = _streams(variables, draws) if draws else {}
    for key, draw in draws.items():
        stream = streams.get(key) or (kinds.make_cupy_global(key) if draw["before"] is None else None)
        if stream is None or draw["after"] is None:
            continue
        _seed(key, stream)  # Moving on may hide it.
        if draw["before"] in (None, _digest(state := stream.state())) and draw["after"] != UNREACHABLE:
            stream.move_to(draw["after"])
            if draw["before"] is None:
                _last_seeds()[key] = (_owner(key, stream), draw["seed"])
        else:  # Later draws must be repeatable, and must not repeat the entry's.
            stream.reseed(derived_seed(state + entry_id.encode()))
            stream.spawn_past(draw["after"])
