"""The contract of a backend, and of the heap on it, for every kind of block."""

import os
import random

import numpy as np
import psutil
import pytest
from arrays import DTYPES, address, on_host
from harness import BIG, MiB, eventually, memory_in_use

from gpuws import OutOfMemory
from gpuws._data.mover import Mover, Pair
from gpuws._data.pinned import PinnedMemory
from gpuws._memory.backend import Block, Layout
from gpuws._memory.heap import Heap
from gpuws._memory.idle import IdleWork
from gpuws._memory.selection import open_backend

KINDS = [
    pytest.param(("host", True), id="memfd"),
    pytest.param(("host", False), id="host-plain"),
    pytest.param(("cuda", True), id="cuda-virtual", marks=pytest.mark.gpu),
    pytest.param(("cuda", False), id="cuda-plain", marks=pytest.mark.gpu),
]
SHAREABLE = [KINDS[0], KINDS[2]]


class Memory:
    def __init__(self, name, shareable):
        self.backend, _ = open_backend(name, shareable)
        assert (self.backend.name, self.backend.shareable) == (name, shareable)
        self.capacity = None
        self.heap = Heap(lambda: self.backend, lambda: self.capacity, lambda: None)
        pinned = PinnedMemory(lambda: self.backend, lambda: None, IdleWork(lambda: self.backend))
        self.mover = Mover(self.backend, pinned)

    def array(self, source):
        order = "F" if source.flags.f_contiguous and not source.flags.c_contiguous else "C"
        span, owner = self.heap.allocate(source.nbytes, self.backend.cards[0])
        array = self.backend.wrap(owner, span.address, 0, Layout(source.shape, source.dtype.newbyteorder("="), order))
        if isinstance(source, np.ndarray):
            self.mover.upload([Pair(array, source)])
        else:
            self.backend.write(array, source)
        return array

    def release(self):
        released = []
        self.heap.release_finished(True, (), released.extend)
        return released

    def settle(self):
        self.mover.trim()
        self.heap.take_dropped()
        eventually(lambda: self.release() is not None and not self.heap.pending)

    def in_use(self):
        if self.backend.name == "host" and not self.backend.shareable:
            return psutil.Process().memory_info().rss
        return memory_in_use(self.backend.name)


@pytest.fixture(params=KINDS)
def memory(request):
    memory = Memory(*request.param)
    memory.array(np.ones(1))  # Opens the device.
    memory.settle()
    yield memory
    memory.settle()


@pytest.mark.counts_memory
def test_memory_goes_back_to_the_system_with_the_last_view(memory):
    source = np.ones(BIG, "u1")
    memory.array(source)  # The ring's streams take device memory too, once.
    memory.settle()
    before = memory.in_use()
    array = memory.array(source)
    assert type(array) is memory.backend.xp.ndarray
    view = array[:1]
    del array
    memory.settle()
    assert round((memory.in_use() - before) / BIG) == 1
    assert memory.heap.device_bytes == BIG and int(view[0]) == 1
    del view
    memory.settle()
    assert round((memory.in_use() - before) / BIG) == 0
    assert memory.heap.device_bytes == 0


def test_any_dtype_and_layout_is_copied_exactly(memory):
    numbers = np.random.default_rng(0).integers(0, 100, (6, 8, 10))
    for dtype in DTYPES:
        whole = numbers.astype(dtype)
        for source in (whole, whole.T, whole[::2, ::-1, 3:], whole[0, 0, 0, ...], whole[:0]):
            for origin in (source, memory.backend.xp.asarray(source)):
                assert on_host(memory.array(origin)).tobytes() == source.tobytes()
    assert on_host(memory.array(numbers.astype(">i4"))).tolist() == numbers.tolist()
    assert on_host(memory.array(memory.backend.xp.asarray(numbers)[::2, ::-1])).tolist() == numbers[::2, ::-1].tolist()


def test_a_large_strided_source_is_copied_in_pieces(memory):
    source = np.arange(2 * 40 * MiB, dtype="u4").reshape(2, -1)[:, ::2]
    assert np.array_equal(on_host(memory.array(source)), source)


def test_small_arrays_share_slabs_and_never_overlap(memory):
    chance, arrays = random.Random(1), {}
    for number in range(1500):
        arrays[number] = memory.array(np.full(chance.randrange(1, 2000), number, "i4"))
        if chance.random() < 0.45:
            del arrays[chance.choice(list(arrays))]
            memory.settle()
    assert all((on_host(array) == number).all() for number, array in arrays.items())
    assert all(address(array) % 512 == 0 for array in arrays.values())
    assert memory.heap.device_bytes <= 6 * MiB
    arrays.clear()
    memory.settle()
    assert memory.heap.device_bytes == 0


@pytest.mark.occupies_card
def test_a_refused_request_changes_nothing(memory):
    with pytest.raises(OutOfMemory):
        memory.heap.allocate(4 * memory.backend.state(0).total_bytes, memory.backend.cards[0])
    memory.capacity = 4 * MiB
    with pytest.raises(OutOfMemory):
        memory.heap.allocate(5 * MiB, memory.backend.cards[0])
    assert memory.heap.device_bytes == 0 and not memory.heap.blocks


def test_the_checksum_sees_every_byte_and_its_position(memory):
    checksum = memory.backend.checksum
    for length in (1, 7, 8, 9, 15, 16, 17, 31, 4099, 3 * MiB + 5):
        array = memory.array(np.random.default_rng(length).integers(0, 255, length + 9, "u1"))
        for start in (0, 1, 4, 8):
            part = array[start : start + length]
            before = checksum(part)
            assert checksum(part.copy()) == before
            for index in {0, length // 2, length - 1}:
                part[index] ^= 1
                assert checksum(part) != before
                part[index] ^= 1
            array[start + length] ^= 1  # Just outside.
            assert checksum(part) == before
    pair = memory.array(np.array([1, 2], "i8"))
    assert checksum(pair) != checksum(pair[::-1])


def test_the_checksum_of_a_strided_view_reads_only_the_view(memory):
    grid = memory.array(np.zeros((64, 64), "f4"))
    before = memory.backend.checksum(grid[:, ::2])
    grid[:, 1::2] = 1
    assert memory.backend.checksum(grid[:, ::2]) == before
    grid[63, 62] = 1
    assert memory.backend.checksum(grid[:, ::2]) != before


def test_stored_checksums_stay_valid(memory):
    """The keeper stores these, so they are pinned to independent statements of the functions."""
    data = bytes(range(251)) * 3
    if memory.backend.name == "host":
        import xxhash

        expected = xxhash.xxh3_64_intdigest(data)
    else:
        expected, mask = 0, (1 << 64) - 1
        for position in range(-(-len(data) // 8)):
            word = int.from_bytes(data[8 * position : 8 * position + 8], "little")
            word ^= (position + 1) * 0x9E3779B97F4A7C15 & mask
            for _ in range(2):
                word = (word ^ word >> 32) * 0xD6E8FEB86659FD93 & mask
            expected = expected + (word ^ word >> 32) & mask
    assert memory.backend.checksum(memory.array(np.frombuffer(data, "u1"))) == expected


@pytest.mark.parametrize("memory", SHAREABLE, indirect=True)
def test_a_descriptor_alone_keeps_a_block(memory):
    backend = memory.backend
    array = memory.array(np.arange(MiB, dtype="i4"))
    (block,) = memory.heap.blocks.values()
    twin = Block(block.size, block.card, 0, descriptor=backend.export(block))
    assert not os.get_inheritable(twin.descriptor)
    layout = Layout(array.shape, array.dtype, "C")
    del array
    memory.settle()
    backend.attach(twin)
    os.close(backend.export(twin))  # An attached block can be handed on.
    revived = backend.wrap(backend.make_owner(twin.address, twin.size), twin.address, 0, layout)
    assert np.array_equal(on_host(revived), np.arange(MiB))
    backend.release(twin)


@pytest.mark.parametrize("memory", SHAREABLE, indirect=True)
def test_a_block_moves_behind_its_address(memory, tmp_path):
    array = memory.array(np.arange(MiB, dtype="i4"))
    (block,) = memory.heap.blocks.values()
    for count, parked in enumerate((True, False, True), 1):
        assert memory.backend.wait_idle(0, 10)
        memory.backend.move(block, parked, str(tmp_path))()
        array += 1
        assert np.array_equal(on_host(array), np.arange(MiB) + count)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("memory", KINDS[2:], indirect=True)
def test_memory_that_device_work_can_reach_stays(memory):
    from latch import Latch

    array = memory.array(np.zeros(4 * MiB, "u1"))
    latch = Latch(array)
    del array
    memory.heap.take_dropped()
    assert memory.release() == []
    assert latch.holding and memory.heap.device_bytes == 4 * MiB
    latch.open()
    memory.settle()
    assert memory.heap.device_bytes == 0


@pytest.mark.parametrize("memory", KINDS[2:3], indirect=True)
def test_the_fence_for_older_drivers_waits_for_every_stream(memory):
    from latch import Latch

    from gpuws._memory.cuda_context import Context

    context = Context(0, has_context_events=False)
    latch = Latch()
    fence = context.fence()
    assert not fence.passed()
    latch.open()
    eventually(fence.passed)
