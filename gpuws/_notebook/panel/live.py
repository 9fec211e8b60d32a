"""An open panel: its widget, the static table that stands in for it, and who sends what when."""

import atexit
import os
from typing import Any

from IPython.display import display

from ..._workspace.reports import plain_text
from ..._workspace.reports.snapshot import Snapshot
from ..._workspace.reports.timeline import Timeline
from ..._workspace.runtime import Runtime
from ..._workspace.workspace import GPUWorkspace
from .. import tables
from ..notebook import Notebook
from .actions import Actions
from .clicks import Clicks, click_in
from .early_messages import EarlyMessages
from .encoding import Json
from .poller import Poller
from .publisher import Publisher


class LivePanel:
    def __init__(self, shell: Any, ws: GPUWorkspace, runtime: Runtime, notebook: Notebook, timeline: Timeline) -> None:
        from .widget import PanelWidget

        self.closed = False
        self._notebook = notebook
        self._runtime = runtime
        self._table_id = f"gpuws-table-{os.urandom(6).hex()}"
        self._tabled: list[tuple[str, ...]] | None = None  # What the static table lists, once there is one.
        self.widget = PanelWidget(self._table_id, self._receive, self._stop)
        self._publisher = Publisher(runtime.overview, notebook, timeline, self.widget.tell)
        self._clicks = Clicks(Actions(ws, runtime, notebook), notebook, shell.kernel.io_loop, self._answer)
        self._poller = Poller(runtime, notebook, timeline, lambda: self._publisher.publish(sure=False))
        atexit.register(self._poller.stop)  # It must not be inside the driver when the interpreter ends.
        self._early = EarlyMessages(shell.kernel, self.widget.comm_ids, self._receive_early)
        self._publisher.publish(sure=True, everything=True)

    def show(self, docked: bool) -> None:
        """The table is an output of its own, because a saved widget's other formats are never shown."""
        self._publisher.put_docked(docked)
        snapshot = self._publisher.publish(sure=True)
        display(self.widget)
        self._show_table(snapshot, update=False)

    def close(self) -> None:
        self.widget.close()

    def cell_began(self) -> None:
        self._clicks.cell_began()
        self._publisher.publish_status()
        self._poller.wake()

    def cell_ended(self) -> None:
        self._poller.wake()
        self._early.catch_up()
        self._clicks.run_waiting()
        self._refresh()

    def _stop(self) -> None:
        self.closed = True
        self._early.close()
        self._clicks.clear()
        self._poller.stop()
        atexit.unregister(self._poller.stop)

    def _publish(self, everything: bool = False) -> None:
        self._publisher.publish(sure=True, everything=everything)

    def _refresh(self) -> None:
        self._poller.note_published()
        self._runtime.refresher.notice_edits(self._runtime.session.namespace or {})
        self._runtime.overview.find_holders()
        snapshot = self._publisher.publish(sure=True)
        if self._tabled is not None and plain_text.rows(snapshot) != self._tabled:
            self._show_table(snapshot, update=True)

    def _show_table(self, snapshot: Snapshot, update: bool) -> None:
        self._tabled = plain_text.rows(snapshot)
        display(tables.as_bundle(snapshot, self._table_id), raw=True, display_id=self._table_id, update=update)

    def _answer(self, answer: Json) -> None:
        # The rows go first, so that an answer never stands beside a stale row.
        self._notebook.guarded(self._refresh)
        self.widget.tell(answer)

    def _receive(self, message: Any) -> None:
        """May run on a subshell's thread, in the middle of a cell."""
        self._poller.wake()
        match message:
            case {"type": "hello"}:
                self._notebook.guarded(self._publish, True)
            case {"type": "ping"}:
                self._notebook.guarded(self._publish)
                self.widget.tell({"type": "pong"})
            case {"type": "dock", "docked": bool(docked)}:
                self._publisher.put_docked(docked)
            case _ if click := click_in(message):
                self._clicks.add(click)

    def _receive_early(self, comm_id: str, message: Any) -> None:
        if message == {"type": "hello"}:  # It would otherwise wait for every cell of a Run All.
            self.widget.answer_on(comm_id)
            self._publisher.send_everything_next()
        elif click := click_in(message):
            self._clicks.queue(click)
