"""The live memory panel: the kernel's half. The browser's half is in `nbextension/`."""

from .panels import Panels, panel

__all__ = ["Panels", "panel"]
