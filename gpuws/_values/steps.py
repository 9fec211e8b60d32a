"""The words that adapters and skeletons share: reductions, and the steps that undo them."""

import pkgutil
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from .._errors import Error

# What `__reduce_ex__` returns: a global's name, or (make, arguments, state, items, pairs, set_state).
Reduction: TypeAlias = tuple[Any, ...] | str

PROTOCOL = 5
STEP_PREFIX = "gpuws step/"  # No module has such a name.


class Unstorable(Error):
    """A part of a value cannot be pickled."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class Unloadable(Error):
    """A skeleton needs a class, function or module that is missing or has changed."""


class Step:
    """A function that a skeleton calls when it is loaded.

    Skeletons know it by its name alone. A released name must keep its meaning and its arguments for good.
    """

    __slots__ = ("function", "name")

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function

    def __call__(self, *arguments: object) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> Reduction:
        return by_name(STEP_PREFIX + self.name)


STEPS: dict[str, Callable[..., Any]] = {}


def step(name: str) -> Callable[[Callable[..., Any]], Step]:
    def register(function: Callable[..., Any]) -> Step:
        STEPS[name] = function
        return Step(name, function)

    return register


def by_name(name: str) -> Reduction:
    """Refer to a step or to "module:qualname". The loader puts its own resolver in the place of pkgutil's."""
    return pkgutil.resolve_name, (name,)


def _needs_loader(*arguments: object) -> None:
    raise Unloadable("Only gpuws can load a skeleton.")


# These three depend on the state of one load, so the loader supplies them.
NODE, FILL, REGION = (Step(name, _needs_loader) for name in ("node", "fill", "region"))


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


@step("instance")
def new_instance(kind: Any) -> Any:
    return kind.__new__(kind)


@step("attributes")
def set_attributes(instance: object, attributes: dict[str, object]) -> None:
    vars(instance).update(attributes)
