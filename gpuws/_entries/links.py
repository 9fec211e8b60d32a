"""How an object stands to an input whose memory it shares, as an optimizer does to its model.

Such an input cannot be compared by its contents, which training changes. What matters is that it still has the same
parameter objects, with the same `requires_grad`, and that the rest of it is unchanged. If the object contains the
input itself, it sees every change to that rest, so it is enough that the input is the same object.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NamedTuple

import xxhash

from .._memory import foreign
from .._memory.backend import Array
from .._memory.ranges import Ranges
from .._process import identity
from .._values import object_ids
from .._values.adapters import modules, tensors
from .._values.digest import Digester, sum_of
from .._values.regions import place_of
from .entry import Member

Parameters = list[tuple[str, bool]]  # The lasting id and `requires_grad` of each.


class Link(NamedTuple):
    node: str  # A digest of which object it is, and of its parameters. Empty if it has no lasting id.
    parts: str  # A digest of its parameters, optimizers and arrays.
    settings: str  # A digest of all else, such as the learning rates in a list of parameter groups.
    parameters: Parameters
    identities: set[int]  # Of its parameters and optimizers.
    lies_in_members: bool
    has_modules: bool
    has_shared_parts: bool  # Lists, dicts or instances of it were left out, as the object has them too.

    def as_text(self, is_contained: bool = False, settings_before: str = "") -> str:
        """An optimizer writes its defaults into the groups that it is given, so they may be met in either state."""
        return self.node if is_contained and self.node else f"{self.parts} {self.settings} {settings_before}"

    def has_parts_of(self, text: str) -> bool:
        return text.split()[0] in (self.node, self.parts)

    def has_settings_of(self, text: str) -> bool:
        return text == self.node or self.settings in text.split()


def _goes_by_identity(kind: type) -> bool:
    return modules.is_module_type(kind) or tensors.is_parameter_type(kind) or modules.is_optimizer_type(kind)


def _trained_parts(roots: Iterable[Any]) -> Iterator[Any]:
    """The parameters and optimizers in these, each once, found without calling a method of the user's."""
    parts, seen = list(roots), set()
    for part in parts:  # The list grows as the loop runs.
        if part is None or identity(part) in seen:
            continue
        seen.add(identity(part))
        if modules.is_module(part):
            parts += [*vars(part).get("_parameters", {}).values(), *vars(part).get("_modules", {}).values()]
            continue
        if modules.is_optimizer(part):
            parts += [tensor for group in vars(part).get("param_groups", ()) for tensor in group["params"]]
        yield part


def link_to(
    value: object, members: list[Member], checksum: Callable[[Array], int], shared_parts: Set[int] = frozenset()
) -> Link | None:
    """Describe `value` as an input of the object that has these `members`. None if it cannot be taken apart.

    What is in the parts with these identities is left out.
    """
    try:
        summary = Digester(_goes_by_identity, passes_over=shared_parts).summarise([value])
    except Exception:
        return None
    resident = (member for member in members if member.buffer and not member.buffer.is_copy)
    places = Ranges((m.span.address, m.span.nbytes, m.span) for m in resident)
    shared: list[object] = []

    def place_or_checksum(array: Array) -> int:
        address = place_of(array)[0]
        if (span := places.at(address)) is None:
            return checksum(array)
        shared.append((span.block.id, address - span.block.address))
        return 0

    leaves, sums = [], []
    for array, elements in summary.arrays:
        if tensors.is_tensor(array) and tensors.wants_gradient(array):
            leaves.append(array)
        else:
            sums.append(sum_of(elements, place_or_checksum))
    trained = list(_trained_parts([*summary.set_aside, *leaves]))
    parameters = [(object_ids.id_of(part), bool(part.requires_grad)) for part in trained if tensors.is_tensor(part)]
    optimizers = [object_ids.id_of(part) for part in trained if not tensors.is_tensor(part)]
    node = object_ids.known_id(value)
    return Link(
        _digest(node, sorted(parameters)) if node else "",
        _digest(sorted(parameters), optimizers, sums, shared),
        _digest(summary.structure.digest(), summary.values.digest(), summary.names.digest()),
        parameters,
        set(map(identity, trained)),
        bool(shared),
        any(map(modules.is_module, summary.set_aside)),
        summary.has_passed_over,
    )


def viewed_weights(value: object, members: list[Member]) -> str | None:
    """A digest of where in `members` a module's tensors lie, as they do in its state dict. None if none does."""
    resident = ((number, m) for number, m in enumerate(members, 1) if m.buffer and not m.buffer.is_copy)
    numbers = Ranges((m.span.address + m.start, m.layout.nbytes, number) for number, m in resident)
    places = []
    for part in _modules_in(value):
        for name, tensor in (*vars(part).get("_parameters", {}).items(), *vars(part).get("_buffers", {}).items()):
            allocation = foreign.allocation_of(tensor)
            places.append((name, numbers.at(allocation.address) if allocation else None))
    return _digest(places) if any(number for _, number in places) else None


def _modules_in(root: object) -> list[Any]:
    found, seen = [root] if modules.is_module(root) else [], {identity(root)}
    for module in found:  # The list grows as the loop runs.
        for child in vars(module).get("_modules", {}).values():
            if child is not None and identity(child) not in seen:
                seen.add(identity(child))
                found.append(child)
    return found


def _digest(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def outline_of(value: object) -> Link | None:
    """Like `link_to`, but it reads no array."""
    return link_to(value, [], lambda array: 0)


def digest_of(parameters: Parameters) -> str:
    """Of which parameters these are, whatever their flags."""
    return _digest(sorted(node for node, _ in parameters))
