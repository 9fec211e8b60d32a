"""to_device, to_host, their asynchronous forms, and map_chunks."""

import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import internals
import numpy as np
import pytest
from arrays import always_ring_above, noise, on_host, random_array, random_view, same
from harness import MiB, eventually, pinned_bytes, require

import gpuws
from gpuws._data import mover
from gpuws._memory import system
from gpuws._memory.bus import LockRefused


@pytest.fixture(autouse=True)
def staged(ws, monkeypatch):
    """The host backend has no need of staging, but it can run the same code. So can arrays that are quick to make."""
    always_ring_above(monkeypatch, 2 * MiB)
    monkeypatch.setattr(internals.backend().bus, "needs_staging", True)


@pytest.mark.parametrize("largest_direct", [MiB, 16], ids=["direct", "ring"])
def test_any_dtype_strides_and_byte_order_go_up_and_down_exactly(xp, monkeypatch, largest_direct):
    always_ring_above(monkeypatch, largest_direct)
    chance = random.Random(0)
    for _ in range(300):
        source = random_array(chance)
        there = gpuws.to_device(source)
        assert type(there) is xp.ndarray and there.dtype.isnative and same(there, source)
        back = gpuws.to_host(there)
        assert type(back) is np.ndarray and same(back, source) and not np.shares_memory(back, source)
        out = np.zeros((*source.shape, 2), source.dtype)[..., 1]
        assert gpuws.to_host(there, out=out) is out and same(out, source)


@pytest.mark.parametrize("shape", [(20 * MiB + 3,), (3, 5 * MiB + 1), (1500, 70, 33)])
@pytest.mark.parametrize("dtype", ["u1", ">f4"])
def test_large_arrays_of_any_strides(xp, shape, dtype):
    whole = noise(shape, dtype)
    there = gpuws.to_device(whole)
    for seed in range(3):
        source, view = (random_view(random.Random(seed), array) for array in (whole, there))
        assert same(gpuws.to_device(source), source)
        assert same(gpuws.to_host(view), source)
        assert same(gpuws.to_host(view, out=np.empty(source.shape, dtype, "F")), source)


def test_out_on_the_device_may_be_a_view(xp):
    source, whole = noise((3000, 1000), "i4"), xp.zeros((3000, 2000), "i4")
    gpuws.to_device(source, out=whole[:, 1::2])
    assert same(whole[:, 1::2], source) and not whole[:, ::2].any()
    gpuws.to_device(whole[:, 1::2], out=whole[:, ::2])
    assert same(whole[:, ::2], source)


def test_fortran_order_memmaps_broadcasts_lists_and_dicts(xp, tmp_path):
    source = noise((1000, 3000), "f4")
    assert gpuws.to_host(gpuws.to_device(source.T)).flags.f_contiguous
    mapped = np.memmap(tmp_path / "a", "f4", "w+", shape=source.shape)
    gpuws.to_host(gpuws.to_device(source), out=mapped)
    assert same(gpuws.to_device(np.memmap(tmp_path / "a", "f4", "r", shape=source.shape)), source)
    assert same(gpuws.to_device(np.broadcast_to(source[0], source.shape)), np.tile(source[0], (1000, 1)))
    weights = gpuws.to_device({"w": source, "b": [1.0, 2.0]})
    back = gpuws.to_host_async(weights).result()
    assert list(back) == ["w", "b"] and same(back["w"], source) and back["b"].tolist() == [1.0, 2.0]


def test_tensors_as_source_and_as_out(xp):
    require("torch")
    import torch

    tensor = torch.arange(3 * MiB, dtype=torch.int32)
    out = torch.empty_like(tensor)
    assert gpuws.to_host(torch.from_dlpack(gpuws.to_device(tensor)), out=out) is out and torch.equal(out, tensor)


def test_out_may_overlap_its_source(ws):
    source = noise(8 * MiB)
    expected = source[::-1].copy()
    assert same(gpuws.to_host(source[::-1], out=source), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda xp: gpuws.to_device(np.array(["a"])), "GPU cannot hold"),
        (lambda xp: gpuws.to_host(xp.ones(3), out=np.ones(4)), "must agree"),
        (lambda xp: gpuws.to_host(xp.ones(3), out=np.ones(3, "f4")), "must agree"),
        (lambda xp: gpuws.to_host(xp.ones(3), out=[0, 0, 0]), "writable array on the host"),
        (lambda xp: gpuws.to_host_async(xp.ones(3), out=np.broadcast_to(1.0, 3)), "writable array on the host"),
        (lambda xp: gpuws.to_device({"a": [1]}, out=xp.ones(1)), "same keys"),
        pytest.param(
            lambda xp: gpuws.to_device(np.broadcast_to(1, 1 << 45)),
            "No room|RAM available",
            marks=pytest.mark.occupies_card,
        ),
        (lambda xp: gpuws.map_chunks(np.ones(3), abs), "function comes first"),
        (lambda xp: gpuws.map_chunks(abs, np.float32(1)), "at least one axis"),
        (lambda xp: gpuws.map_chunks(abs, np.ones(3), rows=0), "rows must be"),
        (lambda xp: gpuws.map_chunks(abs, np.ones(3), out=np.ones(4)), "with 3 rows"),
        (lambda xp: gpuws.map_chunks(abs, np.ones(3), out=np.ones(3, "f4")), "Make them agree"),
        (lambda xp: gpuws.map_chunks(xp.sum, np.ones(3)), "one row for each"),
        (lambda xp: gpuws.map_chunks(abs, (a := np.ones(9))[1:], out=a[:-1]), "overlaps"),
    ],
)
def test_bad_input_is_refused(xp, call, message):
    with pytest.raises(gpuws.Error, match=message):
        call(xp)


def test_an_asynchronous_transfer_keeps_its_arrays_alive_and_no_longer(ws, xp):
    source = noise(9 * MiB).copy()
    expected, alive = source.copy(), weakref.ref(source)
    with internals.ring_turn(True):  # Holds the transfer up.
        transfer = gpuws.to_device_async(source)
        del source
        gc.collect()
        assert alive() is not None and not transfer.done
        with pytest.raises(TimeoutError):
            transfer.result(0.01)
    assert same(transfer.result(), expected) and transfer.done and alive() is None


def test_parking_waits_for_a_transfer_in_the_background(k):
    k.run("%gpu a = xp.ones(9 << 20, 'u1')", "import threading; turn = internals.ring_turn(True)")
    k.run("turn.acquire(); t = gpuws.to_device_async(np.full(a.size, 7, 'u1'), out=a)")
    k.run("threading.Timer(0.2, turn.release).start(); ws.park('a'); was_done = t.done")
    assert k.value("(was_done, row('a').location, int(a.min()))") == (True, "parked", 7)


def test_many_threads_transfer_at_once(xp):
    def round_trip(seed):
        source = noise((seed + 1) * MiB, seed=seed)
        return same(gpuws.to_host(gpuws.to_device_async(source).result()), source)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(round_trip, range(12)))


@pytest.mark.parametrize("limit", [0, 8 * MiB])
def test_transfers_work_within_any_pinned_budget(ws, limit):
    ws.pinned_limit, source = limit, noise(64 * MiB)
    assert same(gpuws.to_host(gpuws.to_device(source)), source)
    assert limit // 4 <= pinned_bytes() <= limit


def test_transfers_work_when_the_system_will_lock_little(ws, monkeypatch):
    bus, source = internals.backend().bus, noise(64 * MiB)
    lock = bus.lock

    def stingy_lock(address, nbytes, read_only):
        if nbytes > 4 * MiB:
            raise LockRefused("the system will lock no more")
        lock(address, nbytes, read_only)

    monkeypatch.setattr(bus, "lock", stingy_lock)
    assert same(gpuws.to_host(gpuws.to_device(source)), source)
    with pytest.raises(gpuws.OutOfMemory, match="pinned host memory: the system will lock no more"):
        gpuws.pinned(5 * MiB, "u1")


def test_an_interrupted_transfer_has_stopped_writing_when_it_raises(xp, monkeypatch):
    there, drain, calls = gpuws.to_device(np.ones(256 * MiB, "u1")), mover._drain, []
    out = np.zeros(there.shape, "u1")

    def interrupting(part, staged):
        calls.append(threading.get_ident())
        if calls[0] == threading.get_ident() and calls.count(calls[0]) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        eventually(lambda: internals.ring_is_stopping(False))
        drain(part, staged)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mover, "_drain", interrupting)
        gpuws.to_host(there, out=out)
    assert 0 < np.count_nonzero(out) < out.size
    out[:] = 0
    assert gpuws.to_host(there).all() and not out.any()


def test_an_interrupt_at_any_point_of_a_wait_leaves_transfers_working(ws):
    def interrupt_once(frame, event, argument):
        if not next(countdown):
            raise KeyboardInterrupt

    for point in range(60):
        transfer, countdown = gpuws.to_device_async(np.ones(9 * MiB, "u1")), itertools.count(point, -1)
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt_once)
            transfer.result()
            sys.setprofile(None)
        assert on_host(transfer.result(20)).all()


def test_arrays_that_together_exceed_ram_are_refused(xp):
    member = xp.broadcast_to(xp.ones(1, "u1"), (system.available_ram() // 4,))
    with pytest.raises(gpuws.OutOfMemory, match="RAM available"):
        gpuws.to_host(dict.fromkeys("abcdefgh", member))


def test_a_device_array_may_overlap_its_target(xp):
    source = noise(8 * MiB)
    there = gpuws.to_device(source)
    gpuws.to_device(there[:-1], out=there[1:])
    assert same(there[1:], source[:-1])


def test_staging_is_bounded_and_trim_gives_it_back(ws):
    gpuws.to_host(gpuws.to_device(np.ones(600 * MiB, "u1")))
    assert 0 < pinned_bytes() < 256 * MiB
    ws.trim()
    assert pinned_bytes() == 0


def test_map_chunks_gives_what_the_function_gives_for_the_whole(xp):
    source = np.random.default_rng(0).integers(0, 99, (10_001, 300)).astype(">i4")
    for rows in (None, 7000, np.int8(99)):
        assert same(gpuws.map_chunks(lambda x: x.sum(1, "i8"), source, rows=rows), source.sum(1, "i8"))
    assert same(gpuws.map_chunks(lambda x: x[:, ::2] > 5, source.T, rows=70), source.T[:, ::2] > 5)
    assert same(gpuws.map_chunks(lambda x: x / 2, source[:0]), source[:0] / 2)
    counts = []
    assert gpuws.map_chunks(lambda x: counts.append(len(x)), source, rows=4000) is None
    assert counts == [4000, 4000, 2001]


def test_map_chunks_in_place_on_a_memmap_with_a_function_that_reuses_its_buffer(xp, tmp_path):
    data, buffer = np.memmap(tmp_path / "a", "i4", "w+", shape=(24, MiB)), xp.empty((2, MiB), "i4")
    data[:] = np.arange(24)[:, None]
    assert gpuws.map_chunks(lambda x: xp.multiply(x, 3, out=buffer), data, out=data, rows=2) is data
    assert (np.fromfile(tmp_path / "a", "i4").reshape(24, -1) == 3 * np.arange(24)[:, None]).all()


def test_map_chunks_passes_on_the_functions_error_and_keeps_no_chunk(ws):
    chunks = []

    def fail_on_the_third(chunk):
        chunks.append(weakref.ref(chunk))
        return chunk if len(chunks) < 3 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        gpuws.map_chunks(fail_on_the_third, np.ones((9, MiB)), rows=1)
    assert [chunk() is None for chunk in chunks[:2]] == [True, True]


def test_a_forked_child_on_the_host_backend_can_transfer(lab):
    script = """
    import os, warnings, gpuws, numpy as np
    warnings.simplefilter("ignore")
    def total(): return gpuws.to_device_async(np.ones(9 << 20, "u1")).result().sum()
    total()
    if not os.fork(): os._exit(int(total() >> 20))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert lab.script(script, GPUWS_BACKEND="host") == "9"


def test_shell_commands_and_forked_workers_are_quiet_after_transfers(lab):
    k = lab.kernel()
    k.run("%gpu a = np.ones(64 << 20, 'u1')", "%gpu save a a.npy", "%gpu load b a.npy", "%gpu park b", "%gpu panel")
    k.run("gpuws.map_chunks(lambda chunk: chunk + 1, gpuws.to_host(a).reshape(8, -1), rows=1);")
    k.run("for _ in range(3): gpuws.to_device_async(gpuws.to_host_async(a).result()[::2]).result()")
    assert k.run("under_way = [gpuws.to_host_async(a) for _ in range(9)]\n!echo shell") == "shell"
    pool = "import multiprocessing as mp\nwith mp.get_context('fork').Pool(2) as pool: print(pool.map(abs, [-1, 2]))"
    assert k.run(pool) == "[1, 2]"
    assert k.value("[bool(transfer.result().all()) for transfer in under_way]") == [True] * 9


def test_exit_with_pinned_memory_and_copies_in_flight_is_clean(lab):
    script = """
    import gpuws, numpy as np
    a = gpuws.workspace().declare("a", lambda: np.ones(256 << 20, "u1"))
    locked, pin = gpuws.pinned(a.shape, "u1"), gpuws.pin(ordinary := np.ones(1 << 20))
    transfers = [gpuws.to_host_async(a, out=out) for out in (None, locked, None, locked)]
    transfers += [gpuws.to_device_async(np.broadcast_to(np.uint8(1), a.shape), out=a) for _ in range(99)]
    print(transfers[-1].done)
    """
    assert lab.script(script) == "False"


@pytest.mark.gpu
@pytest.mark.parametrize("nbytes", [4096, 16 * MiB])
def test_a_download_comes_after_the_work_on_the_current_stream(xp, nbytes):
    from latch import Latch

    array = xp.zeros(nbytes, "u1")
    gpuws.to_host_async(array).result()
    latch = Latch(array)
    with latch.stream:
        transfer = gpuws.to_host_async(array)
        with pytest.raises(TimeoutError):
            transfer.result(0.05)
        threading.Timer(0.05, latch.open).start()
        assert gpuws.to_host(array)[:4096].min() == 7
    assert transfer.result()[:4096].min() == 7


@pytest.mark.gpu
def test_a_transfer_does_not_wait_for_other_streams(ws, xp):
    from latch import Latch

    source, target = noise(16 * MiB), xp.zeros(16 * MiB, "u1")
    gpuws.to_host(gpuws.to_device(source, out=target))
    latch = Latch()
    back = gpuws.to_host(gpuws.to_device(source[::-1], out=target))
    was_holding = latch.holding
    latch.open()
    assert was_holding and same(back, source[::-1]) and same(on_host(target), back)


@pytest.mark.gpu
def test_map_chunks_takes_more_than_the_device_has_room_for(xp):
    source, pool = np.broadcast_to(np.arange(MiB, dtype="f4"), (1024, MiB)), xp.get_default_memory_pool()
    pool.set_limit(pool.used_bytes() + source.nbytes * 3 // 4)
    try:
        assert same(gpuws.map_chunks(lambda x: x.max(1), source), np.full(1024, MiB - 1, "f4"))
    finally:
        pool.set_limit(0)
