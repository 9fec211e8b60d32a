"""Spelling one reference, through built-in descriptors only, so that no user code runs."""

import collections
import gc
from collections.abc import Iterable, Iterator
from itertools import compress, count
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

from ... import _origins as origins
from ..._process import identity
from ..adapters import modules

ModelPart = Literal["module", "optimizer"]

_SAFE_GETTERS = {"cell_contents", "__defaults__", "__kwdefaults__", "__traceback__", "args"}
_LITERAL_KEYS = (str, int, float, bool, bytes, type(None))

_bases_of = vars(type)["__mro__"].__get__
_module_of = vars(type)["__module__"].__get__
_name_of = vars(type)["__name__"].__get__
_members_of = vars(type)["__dict__"].__get__


class Link(NamedTuple):
    """From an object to one that it refers to. An `inside` link has no spelling in Python."""

    kind: Literal["item", "attribute", "vars", "inside"]
    key: Any
    settable: bool
    of_library: bool = False  # Whether the class of the object that it starts from is a library's.
    source: int = 0  # That object's identity.
    source_name: str = ""  # The name of its class.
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


def _fields_of(value: object) -> Iterator[tuple[str, object]]:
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


def links_to(parent: Any, wanted: set[int]) -> list[tuple[int, Link]]:
    """Spell each reference from `parent` to a wanted object. It must refer to all of them."""
    links, name = list(_spelled_links(parent, wanted)), str(_name_of(type(parent)))
    links += [(child, Link("inside", name, False)) for child in wanted - {child for child, _ in links}]
    part: ModelPart | None = "module" if modules.is_module(parent) else None
    part = "optimizer" if modules.is_optimizer(parent) else part
    return [(child, link._replace(source=identity(parent), source_name=name, model_part=part)) for child, link in links]


def _spelled_links(parent: Any, wanted: set[int]) -> Iterator[tuple[int, Link]]:
    kind = type(parent)

    def among(children: Iterable[object]) -> Iterator[bool]:
        return map(wanted.__contains__, map(identity, children))

    for base in (list, tuple, collections.deque):
        if is_a(kind, base):
            items = list(base.__iter__(parent))
            for index in compress(count(), among(items)):
                yield identity(items[index]), Link("item", index, base is not tuple)
    if is_a(kind, dict):
        for key, child in list(compress(dict.items(parent), among(dict.values(parent)))):
            if _is_literal(key):
                yield identity(child), Link("item", key, True)
    if is_one_of(kind, (list, tuple, dict)):
        return
    of_library = kind is not type and is_library_class(kind)
    settable = kind is not CellType and not _is_frozen(kind)
    if (attributes := instance_dict(parent)) is not None:
        if identity(attributes) in wanted:
            yield identity(attributes), Link("vars", None, settable, of_library)
        for name, child in list(compress(attributes.items(), among(attributes.values()))):
            yield identity(child), Link("attribute", name, settable, of_library)
    for name, child in _fields_of(parent):
        if identity(child) in wanted and child is not attributes:
            is_slot = _class_member(kind, "__slots__") is not None
            yield identity(child), Link("attribute", name, settable and is_slot, of_library)
    if identity(kind) in wanted:
        yield identity(kind), Link("attribute", "__class__", False)


def _class_member(kind: type, name: str) -> Any:
    return next((members[name] for members in map(_members_of, _bases_of(kind)) if name in members), None)


def _is_frozen(kind: type) -> bool:
    return bool(getattr(_class_member(kind, "__dataclass_params__"), "frozen", False))
