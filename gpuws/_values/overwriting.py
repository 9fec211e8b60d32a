"""Loading a skeleton into the objects that it was made of, so that whoever holds them sees the old state.

An object is written to only if it has the id that the skeleton gives it. Whatever has since taken its place in the
value is left as it is, and is merely no longer part of the value.
"""

import contextlib
import copyreg
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from .._memory.backend import Array
from .._process import gc_disabled, identity
from . import object_ids
from .adapters import arrays, modules, tables, tensors
from .generators.kinds import is_generator_type
from .header import Header, split
from .loading import Builder, Loaded, load, unpickle
from .pickling import new_instance, own_attributes
from .reducer import Reducer
from .regions import place_of


def _is_blank(make: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether this call makes an instance that has no state yet."""
    if make is vars(copyreg)["_reconstructor"]:
        return arguments[2] is None
    return (make is vars(copyreg)["__newobj__"] or make is new_instance.function) and len(arguments) == 1


def _can_refill(live: object, kind: type) -> bool:
    """A table is built anew, as pandas may share its columns with other tables until one is written to."""
    has_fields = own_attributes(live) is not None or object_ids.can_refill(type(live))
    return has_fields and not tables.is_pandas_type(kind)


def rehearse(skeleton: bytes, memories: Sequence[Array]) -> None:
    """Load a skeleton into new objects, and drop them. So one that cannot be loaded fails before anything is written.

    A live object with a finalizer stands in for its copy, whose end might take away what the two share.
    """
    header, stream = split(skeleton)
    live = (object_ids.find(node) if node else None for node in header.nodes)
    alive = [each if type(getattr(type(each), "__del__", None)) is FunctionType else None for each in live]
    unpickle(stream, Builder(header.without_ids(), memories, alive))


class Overwriting:
    """Serves the skeletons of one moment. An object that several of them share is overwritten once."""

    def __init__(self, writable_arrays: set[str], live_containers: dict[int, Any]) -> None:
        self.writable_arrays = writable_arrays  # The ids of arrays that may take other values in place.
        self.live_containers = live_containers  # By id, those that the values have now.
        self.done: set[str | int] = set()  # The ids of the objects that have their old state.

    @gc_disabled()
    def load(self, skeleton: bytes, memories: Sequence[Array]) -> Loaded:
        """`memories` hold the old bytes already."""
        header, stream = split(skeleton)
        overwriter = _Overwriter(header, memories, self)
        loaded = load(stream, overwriter)
        overwriter.empty_the_rest()
        self.done |= header.ids()
        return loaded


class _Overwriter(Builder):
    def __init__(self, header: Header, memories: Sequence[Array], overwriting: Overwriting) -> None:
        done, live = overwriting.done, overwriting.live_containers
        super().__init__(
            header, memories, [object_ids.find(node) if node and node in done else None for node in header.nodes]
        )
        finished = object_ids.find_containers(done.intersection(self.container_ids.values()))  # type: ignore[arg-type]
        for place, key in self.container_ids.items():
            if key in finished:
                self.shared[place] = finished[key]
            elif key in live and (object_ids.can_refill(kind := type(live[key])) or is_generator_type(kind)):
                self.to_refill[place] = live[key]
        self._writable_arrays = overwriting.writable_arrays
        self._blank: dict[int, type] = {}  # The live nodes that are to be emptied and filled, with their old classes.
        self._tensors: set[int] = set()  # The live ones that were put back. They keep the hooks that they have.
        self._reducer = Reducer()

    def _to_overwrite(self, position: int) -> object:
        node = self.header.nodes[position]
        return object_ids.find(node) if node and self.alive[position] is None and position not in self.built else None

    def _tensor(self, position: int, region: int, form: tuple[Any, ...]) -> object:
        """Most have had their old bytes copied under them, and need no twin to take after."""
        _, _, requires_grad, *geometry = form
        live = self._to_overwrite(position)
        if tensors.is_tensor(live) and tensors.lies_on(live, self._region(region), geometry):
            tensors.reset(live, requires_grad)
            self._tensors.add(identity(live))
            self.alive[position] = live
        return super()._tensor(position, region, form)

    def node(self, position: int, make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
        node, live = self.header.nodes[position], self._to_overwrite(position)
        if node is None or live is None:
            return super().node(position, make, arguments)
        if _is_blank(make, arguments) and _can_refill(live, arguments[0]):
            self._blank[identity(live)] = arguments[0]
        elif not is_generator_type(type(live)):  # That takes its old state as it is, for whoever is drawing from it.
            loaded = super().node(position, make, arguments)
            if not self._take_values(live, loaded, node):
                return loaded
            del self.built[position]
            self._tensors.update([identity(live)] if tensors.is_tensor(live) else [])
        self.alive[position] = live
        return live

    def _take_values(self, live: Any, loaded: Any, node: str) -> bool:
        if tensors.is_tensor(live):
            return tensors.become(live, loaded)
        if node not in self._writable_arrays or type(live) is not type(loaded):
            return False
        if (live.shape, live.dtype, live.strides) != (loaded.shape, loaded.dtype, loaded.strides):
            return False
        if place_of(live) != place_of(loaded):  # It is small, or it has gaps whose bytes are not its own.
            if isinstance(live, np.ndarray) != isinstance(loaded, np.ndarray):
                return False
            arrays.plain(live)[...] = arrays.plain(loaded)
        return True

    def empty_the_rest(self) -> None:
        """An object that had no attributes has no state in the skeleton, so nothing has filled it."""
        for instance in self.alive:
            if identity(instance) in self._blank:
                self.fill(instance, (None, None, None, None))

    def fill(self, instance: Any, contents: tuple[Any, ...]) -> None:
        if identity(instance) in self._tensors:
            attributes, _, *gradient_dtype = contents[0]
            tensors.set_state(instance, (attributes, [], *gradient_dtype))
            return
        if identity(instance) not in self._blank:
            super().fill(instance, contents)
            return
        if type(instance) is not (
            kind := self._blank.pop(identity(instance))
        ):  # It was lazy, or has been parametrized.
            with contextlib.suppress(TypeError):  # The class was defined again, with other slots.
                object.__setattr__(instance, "__class__", kind)
        earlier = self.refills.empty(instance)
        super().fill(instance, contents)
        if (attributes := own_attributes(instance)) is None:
            return
        if modules.is_module(instance) or modules.is_optimizer(instance):
            modules.keep_attached_code(instance, earlier, self._reducer)
        if modules.has_own_getstate(type(instance)):  # What that leaves out, such as an open file, stays.
            left_out = (name for name in earlier if attributes.get(name) is None)
            attributes.update({name: earlier[name] for name in left_out if not self._reducer.can_store(earlier[name])})
