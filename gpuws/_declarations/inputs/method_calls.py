"""Seeing which of the user's methods an evaluation runs.

A library calls `forward`, `training_step` or `transform` although none of the user's code names them.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType

from ..._process import identity


@contextlib.contextmanager
def watching(methods: Mapping[CodeType, str]) -> Iterator[set[str]]:
    """Gives a set that gains the name of each method that runs, or may have."""
    called: set[str] = set()
    with _watch(methods, called) if methods else contextlib.nullcontext():
        yield called


if sys.version_info >= (3, 12):

    @contextlib.contextmanager
    def _watch(methods: Mapping[CodeType, str], called: set[str]) -> Iterator[None]:
        monitoring, start = sys.monitoring, sys.monitoring.events.PY_START
        tool = next((tool for tool in (3, 4) if monitoring.get_tool(tool) is None), None)  # Python assigns the others.
        if tool is None:
            called.update(methods.values())
            yield
            return
        try:
            monitoring.use_tool_id(tool, "gpuws")
            monitoring.register_callback(tool, start, lambda code, _: called.add(methods.get(code, code.co_name)))
            for code in methods:
                monitoring.set_local_events(tool, code, start)
            yield
        finally:
            for code in methods:
                monitoring.set_local_events(tool, code, 0)
            monitoring.register_callback(tool, start, None)
            monitoring.free_tool_id(tool)

else:

    @contextlib.contextmanager
    def _watch(methods: Mapping[CodeType, str], called: set[str]) -> Iterator[None]:
        if sys.getprofile() is not None:  # The user is profiling.
            called.update(methods.values())
            yield
            return
        unseen = {identity(code): name for code, name in methods.items()}

        def note(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and identity(frame.f_code) in unseen:
                called.add(unseen.pop(identity(frame.f_code)))
                if not unseen:
                    sys.setprofile(None)

        try:
            sys.setprofile(note)
            yield
        finally:
            sys.setprofile(None)
