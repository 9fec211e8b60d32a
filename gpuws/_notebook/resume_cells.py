"""`%%gpu resume`: running the cell as IPython would, and keeping what it shows so that it can be shown again."""

import contextlib
import functools
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.formatters import format_display_data

from .._errors import Error, hide_own_frames
from .._runs.cell import Cell
from .._runs.runs import Runs
from .._units import MiB, is_name
from . import callers

Record = dict[str, Any]

_MOST_TEXT = MiB // 4  # Of one stream's text in a row. The beginning and the end are kept.
_MOST_BYTES = 4 * MiB  # In all. The oldest output goes first.
_WIDGET = "application/vnd.jupyter.widget-view+json"  # It is dead after a restart.


def run(shell: Any, runs: Runs, name: str, body: str, fresh: bool) -> object:
    if callers.is_inside_function(shell.user_ns):
        raise Error("%%gpu resume runs in the notebook's namespace, so it cannot be used inside a function.")
    if not is_name(name):
        raise Error(f"A run is named like a variable, not {name!r:.60}.")
    # IPython drops blank lines at the top, and tracebacks should count the lines as the editor does.
    blank = body[: len(body) - len(body.lstrip())].count("\n")
    source = "\n" * (1 + blank) + shell.transform_cell(body)
    raw = f"%%gpu resume {'--fresh ' if fresh else ''}{name}\n{body}"
    filename = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1, raw_code=raw)
    console = _Console(shell, is_quiet=body.rstrip().endswith(";"))
    try:
        value = runs.runner.execute(name, Cell(source, filename), console, fresh)
    except BaseException as error:
        hide_own_frames(error)
        if any(frame.f_code.co_filename == filename for frame, _ in traceback.walk_tb(error.__traceback__)):
            _show_from_the_cell(shell, error)
        raise
    return None if console.is_quiet else value


def _show_from_the_cell(shell: Any, error: BaseException) -> None:
    """Have the traceback begin with the cell's own line, and not with the call that the magic was turned into."""
    if not isinstance(error, Error | SystemExit) and not hasattr(error, "_render_traceback_"):
        lines = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=0)
        vars(error)["_render_traceback_"] = functools.partial(list, lines)


def _as_shown(text: str) -> str:
    """A progress bar writes its line over and over."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")) if "\r" in text else None
    text = text if lines is None else "\n".join(lines) + ("\r" if text.endswith("\r") else "")
    return text if len(text) <= _MOST_TEXT else f"{text[: _MOST_TEXT // 4]}\n[...]\n{text[-_MOST_TEXT // 2 :]}"


class _Console:
    def __init__(self, shell: Any, is_quiet: bool) -> None:
        self.is_quiet = is_quiet
        self._shell = shell
        self._records: list[Record] = []
        self._pieces: list[str] = []  # More text for the last record.
        self._is_recording = False

    def tell(self, text: str) -> None:
        was_recording, self._is_recording = self._is_recording, False
        print(f"gpuws: {text}")
        self._is_recording = was_recording

    def show(self, records: list[Record]) -> None:
        self._records = list(map(dict, records))
        for record in records:
            if "stream" in record:
                text = record["text"]
                getattr(sys, record["stream"]).write(text if text.endswith("\n") else f"{text}\n")
                getattr(sys, record["stream"]).flush()
            else:
                self._shell.display_pub.publish(record["data"], record["metadata"])

    def records(self) -> list[Record]:
        self._join()
        sizes = [len(json.dumps(record)) for record in self._records]
        while sum(sizes) > _MOST_BYTES:
            del sizes[0], self._records[0]
        return list(map(dict, self._records))

    def finish(self, value: object) -> None:
        if (inline := sys.modules.get("matplotlib_inline.backend_inline")) is not None:
            inline.flush_figures()  # IPython would show them only after the magic has returned.
        if value is not None and not self.is_quiet:
            self._displayed(*format_display_data(value))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in ("stdout", "stderr"):
                stack.enter_context(self._heard(getattr(sys, name), "write", functools.partial(self._written, name)))
            stack.enter_context(self._heard(self._shell.display_pub, "publish", self._displayed))
            stack.enter_context(self._heard(self._shell.display_pub, "clear_output", self._cleared))
            self._is_recording = True
            stack.callback(setattr, self, "_is_recording", False)
            yield

    @contextlib.contextmanager
    def _heard(self, owner: Any, method: str, listener: Callable[..., None]) -> Iterator[None]:
        """The object stays the same, since loggers and progress bars hold on to it."""
        original, was_own = getattr(owner, method), method in vars(owner)

        def call(*arguments: Any, **options: Any) -> Any:
            was_recording, self._is_recording = self._is_recording, False  # A terminal displays by printing.
            try:
                result = original(*arguments, **options)
            finally:
                self._is_recording = was_recording
            if was_recording:
                listener(*arguments, **options)
            return result

        setattr(owner, method, call)
        try:
            yield
        finally:
            setattr(owner, method, original) if was_own else delattr(owner, method)

    def _written(self, stream: str, text: str) -> None:
        if not self._records or self._records[-1].get("stream") != stream:
            self._join()
            self._records.append({"stream": stream, "text": ""})
        self._pieces.append(text)
        if len(self._pieces) > 10_000:
            self.records()

    def _join(self) -> None:
        pieces, self._pieces = self._pieces, []
        if pieces and self._records and "stream" in self._records[-1]:
            self._records[-1]["text"] = _as_shown(self._records[-1]["text"] + "".join(pieces))

    def _displayed(self, data: Record, metadata: Record | None = None, *_: object, **options: Any) -> None:
        from jupyter_client.jsonutil import json_default  # It turns images into text.

        self._join()
        if _WIDGET in data:
            return
        key = (options.get("transient") or {}).get("display_id")
        record = json.loads(json.dumps({"data": data, "metadata": metadata or {}, "id": key}, default=json_default))
        if options.get("update"):
            self._records = [record if key and old.get("id") == key else old for old in self._records]
        else:
            self._records.append(record)

    def _cleared(self, *_: object, **__: object) -> None:
        self._records, self._pieces = [], []
