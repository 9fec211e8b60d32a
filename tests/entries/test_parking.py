"""Parking moves the pages and keeps the address."""

import pytest
from harness import BIG, PRELUDE, Meter, require

DECLARE = f"%gpu --keep x = xp.arange({BIG // 4}, dtype='i4')"
LAST = BIG // 4 - 1
LOCATION = "row('x').location"


def test_views_and_raw_pointers_stay_valid_and_the_device_is_given_back(k, meter):
    k.run(DECLARE, "box = [x[1:]]; where = address(x)")
    assert k.run("%gpu park x") == "parked x"
    assert meter.arrays() == 0
    assert k.value("(settled().device_bytes, ws.snapshot().parked_bytes)") == (0, BIG)
    k.run("box[0] += 1")
    assert k.value(f"({LOCATION}, address(x) == where, int(x[0]), int(x[-1]))") == ("parked", True, 0, LAST + 1)
    assert k.run("%gpu unpark --all") == "unparked x"
    assert meter.arrays() == 1
    assert k.value(f"({LOCATION}, address(x) == where, int(box[0][-1]))") == ("device", True, LAST + 1)
    k.run("%gpu park --all", "del box\n%gpu free x")
    assert k.value("settled().parked_bytes") == 0


def test_a_cell_that_uses_a_parked_array_brings_it_back(k):
    k.run("%gpu x = xp.ones(1 << 20)", "head = x[:1]", "%gpu park x")
    for cell in ("%gpu ls", "%gpu why x", "y = 'x'  # x", "%gpu park x", "np.x = 1; del np.x"):
        k.run(cell)
        assert k.value(LOCATION) == "parked", cell
    for cell in ("%gpu --keep x = undefined\nx.sum()", "%%gpu build x\nx = undefined\nx[0] = 1"):
        assert k.attempt(cell).error == "NameError"  # It is not fetched only to be replaced.
        assert k.value(LOCATION) == "parked", cell
    for cell in ("x.sum()", "head.shape", "f'{x[0]}'", "%gpu y = x * 2", "%gpu x = xp.ones(1 << 20)\nx.sum()"):
        k.run("%gpu park x", cell)
        assert k.value(LOCATION) == "device", cell


def test_without_room_it_stays_parked_and_still_works(k):
    k.run("%gpu x = xp.ones(1 << 20)", "%gpu park x", "ws.capacity = '8MiB'", "%gpu other = xp.ones(1 << 20)")
    assert k.run("float(x.sum())") == "1048576.0" and k.value(LOCATION) == "parked"
    assert "parked other" in k.run("%gpu unpark x")
    assert "No room for other" in k.refusal("%gpu unpark x other")


def test_small_arrays_move_with_their_slab_and_new_ones_avoid_it(k):
    assert (
        k.run("%gpu x = np.array([1])\n%gpu y = np.array([2])", "%gpu park x")
        == "parked x; also y, as small arrays share a block"
    )
    k.run("%gpu z = np.array([3])")
    assert k.value("[a.location for a in settled().arrays]") == ["parked", "parked", "device"]


@pytest.mark.counts_memory
def test_an_array_stays_parked_over_a_crash_and_a_waiting_one_can_be_parked(lab):
    k = lab.kernel()
    k.run(DECLARE, "%gpu park x", "ws['x'][0] = 7", DECLARE.replace("x =", "y ="))
    k.restart(crash=True)
    k.run(PRELUDE, "%gpu warm = np.array([1])")
    meter = Meter()
    k.run("%gpu park y")
    assert meter.arrays() == -1
    k.restart()
    k.run(PRELUDE, "%gpu restore")
    assert k.value("[a.location for a in settled().arrays]") == ["parked", "parked"]
    assert k.run("int(x[0]), int(y[-1])") == f"(7, {LAST})" and k.value(LOCATION) == "device"
    k.run("x[0] = 8")
    k.restart(crash=True)
    assert k.run(PRELUDE, "int(ws['x'][0]), row('x').location") == "(8, 'device')"


def test_parking_first_checks_that_there_is_room(k):
    k.run(DECLARE, "backend = internals.backend(); backend.parking_room = lambda directory: (1 << 20, 'the place')")
    try:
        assert f"needs {BIG >> 20}.0 MiB, but the place has only 1.0 MiB" in k.refusal("%gpu park x")
    finally:
        k.run("del backend.parking_room")
    assert k.value(f"({LOCATION}, int(x[-1]))") == ("device", LAST)


def test_an_unwritable_park_directory_loses_nothing(lab, tmp_path):
    (tmp_path / "file").touch()
    k = lab.kernel(GPUWS_BACKEND="host", GPUWS_PARK_DIR=tmp_path / "file" / "below")
    assert "Set GPUWorkspace.park_dir" in k.refusal(f"{DECLARE}\n%gpu park x")
    assert k.value(f"({LOCATION}, int(x[-1]))") == ("device", LAST)


def test_nothing_moves_by_itself_while_another_thread_runs(k):
    k.run("import threading, concurrent.futures; ws.capacity = '16MiB'; stop = threading.Event()")
    k.run("%gpu x = xp.ones(1 << 20)\n%gpu y = xp.ones(1 << 20)\n%gpu park x")
    k.run("worker = threading.Thread(target=stop.wait, name='loader'); worker.start()")
    try:
        k.run("x.shape")
        assert k.value(LOCATION) == "parked"
        assert "other threads may be using them (loader)" in k.refusal("%gpu z = xp.ones(2 << 20)")
    finally:
        k.run("stop.set(); worker.join()")
    k.run("pool = concurrent.futures.ThreadPoolExecutor(); pool.submit(int).result(); time.sleep(0.1)")
    assert "parked y" in k.run("%gpu z = xp.ones(2 << 20)")
    k.run("pool.shutdown()")


def test_the_idle_thread_that_zarr_leaves_behind_stops_no_move(sh):
    require("zarr")
    sh.run("import zarr; zarr.ones(3)[:]; ws.capacity = '10MiB'", "%gpu x = xp.ones(1 << 20)")
    assert "parked x" in sh.run("time.sleep(0.1)", "%gpu y = xp.ones(1 << 20)")


@pytest.mark.gpu
def test_cuda_libraries_work_on_parked_memory(k):
    k.run("%gpu x = xp.eye(1024, dtype='f4') * 2", "%gpu park x", "m = ws['x']\nws.park('x');")
    results = "(float((m @ m)[5, 5]), float(xp.fft.fft(m[0])[3].real), float(xp.linalg.inv(m)[0, 0]))"
    assert k.value(f"({results}, {LOCATION})") == ((4, 2, 0.5), "parked")


@pytest.mark.gpu
def test_a_fault_in_the_work_that_parking_waits_for_ends_the_wait(lab):
    k = lab.kernel()
    k.run(DECLARE, "from latch import ruin_context_in")
    assert "Restart the kernel" in k.refusal("ruin_context_in(0.3)\n%gpu park x")
    assert "Restart the kernel" in k.refusal("%gpu park x")
    k.restart()
    assert k.run(PRELUDE, "int(ws['x'][-1])") == str(LAST)
