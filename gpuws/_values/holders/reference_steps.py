"""Spelling and following one reference, through built-in descriptors only, so that no user code runs."""

import collections
import gc
from collections.abc import Iterable, Iterator
from itertools import compress, count
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

from ... import _origins as origins
from ..._process import identity
from ..adapters import modules

GONE = object()

ModelPart = Literal["module", "optimizer"]

_SAFE_GETTERS = {"cell_contents", "__defaults__", "__kwdefaults__", "__traceback__", "args"}
_LITERAL_KEYS = (str, int, float, bool, bytes, type(None))

_bases_of = vars(type)["__mro__"].__get__
_module_of = vars(type)["__module__"].__get__
_name_of = vars(type)["__name__"].__get__
_members_of = vars(type)["__dict__"].__get__


class Step(NamedTuple):
    """From an object to one that it refers to. An `inside` step has no spelling in Python."""

    kind: Literal["item", "attribute", "vars", "inside"]
    key: Any
    settable: bool
    source: int  # The identity of the object that it starts from.
    of_library: bool = False  # Whether that object's class is a library's.
    source_name: str = ""  # The name of that class.
    model_part: ModelPart | None = None


def is_a(kind: type, bases: tuple[type, ...] | type) -> bool:
    return any(type.__subclasscheck__(base, kind) for base in (bases if isinstance(bases, tuple) else (bases,)))


def is_one_of(kind: type, kinds: tuple[type, ...]) -> bool:
    return any(kind is other for other in kinds)  # `in` would call a metaclass's __eq__.


def instance_dict(value: object) -> dict[str, Any] | None:
    if is_a(type(value), type):
        (members,) = gc.get_referents(_members_of(value))
        return members  # type: ignore[no-any-return]
    for base in _bases_of(type(value)):
        descriptor = _members_of(base).get("__dict__")
        if is_one_of(type(descriptor), (GetSetDescriptorType, MemberDescriptorType)):
            found = descriptor.__get__(value)
            return found if type(found) is dict else None
    return None


def fields_of(value: object) -> Iterator[tuple[str, object]]:
    """Slots, and the fields of built-in types such as a function's closure."""
    for base in _bases_of(type(value)):
        for name, descriptor in _members_of(base).items():
            readable = type(descriptor) is MemberDescriptorType or (
                type(descriptor) is GetSetDescriptorType and name in _SAFE_GETTERS and base.__module__ == "builtins"
            )
            if readable:
                try:
                    yield name, descriptor.__get__(value)
                except (AttributeError, ValueError):
                    continue


def _is_literal(key: object) -> bool:
    return all(map(_is_literal, key)) if type(key) is tuple else is_one_of(type(key), _LITERAL_KEYS)


def is_library_class(kind: type) -> bool:
    try:
        module = _module_of(kind)
    except AttributeError:
        return False
    return type(module) is str and origins.is_library_module(module)


def class_name(value: object) -> str:
    return str(_name_of(type(value)))


def steps_to(parent: Any, wanted: set[int]) -> list[tuple[int, Step]]:
    """Spell each reference from `parent` to a wanted object. It must refer to all of them."""
    steps = list(_spelled_steps(parent, wanted))
    inside = Step("inside", class_name(parent), False, identity(parent))
    steps += [(child, inside) for child in wanted - {child for child, _ in steps}]
    part: ModelPart | None = "module" if modules.is_module(parent) else None
    part = "optimizer" if modules.is_optimizer(parent) else part
    return [(child, step._replace(source_name=inside.key, model_part=part)) for child, step in steps]


def _spelled_steps(parent: Any, wanted: set[int]) -> Iterator[tuple[int, Step]]:
    kind, source = type(parent), identity(parent)

    def among(children: Iterable[object]) -> Iterator[bool]:
        return map(wanted.__contains__, map(identity, children))

    for base in (list, tuple, collections.deque):
        if is_a(kind, base):
            for index in list(compress(count(), among(base.__iter__(parent)))):
                yield (
                    identity(base.__getitem__(parent, index)),
                    Step("item", index, base is not tuple, source),
                )
    if is_a(kind, dict):
        for key, child in list(compress(dict.items(parent), among(dict.values(parent)))):
            if _is_literal(key):
                yield identity(child), Step("item", key, True, source)
    if is_one_of(kind, (list, tuple, dict)):
        return
    of_library = kind is not type and is_library_class(kind)
    settable = kind is not CellType and not _is_frozen(kind)
    if (attributes := instance_dict(parent)) is not None:
        if identity(attributes) in wanted:
            yield identity(attributes), Step("vars", None, settable, source, of_library)
        for name, child in list(compress(attributes.items(), among(attributes.values()))):
            yield identity(child), Step("attribute", name, settable, source, of_library)
    for name, child in fields_of(parent):
        if identity(child) in wanted and child is not attributes:
            yield (
                identity(child),
                Step("attribute", name, settable and _class_member(kind, "__slots__") is not None, source, of_library),
            )
    if identity(kind) in wanted:
        yield identity(kind), Step("attribute", "__class__", False, source)


def _class_member(kind: type, name: str) -> Any:
    return next((members[name] for members in map(_members_of, _bases_of(kind)) if name in members), None)


def _is_frozen(kind: type) -> bool:
    return bool(getattr(_class_member(kind, "__dataclass_params__"), "frozen", False))


def take(value: Any, step: Step) -> Any:
    """What the step leads to now, or `GONE`."""
    if step.kind == "vars":
        return instance_dict(value)
    if step.kind == "attribute":
        attributes = instance_dict(value) or {}
        if step.key in attributes:
            return attributes[step.key]
        return type(value) if step.key == "__class__" else dict(fields_of(value)).get(step.key, GONE)
    for base in (dict, list, tuple, collections.deque):
        if is_a(type(value), base):
            try:
                return dict.get(value, step.key, GONE) if base is dict else base.__getitem__(value, step.key)
            except (IndexError, TypeError):
                break
    return GONE
