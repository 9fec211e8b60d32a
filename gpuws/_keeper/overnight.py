"""Having a workspace's work written to disk when its time runs out, by a process that has CUDA and soon ends.

docs/internals/keeper-protocol.md says what that process reports.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from typing import NamedTuple

from .protocol import Message, title_of

NOTE_SUFFIX = ".gpuws-note.json"


class Outcome(NamedTuple):
    done: list[str]  # The arrays that are safe on disk, or that a declaration can make again.
    reason: str  # Why any others are not.


class NightDump:
    """`plan` is what the workspace's last client asked for, and `seconds` how long the process may take."""

    def __init__(self, workspace: str, label: Message | None, plan: Message, seconds: float) -> None:
        self._workspace = workspace
        self._label = label
        self._plan = plan
        self._seconds = seconds
        stem = re.sub(r"[^\w.-]", "_", os.path.basename(workspace), flags=re.ASCII)[:80].lstrip(".")
        self._folder = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
        self._directory = os.path.join(plan["directory"], self._folder)
        self._deadline = time.monotonic() + seconds
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._output = tempfile.TemporaryFile(dir=".")  # noqa: SIM115
            self._process = subprocess.Popen(
                [*plan["command"], "--to", self._directory, "--", workspace],
                cwd=plan["cwd"],
                env=plan["environment"],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )
        except (OSError, ValueError) as error:
            self._start_failure = f"the dump could not be started ({error})"

    def outcome(self, arrays: dict[str, Message]) -> Outcome | None:
        """None while the process is still at work."""
        if self._process is None:
            return Outcome([], self._start_failure)
        is_late = self._process.poll() is None
        if is_late and time.monotonic() < self._deadline:
            return None
        reports, last_words = _reports_in(self._end())
        done = [name for report in reports for name in report.get("done", ())]
        final = next((report for report in reports if "saved" in report), None)
        if final is not None and "done" not in final:
            # An earlier gpuws has dumped everything into the one folder, and leaves the note to the keeper.
            done = [name for name, array in arrays.items() if title_of(array) not in final["lost"]]
            if final["saved"] and not self._leave_note(final["saved"]):
                done, final["reason"] = [], f"no note of the dump could be written in {self._plan['directory']}"
        if final is None or not (final["saved"] and done):
            shutil.rmtree(self._directory, ignore_errors=True)
        failure = f"took over {self._seconds:g} s" if is_late else f"failed ({last_words or 'it was killed':.200})"
        return Outcome(done, (final and final["reason"]) or f"the dump {failure}")

    def abandon(self) -> None:
        """The workspace has been opened again. Its client deletes whatever has been written and is still in memory."""
        if self._process is not None:
            self._end()
            shutil.rmtree(self._directory, ignore_errors=True)

    def _end(self) -> str:
        """Return what the process printed."""
        assert self._process is not None
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A write to a lost network disk cannot be killed.
            self._process.wait(1)
        with self._output:
            self._output.seek(0)
            return self._output.read().decode(errors="replace")

    def _leave_note(self, saved: list[str]) -> bool:
        now = time.time()
        note = {"version": 1, "workspace": self._workspace, "label": self._label, "directory": self._directory}
        note |= {"moment": now, "expires": now + 86400 * self._plan["days"], "saved": saved, "lost": [], "reason": None}
        try:
            with open(os.open(self._directory + NOTE_SUFFIX, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                json.dump(note, file)
        except OSError:
            return False
        return True


def _reports_in(output: str) -> tuple[list[Message], str]:
    """The reports, and the last other line. Any library may print before, between and after them."""
    reports, last_words = [], ""
    for line in filter(str.strip, output.split("\n")):
        try:
            report, _ = json.JSONDecoder().raw_decode(line, max(line.rfind('{"saved"'), line.rfind('{"done"'), 0))
        except (RecursionError, ValueError):
            report = None
        if _is_report(report):
            reports.append(report)
        else:
            last_words = line.strip()
    return reports, last_words


def _is_report(report: object) -> bool:
    if not isinstance(report, dict) or not (report.keys() == {"done"} or report.keys() >= {"saved", "lost", "reason"}):
        return False
    lists = [report.get(field, []) for field in ("done", "saved", "lost")]
    are_names = all(isinstance(names, list) and all(isinstance(name, str) for name in names) for names in lists)
    return are_names and isinstance(report.get("reason"), str | None)
