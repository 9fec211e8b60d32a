"""Matplotlib's figures. Whether pyplot has one open is no part of it."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from ..pickling import PROTOCOL, Reduction, Traversal


def reduce_figure(figure: Any, traversal: Traversal) -> Reduction:
    """Each copy of an open figure would open too as it is loaded, and take the user's next plot."""
    make, arguments, state, *rest = figure.__reduce_ex__(PROTOCOL)
    return make, arguments, {name: part for name, part in state.items() if name != "_restore_to_pylab"}, *rest


def managers() -> list[Any]:
    """Of the figures that pyplot has open. The current one comes last."""
    registry = getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
    return list(registry.get_all_fig_managers()) if registry else []


def reopen(figures: Mapping[int, Any]) -> None:
    """In their order, and each under its number if that is free."""
    for number, figure in figures.items():
        pyplot = importlib.import_module("matplotlib.pyplot")
        pyplot.close(figure)
        pyplot.figure(None if pyplot.fignum_exists(number) else number, FigureClass=lambda same=figure, **_: same)
