"""Who holds a piece of memory, as a path that the user can type and a line that lets it go."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ... import _origins as origins
from ..._memory import foreign
from ..._memory.backend import Array
from ..._process import identity, lasting_state
from ..._units import is_name
from .reference_search import Chain, Root, Search
from .reference_steps import GONE, ModelPart, Step, instance_dict, take

T = TypeVar("T")

QUICK_BUDGET = 100_000  # References; a few milliseconds.

# These packages hold only IPython's hidden references, which are reported separately, or gpuws's own.
_MACHINERY_PACKAGES = {"sys", "__main__", "gpuws", "IPython", "ipykernel"}


class SearchScope(Protocol):
    """Where a search for holders starts, and what it must keep out of."""

    def variables(self) -> dict[str, Any]: ...

    def hidden_roots(self) -> list[Root]: ...

    def native_roots(self) -> list[Root]: ...

    def machinery(self) -> list[object]: ...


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
    steps: tuple[Step, ...] = field(repr=False, compare=False)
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


def _module_dicts() -> dict[str, dict[str, Any]]:
    """Each search needs them all, and PyTorch alone brings thousands, so they are read the quickest safe way."""
    is_module, members_of = functools.partial(type.__subclasscheck__, ModuleType), vars(ModuleType)["__dict__"].__get__
    return {name: members_of(module) for name, module in list(sys.modules.items()) if is_module(type(module))}


def near_modules(scope: SearchScope) -> set[str]:
    """The modules in which the user may have put something: their own, and those that a variable names."""
    named = {identity(value) for value in scope.variables().values() if type(value) is ModuleType}
    files = {name: members.get("__file__") for name, members in _module_dicts().items()}
    own = {name for name, file in files.items() if type(file) is str and not origins.is_library_file(file)}
    return own | {name for name, module in list(sys.modules.items()) if identity(module) in named}


def new_search(scope: SearchScope, match: Callable[[Array], T | None]) -> Search[T]:
    return Search(match, [*_module_dicts().values(), sys.modules, *lasting_state().values(), *scope.machinery()])


def _module_roots(variables: Mapping[str, Any], only: Iterable[str] | None) -> list[Root]:
    aliases = {identity(value): name for name, value in variables.items() if type(value) is ModuleType}
    dicts = _module_dicts()
    return [
        Root(aliases.get(identity(sys.modules.get(name)), name), dicts[name], module=name)
        for name in (dicts if only is None else only)
        if name in dicts
        and name.partition(".")[0] not in _MACHINERY_PACKAGES
        and dicts[name] is not dicts.get("__main__")
    ]


def find_holders(
    scope: SearchScope,
    match: Callable[[Array], T | None],
    *,
    budget: int | None = None,
    modules: Iterable[str] | None = None,
    hidden: bool = False,
) -> Findings[T]:
    """Search from the variables, then from `modules` (by default all), then from hidden references."""
    variables = scope.variables()
    search = new_search(scope, match)
    chains = search.run([Root(name, value) for name, value in variables.items()], budget)
    skipped_variables = search.has_skipped
    chains += search.run(_module_roots(variables, modules), budget)
    if hidden:
        named, roots = {identity(chain.array) for chain in chains}, scope.hidden_roots()
        chains += _through_aliases(chains, roots) + search.run(roots, budget)
        chains += [c for c in search.run(scope.native_roots(), budget) if identity(c.array) not in named]
    pairs = ((chain.found, _holder(chain, variables)) for chain in chains)
    distinct = {(holder, holder.array): (found, holder) for found, holder in pairs}
    return Findings(list(distinct.values()), skipped_variables)


def _through_aliases(chains: list[Chain[T]], roots: list[Root]) -> list[Chain[T]]:
    """A search enters an object once, so it would not tell that an old output is the same object as a variable."""
    by_value = {identity(root.value): root for root in roots}
    return [c._replace(root=root) for c in chains if c.steps and (root := by_value.get(identity(c.root.value)))]


def _item_text(key: object) -> str:
    text = repr(key)
    plain = isinstance(key, str) and text[0] == "'" and '"' not in key
    return f'["{text[1:-1]}"]' if plain else f"[{text}]"


def _holder(chain: Chain[Any], variables: Mapping[str, Any]) -> Holder:
    root = chain.root
    path, release, inside = root.label, root.release or f"del {root.label}", None
    attributes_of: Step | None = Step("vars", None, True, 0) if root.module else None
    in_private = False  # Taking something out of a library object's insides would wreck it.
    containers = _hidden_containers(chain, release) if root.release is not None else []
    prefix = f"import {root.module}; " if root.module and root.label not in variables else ""
    for step in chain.steps if root.release is None else ():
        if attributes_of is None and not (containers and containers[-1].model_part):
            containers.append(Container(path, step.source_name, prefix + release, step.model_part))
        if step.kind == "inside":
            inside = step.key
            break
        if step.kind == "vars":
            attributes_of = step
            continue
        settable = step.settable and (attributes_of is None or attributes_of.settable)
        is_attribute = step.kind == "attribute" or attributes_of is not None
        if is_attribute and isinstance(step.key, str) and is_name(step.key):
            path += f".{step.key}"
        else:
            path += (".__dict__" if is_attribute else "") + _item_text(step.key)
        if is_attribute and step.key != "__class__" and str(step.key).startswith("_"):
            in_private |= (attributes_of or step).of_library
        if settable and not in_private:
            # Deleting from a list would shift the other holders' indices.
            release = f"{path} = None" if type(step.key) is int else f"del {path}"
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
        chain.steps,
        root.release is not None,
        tuple(containers),
        (family.label, identity(chain.array)),
    )


def _hidden_containers(chain: Chain[Any], release: str) -> list[Container]:
    """A hidden reference is let go whole, so one container stands for all: the model if there is one."""
    steps = [step for step in chain.steps if step.model_part] or chain.steps
    return [Container(chain.root.label, step.source_name, release, step.model_part) for step in steps[:1]]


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


def still_holds(holder: Holder, namespace: Mapping[str, Any], address: int, nbytes: int) -> bool:
    """Follow a holder's path again, which costs far less than a search."""
    if holder.hidden:
        return False
    module = sys.modules.get(holder.module or "")
    value = instance_dict(module) if holder.module else namespace.get(holder.root, GONE)
    for step in holder.steps:
        if step.kind == "inside":
            return identity(value) == step.source
        value = take(value, step)
    allocation = foreign.allocation_of(value)
    return allocation is not None and address <= allocation.address < address + max(nbytes, 1)
