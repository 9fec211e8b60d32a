"""Letting a live value follow the classes and functions that the user has defined again."""

import contextlib
import enum
import functools
from types import FunctionType, MethodType
from typing import Any

from .. import _origins as origins
from .._process import gc_disabled
from . import code
from .adapters import modules
from .pickling import Slot, own_attributes, slots_of
from .reducer import walk


@gc_disabled()
def follow_definitions(value: object) -> None:
    """Give instances the class that has their class's name now, and replace named functions likewise.

    An instance keeps its class if Python refuses the change, as it does when `__slots__` differ.
    """
    successor: Any = functools.cache(_successor)
    found = []
    for visit, children in walk(value):
        if issubclass(type(visit.value), type):
            children.clear()
        else:
            found.append(visit.value)
    for item in found:
        kind = type(item)
        with contextlib.suppress(TypeError):
            if modules.is_parametrized(kind) and successor(kind.__base__):
                kind.__bases__ = (successor(kind.__base__),)
            elif successor(kind) and not issubclass(kind, enum.Enum):
                object.__setattr__(item, "__class__", successor(kind))
        if kind is functools.partial and (function := _replacement(item.func, successor)):
            item.__setstate__((function, item.args, item.keywords, vars(item)))
        for parent in (item, own_attributes(item)):
            for key, member in list(slots_of(parent)):
                if (replacement := _replacement(member, successor)) is not None:
                    Slot(parent, key).put(replacement)


def _successor(definition: Any) -> Any:
    if origins.is_library_module(definition.__module__):
        return None
    current = code.current_version(definition)
    return None if current is definition else current


def _replacement(member: Any, successor: Any) -> Any:
    kind = type(member)
    if kind is FunctionType or issubclass(kind, type):
        return successor(member)
    if kind is MethodType and (function := _replacement(member.__func__, successor)):
        return MethodType(function, member.__self__)
    if issubclass(kind, enum.Enum) and successor(kind):
        return getattr(successor(kind), "__members__", {}).get(member.name)
    return None
