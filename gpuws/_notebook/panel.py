"""The live panel."""

from typing import Any

from IPython.display import display

from .._core.workspace import GPUWorkspace
from . import tables
from .notebook import Notebook


class Panels:
    def __init__(self, shell: Any, ws: GPUWorkspace, notebook: Notebook) -> None:
        self._ws = ws

    def show(self) -> None:
        display(tables.as_bundle(self._ws.snapshot()), raw=True)

    def close(self) -> None:
        pass
