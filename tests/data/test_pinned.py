"""gpuws.pinned and gpuws.pin."""

import ctypes
import mmap
import random

import internals
import numpy as np
import psutil
import pytest
from arrays import noise, same
from harness import BACKEND, MiB, pinned_bytes, repeats

import gpuws
from gpuws._memory import system

PAGE = mmap.PAGESIZE


def is_locked(array):
    """By CuPy's own account. The host backend has no driver to ask."""
    return BACKEND != "cuda" or gpuws.xp.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == 1


@pytest.mark.counts_memory
def test_a_pinned_array_takes_its_own_size_and_goes_back_with_its_last_view(ws):
    gpuws.pinned(1)  # Opens the device.
    nbytes, before = int(1.1 * repeats(256, 1024) * MiB), psutil.Process().memory_info().rss
    array = gpuws.pinned(nbytes, "u1")
    array[::PAGE] = 1
    assert type(array) is np.ndarray and array.nbytes == nbytes and is_locked(array)
    assert psutil.Process().memory_info().rss - before == pytest.approx(nbytes, rel=0.05)
    view = array[:1]
    del array
    assert nbytes <= pinned_bytes() < nbytes + PAGE and view[0] == 1
    del view
    assert psutil.Process().memory_info().rss - before < nbytes / 20 and pinned_bytes() == 0


def test_thousands_of_small_arrays_share_slabs_and_never_overlap(ws):
    chance, arrays = random.Random(0), {}
    for number in range(5000):
        arrays[number] = gpuws.pinned(chance.randrange(200), "i4")
        arrays[number][:] = number
        if chance.random() < 0.3:
            arrays.pop(chance.randrange(number + 1), None)
    assert all((array == number).all() for number, array in arrays.items()) and pinned_bytes() <= 4 * MiB


def test_pinned_memory_goes_directly(ws):
    source, out = gpuws.pinned((3000, 1000), "f4", order="F"), gpuws.pinned((3000, 1000), "f4", order="F")
    source[:] = noise(source.shape, "f4")
    before = pinned_bytes()
    assert same(gpuws.to_host_async(gpuws.to_device(source), out=out).result(), source)
    assert pinned_bytes() == before  # No staging was needed.


def test_the_budget_holds_and_its_error_speaks_of_host_memory(ws):
    ws.pinned_limit = "10MiB"
    gpuws.to_device(noise(32 * MiB))  # Its staging gives way.
    first = gpuws.pinned(9 * MiB, "u1")
    for too_much in (lambda: gpuws.pinned(2 * MiB, "u1"), lambda: gpuws.pin(np.ones(2 * MiB, "u1"))):
        with pytest.raises(gpuws.OutOfMemory, match=r"pinned host memory.*pinned_limit"):
            too_much()
    small = gpuws.pinned(100)  # A slab would not fit.
    assert small.size == 100 and pinned_bytes() == first.nbytes + PAGE


def test_unaligned_overlapping_and_repeated_pins(xp):
    chance, memory, pins = random.Random(0), noise(4 * MiB), []
    for _ in range(150):
        start = chance.randrange(memory.size)
        part = memory[start : start + chance.choice([1, 100, PAGE, 300_000, 3 * MiB])]
        pins += [(gpuws.pin(part), part) for _ in range(chance.choice([1, 1, 2]))]
        while len(pins) > 5:
            pins.pop(chance.randrange(len(pins)))[0].close()
        pages = {page for p, _ in pins for page in range(p.address // PAGE, (p.address + p.nbytes - 1) // PAGE + 1)}
        assert internals.locked_bytes() == len(pages) * PAGE
        for _, part in pins:
            there = xp.empty(part.shape, "u1")
            there.set(part) if BACKEND == "cuda" else np.copyto(there, part)
            assert is_locked(part) and same(there, part)


@pytest.mark.parametrize("nbytes", [100_000, 9 * MiB])
def test_an_array_that_is_only_partly_pinned_transfers(ws, nbytes):
    source = noise(nbytes)
    expected = source.copy()
    with gpuws.pin(source[: nbytes // 2]):
        there = gpuws.to_device(source)
        source[:] = 0
        assert same(gpuws.to_host(there, out=source), expected)


def test_a_pin_holds_its_buffer_until_it_is_closed_or_collected(ws):
    pages = mmap.mmap(-1, MiB)
    with gpuws.pin(pages) as pin:
        assert pinned_bytes() == pin.nbytes == MiB
        with pytest.raises(BufferError):
            pages.close()
    pin.close()
    pages.close()
    pin = gpuws.pin(bytearray(MiB))
    assert pinned_bytes() >= MiB
    del pin
    assert pinned_bytes() == 0


def test_memory_from_native_code(ws):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.POINTER(ctypes.c_ubyte)
    pointer = libc.malloc(5 * MiB)
    array = np.ctypeslib.as_array(pointer, (5 * MiB,))
    array[:] = noise(array.size)
    with gpuws.pin(pointer, array.size), gpuws.pin(array.ctypes.data + 3, 99):
        assert is_locked(array) and same(gpuws.to_device(array), array)
    libc.free(pointer)
    assert pinned_bytes() == 0


def test_pinning_what_is_pinned_or_empty_changes_nothing(ws):
    array = gpuws.pinned(3 * MiB, "u1")
    with gpuws.pin(array[5:]), gpuws.pin(np.empty(0)):
        assert pinned_bytes() == array.nbytes
    assert pinned_bytes() == array.nbytes and is_locked(array)


def test_a_mapped_file_is_pinned_or_clearly_refused(ws, tmp_path):
    source = noise(3 * MiB)
    source.tofile(tmp_path / "a")
    for mode in ("r", "r+", "c"):
        mapped = np.memmap(tmp_path / "a", "u1", mode)
        try:
            with gpuws.pin(mapped):
                assert same(gpuws.to_device(mapped), source)
        except gpuws.Error as error:
            assert mode != "c" and BACKEND == "cuda" and "Mapped files" in str(error)
        assert same(gpuws.to_device(mapped), source)


def test_an_address_that_is_not_all_mapped_is_an_error(ws):
    libc = system.libc()
    start = libc.mmap(0, 4 * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    libc.mprotect(ctypes.c_void_p(start + 2 * PAGE), PAGE, 0)
    for address, nbytes in ((0, 8), (16, 8), (-1, 8), (1 << 70, 8), (start, 3 * PAGE), (start, 1 << 50)):
        with pytest.raises(gpuws.Error, match="not all mapped"):
            gpuws.pin(address, nbytes)
    gpuws.pin(start, 2 * PAGE).close()
    libc.munmap(start, 4 * PAGE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gpuws.pinned(-1), "not a shape"),
        (lambda: gpuws.pinned((2, 1.5)), "not a shape"),
        (lambda: gpuws.pinned(3, "flot"), "not a dtype"),
        (lambda: gpuws.pinned(3, object), "cannot hold"),
        (lambda: gpuws.pinned(1 << 60), "pinned host memory"),
        (lambda: gpuws.pin([1, 2]), "no contiguous memory"),
        (lambda: gpuws.pin(4096), "needs its length"),
        (lambda: gpuws.pin(np.ones(9), 8), "address only"),
    ],
)
def test_bad_input_is_refused(ws, call, message):
    with pytest.raises(gpuws.Error, match=message):
        call()


def test_the_total_is_listed(k):
    k.run("internals.finish_idle_work();", "locked = gpuws.pinned(3 << 20, 'u1')")
    assert "3.0 MiB of host memory pinned" in k.run("%gpu ls") and "3.0 MiB of at most" in k.run("%gpu doctor")


@pytest.mark.gpu
def test_pinned_memory_outlasts_the_work_that_uses_it(ws, xp):
    from latch import Latch

    there, array = xp.zeros(3 * MiB, "u1"), gpuws.pinned(3 * MiB, "u1")
    array[:] = 5
    latch = Latch()
    there.set(array, stream=latch.stream)
    del array
    while_busy = ws.snapshot().pinned_bytes, latch.holding
    latch.open()
    assert while_busy == (3 * MiB, True) and int(there.min()) == 5 and pinned_bytes() == 0


@pytest.mark.gpu
def test_memory_that_cupy_pinned_and_device_memory(xp):
    import cupyx

    with gpuws.pin(cupyx.empty_pinned(MiB, "u1")):
        assert pinned_bytes() == 0
    with pytest.raises(gpuws.Error, match="Only host memory"):
        gpuws.pin(xp.ones(9))
