"""JAX arrays and random keys."""

import ctypes
import importlib
import sys
from typing import Any

import numpy as np

from ..._memory import foreign
from ..._memory.backend import Array
from ..pickling import Reduction, Traversal, Unloadable, rebuilder
from ..regions import Elements, Region, view_bytes

# DLPack's codes for the dtypes that NumPy and CuPy cannot export.
_DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_DTYPE_CODE_OFFSET = 20  # In a DLTensor.


class JaxRegion(Region):
    __slots__ = ()

    is_rebuilt_to_move = True

    def layout(self) -> tuple[str, tuple[int, ...]] | None:
        return None if _order_of(self.holder) else (self.holder.dtype.name, self.holder.shape)

    def wait(self) -> None:
        self.holder.block_until_ready()


class _CopiedRegion(JaxRegion):
    """It lies in another kind of memory than its device's own, such as `pinned_host`, which only JAX can allocate."""

    __slots__ = ()

    is_rebuilt_to_move = False


class _Relabelled:
    """Exports an array of unsigned integers as another dtype of the same width."""

    def __init__(self, array: Array, code: int) -> None:
        self._array, self._code = array, code

    def __dlpack_device__(self) -> object:
        return self._array.__dlpack_device__()

    def __dlpack__(self, stream: object = None, **options: object) -> object:
        capsule = self._array.__dlpack__(stream=stream)
        address = foreign.capsule_pointer(capsule, b"dltensor") + _DTYPE_CODE_OFFSET
        ctypes.c_uint8.from_address(address).value = self._code
        return capsule


def _require_alive(array: Any) -> None:
    if array.is_deleted():
        raise ValueError("this JAX array was deleted or donated")


def _order_of(array: Any) -> tuple[int, ...] | None:
    """Its axes from the slowest to the fastest in memory, or None for C order. DLPack can bring in any order."""
    layout = array.format.layout if hasattr(array, "format") else array.layout.device_local_layout
    order = tuple(layout.major_to_minor) if layout is not None else ()
    return None if order == tuple(sorted(order)) else order


def region_of(array: Any) -> JaxRegion | None:
    """None for an array that DLPack cannot describe, which JAX's own pickling then copies."""
    _require_alive(array)
    device, *others = array.devices()
    if others:
        raise ValueError("this JAX array is spread over several devices")
    is_known = array.dtype.isbuiltin == 1 or array.dtype.name in _DLPACK_CODES
    if not array.size or not is_known or device.platform not in ("cpu", "gpu"):
        return None
    is_on_host = device.platform == "cpu" or "host" in (array.sharding.memory_kind or "")
    index = None if is_on_host else device.local_hardware_id
    kind = JaxRegion if array.sharding.memory_kind in (None, device.default_memory().kind) else _CopiedRegion
    return kind(array, array.unsafe_buffer_pointer(), array.nbytes, index)


def reduce_array(array: Any, traversal: Traversal) -> Reduction:
    region = region_of(array)
    if region is None:
        reduction: Reduction = array.__reduce__()
        return reduction
    facts = (region, array.dtype.name, array.dtype.itemsize, array.shape, array.weak_type, array.committed)
    make, arguments = (_array_in_order, (order, *facts)) if (order := _order_of(array)) else (_array, facts)
    if isinstance(region, _CopiedRegion):
        (device,) = array.devices()
        return _array_in_memory, (device.platform, device.id, array.sharding.memory_kind, make, *arguments)
    return make, arguments


@rebuilder("jax array in memory")
def _array_in_memory(platform: str, number: int, memory_kind: str, make: Any, *arguments: Any) -> Any:
    jax = importlib.import_module("jax")
    (device,) = (device for device in jax.devices(platform) if device.id == number)
    on_host = np.array(make(*arguments))
    return jax.device_put(on_host, jax.sharding.SingleDeviceSharding(device, memory_kind=memory_kind))


@rebuilder("jax array")
def _array(memory: Array, dtype: str, itemsize: int, shape: Any, is_weak: bool, is_committed: bool) -> Any:
    return _array_in_order(range(len(shape)), memory, dtype, itemsize, shape, is_weak, is_committed)


@rebuilder("jax array in order")
def _array_in_order(
    order: Any, memory: Array, dtype: str, itemsize: int, shape: Any, is_weak: bool, is_committed: bool
) -> Any:
    jax = importlib.import_module("jax")
    if isinstance(memory, np.ndarray) and not memory.flags.writeable:  # NumPy would refuse to export it.
        memory = view_bytes(memory.ctypes.data, memory.nbytes, None, memory)
    elements = memory.view(f"u{itemsize}" if dtype in _DLPACK_CODES else dtype).reshape([shape[axis] for axis in order])
    elements = elements.transpose(np.argsort(order).tolist())
    array = jax.dlpack.from_dlpack(_Relabelled(elements, _DLPACK_CODES[dtype]) if dtype in _DLPACK_CODES else elements)
    if array.dtype.name != dtype:
        raise Unloadable(f"It holds a JAX array of {dtype}. Run jax.config.update('jax_enable_x64', True) first.")
    # An imported array is tied to its device, and never weakly typed. Either difference would make `jit` compile again.
    return type(array)(array.aval.update(weak_type=is_weak), array.sharding, [array], is_committed, True)


def reduce_key(key: Any, traversal: Traversal) -> Reduction:
    return _key, (key._base_array, str(sys.modules["jax"].random.key_impl(key)))


@rebuilder("jax key")
def _key(data: Any, implementation: str) -> Any:
    return importlib.import_module("jax").random.wrap_key_data(data, impl=implementation)


def elements_of(array: Any) -> Elements:
    _require_alive(array)

    def read() -> Array:
        region = region_of(array) if len(array.devices()) == 1 else None
        if region is None or _order_of(array) or (region.device is not None and "cupy" not in sys.modules):
            return np.asarray(array)
        region.wait()
        return view_bytes(region.address, region.nbytes, region.device, array)

    return Elements(array.dtype.name, array.shape, read)
