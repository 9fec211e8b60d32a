"""Reading and replacing what an object holds, past any methods that its class has overridden."""

from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, NamedTuple


class Slot(NamedTuple):
    """A place in which one object can be replaced by another."""

    parent: Any
    key: Any

    def put(self, value: object) -> None:
        if isinstance(self.key, MemberDescriptorType):
            self.key.__set__(self.parent, value)
        elif isinstance(self.parent, list):
            list.__setitem__(self.parent, self.key, value)
        else:  # The key exists, so the order that a subclass may keep is not disturbed.
            dict.__setitem__(self.parent, self.key, value)


def slots_of(parent: Any) -> Iterator[tuple[Any, Any]]:
    """The key and the object of each slot that an object has, not counting those of its `__dict__`."""
    kind = type(parent)
    if issubclass(kind, dict):
        yield from dict.items(parent)
    elif issubclass(kind, list):
        yield from enumerate(list.__iter__(parent))
    for base in kind.__mro__[:-1]:
        for member in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                try:
                    yield member, member.__get__(parent)
                except AttributeError:
                    continue


def own_attributes(instance: object) -> dict[str, Any] | None:
    """The instance's real `__dict__`, read without running any of its code."""
    if not type(instance).__dictoffset__:
        return None
    try:
        attributes = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return None
    return attributes if type(attributes) is dict else None
