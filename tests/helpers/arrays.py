"""Arrays of every kind for the tests, and comparing them bit for bit."""

import math

import ml_dtypes
import numpy as np

from gpuws._data import mover

DTYPES = ["bool", "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16]


def always_ring_above(monkeypatch, nbytes):
    for is_upload in (True, False):
        monkeypatch.setitem(mover.LARGEST_DIRECT, is_upload, nbytes)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def noise(shape, dtype="u1", seed=0):
    """Random bits, so NaNs of every payload too."""
    dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
    nbytes = math.prod(shape) * dtype.itemsize
    bits = np.random.default_rng(seed).bit_generator.random_raw(nbytes // 8 + 1).view("u1")[:nbytes]
    return (bits & 1 if dtype.kind == "b" else bits).view(dtype).reshape(shape)


def random_array(chance, dtypes=DTYPES, longest=6):
    """Any shape, strides and byte order."""
    dtype = np.dtype(chance.choice(dtypes))
    dtype = dtype.newbyteorder() if dtype.kind != "V" and chance.random() < 0.3 else dtype
    shape = tuple(chance.randrange(chance.random() > 0.05, longest) for _ in range(chance.randrange(4)))
    return random_view(chance, noise(shape, dtype, chance.getrandbits(32)))


def random_view(chance, array):
    if chance.random() < 0.4:
        array = array[(*(slice(None, None, chance.choice([1, 1, 2, -1])) for _ in array.shape), ...)]
    return array.transpose(chance.sample(range(array.ndim), array.ndim)) if chance.random() < 0.5 else array


def native(array):
    return array if array.dtype.isnative else array.byteswap().view(array.dtype.newbyteorder("="))


def same(array, expected):
    array, expected = native(on_host(array)), native(on_host(expected))
    return (array.shape, array.dtype) == (expected.shape, expected.dtype) and array.tobytes() == expected.tobytes()
