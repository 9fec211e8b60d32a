"""Choosing the members of the user's classes that a declaration may run."""

import functools
import inspect
from collections.abc import Container
from types import CodeType, FunctionType
from typing import Any

from ... import _origins as origins

_CALLED_UNSEEN = frozenset({"forward"})  # Besides the special methods.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_ONLY_FOR_SHOW = ("__repr__", "__str__", "__del__")


def members_of(kind: type) -> list[tuple[str, Any]]:
    bases = [base for base in reversed(kind.__mro__) if not origins.is_library_module(base.__module__)]
    return [member for base in bases for member in vars(base).items()]


def function_behind(member: object) -> object:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def may_be_used(name: str, member: object, mentioned: Container[str]) -> bool:
    """A method counts only if some code mentions its name, as any other may read whatever it likes."""
    if name.startswith("__") and name.endswith("__"):
        return isinstance(member, FunctionType) and name not in _ONLY_FOR_SHOW
    return name in mentioned or name in _CALLED_UNSEEN or not callable(function_behind(member))


def may_be_used_in_constructing(name: str, member: object, mentioned: Container[str]) -> bool:
    """For a class whose instances are held, and take on any other edit by themselves."""
    return name in _CONSTRUCTORS or (name in mentioned and not name.startswith("__"))


def unnamed_code(name: str, member: object, mentioned: Container[str]) -> CodeType | None:
    """The code of a method that only a library, or a special syntax, would call."""
    function = function_behind(member)
    if name in mentioned and not name.startswith("__"):
        return None
    if name in (*_CONSTRUCTORS, *_ONLY_FOR_SHOW) or not isinstance(function, FunctionType):
        return None
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return None if code.co_filename == "<string>" or origins.is_library_file(code.co_filename) else code
