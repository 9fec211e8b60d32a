"""The memory outside the workspace that variables hold, and what it is to them: parameters, gradients and so on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from ..._memory import foreign
from ..._memory.backend import Array, Backend, Block
from ..._memory.foreign import AdoptedMemory
from ..._memory.ranges import Ranges
from ..._process import identity
from ..._units import MiB
from ..._values.adapters import tensors
from ..._values.holders.holder import Holder, find_holders
from ..._values.holders.search import SearchScope
from ..plugins import TRACEBACK
from .snapshot import VariableInfo

T = TypeVar("T")

ADOPTED = "adopted array"
# Memory that has several roles counts for the first of them. None is an array's or tensor's that is just itself.
_ROLES = ("parameters", "gradients", "optimizer state", "buffers", None, "autograd graph")
_SMALLEST_NUMPY_ARRAY = MiB // 16  # Libraries are full of small ones.


class Sighting(NamedTuple):
    """An ordinary array: one that lives where the workspace's arrays do, but is not one of them."""

    allocation: foreign.Allocation
    device: int
    family: str


class OrdinaryArrays:
    """Recognises ordinary arrays."""

    def __init__(self, backend: Backend, blocks: list[Block], adopted: AdoptedMemory) -> None:
        self._backend = backend
        self._adopted = adopted
        self._families: dict[int, tuple[type, foreign.Family | None]] = {}
        self._workspace = Ranges((block.address, block.size, True) for block in blocks)

    def match(self, value: object) -> Sighting | None:
        kind = type(value)
        if identity(kind) not in self._families:
            self._families[identity(kind)] = kind, foreign.family_of(kind)
        family = self._families[identity(kind)][1]
        allocation = family and family.allocation(value)
        if family is None or allocation is None or not allocation.nbytes:
            return None
        if (allocation.device is None) != (self._backend.name == "host") or self._workspace.at(allocation.address):
            return None
        return Sighting(
            allocation, allocation.device or 0, ADOPTED if allocation.address in self._adopted else family.label
        )


def counted_once(sightings: Iterable[tuple[T, Sighting]]) -> Iterator[tuple[Sighting, list[T]]]:
    """Group the users whose memory overlaps under the widest allocation among them."""
    widest: Sighting | None = None
    users: list[T] = []
    for user, sighting in sorted(sightings, key=lambda s: (s[1].allocation.address, -s[1].allocation.nbytes)):
        if widest is None or sighting.allocation.address >= widest.allocation.address + widest.allocation.nbytes:
            if widest is not None:
                yield widest, users
            widest, users = sighting, []
        users.append(user)
    if widest is not None:
        yield widest, users


class _Use(NamedTuple):
    holder: Holder
    role: str | None


def _role_of(array: Array, holder: Holder) -> str | None:
    if not tensors.is_tensor(array):
        return None
    if tensors.is_parameter(array):
        return "parameters"
    if holder.model is not None and holder.model.model_part == "optimizer":
        return "optimizer state"
    return "buffers" if any(link.key == "_buffers" for link in holder.links[-2:]) else None


def _uses(found: list[tuple[Array, Holder]], ordinary: OrdinaryArrays) -> Iterator[tuple[_Use, Sighting]]:
    """A search sees neither a tensor's gradient nor its autograd graph, so each tensor is asked for them."""
    graph_nodes: set[object] = set()
    for array, holder in found:
        parts = [(array, _role_of(array, holder))]
        if foreign.has_graph(array):
            parts += [(saved, "autograd graph") for saved in foreign.tensors_in_graph(array, graph_nodes)]
        elif tensors.is_tensor(array):
            parts.append((foreign.gradient_of(array), "gradients"))
        yield from ((_Use(holder, role), sighting) for part, role in parts if (sighting := ordinary.match(part)))


def _release(uses: list[_Use], role: str | None, line_for_hidden: str | None) -> str:
    holders = [use.holder for use in uses if not use.holder.hidden]
    if not holders:
        return line_for_hidden if line_for_hidden and uses[0].holder.model else uses[0].holder.release
    if role == "gradients":
        first = next((use.holder for use in uses if use.role == role and not use.holder.hidden), None)
        if first is not None:
            return f"{first.model.path}.zero_grad()" if first.model else f"{first.path}.grad = None"
    return f"del {', '.join(dict.fromkeys(holder.root for holder in holders))}"


def by_variable(
    scope: SearchScope, ordinary: OrdinaryArrays, line_for_old_models: str | None
) -> tuple[list[VariableInfo], set[int]]:
    """The ordinary memory that variables reach in any way, summed for each variable and role; and its addresses."""

    def is_of_interest(array: Array) -> tuple[Array] | None:
        if tensors.is_tensor(array):  # One in the workspace may have an ordinary gradient.
            return (array,)
        sighting = ordinary.match(array)
        smallest = _SMALLEST_NUMPY_ARRAY if sighting and sighting.family == "NumPy array" else 1
        return (array,) if sighting and sighting.allocation.nbytes >= smallest else None

    found = find_holders(scope, is_of_interest, modules=(), hidden=True).holders
    sightings = list(_uses([(array, holder) for (array,), holder in found], ordinary))
    totals: dict[tuple[str, str, int, str | None], tuple[int, str]] = {}
    for sighting, uses in counted_once(sightings):
        visible = [use for use in uses if not use.holder.hidden] or uses
        role = min((use.role for use in visible), key=_ROLES.index)
        owners = [use.holder for use in visible if use.role == role]
        # An optimizer refers to its model's parameters, but they are the model's.
        owners = [owner for owner in owners if owner.model and owner.model.model_part == "module"] or owners
        name = ", ".join(dict.fromkeys(owner.root for owner in owners))
        key = name, sighting.family, sighting.device, None if name == TRACEBACK else role  # It goes as a whole.
        nbytes, release = totals.get(key) or (0, _release(uses, role, line_for_old_models))
        totals[key] = nbytes + sighting.allocation.nbytes, release
    listed = [
        VariableInfo(name, family, None, None, nbytes, device, role, release)
        for (name, family, device, role), (nbytes, release) in totals.items()
    ]
    return listed, {sighting.allocation.address for _, sighting in sightings}
