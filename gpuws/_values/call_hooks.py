"""Hearing of the calls to a library's function, for the length of one evaluation or cell."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from types import MethodType, ModuleType
from typing import Any

from .._process import lasting_state

Listener = Callable[[object], object]  # It is given the call's first argument, or None.


class _Hooked:
    """It passes for the original, since code may ask `os.stat in os.supports_fd` or `isinstance(f, pa.OSFile)`."""

    def __init__(self, original: Any, import_name: str, listener: Listener) -> None:
        self.__wrapped__ = original
        self.listener: Listener | None = listener
        self._process = os.getpid()  # A forked child must not act on its parent's behalf.
        self._import_name = import_name

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if (listener := self.listener) is not None and os.getpid() == self._process:
            listener(next(iter(args or keywords.values()), None))
        return self.__wrapped__(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_bound else self

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._import_name,)


@contextlib.contextmanager
def listening(owner: ModuleType | type, name: str, listener: Listener) -> Iterator[None]:
    """Call the listener before each call of `owner.name`.

    Evaluations on several threads may end in any order, so the last to end puts the function back. Code that has taken
    the stand-in meanwhile, with `from module import name`, keeps a function that only passes its calls on.
    """
    home = f"{owner.__module__}.{owner.__name__}" if isinstance(owner, type) else owner.__name__
    hooked = None
    try:
        with lasting_state()["lock"]:
            hooked = _Hooked(getattr(owner, name), f"{home}.{name}", listener)
            setattr(owner, name, hooked)
        yield
    finally:
        with lasting_state()["lock"]:
            if hooked is not None:
                hooked.listener = None
            while type(present := getattr(owner, name)) is _Hooked and present.listener is None:
                setattr(owner, name, present.__wrapped__)
