"""Runs as the user thinks of them: one thing with a name, although each is stored as several checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from ..._entries.entry import Checkpoint, Entry, spans_of
from ..._runs.attempts import PREFIX, VERSION
from ..._saved.checkpoints import checkpoint_in
from ..._saved.recovery import AUTOMATIC

State = Literal["running", "cut short", "finished", "unreadable"]

AUTOMATIC_TITLE = "automatic checkpoint"
_CHECKPOINT = "checkpoint "


@dataclass(frozen=True, slots=True)
class RunInfo:
    name: str
    state: State
    where: str | None  # Of its last save. None if that is at its start or its end.
    saved: float  # When that was, in Unix time.
    nbytes: int  # Of all its saves. What they share is counted once.
    waiting: bool  # No cell has touched it since a restart.
    on_disk: bool
    has_set_aside: bool  # An earlier, finished run of the same cell is held too.
    changes: tuple[str, ...]  # The variables and entries that may hold its changes now.


def run_in(title: str) -> str | None:
    """The run that the entry with this title is a part of."""
    return title.split(" ")[2] if title.startswith(_CHECKPOINT + PREFIX) else None


def shown_title(title: str) -> str:
    """The labels that gpuws gives its own checkpoints mean nothing to the user."""
    if (name := run_in(title)) is not None:
        return f"run {name}"
    return AUTOMATIC_TITLE if title.startswith(_CHECKPOINT + AUTOMATIC) else title


def shown_titles(titles: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(shown_title, titles)))


def describe_runs(
    entries: Iterable[Entry], process: int | None, is_on_disk: Callable[[Entry], bool]
) -> tuple[RunInfo, ...]:
    """`process` is the one that has the workspace open. Nothing is mapped or loaded, so any thread may ask."""
    by_name = defaultdict(list)
    for entry in entries:
        if entry.checkpoint and (name := run_in(entry.title)) is not None:
            by_name[name].append(entry)
    return tuple(_describe(name, parts, process, any(map(is_on_disk, parts))) for name, parts in by_name.items())


def _describe(name: str, entries: list[Entry], process: int | None, on_disk: bool) -> RunInfo:
    copies = list(map(checkpoint_in, entries))
    starts = [copy for copy in copies if copy.label.endswith(" start")]
    start = max(starts or copies, key=lambda copy: copy.notes.get("order", 0))
    attempt = start.label.removesuffix("start")
    saves = [copy for copy in copies if copy.label.removeprefix(attempt).startswith(("last", "trainer"))]
    newest = max(saves, key=lambda copy: copy.moment, default=start)
    state = _state(start, saves, process)
    return RunInfo(
        name=name,
        state=state,
        where=newest.notes.get("where") if state in ("running", "cut short") else None,
        saved=newest.moment,
        nbytes=sum(span.nbytes for span in spans_of(entries)),
        waiting=all(entry.is_waiting for entry in entries),
        on_disk=on_disk,
        has_set_aside=any(_is_end(copy) for copy in copies if not copy.label.startswith(attempt)),
        changes=tuple(start.notes.get("applied", ())),
    )


def _is_end(save: Checkpoint) -> bool:
    return save.label.endswith(" last") and save.notes.get("loop") is None


def _state(start: Checkpoint, saves: list[Checkpoint], process: int | None) -> State:
    if start.notes.get("version") != VERSION:
        return "unreadable"
    if any(map(_is_end, saves)):
        return "finished"
    return "running" if process is not None and start.notes.get("process") == process else "cut short"
