"""The `%gpu` lines for checkpoints and dumps."""

import re
from collections.abc import Container
from typing import NamedTuple

from .._api.runtime import Runtime
from .._checkpoints.checkpoints import EARLIER, checked_label
from .._declare.results import Outcome
from .._errors import Error
from .._files.loading import path_text
from .._report import plain_text, torn
from .._report.snapshot import describe_checkpoint
from .._store.entry import Namespace
from .._units import format_list, format_size, printable
from . import parsing, words
from .status_lines import MOST_LINES, status_line

USAGES = {
    "checkpoint": "%gpu checkpoint [--label L] [NAME ...]",
    "rollback": "%gpu rollback [--label L] [NAME ...]",
    "dump": "%gpu dump [NAME ...] --to DIR",
    "restore": "%gpu restore [NAME ...] --from DIR [--trust]",
    "free": "%gpu free --checkpoint LABEL",
}
FLAGS = {
    "checkpoint": ("--label",),
    "rollback": ("--label",),
    "dump": ("--to",),
    "restore": ("--from", "--trust"),
    "free": ("--checkpoint",),
}
_SWITCHES = ("--trust",)
# `free` and `restore` belong here only with their flags.
_COMMAND = re.compile(
    rf"\s*(?:(checkpoint|rollback|dump)(?:\s*$|\s*[;#]|{parsing.NOT_DECLARED})"
    r"|(restore)(?=\s(?:[^=#]*\s)?--(?:from|trust))|(free)(?=\s(?:[^=#]*\s)?--checkpoint))"
)


class Line(NamedTuple):
    command: str
    names: list[str]
    options: dict[str, str]
    quiet: bool


def command_of(line: str) -> str | None:
    match = _COMMAND.match(line)
    return match and next(filter(None, match.groups()))


def parse(command: str, line: str, namespace: Namespace, existing: Container[str]) -> Line:
    """`existing` are the workspace's names."""
    given, quiet = words.split(line)
    parsed, remaining = Line(command, [], {}, quiet), iter(given[1:])
    for word in remaining:
        if not word.is_flag:
            parsed.names.extend(
                parsing.names_in(word.text if word.text[0] in "'\"" else word.expanded(namespace), existing)
            )
            continue
        flag, value = parsing.take_option(word, remaining, namespace, FLAGS[command], _SWITCHES)
        if bool(value) == (flag in _SWITCHES):
            raise Error(f"Write: {USAGES[command]}. A label or a path with spaces goes in quotes.")
        parsed.options[flag] = value
    is_complete = command in ("checkpoint", "rollback") or FLAGS[command][0] in parsed.options
    if not is_complete or (command == "free" and parsed.names):
        raise Error(f"Write: {USAGES[command]}")
    return parsed


class CheckpointMagics:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def run(self, line: Line) -> None:
        said: list[str] = getattr(self, f"_{line.command}")(line)
        if said and not line.quiet:
            print("\n".join(map(printable, said)))

    def _checkpoint(self, line: Line) -> list[str]:
        entry, refusal = self._runtime.checkpoints.take(line.names, checked_label(line.options.get("--label")))
        if refusal is not None:
            self._runtime.surroundings.say(printable(f"no checkpoint was taken: {refusal}."))
            return []
        info = describe_checkpoint(entry)
        spoilt = f"; {format_list(info.non_finite, 3)} has NaN or infinite values" if info.non_finite else ""
        return [f"{plain_text.checkpoint_text(info)}{spoilt}"]

    def _rollback(self, line: Line) -> list[str]:
        checkpoint, returned = self._runtime.checkpoints.roll_back(line.names, line.options.get("--label"))
        self._runtime.catch_up()
        names = format_list([entry.name for entry, _ in returned], 10)
        return [f"rolled {names} and the random state back to checkpoint {checkpoint.label}"]

    def _free(self, line: Line) -> list[str]:
        checkpoints, label = self._runtime.checkpoints, line.options["--checkpoint"]
        checkpoints.drop([checkpoints.require(label)])
        self._runtime.catch_up()
        return [
            f"freed checkpoint {label}"
            + (f"; {label}{EARLIER} is still there" if checkpoints.find(label + EARLIER) else "")
        ]

    def _dump(self, line: Line) -> list[str]:
        directory = path_text(line.options["--to"])
        names, nbytes = self._runtime.dumps.dump(directory, line.names)
        return [f"dumped {format_list(names, 10)} ({format_size(nbytes)}) to {directory}"]

    def _restore(self, line: Line) -> list[str]:
        runtime = self._runtime
        restored = runtime.restore_dump(path_text(line.options["--from"]), line.names, "--trust" in line.options)
        outcomes = (
            Outcome(entry, None, "restored", (torn.notice(runtime.store, entry),) if entry.torn else ())
            for entry, _ in restored.entries[:MOST_LINES]
        )
        said = [status_line(runtime.overview, outcome) for outcome in outcomes]
        said += [f"and {len(restored.entries) - MOST_LINES} more"] if len(restored.entries) > MOST_LINES else []
        said += [f"restored checkpoint {label}" for label in restored.labels]
        if restored.is_from_other_machine:
            said.append(
                "The dump is from another machine, so the files that its declarations read are compared by size."
            )
        return said
