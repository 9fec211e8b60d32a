"""Letting go of the ordinary arrays that only old outputs and the last traceback hold."""

from collections.abc import Callable, Collection
from typing import Any

from .._memory import foreign
from .._memory.backend import Array
from .._memory.foreign import Allocation
from .._process import identity
from .._units import MiB, format_list, plural, with_article
from .._values.holders.search import Chain, Search, module_roots, near_modules, variable_roots
from .plugins import TRACEBACK, Plugins
from .reports.accounting import Accountant

Chains = list[Chain[Allocation]]

_SMALLEST_OUTPUT = MiB  # One is released only if its arrays come to this much.


def _is_in_model(chain: Chain[Any]) -> bool:
    return any(link.model_part for link in chain.links)


class OldOutputs:
    """Each method says what it has released, if anything."""

    def __init__(self, plugins: Plugins, accountant: Accountant) -> None:
        self._plugins = plugins
        self._accountant = accountant

    def release_large(self, device: int) -> str | None:
        return self._release(self._on([device]), _large)

    def release_traceback(self, devices: Collection[int]) -> str | None:
        return self._release(self._on(devices), lambda chains: _large([c for c in chains if c.root.label == TRACEBACK]))

    def release_models(self) -> str | None:
        """Of any size and on any device, as `why` names `trim` for them all."""
        return self._release(foreign.allocation_of, lambda chains: list(filter(_is_in_model, chains)))

    def _on(self, devices: Collection[int]) -> Callable[[Array], Allocation | None]:
        ordinary = self._accountant.ordinary_arrays()

        def allocation_of(array: Array) -> Allocation | None:
            sighting = ordinary.match(array)
            return sighting.allocation if sighting and sighting.device in devices else None

        return allocation_of

    def _release(
        self, allocation_of: Callable[[Array], Allocation | None], choose: Callable[[Chains], Chains]
    ) -> str | None:
        plugins = self._plugins
        chains = choose(Search(plugins).chains(plugins.hidden_roots(), allocation_of))
        if not chains:
            return None
        variables = plugins.variables()
        visible = variable_roots(variables) + module_roots(variables, near_modules(plugins))
        in_use = set(map(foreign.allocation_of, Search(plugins).arrays(visible)))
        chains = choose([chain for chain in chains if chain.found not in in_use])
        wanted = {chain.found for chain in chains}
        if not wanted or not plugins.frontend.release_hidden(lambda array: allocation_of(array) in wanted):
            return None
        return f"let go of {_in_words(chains)} that only old outputs or tracebacks held"


def _in_words(chains: Chains) -> str:
    models: dict[int, str] = {}
    for chain in filter(_is_in_model, chains):
        link = next(link for link in chain.links if link.model_part)
        models[link.source] = with_article(link.source_name)
    loose = {chain.found for chain in chains} - {chain.found for chain in chains if _is_in_model(chain)}
    return format_list([*models.values(), *([plural(len(loose), "array")] if loose else [])], 3)


def _large(chains: Chains) -> Chains:
    """Sizes are summed for each output, as a model may be large though all its tensors are small."""
    by_output: dict[int, Chains] = {}
    for chain in chains:
        by_output.setdefault(identity(chain.root.value), []).append(chain)
    return [chain for group in by_output.values() if _is_large(group) for chain in group]


def _is_large(chains: Chains) -> bool:
    nbytes = sum(allocation.nbytes for allocation in {chain.found for chain in chains})
    return nbytes >= _SMALLEST_OUTPUT or any(foreign.has_graph(chain.array) for chain in chains)
