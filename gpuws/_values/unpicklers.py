"""Unpicklers that find gpuws's steps, and that put live containers in the place of the ones that they would build."""

import collections
import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, ClassVar

from .._process import identity
from . import code, containers
from .slots import Slot, own_attributes, slots_of

Resolve = Callable[[str], Any]


def _find_class(resolve: Resolve, module: str, name: str) -> Any:
    return resolve if (module, name) == ("pkgutil", "resolve_name") else code.resolve(module, name)


class Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], resolve: Resolve) -> None:
        super().__init__(stream)
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(self._resolve, module, name)


class Refills:
    """Empties live objects so that a load can fill them, and gives them back what they had if the load fails."""

    def __init__(self) -> None:
        self._earlier: list[tuple[Any, Any, dict[str, Any]]] = []

    def empty(self, live: Any) -> dict[str, Any]:
        """Return the attributes that it had."""
        items = copy.copy(live) if containers.is_built_in(live) else list(slots_of(live))
        attributes = dict(own_attributes(live) or {})
        self._earlier.append((live, items, attributes))
        _clear(live)
        return attributes

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for live, items, attributes in self._earlier:
                _clear(live)
                _put_back(live, items, attributes)
            raise
        finally:
            self._earlier.clear()


def _clear(live: Any) -> None:
    if attributes := own_attributes(live):
        attributes.clear()
    if containers.is_built_in(live):
        live.clear()
        return
    for base in (collections.OrderedDict, dict, list):
        if issubclass(type(live), base):
            base.clear(live)
    for member, _ in list(slots_of(live)):
        member.__delete__(live)


def _put_back(live: Any, items: Any, attributes: dict[str, Any]) -> None:
    if attributes:
        vars(live).update(attributes)
    if containers.is_built_in(live):
        (live.update if isinstance(live, dict | set) else live.extend)(items)
        return
    for key, value in items:
        if type(key) is int and isinstance(live, list):
            list.append(live, value)
        elif isinstance(live, collections.OrderedDict):
            collections.OrderedDict.__setitem__(live, key, value)
        else:
            Slot(live, key).put(value)


def _unless_shared(opcode: bytes, operands: int | None) -> Callable[[Any], None]:
    """An instruction that fills an object. None stands for all the operands since the last mark."""
    run = pickle._Unpickler.dispatch[opcode[0]]

    def fill(self: Any) -> None:
        target = self.metastack[-1][-1] if operands is None else self.stack[-1 - operands]
        if identity(target) not in self.untouched:
            run(self)
        elif operands is None:
            self.pop_mark()
        else:
            del self.stack[-operands:]

    return fill


class SubstitutingUnpickler(pickle._Unpickler):
    """Pickle notes each container in its memo as soon as it has made it, which is the moment to swap it.

    Only the unpickler that is written in Python lets one step in there. It is ten times slower, so it is used only if
    some container is alive. `shared` ones are used as they are, and those `to_refill` get the stored contents.
    """

    stack: list[Any]
    memo: dict[int, Any]

    def __init__(
        self,
        stream: IO[bytes],
        resolve: Resolve,
        shared: Mapping[int, Any],
        to_refill: Mapping[int, Any],
        refills: Refills,
    ) -> None:
        super().__init__(stream)
        self._resolve, self._shared, self._to_refill, self._refills = resolve, shared, to_refill, refills
        self.untouched = set(map(identity, shared.values()))

    def find_class(self, module: str, name: str) -> Any:
        return _find_class(self._resolve, module, name)

    def _memoize(self) -> None:
        place, made = len(self.memo), self.stack[-1]
        if place in self._shared:
            made = self._shared[place]
        elif place in self._to_refill and type(live := self._to_refill[place]) is type(made):
            self._refills.empty(live)
            if type(live) is bytearray:  # It is made with its contents.
                live += made
            made = live
        self.memo[place] = self.stack[-1] = made

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **pickle._Unpickler.dispatch,
        pickle.MEMOIZE[0]: _memoize,
        pickle.APPEND[0]: _unless_shared(pickle.APPEND, 1),
        pickle.BUILD[0]: _unless_shared(pickle.BUILD, 1),
        pickle.SETITEM[0]: _unless_shared(pickle.SETITEM, 2),
        pickle.APPENDS[0]: _unless_shared(pickle.APPENDS, None),
        pickle.SETITEMS[0]: _unless_shared(pickle.SETITEMS, None),
        pickle.ADDITEMS[0]: _unless_shared(pickle.ADDITEMS, None),
    }
