"""Recognising other libraries' arrays and memory. Nothing here imports a framework that the user has not."""

import contextlib
import ctypes
import datetime
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._process import once
from . import captures
from .backend import Array, Layout
from .dtypes import as_dtype

_PER_THREAD_STREAM = 2
_DLPACK_HOST_DEVICES = (1, 3)  # Ordinary and pinned host memory.
_DLPACK_DATA_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # A consumed capsule has another name.

_capsule_is_valid, capsule_pointer = (
    ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))
    for name, result in (("PyCapsule_IsValid", ctypes.c_int), ("PyCapsule_GetPointer", ctypes.c_void_p))
)


class Allocation(NamedTuple):
    """The whole piece of memory that an array or a view keeps alive. `device` is None on the host."""

    address: int
    nbytes: int
    device: int | None


class Family(NamedTuple):
    """One library's array type. Its readers go through the base class, so no user's property runs."""

    label: str
    base: type
    allocation: Callable[[Any], Allocation | None]


def _numpy_allocation(array: Any) -> Allocation:
    read = vars(np.ndarray)
    while issubclass(type(base := read["base"].__get__(array)), np.ndarray):
        array = base
    return Allocation(read["__array_interface__"].__get__(array)["data"][0], read["nbytes"].__get__(array), None)


def _cupy_allocation(array: Any) -> Allocation:
    memory = sys.modules["cupy"].ndarray.data.__get__(array).mem
    return Allocation(memory.ptr, memory.size, memory.device_id)


def _without_overrides() -> Any:
    return getattr(sys.modules["torch"]._C, "DisableTorchFunction", contextlib.nullcontext)()


def _torch_allocation(tensor: Any) -> Allocation | None:
    torch = sys.modules["torch"]
    try:
        with _without_overrides():
            storage = torch.Tensor.untyped_storage(tensor)
        if storage.device.type not in ("cpu", "cuda"):
            return None
        return Allocation(storage.data_ptr(), storage.nbytes(), storage.device.index)
    except (RuntimeError, NotImplementedError):  # Sparse and wrapper tensors have no storage.
        return None


def _jax_allocation(array: Any) -> Allocation | None:
    try:
        (device,) = array.devices()
        index = None if device.platform == "cpu" else device.local_hardware_id
        # Asking for the pointer of an array that is still being computed would wait for it.
        return Allocation(array.unsafe_buffer_pointer(), array.nbytes, index) if array.is_ready() else None
    except (RuntimeError, ValueError):  # Deleted, or sharded.
        return None


def _numba_allocation(array: Any) -> Allocation | None:
    pointer = getattr(vars(array).get("gpu_data"), "device_ctypes_pointer", None)
    return None if pointer is None else Allocation(pointer.value or 0, array.nbytes, 0)


_FAMILIES: tuple[tuple[str, str, str, Callable[[Any], Allocation | None]], ...] = (
    ("NumPy array", "numpy", "ndarray", _numpy_allocation),
    ("CuPy array", "cupy", "ndarray", _cupy_allocation),
    ("PyTorch tensor", "torch", "Tensor", _torch_allocation),
    ("JAX array", "jax._src.array", "ArrayImpl", _jax_allocation),
    ("Numba device array", "numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase", _numba_allocation),
)


def family_of(kind: type) -> Family | None:
    for label, module, name, allocation in _FAMILIES:
        base = getattr(sys.modules.get(module), name, None)
        if base is not None and type.__subclasscheck__(base, kind):
            return Family(label, base, allocation)
    return None


def _capsule_allocation(capsule: object) -> Allocation | None:
    for name, offset in _DLPACK_DATA_OFFSETS.items():
        if _capsule_is_valid(capsule, name):
            address = ctypes.c_void_p.from_address(capsule_pointer(capsule, name) + offset).value
            return Allocation(address or 0, 0, None)
    return None


# The base of gpuws's handles. It lasts over a reload, so that handles made before one are still recognised.
HandleBase: Any = once("HandleBase", lambda: type("HandleBase", (), {"_array": None}))

_OPAQUE_HOLDERS = (
    Family("handle", HandleBase, lambda handle: allocation_of(handle._array)),
    Family("DLPack capsule", type(datetime.datetime_CAPI), _capsule_allocation),
    Family("flat iterator", np.flatiter, lambda flat: _numpy_allocation(flat.base)),
)


def holder_family_of(kind: type) -> Family | None:
    """Arrays, and the other objects that hold memory where the collector cannot see it."""
    return family_of(kind) or next(
        (family for family in _OPAQUE_HOLDERS if type.__subclasscheck__(family.base, kind)), None
    )


def allocation_of(value: object) -> Allocation | None:
    family = holder_family_of(type(value))
    return None if family is None else family.allocation(value)


def is_handle(value: object) -> bool:
    return type.__subclasscheck__(HandleBase, type(value))


def has_graph(value: object) -> bool:
    """Whether this is a PyTorch tensor whose autograd graph may hold any number of others."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is None or not type.__subclasscheck__(tensor, type(value)):
        return False
    with _without_overrides():
        return tensor.grad_fn.__get__(value) is not None


def gradient_of(tensor: Any) -> object:
    """Of a tensor that has no autograd graph. PyTorch would warn of asking any other."""
    with _without_overrides():
        return sys.modules["torch"].Tensor.grad.__get__(tensor)


def tensors_in_graph(tensor: Any, seen: set[object] | None = None) -> Iterator[object]:
    """What a tensor's autograd graph holds: leaves, saved tensors and a custom function's attributes.

    Calls that share `seen` visit each node once between them.
    """
    with _without_overrides():
        nodes = [sys.modules["torch"].Tensor.grad_fn.__get__(tensor)]
    seen = set() if seen is None else seen
    nodes = [node for node in nodes if node not in seen]
    seen.update(nodes)
    for node in nodes:  # The list grows as the loop runs.
        following = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= following
        nodes += following
        yield getattr(node, "variable", None)
        yield from getattr(node, "__dict__", {}).values()
        # The raw form is read because unpacking a saved tensor would run the user's hooks.
        for name in [name for name in dir(type(node)) if name.startswith("_raw_saved_")]:
            with contextlib.suppress(RuntimeError):  # A backward pass has freed it.
                saved = getattr(node, name)
                yield from (getattr(each, "data", None) for each in (saved if type(saved) is tuple else (saved,)))


def is_lazy(value: Any) -> bool:
    """Whether this is a PyTorch tensor that is only marked as conjugated or negated, so that a view is a copy."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor) and bool(value.is_conj() or value.is_neg())


def _from_torch(tensor: Any, cupy: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return _from_torch(tensor.view(torch.int16), cupy).view(as_dtype("bfloat16"))
    if not (tensor.is_cuda and cupy):
        return tensor.cpu().numpy()
    # DLPack orders CuPy's stream after PyTorch's. That would spoil a capture, and PyTorch refuses a per-thread stream.
    if captures.capturing_stream() is None:
        if cupy.cuda.get_current_stream().ptr != _PER_THREAD_STREAM:
            return cupy.from_dlpack(tensor)
        event = torch.cuda.current_stream(tensor.device).record_event()
        cupy.cuda.runtime.streamWaitEvent(_PER_THREAD_STREAM, event.cuda_event)
    return cupy.from_dlpack(torch.to_dlpack(tensor))


def as_native(value: Any, xp: ModuleType) -> Array | None:
    """View an array of any library as a NumPy or CuPy array, copying only to leave a device.

    None if `value` offers neither DLPack nor the CUDA array interface.
    """
    cupy = None if xp is np else xp
    family = family_of(type(value))
    label = family.label if family else None
    if label == "NumPy array":
        return np.asarray(value)
    if label == "CuPy array":
        return value
    if label == "PyTorch tensor":
        return _from_torch(value, cupy)
    if label == "JAX array" and not (cupy and {d.platform for d in value.devices()} == {"gpu"}):
        return np.asarray(value)
    if hasattr(type(value), "__dlpack__") and hasattr(type(value), "__dlpack_device__"):
        if value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES:
            return np.from_dlpack(value)
        return cupy.from_dlpack(value) if cupy else np.from_dlpack(value, device="cpu")
    if cupy and hasattr(value, "__cuda_array_interface__"):
        return cupy.asarray(value)
    return None


class Adopted(NamedTuple):
    """Memory that native code allocated, and that gpuws is to free."""

    address: int
    device: int
    layout: Layout
    give_back: Callable[[], None]


AdoptedMemory: TypeAlias = dict[int, Adopted]  # By address.
