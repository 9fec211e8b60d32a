"""The widget and its front-end files. Importing anywidget is slow, so this is imported on first use."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets
from ipywidgets import Layout

_PACKAGE = Path(__file__).parents[2]
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_TITLE = "gpuws memory panel"


def _read_assets(pattern: str) -> dict[str, str]:
    """A wheel has them inside the package, and a source tree beside it."""
    folder = _PACKAGE / "nbextension" if (_PACKAGE / "nbextension").is_dir() else _PACKAGE.parent / "nbextension"
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob(pattern))}


def _module() -> str:
    """anywidget takes one module, so the loader carries the others as text."""
    sources = _read_assets("*.js")
    loader = sources.pop("loader.js")
    return f'{loader}\nexport default (await load({json.dumps(sources)}, "panel.js")).default;\n'


class PanelWidget(anywidget.AnyWidget):
    """Its contents travel as custom messages: a trait would be sent whole at every change.

    If a browser takes more than 2 s to start it, anywidget drops every message to it for good. Its layout is a widget
    that has no such rule, so the browser talks through that, and is answered wherever it last spoke.
    """

    _esm = _module()
    _css = "\n".join(_read_assets("*.css").values())
    table_class = traitlets.Unicode().tag(sync=True)  # Marks the static table, which a live view hides.
    channel = traitlets.Unicode().tag(sync=True)  # The layout's id.

    def __init__(self, table_class: str, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self._own_layout = Layout()
        super().__init__(table_class=table_class, layout=self._own_layout, channel=self._own_layout.model_id)
        self._by_comm = {each.model_id: each for each in (self, self._own_layout)}
        self._heard_on = self

        def receive(widget: Any, message: Any, buffers: object) -> None:
            self._heard_on = widget
            on_message(message)

        for each in self._by_comm.values():
            each.on_msg(receive)

    @property
    def comm_ids(self) -> list[str]:
        return list(self._by_comm)

    def answer_on(self, comm_id: str) -> None:
        self._heard_on = self._by_comm[comm_id]

    def tell(self, message: dict[str, Any]) -> None:
        self._heard_on.send(message)

    def close(self) -> None:
        if self.comm is not None:
            self._on_close()
            super().close()
            self._own_layout.close()  # It is a widget too, with a comm of its own.

    def _repr_mimebundle_(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return {_WIDGET_VIEW: data[_WIDGET_VIEW], "text/plain": _TITLE}, metadata
