"""The one rule by which every traversal gets from an object to its parts, and a walk that names the paths to them."""

import collections
import enum
import functools
import importlib
import io
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from .. import _origins as origins
from .._library_internals import why_unstorable
from .._process import identity
from . import code
from .adapters import arrays, figures, jax_arrays, modules, tables, tensors, tokenizers
from .pickling import PROTOCOL, Rebuilder, Reduction, Traversal, be_own_attributes, by_name, in_full, new_instance
from .regions import Region

Reduce = Callable[[Any, Traversal], Reduction]

# A node is shared between skeletons by its id. A part is too, but it has an id only while a table of
# containers holds it. A constant belongs to no value in particular.
Nature = Literal["node", "part", "constant"]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_ADAPTERS: tuple[tuple[str, str, Reduce, Nature], ...] = (
    ("numpy", "ndarray", arrays.reduce_numpy, "node"),
    ("cupy", "ndarray", arrays.reduce_cupy, "node"),
    ("torch", "Tensor", tensors.reduce_tensor, "node"),
    ("torch", "UntypedStorage", tensors.reduce_storage, "constant"),
    ("torch", "TypedStorage", tensors.reduce_typed_storage, "constant"),
    ("torch.nn", "Module", modules.reduce_module, "node"),
    ("torch.optim", "Optimizer", modules.reduce_optimizer, "node"),
    ("torch.amp", "GradScaler", modules.reduce_scaler, "node"),
    ("torch.utils.hooks", "RemovableHandle", modules.reduce_handle, "node"),
    ("jax._src.array", "ArrayImpl", jax_arrays.reduce_array, "node"),
    ("jax._src.prng", "PRNGKeyArray", jax_arrays.reduce_key, "node"),
    ("jax._src.random.prng", "PRNGKeyArray", jax_arrays.reduce_key, "node"),
    ("pyarrow", "Buffer", tables.reduce_buffer, "constant"),
    ("pandas.arrays", "ArrowExtensionArray", tables.reduce_pandas_column, "node"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", tokenizers.reduce_wrapper, "node"),
    ("matplotlib.figure", "Figure", figures.reduce_figure, "node"),
    ("tokenizers", "Tokenizer", tokenizers.reduce_tokenizer, "node"),
)
_GLOBAL_GENERATORS = {  # The name of each, by the module and the name of its class.
    ("random", "Random"): "_inst",
    ("numpy.random.mtrand", "RandomState"): "_rand",
    ("torch._C", "Generator"): "default_generator",
}
_KNOWN_PICKLING = ("torch.nn.modules.", "torch.optim")
_CONTAINERS: tuple[type, ...] = (
    dict,
    list,
    set,
    bytearray,
    collections.OrderedDict,
    collections.defaultdict,
    collections.deque,
)


class Rule(NamedTuple):
    reduce: Reduce
    nature: Nature
    needs_trial: bool = False  # Its class has a say in how it is pickled or made, and gpuws does not know that class.

    @property
    def is_copied(self) -> bool:
        """Whether a trial makes a copy of such an object, rather than sharing it."""
        return self.nature != "constant" and self.reduce in _BY_STATE


def _reduce_by_protocol(value: Any, traversal: Traversal) -> Reduction:
    kind: Any = type(value)
    if issubclass(kind, dict) and kind.__dictoffset__ and object.__getattribute__(value, "__dict__") is value:
        return new_instance, (kind,), (), None, iter(dict.items(value)), be_own_attributes  # Pickle would part the two.
    reduction: Reduction = kind.__reduce_ex__(value, PROTOCOL)
    if isinstance(reduction, str) and getattr(value, "__module__", None) == "__main__":
        code.resolve("__main__", reduction)
        return by_name(f"__main__:{reduction}")  # Pickle would refuse it once its cell has run again.
    return reduction


def _reduce_generator(generator: Any, traversal: Traversal) -> Reduction:
    """What holds a library's global generator, as SciPy's distributions do, must go on drawing from that one."""
    module = type(generator).__module__
    name = _GLOBAL_GENERATORS[module, type(generator).__name__]
    return name if generator is vars(sys.modules[module]).get(name) else _reduce_by_protocol(generator, traversal)


def _reduce_stream(stream: Any, traversal: Traversal) -> Reduction:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name):
            return by_name(f"sys:{name}")
    raise TypeError("it is an open file")


def _refuse(problem: str, value: object, traversal: Traversal) -> Reduction:
    raise TypeError(problem)


def _reduce_imported(module: ModuleType, traversal: Traversal) -> Reduction:
    if sys.modules.get(module.__name__) is not module:
        raise TypeError(f"the module {module.__name__} cannot be imported")
    return by_name(f"{module.__name__}:")


_BY_STATE = (_reduce_by_protocol, _reduce_generator, modules.reduce_module, modules.reduce_optimizer)
_BUILT_IN_RULES: dict[type, Rule] = {
    FunctionType: Rule(code.reduce_function, "constant"),
    CodeType: Rule(code.reduce_code, "constant"),
    CellType: Rule(code.reduce_cell, "part"),
    BuiltinFunctionType: Rule(_reduce_by_protocol, "constant"),
    Rebuilder: Rule(_reduce_by_protocol, "constant"),
    memoryview: Rule(_reduce_by_protocol, "part"),  # It is refused. Cloudpickle would turn it into bytes.
    **dict.fromkeys(_CONTAINERS, Rule(_reduce_by_protocol, "part")),
}


def _has_own_pickling(kind: type) -> bool:
    methods = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__new__")
    bases = (base for base in kind.__mro__[:-1] if not str(base.__module__).startswith(_KNOWN_PICKLING))
    return any(name in vars(base) for base in bases for name in methods)


def _rule_for(kind: type) -> Rule:
    if kind in _BUILT_IN_RULES:
        return _BUILT_IN_RULES[kind]
    if issubclass(kind, type):
        return Rule(code.reduce_class, "constant")
    if issubclass(kind, ModuleType):
        return Rule(_reduce_imported, "constant")
    if issubclass(kind, origins.library_class("cupy.random", "RandomState")):
        return Rule(
            functools.partial(_refuse, "its state lies inside cuRAND, and only its address would be kept"), "part"
        )
    if problem := why_unstorable(kind):
        return Rule(functools.partial(_refuse, problem), "part")
    for module, name, reduce, nature in _ADAPTERS:
        if issubclass(kind, origins.library_class(module, name)):
            nature = nature if kind.__weakrefoffset__ or nature != "node" else "part"
            return Rule(reduce, nature, reduce in _BY_STATE and _has_own_pickling(kind))
    if issubclass(kind, io.TextIOBase | io.BufferedIOBase | io.RawIOBase) and not issubclass(
        kind, io.StringIO | io.BytesIO
    ):
        return Rule(_reduce_stream, "constant")
    if registered := importlib.import_module("cloudpickle").Pickler.dispatch_table.get(kind):
        is_constant = origins.is_library_module(kind.__module__)
        return Rule(lambda value, traversal: registered(value), "constant" if is_constant else "part")
    # A library's type that is hashed by its contents, such as a dtype or a time zone, is as good as immutable.
    is_hashed_by_contents = kind.__hash__ not in (object.__hash__, None)
    is_constant = is_hashed_by_contents and origins.is_library_module(kind.__module__)
    if is_constant or issubclass(kind, enum.Enum | Region | logging.Logger):
        return Rule(_reduce_by_protocol, "constant")
    reduce = _reduce_generator if (kind.__module__, kind.__name__) in _GLOBAL_GENERATORS else _reduce_by_protocol
    return Rule(reduce, "node" if kind.__weakrefoffset__ else "part", _has_own_pickling(kind))


class Rules(dict[type, Rule]):
    def __missing__(self, kind: type) -> Rule:
        rule = self[kind] = _rule_for(kind)
        return rule


class Reducer:
    """Serves one traversal, since classes may be edited and libraries imported between two."""

    def __init__(self, probes_models: bool = False) -> None:
        self.rules = Rules()
        self._probes_models = probes_models  # Whether `can_store` looks into the models that a part refers to.
        self.left_out: list[tuple[object, str]] = []
        self._probe: _Probe | None = None
        self._verdicts: dict[int, tuple[object, bool]] = {}

    def reduce(self, value: object) -> Reduction:
        return self.rules[type(value)].reduce(value, self)

    def leave_out(self, owner: object, attribute: str) -> None:
        self.left_out.append((owner, attribute))

    def can_store(self, part: object) -> bool:
        if identity(part) not in self._verdicts:
            # One pickler serves all, so that what many hooks share is pickled once.
            self._probe = self._probe or _Probe(self._probes_models)
            try:
                self._probe.dump(part)
            except Exception:
                self._probe = None  # It now takes the objects at fault for done.
            self._verdicts[identity(part)] = (part, self._probe is not None)
        return self._verdicts[identity(part)][1]


def stays_in_place(value: object) -> bool:
    """Whether this is an object that others rely on by identity, and whose memory moves without rebuilding it."""
    return modules.is_module(value) or modules.is_optimizer(value)


class _Probe(pickle.Pickler):
    """Pickles a part only to see whether it can. A hook is tried without the model that it refers to."""

    def __init__(self, enters_models: bool) -> None:
        super().__init__(io.BytesIO(), PROTOCOL)
        self._reducer, self._enters_models = Reducer(), enters_models

    def reducer_override(self, value: object) -> Any:
        if (stays_in_place(value) and not self._enters_models) or tensors.is_tensor(value) or isinstance(value, Region):
            return tuple, ()
        return self._reducer.reduce(value)


_LONGEST_PATH = 24
_OPAQUE = (Region, bytearray, pickle.PickleBuffer)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # Their keys are attributes to the user.


class Visit:
    """One object, and the shortest way to it."""

    __slots__ = ("error", "has_attribute_keys", "key", "parent", "value")

    def __init__(self, value: Any, parent: "Visit | None", key: str, has_attribute_keys: bool = False) -> None:
        self.value, self.parent, self.key, self.has_attribute_keys = value, parent, key, has_attribute_keys
        self.error: str | None = None  # Why it cannot be reduced.

    def path(self, label: str) -> str:
        keys = []
        visit: Visit | None = self
        while visit is not None:
            keys += [visit.key] if visit.key else []
            visit = visit.parent
        if len(keys) > _LONGEST_PATH:
            keys[_LONGEST_PATH // 2 : -_LONGEST_PATH // 2] = ["..."]
        return label + "".join(reversed(keys))


def _entries(visit: Visit, pairs: Any) -> Iterator[Visit]:
    for position, (key, value) in enumerate(pairs):
        if type(key) not in SCALARS:  # As in an optimizer's state, whose keys are the parameters.
            yield Visit(key, visit, f".keys()[{position}]")
            yield Visit(value, visit, f"[{position}]", has_attribute_keys=type(value) is dict)
        elif type(value) in SCALARS:
            continue
        elif visit.has_attribute_keys and type(key) is str:
            is_table = key in _MODULE_TABLES
            yield Visit(value, visit, "" if is_table else f".{key}", has_attribute_keys=is_table)
        else:
            yield Visit(value, visit, f"[{key!r:.60}]")


def _items(visit: Visit, items: Any) -> Iterator[Visit]:
    for position, item in enumerate(items):
        if type(item) not in SCALARS:
            # The tuples in a reduction are packaging that the user never sees.
            is_packaging = visit.has_attribute_keys and type(visit.value) is tuple
            yield Visit(
                item, visit, "" if is_packaging else f"[{position}]", is_packaging and type(item) in (tuple, dict)
            )


def _children(visit: Visit, reducer: Reducer) -> Iterator[Visit]:
    value = visit.value
    if type(value) is dict:
        yield from _entries(visit, value.items())
    elif type(value) in (list, tuple, set, frozenset):
        yield from _items(visit, value)
    elif (region := tensors.only_part(value)) is not None:  # A model is mostly these, and reducing one is slow.
        yield Visit(region, visit, "")
    elif type(value) not in SCALARS and not issubclass(type(value), _OPAQUE):
        reduction = reducer.reduce(value)
        if not isinstance(reduction, str):
            _, arguments, state, items, pairs, _ = in_full(reduction)
            yield Visit((arguments, state), visit, "", has_attribute_keys=True)
            yield from _items(visit, items or ())
            yield from _entries(visit, pairs or ())


def walk(root: object) -> Iterator[tuple[Visit, list[Visit]]]:
    """Each object with its children, nearest first. The caller may empty the list to go no deeper there."""
    reducer = Reducer()
    seen = {identity(root): root}  # It keeps what reducing makes alive, so that no identity is used twice.
    queue = collections.deque([Visit(root, None, "")])
    while queue:
        visit = queue.popleft()
        try:
            children = list(_children(visit, reducer))
        except Exception as error:
            visit.error, children = str(error) or type(error).__name__, []
        yield visit, children
        for child in children:
            if identity(child.value) not in seen:
                seen[identity(child.value)] = child.value
                queue.append(child)
