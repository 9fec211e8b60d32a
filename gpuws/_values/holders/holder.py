"""Who holds a piece of memory, as a path that the user can type and a line that lets it go."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ..._memory import foreign
from ..._memory.backend import Array
from ..._process import identity
from ..._units import is_name, plural, with_article
from .links import Link, ModelPart
from .search import Chain, Search, SearchScope, module_roots, variable_roots

T = TypeVar("T")

_MOST_APART = 3  # So many holders under one variable still get a line each.


class Container(NamedTuple):
    """An object on the way to some memory."""

    path: str
    kind: str  # The name of its class.
    release: str
    model_part: ModelPart | None


@dataclass(frozen=True, slots=True)
class Holder:
    """`path` reaches the memory, `what` says how, and running `release` lets it go."""

    path: str
    what: str
    release: str
    root: str = field(repr=False, compare=False)
    module: str | None = field(repr=False, compare=False)
    links: tuple[Link, ...] = field(repr=False, compare=False)
    hidden: bool = field(repr=False, compare=False)
    # Outermost first, and no further than the first module or optimizer, whose insides the user does not think of.
    containers: tuple[Container, ...] = field(default=(), repr=False, compare=False)
    array: tuple[str, int] = field(default=("", 0), repr=False, compare=False)  # Its family and identity.

    @property
    def model(self) -> Container | None:
        """The module or optimizer that the memory is part of."""
        return self.containers[-1] if self.containers and self.containers[-1].model_part else None


def named_holder(path: str, what: str, release: str, hidden: bool = False) -> Holder:
    """One that is known without a search, such as another entry or process."""
    return Holder(path, what, release, path, None, (), hidden)


class Findings(NamedTuple, Generic[T]):
    holders: list[tuple[T, Holder]]
    skipped_variables: bool  # The budget did not cover them all.


def find_holders(
    scope: SearchScope,
    match: Callable[[Array], T | None],
    *,
    budget: int | None = None,
    modules: Iterable[str] | None = None,
    hidden: bool = False,
) -> Findings[T]:
    """Search from the variables, then from `modules` (by default all), then from hidden references."""
    variables, search = scope.variables(), Search(scope, budget)
    chains = search.chains(variable_roots(variables), match)
    skipped_variables = search.is_partial
    chains += search.chains(module_roots(variables, modules), match)
    if hidden:
        named = {identity(chain.array) for chain in chains}
        search = Search(scope, budget)  # An old output may be the very object that a variable holds.
        chains += search.chains(scope.hidden_roots(), match)
        chains += [c for c in search.chains(scope.native_roots(), match) if identity(c.array) not in named]
    pairs = ((chain.found, _holder(chain, variables)) for chain in chains)
    distinct = {(holder, holder.array): (found, holder) for found, holder in pairs}
    return Findings(list(distinct.values()), skipped_variables)


def _item_text(key: object) -> str:
    text = repr(key)
    plain = isinstance(key, str) and text[0] == "'" and '"' not in key
    return f'["{text[1:-1]}"]' if plain else f"[{text}]"


def _holder(chain: Chain[Any], variables: Mapping[str, Any]) -> Holder:
    root = chain.root
    path, release, inside = root.label, root.release or f"del {root.label}", None
    attributes_of: Link | None = Link("vars", None, True) if root.module else None
    in_private = False  # Taking something out of a library object's insides would wreck it.
    containers = _hidden_containers(chain, release) if root.release is not None else []
    prefix = f"import {root.module}; " if root.module and root.label not in variables else ""
    for link in chain.links if root.release is None else ():
        if attributes_of is None and not (containers and containers[-1].model_part):
            containers.append(Container(path, link.source_name, prefix + release, link.model_part))
        if link.kind == "inside":
            inside = link.key
            break
        if link.kind == "vars":
            attributes_of = link
            continue
        settable = link.settable and (attributes_of is None or attributes_of.settable)
        is_attribute = link.kind == "attribute" or attributes_of is not None
        if is_attribute and isinstance(link.key, str) and is_name(link.key):
            path += f".{link.key}"
        else:
            path += (".__dict__" if is_attribute else "") + _item_text(link.key)
        if is_attribute and link.key != "__class__" and str(link.key).startswith("_"):
            in_private |= (attributes_of or link).of_library
        if settable and not in_private:
            # Deleting from a list would shift the other holders' indices.
            release = f"{path} = None" if type(link.key) is int else f"del {path}"
        attributes_of = None
    if foreign.is_handle(chain.array) and inside is None and root.release is None:
        release = f"{path}.close()"
    family = foreign.holder_family_of(type(chain.array))
    assert family is not None
    return Holder(
        path,
        _describe(chain, family, path, inside),
        prefix + release,
        root.label,
        root.module,
        chain.links,
        root.release is not None,
        tuple(containers),
        (family.label, identity(chain.array)),
    )


def _hidden_containers(chain: Chain[Any], release: str) -> list[Container]:
    """A hidden reference is let go whole, so one container stands for all: the model if there is one."""
    links = [link for link in chain.links if link.model_part] or chain.links
    return [Container(chain.root.label, link.source_name, release, link.model_part) for link in links[:1]]


def _describe(chain: Chain[Any], family: foreign.Family, path: str, inside: str | None) -> str:
    what = f"a {family.label}"
    if family.label in ("NumPy array", "CuPy array"):
        allocation = family.allocation(chain.array)
        nbytes = inspect.getattr_static(family.base, "nbytes").__get__(chain.array)
        what = "the array" if allocation is not None and nbytes >= allocation.nbytes else "a view"
    if "__closure__" in path:
        return f"{what} in a closure"
    if inside is not None:
        return f"{what} inside this {inside}"
    return f"{what} in a module's global" if chain.root.module else what


def _grouped(holders: Iterable[Holder], key: Callable[[Holder], Hashable]) -> list[list[Holder]]:
    groups: dict[Hashable, list[Holder]] = {}
    for holder in holders:
        groups.setdefault(key(holder), []).append(holder)
    return list(groups.values())


def _as_one(holders: list[Holder], container: Container) -> Holder:
    arrays, first = {holder.array for holder in holders}, holders[0]
    noun = "tensor" if all(family == "PyTorch tensor" for family, _ in arrays) else "array"
    what = f"{with_article(container.kind)} with {plural(len(arrays), noun)}"
    return Holder(container.path, what, container.release, first.root, first.module, (), first.hidden, (container,))


def _innermost_in_common(holders: list[Holder]) -> Container | None:
    levels = zip(*(holder.containers for holder in holders), strict=False)
    return next((level[0] for level in reversed(list(levels)) if len(set(level)) == 1), None)


def _under_one_variable(holders: list[Holder], of_object: bool) -> list[Holder]:
    lines: list[Holder] = []
    for group in _grouped(holders, lambda holder: holder.model):
        is_many = len({holder.path for holder in group}) > 1 or group[0].hidden
        if group[0].model is not None and (of_object or is_many):
            lines.append(_as_one(group, group[0].model))
        else:
            lines += dict.fromkeys(group)
    is_many = len(lines) > _MOST_APART or (of_object and not all(line.model for line in lines))
    container = _innermost_in_common(holders) if is_many else None
    return lines if container is None else [_as_one(holders, container)]


def condensed(holders: Iterable[Holder], of_object: bool = False) -> list[Holder]:
    """Say many holders in one line: the model, rather than its 300 tensors.

    `of_object` says that they hold the memory of an object, whose single arrays are of no interest.
    """

    def variable_of(holder: Holder) -> Hashable:
        return holder.containers[0].path if holder.containers else holder

    groups = _grouped(holders, variable_of)
    return list(dict.fromkeys(line for group in groups for line in _under_one_variable(group, of_object)))
