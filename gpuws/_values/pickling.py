"""What adapters and skeletons share: reductions, the functions that undo them, and an object's own fields."""

import pkgutil
from collections.abc import Callable, Iterator
from types import MemberDescriptorType
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._errors import Error

# What `__reduce_ex__` returns: a global's name, or (make, arguments, state, items, pairs, set_state).
Reduction: TypeAlias = tuple[Any, ...] | str

PROTOCOL = 5
REBUILDER_PREFIX = "gpuws step/"  # No module has such a name.


class Unstorable(Error):
    """A part of a value cannot be pickled."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class Unloadable(Error):
    """A skeleton needs a class, function or module that is missing or has changed."""


class Rebuilder:
    """A function that a skeleton calls when it is loaded.

    Skeletons know it by its name alone. A released name must keep its meaning and its arguments for good.
    """

    __slots__ = ("function", "name")

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function

    def __call__(self, *arguments: object) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> Reduction:
        return by_name(REBUILDER_PREFIX + self.name)


REBUILDERS: dict[str, Callable[..., Any]] = {}


def rebuilder(name: str) -> Callable[[Callable[..., Any]], Rebuilder]:
    def register(function: Callable[..., Any]) -> Rebuilder:
        REBUILDERS[name] = function
        return Rebuilder(name, function)

    return register


def by_name(name: str) -> Reduction:
    """Refer to a rebuilder or to "module:qualname". The loader puts its own resolver in the place of pkgutil's."""
    return pkgutil.resolve_name, (name,)


def _needs_loader(*arguments: object) -> None:
    raise Unloadable("Only gpuws can load a skeleton.")


# These depend on the state of one load, so the loader supplies them.
NODE, FILL, REGION, TENSOR = (Rebuilder(name, _needs_loader) for name in ("node", "fill", "region", "plain tensor"))


class Traversal(Protocol):
    """What an adapter may ask of the traversal that calls it."""

    def can_store(self, part: object) -> bool: ...

    def leave_out(self, owner: object, attribute: str) -> None: ...


def has_default_reduction(kind: type) -> bool:
    default: Any = object
    own: Any = kind
    return own.__reduce_ex__ is default.__reduce_ex__ and own.__reduce__ is default.__reduce__


def in_full(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """All six fields of a reduction, with its iterators drawn into lists."""
    make, arguments, state, items, pairs, set_state = reduction + (None,) * (6 - len(reduction))
    return make, arguments, state, items and list(items), pairs and list(pairs), set_state


def apply_state(instance: Any, state: Any) -> None:
    """Give an instance its state, as pickle does."""
    if hasattr(type(instance), "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        vars(instance).update(attributes)
    for name, value in (slots or {}).items():
        setattr(instance, name, value)


def with_attributes(reduction: tuple[Any, ...], attributes: dict[str, object]) -> tuple[Any, ...]:
    """The reduction of an object that is given these attributes after its own state."""
    make, arguments, state, items, pairs, set_state = reduction + (None,) * (6 - len(reduction))
    return make, arguments, (state, set_state, attributes), items, pairs, _set_state_and_attributes


@rebuilder("state and attributes")
def _set_state_and_attributes(instance: object, contents: tuple[Any, Any, dict[str, object]]) -> None:
    state, set_state, attributes = contents
    if state is not None:
        (set_state or apply_state)(instance, state)
    if attributes:
        vars(instance).update(attributes)


@rebuilder("own attribute table")
def be_own_attributes(mapping: dict[str, object], state: object) -> None:
    object.__setattr__(mapping, "__dict__", mapping)


@rebuilder("instance")
def new_instance(kind: Any) -> Any:
    return kind.__new__(kind)


@rebuilder("attributes")
def set_attributes(instance: object, attributes: dict[str, object]) -> None:
    vars(instance).update(attributes)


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
