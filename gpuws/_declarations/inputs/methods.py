"""Which members of the user's classes count as code that a declaration calls.

One counts if some code that is reached names it, or if it was seen to run: a library calls `forward`, `training_step`
or `transform` although none of the user's code names them.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Container, Iterator, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any

from ... import _origins as origins
from ..._process import identity

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_NO_EFFECT = ("__repr__", "__str__", "__del__", "__annotate__", "__annotate_func__")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _function_behind(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def members_of(kind: type) -> list[tuple[str, Any]]:
    """Those that can bear on a result, of the class and of such bases as are the user's."""
    bases = [base for base in reversed(kind.__mro__) if not origins.is_library_module(base.__module__)]
    every = ((name, _function_behind(member)) for base in bases for name, member in vars(base).items())
    members = [(n, m) for n, m in every if n not in _NO_EFFECT and (isinstance(m, FunctionType) or not _is_special(n))]
    # The metaclasses of pydantic and msgspec take the fields' defaults out of the class.
    if bases and type(kind) is not type and isinstance(call := getattr(kind, "__signature__", None), inspect.Signature):
        members.append(("__init__", {name: each.default for name, each in call.parameters.items()}))
    return members


def may_be_used(name: str, member: object, named: Container[str], is_live: bool) -> bool:
    """The instances of a live class are held, and take on any edit by themselves but one to how they are made."""
    if is_live:
        return name in _CONSTRUCTORS or (name in named and not _is_special(name))
    # Special methods and `forward` may well run unseen, in a DataLoader's workers or as compiled code.
    return name in named or _is_special(name) or name == "forward" or not callable(member)


def code_to_watch(name: str, member: object, named: Container[str]) -> CodeType | None:
    """The code of a method that only a library, or a special syntax, would call."""
    if may_be_used(name, member, named, is_live=True) or not isinstance(member, FunctionType):
        return None
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    return None if code.co_filename == "<string>" or origins.is_library_file(code.co_filename) else code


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

        def note(code: CodeType, offset: int) -> None:
            called.add(methods[code])

        try:
            monitoring.use_tool_id(tool, "gpuws")
            monitoring.register_callback(tool, start, note)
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
