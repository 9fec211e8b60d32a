"""The canonical form in which an object is compared: its state, without what use alone or a copy would change."""

import copy
import functools
import inspect
import itertools
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .. import _origins as origins
from .._memory import foreign
from .._process import identity
from .adapters import arrays, jax_arrays, modules, tables, tensors, tokenizers
from .pickling import in_full, own_attributes, slots_of
from .reducer import SCALARS, Reducer
from .regions import Elements, Region, view_bytes

# Libraries set these on their own objects in the course of using or copying them.
_TRACES_OF_USE = frozenset(
    {
        "_opt_called",
        "_original_object_hash",  # Of a generation config, and different in each process.
        "_output_capturing_hooks_installed",
        "_readonly",
        "_stop_words_id",  # An address, in scikit-learn's vectorizers.
        "_zero_grad_profile_name",
    }
)
_TRACES_IN_TOKENIZERS = ("cache", "deprecation_warnings")  # On any other object, a public name may be the user's.
_HOOKS_OF_USE = "transformers.utils.output_capturing"


def lasting_names(kind: type, names: Iterable[str]) -> tuple[str, ...]:
    """The attributes that are state, in a fixed order. Of a user's caches, only cached properties are known as such."""
    # The standard library's classes, such as `argparse.Namespace`, hold whatever the user puts there.
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    is_librarys = origins.is_library_module(kind.__module__) and not is_standard

    def is_cache(name: str) -> bool:
        if is_librarys and (name in _TRACES_OF_USE or name.startswith("_dynamo") or _is_private_cache(name)):
            return True
        return name in cached_properties or name == "_is_torch_compile"  # That is set on the user's modules too.

    members = (member for base in kind.__mro__ for member in vars(base).items())
    cached_properties = {name for name, member in members if type(member) is functools.cached_property}
    return tuple(sorted(name for name in names if not is_cache(name)))


def _is_private_cache(name: str) -> bool:
    return name.startswith("_") and name.endswith(("_cache", "_cache_")) and not name.startswith("_use")


class Comparer(Reducer):
    """A reducer that also remembers which attributes of each class count."""

    def __init__(self) -> None:
        super().__init__()
        self.lasting_names = functools.cache(lasting_names)

    def state_of(self, kind: Any, state: Any) -> Any:
        if type(state) is not dict or not set(map(type, state)) <= {str}:
            return state
        return {name: state[name] for name in self.lasting_names(kind, tuple(state))}


def by_reduction(value: Any, comparer: Comparer) -> object:
    reduction = comparer.reduce(value)
    if isinstance(reduction, str):
        if not reduction.replace(".", "_").isidentifier():  # As for what np.frompyfunc makes.
            raise TypeError(f"{reduction} is no name")
        return reduction
    make, arguments, state, items, pairs, _ = in_full(reduction)
    if arguments and arguments[0] is type(value):
        arguments = arguments[1:]
    # What makes an object says no more than its type does, unless it is bound to something.
    maker = make if inspect.ismethod(make) or type(make) is functools.partial else None
    return [maker, list(arguments), comparer.state_of(type(value), state), items or None, pairs or None]


def _of_module(owner: Any, comparer: Comparer) -> object:
    """Also of an optimizer. Hooks are numbered across the process, so only their order counts."""
    reduction = comparer.reduce(owner)
    if reduction[-1] not in (modules.set_module_state, modules.set_optimizer_state):
        return by_reduction(owner, comparer)
    attributes: Any = reduction[2][0]
    for name in list(modules.hook_tables(attributes)):
        hooks = [hook for hook in attributes.pop(name).values() if getattr(hook, "__module__", "") != _HOOKS_OF_USE]
        # PyTorch's wrapper round a state-dict hook looks like a decorator, but no longer once it has been unpickled.
        hooks = [hook.hook if type(hook).__name__ == "_WrappedHook" else hook for hook in hooks]
        attributes |= {name: hooks} if hooks else {}
    attributes.pop("_opt_called", None)
    return comparer.state_of(type(owner), attributes)


def _of_serial_number(value: Any, comparer: Comparer) -> object:
    """It only numbers things across the process. A hook, for one, counts with its module and not with its handle."""
    return None


def _of_figure_part(part: Any, comparer: Comparer) -> object:
    """A figure has its number in pyplot, and a transform has the addresses of those that depend on it."""
    state = comparer.state_of(type(part), comparer.reduce(part)[2])
    return {name: value for name, value in state.items() if name not in ("_number", "_parents")}


def _of_compiled_module(module: Any, comparer: Comparer) -> object:
    return [module._orig_mod]


def _of_tokenizer(tokenizer: Any, comparer: Comparer) -> object:
    """Transformers sets truncation and padding on the inner tokenizer at each call, so they are not state here."""
    state = tokenizers.packed(comparer.state_of(type(tokenizer), tokenizer.__getstate__()))
    state = {name: value for name, value in state.items() if name not in _TRACES_IN_TOKENIZERS}
    if isinstance(state.get("_tokenizer"), origins.library_class("tokenizers", "Tokenizer")):
        state["_tokenizer"] = tokenizers.definition_of(state["_tokenizer"])
    return state


def _of_trainer(trainer: Any, comparer: Comparer) -> object:
    """What Hugging Face's was given, and what a subclass has added. The rest holds timings, and the process's state."""
    bases = (base for base in type(trainer).__mro__ if origins.is_library_module(base.__module__))
    codes = [inspect.unwrap(f).__code__ for base in bases for f in vars(base).values() if inspect.isfunction(f)]
    given = {name for each in codes if each.co_name == "__init__" for name in each.co_varnames[: each.co_argcount]}
    internal = {name for each in codes for name in each.co_names} - given - {"optimizer", "lr_scheduler"}
    has_state = origins.library_class("transformers.trainer_callback", "ExportableState")
    callbacks = [
        each if isinstance(each, has_state) or not origins.is_library_module(type(each).__module__) else type(each)
        for each in trainer.callback_handler.callbacks
    ]
    return [{name: value for name, value in sorted(vars(trainer).items()) if name not in internal}, callbacks]


def _of_sparse_matrix(matrix: Any, comparer: Comparer) -> object:
    """Many operations sort the indices and sum the duplicates in place, and note that they have."""
    if hasattr(matrix, "sum_duplicates") and not copy.copy(matrix).has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    attributes = sorted(vars(matrix).items())
    return {name: value for name, value in attributes if "has_" not in name and name not in ("_descr", "maxprint")}


def _of_table(table: Any, comparer: Comparer) -> object:
    """Column by column, since pandas gathers the columns of a DataFrame into blocks in more ways than one."""
    extras = {name: getattr(table, name, None) for name in table._metadata}
    columns = list(table._iter_column_arrays()) if table.ndim == 2 else [table._values]
    return [table.axes, columns, table.attrs, extras]


def _of_pandas_array(array: Any, comparer: Comparer) -> object:
    return [array.dtype, array._ndarray, getattr(array, "_freq", None)]


def _of_arrow_table(table: Any, comparer: Comparer) -> object:
    return [table.schema.names, table.schema.metadata, table.columns]


def _of_masked_array(array: Any, comparer: Comparer) -> object:
    return [np.ndarray.view(array, np.ndarray), array._mask, array.fill_value]


def _of_environment(environment: Any, comparer: Comparer) -> object:
    return dict(environment)


def _of_enum(member: Any, comparer: Comparer) -> object:
    attributes = own_attributes(member) or {}
    return [attributes.get("_name_"), attributes.get("_value_")]


def _of_method(method: Any, comparer: Comparer) -> object:
    return [getattr(method, "__func__", None) or method.__name__, method.__self__]


def _with_lazy_attributes(value: Any, comparer: Comparer) -> object:
    """Its table of attributes ends its state, and is made when it is first asked for."""
    form: Any = by_reduction(value, comparer)
    if type(form[2]) is tuple:
        form[2] = (*form[2][:-1], form[2][-1] or None)
    return form


def _of_dask_array(array: Any, comparer: Comparer) -> object:
    """Its name is not enough: the user may have chosen that, and its functions may read globals."""
    return [array.name, array.chunks, array.dtype, array.dask]


def _of_dask_graph(graph: Any, comparer: Comparer) -> object:
    return [graph.layers]


def _of_dask_layer(layer: Any, comparer: Comparer) -> object:
    """A blockwise layer fills caches with use."""
    return [layer.task, layer.indices, layer.output_indices, layer.new_axes, layer.concatenate, layer.io_deps]


def _of_dask_task(task: Any, comparer: Comparer) -> object:
    return [task.func, task.args, task.kwargs]


def _of_dask_data(node: Any, comparer: Comparer) -> object:
    """It may have been given a random key."""
    return [node.value]


def _of_path(path: Any, comparer: Comparer) -> object:
    return os.fspath(path)


_FORMS: tuple[tuple[str, str, Callable[[Any, Comparer], object]], ...] = (
    ("enum", "Enum", _of_enum),
    ("types", "MethodType", _of_method),
    ("types", "BuiltinMethodType", _of_method),
    ("functools", "partial", _with_lazy_attributes),
    ("io", "StringIO", _with_lazy_attributes),
    ("io", "BytesIO", _with_lazy_attributes),
    ("pathlib", "PurePath", _of_path),
    ("os", "_Environ", _of_environment),
    ("numpy.ma", "MaskedArray", _of_masked_array),
    ("torch._dynamo.eval_frame", "OptimizedModule", _of_compiled_module),
    ("torch.nn", "Module", _of_module),
    ("torch.optim", "Optimizer", _of_module),
    ("torch.utils.hooks", "RemovableHandle", _of_serial_number),
    ("flax.ids", "FlaxId", _of_serial_number),
    ("matplotlib.cbook", "CallbackRegistry", _of_serial_number),
    ("matplotlib.figure", "Figure", _of_figure_part),
    ("matplotlib.transforms", "TransformNode", _of_figure_part),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", _of_tokenizer),
    ("transformers.trainer", "Trainer", _of_trainer),
    ("scipy.sparse._data", "_data_matrix", _of_sparse_matrix),
    ("cupyx.scipy.sparse", "spmatrix", _of_sparse_matrix),
    ("cupyx.scipy.sparse", "sparray", _of_sparse_matrix),
    ("pandas.core.generic", "NDFrame", _of_table),
    ("pandas.core.arrays._mixins", "NDArrayBackedExtensionArray", _of_pandas_array),
    ("dask.array.core", "Array", _of_dask_array),
    ("dask.highlevelgraph", "HighLevelGraph", _of_dask_graph),
    ("dask.blockwise", "Blockwise", _of_dask_layer),
    ("dask._task_spec", "Task", _of_dask_task),
    ("dask._task_spec", "DataNode", _of_dask_data),
    ("pyarrow", "Table", _of_arrow_table),
    ("pyarrow", "RecordBatch", _of_arrow_table),
)


def form_for(kind: type) -> Callable[[Any, Comparer], object] | None:
    """None for a type whose reduction says it all."""
    for module, name, form in _FORMS:
        if issubclass(kind, origins.library_class(module, name)):
            return form
    return None


# It gives the elements, if they lie in memory, and whatever else there is to the array.
Reader = Callable[[Any], tuple[Elements | None, object]]


class NotDense(Exception):
    """The tensor is made of other tensors, or has no memory. Its reduction says which."""


@functools.lru_cache(maxsize=256)
def dtype_label(dtype: np.dtype[Any]) -> str:
    return f"{dtype} {dtype.str}"


def _of_numpy(original: Any) -> tuple[Elements | None, object]:
    array, attributes = arrays.plain(original), arrays.attributes_of(original)
    label = dtype_label(array.dtype)
    if array.dtype.names:  # The padding between fields may hold anything.
        return None, [label, array.shape, [array[name] for name in array.dtype.names], attributes]
    if array.dtype.hasobject:
        return None, [label, array.shape, array.ravel().tolist(), attributes]
    return Elements(label, array.shape, lambda: array), attributes or None


def _of_cupy(array: Any) -> tuple[Elements, object]:
    return Elements(dtype_label(array.dtype), array.shape, lambda: array), own_attributes(array) or None


def _of_tensor(tensor: Any) -> tuple[Elements, object]:
    with tensors.without_overrides():
        if not tensors.is_dense(tensor) or (tensor.numel() and not tensor.untyped_storage().nbytes()):
            raise NotDense
        elements = tensors.elements_of(tensor)
        if tensors.wants_gradient(tensor):
            elements = elements._replace(dtype=f"{elements.dtype} with a gradient")
        return elements, tensors.attributes_of(tensor) or None


def _of_region(region: Region) -> tuple[Elements, None]:
    place = (region.address, region.nbytes, region.device, region.holder)
    return Elements("bytes", (region.nbytes,), lambda: view_bytes(*place)), None


def _of_buffer(buffer: Any) -> tuple[Elements, None]:
    array = np.asarray(memoryview(buffer))
    return Elements(dtype_label(array.dtype), array.shape, lambda: array), None


def _of_other_array(value: Any) -> tuple[Elements, object]:
    array = foreign.as_native(value, sys.modules.get("cupy", np))
    if array is None:
        raise TypeError("its elements cannot be read")
    return _of_cupy(array)[0], None


def reader_for(kind: type) -> Reader | None:
    readers: tuple[tuple[str, str, Reader], ...] = (
        ("numpy", "ndarray", _of_numpy),
        ("cupy", "ndarray", _of_cupy),
        ("torch", "Tensor", _of_tensor),
        ("jax._src.array", "ArrayImpl", lambda array: (jax_arrays.elements_of(array), None)),
        ("pyarrow", "Array", lambda column: (tables.elements_of(column), None)),
        ("pyarrow", "ChunkedArray", lambda column: (tables.elements_of(column), None)),
    )
    for module, name, reader in readers:
        if issubclass(kind, origins.library_class(module, name)):
            return reader
    if issubclass(kind, Region):
        return _of_region
    if kind in (bytearray, memoryview, pickle.PickleBuffer):
        return _of_buffer
    return _of_other_array if foreign.family_of(kind) else None


_DEEPEST, _WIDEST = 3, 12
_SPELLED_OUT = ("datetime", "decimal", "numpy", "pandas", "pathlib", "uuid")


class SetOrder:
    """Objects are told apart by a glimpse of their attributes, since following them could lead anywhere.

    Members that look alike may come in either order. An unchanged set can then seem changed, but never the reverse.
    """

    def __init__(self, numbers: Mapping[int, int]) -> None:
        self._numbers = numbers  # Of the objects that the traversal has met, by identity.
        self._glimpses: dict[tuple[int, int], tuple[object, bytes]] = {}

    def sorted(self, members: Any) -> list[Any]:
        if SCALARS.issuperset(map(type, members)):
            return sorted(members, key=_marshalled)
        return sorted(members, key=lambda item: (self._glimpse(item, _DEEPEST), self._numbers.get(identity(item), -1)))

    def _glimpse(self, value: Any, depth: int) -> bytes:
        if type(value) in SCALARS:
            return _marshalled(value)
        if not depth:
            return b""
        key = (identity(value), depth)
        if key not in self._glimpses:
            self._glimpses[key] = (value, _marshalled([type(value).__qualname__, self._details(value, depth - 1)]))
        return self._glimpses[key][1]

    def _details(self, value: Any, depth: int) -> object:
        kind = type(value)
        if issubclass(kind, set | frozenset):
            return sorted(self._glimpse(item, depth) for item in value) if len(value) <= _WIDEST else len(value)
        if kind.__module__.partition(".")[0] in _SPELLED_OUT:
            return str(value)
        if callable(value) and kind.__module__ == "builtins":
            return getattr(value, "__qualname__", None)
        items = tuple.__iter__(value) if issubclass(kind, tuple) else (item for _, item in slots_of(value))
        parts = itertools.chain(items, (own_attributes(value) or {}).values())
        return [self._glimpse(part, depth) for part in itertools.islice(parts, _WIDEST)]


def _marshalled(value: Any) -> bytes:
    return marshal.dumps(value, 2)
