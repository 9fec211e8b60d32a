"""Hearing of the calls to a library's function, for the length of one evaluation."""

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

from .._process import in_forked_child, once

Listener = Callable[[object], None]  # It is given the call's first argument, or None.


class _StandIn:
    """It passes for the original, since code may ask `os.stat in os.supports_fd` or `isinstance(f, pa.OSFile)`."""

    def __init__(self, original: Any, import_name: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original = original
        self.listeners: list[Listener] = []
        self._import_name = import_name

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        for listener in tuple(self.listeners):
            listener(next(iter(args or keywords.values()), None))
        return self.original(*args, **keywords)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and hasattr(type(self.original), "__get__")
        return MethodType(self, instance) if is_bound else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.original)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self.original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.original,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._import_name,)


class _Registry:
    def __init__(self) -> None:
        self.stand_ins: dict[str, _StandIn] = {}
        self.lock = threading.RLock()
        in_forked_child(self._silence)

    def _silence(self) -> None:
        self.lock = threading.RLock()
        for stand_in in self.stand_ins.values():
            stand_in.listeners.clear()


@contextlib.contextmanager
def listening(owner: ModuleType | type, name: str, listener: Listener) -> Iterator[None]:
    """Call the listener before each call of `owner.name`.

    The function is put back when its last listener leaves. Code that has taken the stand-in meanwhile, with
    `from module import name`, keeps a function that only passes its calls on.
    """
    registry = once("stand-ins", _Registry)
    key = f"{owner.__module__}:{owner.__name__}.{name}" if isinstance(owner, type) else f"{owner.__name__}:{name}"
    with registry.lock:
        present, stand_in = getattr(owner, name), registry.stand_ins.get(key)
        if stand_in is None or stand_in != present:
            stand_in = registry.stand_ins[key] = _StandIn(present, key)
    try:
        with registry.lock:
            stand_in.listeners.append(listener)
            setattr(owner, name, stand_in)
        yield
    finally:
        with registry.lock:
            if listener in stand_in.listeners:
                stand_in.listeners.remove(listener)
            if not stand_in.listeners and getattr(owner, name) is stand_in:
                setattr(owner, name, stand_in.original)
