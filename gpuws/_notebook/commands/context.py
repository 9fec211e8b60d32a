"""What the commands work with."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..._entries.entry import Namespace
from ..._workspace.runtime import Runtime
from ..._workspace.workspace import GPUWorkspace


class Context(NamedTuple):
    shell: Any
    ws: GPUWorkspace
    runtime: Runtime
    package: ModuleType
    show_panel: Callable[[bool], None]

    @property
    def namespace(self) -> Namespace:
        namespace: Namespace = self.shell.user_ns
        return namespace
