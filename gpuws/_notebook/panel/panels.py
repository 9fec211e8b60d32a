"""The panel's place in the shell: its cell hooks, and showing it.

There is one widget, however often it is shown, so running `%gpu panel` again adds only a view.
"""

from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from IPython.display import display

from ..._errors import Error
from ..._process import once
from ..._workspace.reports.timeline import Timeline
from ..._workspace.runtime import Runtime
from ..._workspace.workspace import GPUWorkspace
from .. import tables
from ..notebook import Notebook

if TYPE_CHECKING:
    from .live import LivePanel

_ON_SHELL = "_gpuws_panels"


class Panels:
    def __init__(self, shell: InteractiveShell, ws: GPUWorkspace, runtime: Runtime, notebook: Notebook) -> None:
        self._shell = shell
        self._ws = ws
        self._runtime = runtime
        self._notebook = notebook
        self._timeline = once("timeline", Timeline)
        self._live: LivePanel | None = None
        # Registered after the notebook's own hooks, so these see the workspace once it has been swept.
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        setattr(shell, _ON_SHELL, self)

    def show(self, docked: bool) -> None:
        if getattr(self._shell, "kernel", None) is None:
            display(tables.as_bundle(self._ws.snapshot()), raw=True)
        else:
            self._open().show(docked)

    def widget(self) -> Any:
        if getattr(self._shell, "kernel", None) is None:
            raise Error("The panel is a widget, which needs a Jupyter kernel. %gpu ls prints its table.")
        return self._open().widget

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        delattr(self._shell, _ON_SHELL)
        if self._live is not None:
            self._live.close()

    def _open(self) -> "LivePanel":
        self._ws.snapshot()  # Starts the backend here, where a failure is the cell's error.
        if (live := self._watching()) is None:
            from .live import LivePanel  # Only a notebook that shows the panel pays for importing it.

            live = self._live = LivePanel(self._shell, self._ws, self._runtime, self._notebook, self._timeline)
        return live

    def _watching(self) -> "LivePanel | None":
        return None if self._live is None or self._live.closed else self._live

    def _before_cell(self, info: ExecutionInfo) -> None:
        self._notebook.guarded(self._begin, info.raw_cell or "")

    def _after_cell(self, result: ExecutionResult | None) -> None:
        if not self._notebook.is_busy:  # Otherwise it was a cell within a cell.
            self._notebook.guarded(self._end)

    def _begin(self, source: str) -> None:
        live = self._watching()
        # With no panel open, usage is read only at the end of each cell, which halves the cost.
        usage = self._runtime.accountant.usage() if live else None
        self._timeline.begin(self._runtime.session.cell, source, usage)
        if live:
            live.cell_began()

    def _end(self) -> None:
        live = self._watching()
        self._timeline.end(self._runtime.accountant.usage(), sampled=live is not None)
        if live:
            live.cell_ended()


def panel() -> Any:
    panels = getattr(get_ipython(), _ON_SHELL, None)
    if panels is None:
        raise Error("The panel needs the extension. Run %load_ext gpuws in a notebook first.")
    return panels.widget()
