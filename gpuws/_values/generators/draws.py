"""Recording what an evaluation draws, judging the record later, and moving the generators on in its place."""

import collections
import contextlib
import functools
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import xxhash

from ..call_hooks import listening
from . import kinds
from .kinds import VARIABLE, all_streams
from .seedings import look_at, name_of
from .stream import UNREACHABLE, Stream, derived_seed

_UNKNOWN = "unknown"  # The digest of a generator that did not exist before the evaluation.


class Draw(TypedDict):
    before: str | None  # A digest of the state. None if the declaration seeded the generator before drawing.
    after: Any  # None for one that was read but not moved, as when a copy of it was drawn from.
    seed: str | None  # The seed in force, before the evaluation unless the declaration set it.
    seeding: NotRequired[str | None]  # The token of the seeding that had come last when the declaration last ran.


Draws = dict[str, Draw]


class Judgement(NamedTuple):
    """The labels of the generators that are not where they were. All are empty if reuse is as good as evaluating."""

    reseeded: list[str]  # They have another seed.
    newly_seeded: list[str]  # They have a seed, and had none.
    out_of_step: list[str]  # They were seeded again, and reuse would not give the numbers of a clean run from there.
    elsewhere: list[str]  # They have only moved on, and one draw is as good as another.
    unfollowed: list[str]  # Only drawing again could move them on.


def _digest(state: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(state)


def _kind_of(key: str) -> str:
    """Without the number of a device."""
    return key.rstrip("0123456789")


class DrawWatch:
    """The generators as they were when an evaluation began."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        self._streams = all_streams(variables)
        self._before = {key: (stream.state(), look_at(key, stream).seed) for key, stream in self._streams.items()}
        self._when_seeded: dict[str, bytes] = {}
        self._given: dict[str, object] = {}  # The last seed of each, which the draws after it may hide.
        self._taken_back: set[str] = set()  # They were drawn from, and then put back.
        self._held = collections.Counter[str]()  # The states that were read before any seeding, and not put back yet.
        self._held_seeded = collections.Counter[str]()  # Likewise after a seeding. These are put back first.
        self._final: Draws | None = None
        for stream in self._streams.values():
            stream.begin()

    def _seeding(self, prefix: str, seed: object) -> None:
        self._given[prefix] = seed
        prefixes = [prefix]
        if prefix == kinds.TORCH_CUDA and _is_within("torch.random"):  # torch.manual_seed seeds the CPU's next.
            prefixes.append(kinds.TORCH)
        for key, stream in kinds.global_streams().items():
            if _kind_of(key) in prefixes:
                self._when_seeded.setdefault(key, stream.state())

    def _is_seeded(self, prefix: str) -> bool:
        return any(_kind_of(key) == prefix for key in self._when_seeded)

    def _reading(self, prefix: str, _: object) -> None:
        (self._held_seeded if self._is_seeded(prefix) else self._held)[prefix] += 1

    def _restoring(self, prefix: str, _: object) -> None:
        """A seed that is set and then taken back, as within fork_rng, leaves nothing behind.

        What was drawn without such a seed depends on the generator, although that ends where it began.
        """
        if self._held_seeded[prefix]:
            self._held_seeded[prefix] -= 1
            return
        # A state may be put back twice, or have been read unheard. So this one may be from after the seeding.
        is_in_doubt = prefix in self._held_seeded or (self._is_seeded(prefix) and not self._held[prefix])
        del self._held_seeded[prefix]
        self._held[prefix] = max(self._held[prefix] - 1, 0)
        for key in (key for key in self._streams.keys() - self._taken_back if _kind_of(key) == prefix):
            if is_in_doubt or self._when_seeded.get(key, self._streams[key].state()) != self._before[key][0]:
                self._taken_back.add(key)
        self._when_seeded = {key: state for key, state in self._when_seeded.items() if _kind_of(key) != prefix}

    def _listen(self, stack: contextlib.ExitStack) -> None:
        # Afterwards, a generator that was given the seed that it already had looks like one that was only drawn from.
        calls: list[tuple[str, Any, str | None, str, str]] = [
            (kinds.PYTHON, random, "seed", "getstate", "setstate"),
            (kinds.NUMPY, np.random, "seed", "get_state", "set_state"),
        ]
        if (torch := kinds.imported_torch()) is not None:
            calls.append((kinds.TORCH, torch, None, "get_rng_state", "set_rng_state"))
            calls.append((kinds.TORCH_CUDA, torch.cuda, "manual_seed_all", "get_rng_state", "set_rng_state"))
        for prefix, module, *names in calls:
            for name, listener in zip(names, (self._seeding, self._reading, self._restoring), strict=True):
                if name is not None:
                    stack.enter_context(listening(module, name, functools.partial(listener, prefix)))

    def drawn(self) -> Draws:
        """So far, or by the time that the watch ended."""
        if self._final is not None:
            return self._final
        if not kinds.can_follow():  # It may have drawn anything.
            return {"a generator that cannot be followed": Draw(before=None, after=UNREACHABLE, seed=None)}
        draws: Draws = {}
        variables = {key: stream for key, stream in self._streams.items() if key.startswith(VARIABLE)}
        for key, stream in (kinds.global_streams() | variables).items():
            if (draw := self._draw(key, stream)) is not None:
                draws[key] = draw | {"seeding": _seeding_after(draw, key, stream)}
        return draws

    def _draw(self, key: str, stream: Stream) -> Draw | None:
        first_device = f"{kinds.TORCH_CUDA}0"  # Before CUDA starts, it stands for all of them.
        alike = first_device if key.startswith(kinds.TORCH_CUDA) and key not in self._before else key
        if alike not in self._before:
            if (seed := look_at(key, stream).seed) is None and stream.is_unused():
                return None
            return Draw(before=_UNKNOWN if seed is None else None, seed=seed, after=stream.ending())
        before, seed = self._before[alike]
        if self._held[_kind_of(key)]:
            return Draw(before=_digest(before), seed=seed, after=stream.ending())
        when_seeded = self._when_seeded.get(alike, stream.state_when_seeded())
        if when_seeded is None and stream.state() == before:
            is_read = key.startswith(VARIABLE) or key in self._taken_back
            return Draw(before=_digest(before), seed=seed, after=None) if is_read else None
        shown = stream.seed()
        is_seeded = when_seeded == before or (when_seeded is None and None not in (seed, shown) and shown != seed)
        if is_seeded and key not in self._taken_back:
            return Draw(before=None, seed=shown or name_of(key, self._given.get(key)), after=stream.ending())
        if when_seeded is None and shown is None and key.startswith(kinds.TORCH_CUDA) and stream.is_unused():
            return None  # CUDA has started, and the system has seeded it.
        return Draw(before=_digest(before), seed=seed, after=stream.ending())


def _seeding_after(draw: Draw, key: str, stream: Stream) -> str | None:
    """A declaration that seeds a generator does that for the lines below it too."""
    known = look_at(key, stream)
    if draw["before"] is None:
        known.seed = draw["seed"]
        known.renew()
    return known.token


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
        watch._final = watch.drawn()
    finally:
        watch._final, watch._streams = watch._final or {}, {}


def judge(draws: Mapping[str, Draw], variables: Mapping[str, object]) -> Judgement:
    """It changes no generator. A variable that is no longer defined is ignored."""
    found = Judgement([], [], [], [], [])
    streams = all_streams(variables, draws) if draws else {}
    for key, draw in draws.items():
        stream, label = streams.get(key), key.removeprefix(VARIABLE)
        if stream is None and key.startswith(VARIABLE):
            continue
        known = stream and look_at(key, stream)
        if draw["before"] is None or (stream and _digest(stream.state()) == draw["before"]):
            found.unfollowed.extend([label] if draw["after"] == UNREACHABLE else [])
        elif known and known.seed not in (None, draw["seed"]):
            (found.newly_seeded if draw["seed"] is None else found.reseeded).append(label)
        elif draw["after"] is not None or not key.startswith(VARIABLE):  # A variable may only have been passed along.
            was_seeded_again = known and known.token not in (None, draw.get("seeding"))
            (found.out_of_step if was_seeded_again else found.elsewhere).append(label)
    return found


def renewed(draws: Draws, variables: Mapping[str, object], takes_seeds: bool = False) -> Draws:
    """The record from now on, of draws that are being reused. `takes_seeds` makes the present seeds theirs."""
    streams, now = all_streams(variables, draws), dict(draws)
    for key in draws.keys() & streams.keys():
        if draws[key]["before"] is not None and (known := look_at(key, streams[key])).token is not None:
            seed = known.seed if takes_seeds and known.seed else draws[key]["seed"]
            now[key] = draws[key] | {"seeding": known.token, "seed": seed}
    return now


def advance(draws: Mapping[str, Draw], variables: Mapping[str, object], entry_id: str) -> None:
    """Call once when a declaration is reused, however many names it has."""
    streams = all_streams(variables, draws)
    for key, draw in draws.items():
        stream = streams.get(key) or (kinds.make_cupy_global(key) if draw["before"] is None else None)
        if stream is None or draw["after"] is None:
            continue
        look_at(key, stream)  # Moving on may hide its seed.
        if draw["before"] in (None, _digest(state := stream.state())) and draw["after"] != UNREACHABLE:
            stream.move_to(draw["after"])
        else:  # Later draws must be repeatable, and must not repeat the entry's.
            stream.reseed(derived_seed(state + entry_id.encode()))
            stream.spawn_past(draw["after"])
        _seeding_after(draw, key, stream)
