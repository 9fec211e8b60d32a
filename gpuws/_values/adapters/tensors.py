"""PyTorch tensors and their storages."""

import contextlib
import ctypes
import functools
import importlib
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import _origins as origins
from ..._memory import foreign
from ..._memory.backend import Array, Layout
from ..pickling import PROTOCOL, Reduction, Traversal, apply_state, rebuilder
from ..regions import Elements, Region, extent, place_of, view_bytes

_HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}

# In a c10::StorageImpl: the address, the deleter with its context, the device, and the size.
_StorageMemory, _MEMORY_OFFSET = ctypes.c_uint64 * 5, 16


class StorageRegion(Region):
    """A storage moves by pointing each of its tensors at another storage."""

    __slots__ = ()


@functools.cache
def _torch() -> Any:
    return importlib.import_module("torch")


def without_overrides() -> Any:
    """A context in which a subclass's `__torch_function__`, which is the user's code, does not run."""
    return getattr(_torch()._C, "DisableTorchFunction", contextlib.nullcontext)()


def is_tensor_type(kind: type) -> bool:
    return issubclass(kind, origins.library_class("torch", "Tensor"))


def is_tensor(value: object) -> bool:
    return is_tensor_type(type(value))


def is_parameter_type(kind: type) -> bool:
    return issubclass(kind, origins.library_class("torch.nn", "Parameter"))


def is_parameter(tensor: Any) -> bool:
    return is_parameter_type(type(tensor))


def is_ordinary(tensor: Any) -> bool:
    """Whether the tensor is its own memory, rather than a wrapper or a type with its own way of pickling."""
    torch, kind = _torch(), type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
            return False
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return False
    return (tensor.is_cuda or tensor.is_cpu) and not (tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn)


def is_dense(tensor: Any) -> bool:
    return is_ordinary(tensor) and tensor.layout is _torch().strided


def region_of(storage: Any) -> StorageRegion:
    return StorageRegion(storage, storage.data_ptr(), storage.nbytes(), storage.device.index)


def reduce_storage(storage: Any, traversal: Traversal) -> Reduction:
    device = storage.device
    if device.type not in ("cpu", "cuda") or not storage.nbytes():
        return _empty_storage, (storage.nbytes() if device.type == "meta" else 0, str(device))
    return storage_on, (region_of(storage), storage.resizable())


def reduce_typed_storage(storage: Any, traversal: Traversal) -> Reduction:
    return _typed_storage, (storage._untyped_storage, storage.dtype)


@rebuilder("torch storage")
def storage_on(memory: Array, is_resizable: bool = True) -> Any:
    if isinstance(memory, np.ndarray) and not memory.flags.writeable:  # PyTorch would warn of that.
        memory = view_bytes(place_of(memory)[0], memory.nbytes, None, memory)
    borrow = _torch().from_numpy if isinstance(memory, np.ndarray) else _torch().from_dlpack
    storage = borrow(memory).untyped_storage()
    return _as_resizable(storage) if is_resizable else storage


def _as_resizable(borrowed: Any) -> Any:
    """Hand the memory of a storage that nothing else uses to one that PyTorch can resize, by moving off that memory.

    PyTorch gives a storage on foreign memory no allocator, and has no call to add one. So this one trades its pointer,
    deleter and size with an empty storage that has one. If they are not where expected, it stays as it is.
    """
    own = _torch().UntypedStorage(0, device=borrowed.device)
    full: Any = _StorageMemory.from_address(borrowed._cdata + _MEMORY_OFFSET)
    empty: Any = _StorageMemory.from_address(own._cdata + _MEMORY_OFFSET)
    if (full[0], full[-1], empty[0], empty[-1]) != (borrowed.data_ptr(), borrowed.nbytes(), 0, 0):
        return borrowed
    # One call into C makes both writes, so that no Ctrl-C can come between them and leave the memory with no owner.
    list(map(operator.setitem, (full, empty), (slice(None),) * 2, (empty[:], full[:])))
    return own


def tensor_on(memory: Array, layout: Layout) -> Any:
    """A tensor over bytes, also of a dtype that NumPy and CuPy cannot hand to PyTorch."""
    torch = _torch()
    dtype, shape = getattr(torch, layout.dtype.name), layout.shape if layout.order == "C" else layout.shape[::-1]
    storage = storage_on(memory)
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape)
    return tensor if layout.order == "C" else tensor.permute(*reversed(range(tensor.ndim))).detach()


@rebuilder("empty torch storage")
def _empty_storage(nbytes: int, device: str) -> Any:
    is_missing = device.startswith("cuda") and not _torch().cuda.is_available()
    return _torch().UntypedStorage(nbytes, device="cpu" if is_missing else device)


@rebuilder("typed torch storage")
def _typed_storage(storage: Any, dtype: Any) -> Any:
    return _torch().TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _geometry(tensor: Any) -> tuple[Any, ...]:
    shape = tuple(tensor.shape)
    return tensor.dtype, tensor.storage_offset(), shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _view(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, is_conj: bool, is_neg: bool) -> Any:
    torch = _torch()
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    if is_conj or is_neg:
        torch._C._set_conj(tensor, is_conj)
        torch._C._set_neg(tensor, is_neg)
    return tensor


def _as_kind(tensor: Any, kind: type, requires_grad: bool) -> Any:
    base = _torch().Tensor
    return tensor.requires_grad_(requires_grad) if kind is base else base._make_subclass(kind, tensor, requires_grad)


@rebuilder("tensor")
def dense_tensor(kind: type, requires_grad: bool, storage: Any, *geometry: Any) -> Any:
    return _as_kind(_view(storage, *geometry), kind, requires_grad)


@rebuilder("sparse tensor")
def _sparse_tensor(kind: type, requires_grad: bool, layout: str, shape: Any, is_coalesced: bool, *parts: Any) -> Any:
    torch = _torch()
    options = {"check_invariants": False, "device": parts[-1].device}
    if layout == "torch.sparse_coo":
        tensor = torch.sparse_coo_tensor(*parts, shape, is_coalesced=is_coalesced, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, shape, layout=getattr(torch, layout[6:]), **options)
    return _as_kind(tensor, kind, requires_grad)


@rebuilder("tensor state")
def set_state(tensor: Any, state: tuple[Any, ...]) -> None:
    attributes, hooks, *gradient_dtype = state
    if attributes and type(tensor).__setstate__ is not _torch().Tensor.__setstate__:
        apply_state(tensor, attributes)
    elif attributes:
        _torch()._utils._set_obj_state(tensor, attributes)
    for register, hook in hooks:
        getattr(tensor, register)(hook)
    if gradient_dtype:
        (tensor.grad_dtype,) = gradient_dtype


def wants_gradient(tensor: Any) -> bool:
    """A tensor that was computed from others comes back without its graph, and so without this flag."""
    return bool(tensor.requires_grad and tensor.is_leaf)


def attributes_of(tensor: Any) -> Any:
    torch = _torch()
    return vars(tensor) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else tensor.__getstate__()


def _has_own_gradient_dtype(tensor: Any) -> bool:
    return bool(tensor.is_leaf) and getattr(tensor, "grad_dtype", tensor.dtype) is not tensor.dtype


def hooks_of(tensor: Any) -> list[object]:
    return [hook for name in _HOOKS for hook in (getattr(tensor, name) or {}).values()]


def _state(tensor: Any, traversal: Traversal) -> tuple[Any, ...] | None:
    hooks = []
    for name, register in _HOOKS.items() if tensor._backward_hooks or tensor._post_accumulate_grad_hooks else ():
        for hook in (getattr(tensor, name) or {}).values():
            if wants_gradient(tensor) and traversal.can_store(hook):
                hooks.append((register, hook))
            else:
                traversal.leave_out(tensor, name)
    attributes = attributes_of(tensor)
    if _has_own_gradient_dtype(tensor):
        return attributes, hooks, tensor.grad_dtype
    return (attributes, hooks) if attributes or hooks else None


def _sparse_parts(tensor: Any) -> list[Any]:
    return [getattr(tensor.detach(), part)().detach() for part in _SPARSE_PARTS[str(tensor.layout)]]


def reduce_tensor(tensor: Any, traversal: Traversal) -> Reduction:
    with without_overrides():
        if isinstance(tensor, _torch().nn.parameter.UninitializedTensorMixin):
            empty = tensor.data  # PyTorch's own pickling forgets a lazy tensor's device and dtype.
            arguments = (type(tensor), wants_gradient(tensor), empty.untyped_storage(), *_geometry(empty))
            return dense_tensor, arguments, _state(tensor, traversal), None, None, set_state
        if is_ordinary(tensor):
            head = (type(tensor), wants_gradient(tensor))
            if tensor.layout is _torch().strided:
                make, arguments = dense_tensor, (*head, tensor.untyped_storage(), *_geometry(tensor))
            else:
                layout, parts = str(tensor.layout), _sparse_parts(tensor)
                is_coalesced = tensor.is_sparse and tensor.is_coalesced()
                make, arguments = _sparse_tensor, (*head, layout, tuple(tensor.shape), is_coalesced, *parts)
            return make, arguments, _state(tensor, traversal), None, None, set_state
    reduction: Reduction = tensor.__reduce_ex__(PROTOCOL)
    return reduction


def only_part(value: Any) -> StorageRegion | None:
    """The memory of a plain tensor that has neither attributes nor hooks."""
    if not is_tensor(value) or type(value) not in (_torch().Tensor, _torch().nn.Parameter):
        return None
    if vars(value) or any(getattr(value, name) for name in _HOOKS) or not is_dense(value):
        return None
    return region if (region := region_of(value.untyped_storage())).nbytes else None


def elements_of(tensor: Any) -> Elements:
    """The elements of a dense tensor. They are read as integers, since NumPy and CuPy lack some of its dtypes."""

    def read() -> Array:
        torch = _torch()
        with without_overrides():
            values = tensor.detach().resolve_conj().resolve_neg()
            size = values.element_size()
            dtype = f"int{8 * size}" if size <= 8 else "complex128"
            if not values.is_cpu:
                return foreign.as_native(values.view(getattr(torch, dtype)), sys.modules.get("cupy", np))
            # `values.numpy()` would forbid resizing the tensor from then on.
            strides = [size * stride for stride in values.stride()]
            memory = view_bytes(values.data_ptr(), extent(values.shape, strides, size)[1], None, values)
            return np.ndarray(tuple(values.shape), dtype, memory, 0, strides)

    return Elements(str(tensor.dtype), tuple(tensor.shape), read)


def count_users(storage: Any) -> int:
    """How many tensors lie on a storage. The Python object that stands for it holds the one other reference."""
    return int(_torch()._C._storage_Use_Count(storage._cdata)) - 1


def is_borrowed(storage: Any) -> bool:
    """Whether the memory may belong to another library's array, whose users the storage does not count.

    PyTorch marks such a storage as not resizable. It marks shared memory so too, and that is its own.
    """
    return not storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


def is_pinned(tensor: Any) -> bool:
    return bool(tensor.is_cpu and _torch().cuda.is_initialized() and tensor.is_pinned())


def point_at(tensors: Sequence[Any], storage: Any) -> None:
    """Put tensors on another storage that has the same bytes. They stay the same objects, with their gradients."""
    torch = _torch()
    with without_overrides():
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()):
                torch._C.TensorBase.data.__set__(tensor, _view(storage, *_geometry(tensor)))


def lies_on(tensor: Any, memory: Array, geometry: Sequence[Any]) -> bool:
    """Whether it is a dense leaf with this geometry, on a storage that begins with this memory."""
    with without_overrides():
        if not (is_dense(tensor) and tensor.is_leaf):
            return False
        return (tensor.untyped_storage().data_ptr(), *_geometry(tensor)) == (place_of(memory)[0], *geometry)


def reset(tensor: Any, requires_grad: bool) -> None:
    """Give a leaf this flag, and no gradient or state."""
    with without_overrides(), _torch().inference_mode(tensor.is_inference()):
        tensor.grad = None
        tensor.requires_grad_(requires_grad)
        if _has_own_gradient_dtype(tensor):
            tensor.grad_dtype = tensor.dtype
        if tensor.__class__.__getstate__ is object.__getstate__:
            vars(tensor).clear()


def _places(tensor: Any) -> object:
    if is_dense(tensor):
        return tensor.data_ptr(), _geometry(tensor)
    return tensor.shape, tensor.is_sparse and tensor.is_coalesced(), list(map(_places, _sparse_parts(tensor)))


def become(live: Any, loaded: Any) -> bool:
    """Put a tensor on another's memory, with its shape and flag, and no gradient or state. False if PyTorch cannot."""
    with without_overrides():
        if not (is_ordinary(live) and is_ordinary(loaded) and live.is_leaf and live.layout is loaded.layout):
            return False
        if _places(live) != _places(loaded):
            if not (is_dense(live) or live.is_sparse):  # Setting the data of a compressed one changes only its shape.
                return False
            reset(live, requires_grad=False)  # The other dtype may not allow a gradient.
            with _torch().inference_mode(live.is_inference()):
                _torch()._C.TensorBase.data.__set__(live, loaded.detach())
        reset(live, loaded.requires_grad)
    return True


def clear_gradients(tensors: Sequence[Any]) -> None:
    with without_overrides():
        for tensor in tensors:
            if tensor.is_leaf:
                tensor.grad = None


def covering_layout(users: Sequence[Any], nbytes: int) -> tuple[str, tuple[int, ...]] | None:
    """The dtype and shape of the first tensor that covers its storage of `nbytes` in C order."""
    for tensor in users:
        with without_overrides():
            if tensor.nbytes == nbytes and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
                return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    return None


def keeps_identity(value: Any, is_node: bool) -> bool:
    """Whether this is a tensor that must never be rebuilt while it lives. A sparse one may be, since it cannot move."""
    if not is_node or not is_tensor(value):
        return False
    with without_overrides():
        return value.layout is _torch().strided or is_parameter(value) or bool(value.requires_grad)
