"""Loading a skeleton into the objects that it was made of, so that whoever holds them sees the old state."""

import collections
import copyreg
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._memory.backend import Array
from .._process import identity
from . import collector, nodes
from .adapters import modules, tensors
from .header import Header, split
from .loading import Builder, load
from .regions import place_of
from .slots import own_attributes
from .steps import new_instance

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINERS = frozenset({*_DICTS, list, set, collections.deque})


def _is_blank(make: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether this call makes an instance that has no state yet."""
    if make is vars(copyreg)["_reconstructor"]:
        return arguments[2] is None
    return (make is vars(copyreg)["__newobj__"] or make is new_instance.function) and len(arguments) == 1


def _can_refill(live: object) -> bool:
    """A table is built anew, as pandas may share its columns with other tables until one is written to."""
    return own_attributes(live) is not None and not type(live).__module__.startswith("pandas")


class Overwriting:
    """Serves the skeletons of one moment. An object that several of them share is overwritten once."""

    def __init__(self, writable_arrays: set[str]) -> None:
        self.writable_arrays = writable_arrays  # The ids of arrays that may take other values in place.
        self.done: set[str] = set()
        self._merged: dict[int, tuple[object, object]] = {}  # By the identity of a loaded container: it, and the live.
        self._used: set[int] = set()

    @collector.paused()
    def load(self, skeleton: bytes, memories: Sequence[Array], live_root: object) -> object:
        """`memories` hold the old bytes already. The result is `live_root`, if that could be overwritten."""
        header, stream = split(skeleton)
        builder = _Overwriter(header, memories, self)
        value = load(stream, builder)
        for attributes, earlier in builder.refilled:  # Only now are containers that lie on a cycle complete.
            for name in attributes.keys() & earlier.keys():
                attributes[name] = self._merge(earlier[name], attributes[name])
        self.done.update(filter(None, header.nodes))
        return self._merge(live_root, value)

    def _merge(self, live: Any, loaded: Any) -> Any:
        """Give the live container the loaded one's contents and return it, or else return what was loaded."""
        if live is loaded or type(loaded) not in _CONTAINERS:
            return loaded
        if identity(loaded) in self._merged:
            return self._merged[identity(loaded)][1]
        if type(live) is not type(loaded) or identity(live) in self._used:
            return loaded
        self._merged[identity(loaded)] = loaded, live
        self._used.add(identity(live))
        if isinstance(live, dict):
            contents: Any = [(key, self._merge(live.get(key), item)) for key, item in loaded.items()]
        elif isinstance(live, list):
            contents = [*map(self._merge, live, loaded), *loaded[len(live) :]]
        else:
            contents = loaded
        live.clear()
        (live.update if isinstance(live, dict | set) else live.extend)(contents)
        return live


class _Overwriter(Builder):
    def __init__(self, header: Header, memories: Sequence[Array], overwriting: Overwriting) -> None:
        done = overwriting.done
        super().__init__(
            header, memories, [nodes.find(node) if node and node in done else None for node in header.nodes]
        )
        self._writable_arrays = overwriting.writable_arrays
        self._to_refill: set[int] = set()
        self.refilled: list[tuple[dict[str, Any], dict[str, Any]]] = []  # Attributes, and what they were before.

    def node(self, position: int, make: Callable[..., object], arguments: tuple[object, ...]) -> object:
        node = self.header.nodes[position]
        live = nodes.find(node) if node and self.alive[position] is None and position not in self.built else None
        if node is None or live is None:
            return super().node(position, make, arguments)
        if _is_blank(make, arguments) and _can_refill(live):
            self._to_refill.add(identity(live))
        else:
            loaded = super().node(position, make, arguments)
            if not self._take_values(live, loaded, node):
                return loaded
            del self.built[position]
            self.untouched.add(identity(live))
        self.alive[position] = live
        return live

    def _take_values(self, live: Any, loaded: Any, node: str) -> bool:
        if tensors.is_tensor(live):
            return tensors.become(live, loaded)
        if node not in self._writable_arrays or type(live) is not type(loaded):
            return False
        if (live.shape, live.dtype, live.strides) != (loaded.shape, loaded.dtype, loaded.strides):
            return False
        if isinstance(live, np.ndarray) and node in self.header.small_nodes:
            live[...] = loaded
            return True
        return place_of(live) == place_of(loaded)

    def fill(self, instance: Any, contents: tuple[Any, ...]) -> None:
        attributes = own_attributes(instance)
        if identity(instance) not in self._to_refill or attributes is None:
            super().fill(instance, contents)
            return
        earlier = dict(attributes)
        if modules.is_parametrized(type(instance)):  # Loading derives such a class anew.
            instance.__class__ = type(instance).__base__
        attributes.clear()
        if isinstance(instance, dict | list):
            (dict if isinstance(instance, dict) else list).clear(instance)  # type: ignore[arg-type]
        try:
            super().fill(instance, contents)
        except BaseException:
            attributes.update(earlier)
            raise
        attributes = vars(instance)
        if modules.is_module(instance) or modules.is_optimizer(instance):
            attributes.update(modules.attached_code(instance, earlier))
        self.refilled.append((attributes, earlier))
