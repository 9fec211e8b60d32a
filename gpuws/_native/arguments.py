"""Checking a launch's arguments against the kernel's parameters, and turning them into bytes."""

import cmath
import ctypes
import numbers
import struct
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._errors import Error
from .._memory import foreign
from .._memory.backend import Array, Backend
from .._units import plural
from .signatures import CType, Parameter

_CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q"}
_CODES |= {"f2": "e", "f4": "f", "f8": "d"}
_BYTES = frozenset(map(np.dtype, "bB"))


class Unfit(Exception):
    """What is wrong with an argument, as the end of a sentence about it."""


class Converter(NamedTuple):
    """`struct` packs what each function gives. `quick` takes the usual values only, and gives None for others."""

    code: str
    quick: Callable[[Any], Any]
    thorough: Callable[[Any, list[object]], Any]  # It lists what must outlive the kernel.


def refusal(kernel: str, parameter: Parameter, problem: Unfit) -> Error:
    return Error(f"{kernel}: the argument for `{parameter.type.text} {parameter.name}` {problem}")


def _never(value: object) -> None:
    return None


def dtypes_for(element: CType) -> frozenset[np.dtype[Any]] | None:
    """Those of the arrays that hold such elements. None if no number would do."""
    dtype = element.dtype
    if dtype is None:
        return None
    if element.text.removeprefix("const ") == "char":
        return _BYTES
    is_pair = element.kind == "record" and dtype.char in "fd" and element.size == 2 * dtype.itemsize
    return frozenset({dtype, np.dtype(f"c{element.size}")} if is_pair else {dtype})


def require_elements(element: CType, dtype: np.dtype[Any], nbytes: int) -> None:
    allowed = dtypes_for(element)
    is_record = element.kind == "record" and dtype.kind == "V" and dtype.itemsize == element.size
    if allowed is not None and dtype not in allowed and not is_record:
        raise Unfit(f"has dtype {dtype}, not {element.dtype}. Convert it with .astype(), or change the parameter.")
    if allowed is None and element.size and dtype not in _BYTES and not is_record:
        raise Unfit(f"has dtype {dtype}, not records of {element.size} bytes. If it holds them, pass its .view('u1').")
    if element.size and nbytes % element.size:
        raise Unfit(f"has {plural(nbytes, 'byte')}, not a whole number of {element.text} of {element.size} bytes.")


def _device_array(value: Any, xp: ModuleType) -> Array:
    if foreign.is_handle(value):
        value = value.array
    is_array = foreign.family_of(type(value)) or hasattr(value, "__cuda_array_interface__")
    if not is_array:
        raise Unfit(f"is {value!r:.40}, not an array. gpuws.adopt() makes an array of an address; None is null.")
    if foreign.is_lazy(value):
        raise Unfit("is a lazily conjugated or negated tensor. Pass .resolve_conj().resolve_neg().")
    try:
        array = foreign.as_native(value, xp)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unfit(f"cannot be read as an array ({error}). Give a dense one of a standard dtype.") from None
    if not isinstance(array, xp.ndarray):
        raise Unfit("is in host memory. Declare it with %gpu, or copy it with gpuws.to_device().")
    return array


def _pointer(element: CType, backend: Backend, device: int) -> Converter:
    ndarray, wanted, bus = backend.xp.ndarray, element.dtype, backend.bus

    def quick(value: Any) -> int | None:
        if type(value) is ndarray and value.dtype is wanted and value._c_contiguous:
            data = value.data
            return data.ptr if data.device_id == device else None
        return None

    def thorough(value: Any, kept: list[object]) -> int:
        if value is None:
            return 0
        array = _device_array(value, backend.xp)
        require_elements(element, array.dtype, array.nbytes)
        if not array.flags.c_contiguous:
            remedy = "its .T, or a copy" if array.flags.f_contiguous else "a copy"
            raise Unfit(f"is not C-contiguous, and the kernel would not see its strides. Pass {remedy} in C order.")
        if array.size and bus.device_of(array) != device:
            raise Unfit(f"is on device {bus.device_of(array)}, but the current device is {device}. Move it, or switch.")
        if (address := bus.address_of(array)) % element.alignment:
            raise Unfit(f"does not start at a multiple of {element.alignment} bytes, as {element.text} must. Copy it.")
        kept.append(array)
        return address

    is_plain = backend.name == "cuda" and element.kind == "number"
    return Converter("Q", quick if is_plain else _never, thorough)


def _number(value: Any, dtype: np.dtype[Any]) -> Any:
    """A Python number that `dtype` can hold."""
    value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    if not isinstance(value, numbers.Complex if dtype.kind == "c" else numbers.Real):
        hint = " For an array of one element, pass its .item()." if foreign.family_of(type(value)) else ""
        raise Unfit(f"is a {type(value).__name__}, not a{'' if dtype.kind == 'c' else ' real'} number.{hint}")
    number: Any = value
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= number <= high:
            raise Unfit(f"is {number!s:.40}, outside the range {low} to {high}. Widen the parameter.")
        if number != int(number):
            raise Unfit(f"is {number}, not a whole number. Round it, or change the parameter.")
        return int(number)
    try:
        number = complex(number) if dtype.kind == "c" else float(number)
        with np.errstate(over="ignore"):
            overflows = cmath.isfinite(number) and not np.isfinite(np.array(number, dtype))
    except OverflowError:
        overflows = True
    if overflows:
        raise Unfit(f"is too large for {dtype}. Widen the parameter.")
    return number


def _scalar(dtype: np.dtype[Any]) -> Converter:
    code = _CODES.get(f"{dtype.kind}{dtype.itemsize}")
    if code is None:
        return Converter(
            f"{dtype.itemsize}s", _never, lambda value, _: np.array(_number(value, dtype), dtype).tobytes()
        )
    # `struct` itself refuses an integer's overflow or fraction, but would take a device array and wait for it.
    usual = frozenset({int, float, dtype.type})
    return Converter(
        code, lambda value: value if type(value) in usual else None, lambda value, _: _number(value, dtype)
    )


def _record(ctype: CType) -> Converter:
    def thorough(value: Any, kept: list[object]) -> bytes:
        dtype = ctype.dtype
        if dtype is not None and dtype.kind == "f" and isinstance(value, complex):
            value = (value.real, value.imag)
        if dtype is not None and (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
            data = np.array([_number(item, dtype) for item in value], dtype).tobytes()
        elif isinstance(value, bytes | ctypes.Structure | ctypes.Union | np.void | np.ndarray):
            data = value.tobytes() if isinstance(value, np.void | np.ndarray) else bytes(value)
        else:
            listed = "a tuple of its members, " if dtype is not None else ""
            raise Unfit(f"is a {type(value).__name__}. Give {listed}a ctypes.Structure or a NumPy record.")
        if len(data) != ctype.size:
            raise Unfit(f"has {plural(len(data), 'byte')}, not {ctype.size}. Give every member, aligned as in C.")
        return data

    return Converter(f"{ctype.size}s", _never, thorough)


def _channel(element: CType, device: int) -> Converter:
    def thorough(value: Any, kept: list[object]) -> object:
        if not hasattr(type(value), "_kernels_end"):
            raise Unfit(f"is a {type(value).__name__}. Give a gpuws.channel(shape, dtype).")
        require_elements(element, value.dtype, value.nbytes)
        if problem := value._obstacle(device):
            raise Unfit(problem)
        kept.append(value)
        return value

    return Converter(f"{struct.calcsize('9Q')}s", _never, thorough)


def converter_for(ctype: CType, backend: Backend, device: int) -> Converter:
    if ctype.target is not None and ctype.kind != "record":
        return _pointer(ctype.target, backend, device) if ctype.kind == "pointer" else _channel(ctype.target, device)
    return _scalar(ctype.dtype) if ctype.kind == "number" and ctype.dtype is not None else _record(ctype)
