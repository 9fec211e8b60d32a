"""The queue of clicks, which wait until no cell is running.

A click may arrive on a subshell's thread, or while a cell awaits. Either way it is carried out on the
main thread, so that no cell can start in the middle of it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._errors import Error
from ..notebook import Notebook
from .actions import Actions, DeviceBusy
from .encoding import Json

_PATIENCE_SECONDS = 3.0  # A cell often ends a little before the device work that it queued.
_RETRY_SECONDS = 0.05
_LONGEST_TEXT = 3000


@dataclass
class Click:
    request: str
    action: str
    row: str
    first_tried: float | None = None


class Clicks:
    """`loop` is the main thread's. `answer` sends the outcome of a click."""

    def __init__(self, actions: Actions, notebook: Notebook, loop: Any, answer: Callable[[Json], None]) -> None:
        self._actions = actions
        self._notebook = notebook
        self._loop = loop
        self._answer = answer
        self._waiting: deque[Click] = deque()

    def add(self, click: Click) -> None:
        self._waiting.append(click)
        if threading.current_thread() is threading.main_thread():
            self.run_waiting()
        else:
            self._loop.add_callback(self.run_waiting)

    def clear(self) -> None:
        self._waiting.clear()

    def run_waiting(self) -> None:
        while self._waiting and not self._notebook.is_busy:
            click = self._waiting.popleft()
            outcome = self._attempt(click)
            if outcome is None:
                self._waiting.appendleft(click)
                self._loop.add_callback(self._loop.call_later, _RETRY_SECONDS, self.run_waiting)
                return
            self._answer({"type": "answer", "request": click.request, **outcome})

    def _attempt(self, click: Click) -> Json | None:
        """None if the click should be tried again. Errors become text: a traceback would hold arrays."""
        click.first_tried = click.first_tried or time.monotonic()
        try:
            return self._actions.perform(click.action, click.row)
        except DeviceBusy as error:
            return None if time.monotonic() < click.first_tried + _PATIENCE_SECONDS else {"error": str(error)}
        except KeyboardInterrupt:
            return {"error": "Interrupted."}
        except Exception as error:
            text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            return {"error": text[:_LONGEST_TEXT]}
