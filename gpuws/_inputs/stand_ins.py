"""Hearing of the calls to a library's function, for the length of one evaluation."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._process import in_forked_child, once

Listener = Callable[[object], None]  # It is given the call's first argument, or None.


class _StandIn:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.listeners: list[Listener] = []
        listeners = self.listeners

        @functools.wraps(original)
        def function(*args: Any, **keywords: Any) -> Any:
            for listener in tuple(listeners):
                listener(args[0] if args else None)
            return original(*args, **keywords)

        self.function = function


class _Registry:
    def __init__(self) -> None:
        self.stand_ins: dict[tuple[str, str], _StandIn] = {}
        self.lock = threading.RLock()
        in_forked_child(self._silence)

    def _silence(self) -> None:
        self.lock = threading.RLock()
        for stand_in in self.stand_ins.values():
            stand_in.listeners.clear()


@contextlib.contextmanager
def listening(module: ModuleType, name: str, listener: Listener) -> Iterator[None]:
    """Call the listener before each call of `module.name`.

    The function is put back when its last listener leaves. Code that has taken the stand-in meanwhile, with
    `from module import name`, keeps a function that only passes its calls on.
    """
    registry, key = once("stand-ins", _Registry), (module.__name__, name)
    with registry.lock:
        present, stand_in = getattr(module, name), registry.stand_ins.get(key)
        if stand_in is None or present not in (stand_in.original, stand_in.function):
            stand_in = registry.stand_ins[key] = _StandIn(present)
    try:
        with registry.lock:
            stand_in.listeners.append(listener)
            setattr(module, name, stand_in.function)
        yield
    finally:
        with registry.lock:
            if listener in stand_in.listeners:
                stand_in.listeners.remove(listener)
            if not stand_in.listeners and getattr(module, name) is stand_in.function:
                setattr(module, name, stand_in.original)
