"""Running device work: nothing that it can reach is freed, and nothing of ours waits for it."""

import signal

import pytest
from harness import BIG, eventually

pytestmark = pytest.mark.gpu


@pytest.fixture
def latched(k):
    """`a` is being written by a kernel that runs until `latch.open()`."""
    # A kernel's first launch would wait for the latch.
    k.run("from latch import Latch", "int(xp.zeros(9, 'u1').max())", "%gpu a = xp.zeros(128 << 20, 'u1')")
    k.run("latch = Latch(a)")
    yield k
    k.run("latch.open()")


def test_a_dropped_array_is_pending_until_earlier_work_ends(k, meter, latched):
    k.run("a", "del a", "%gpu ls")
    assert k.value("(latch.holding, row('a').location, ws.snapshot().pending_bytes)") == (True, "pending", BIG)
    assert meter.arrays() == 1 and "pending" in k.run("%gpu why a")
    k.run("%gpu b = xp.zeros(128 << 20, 'u1')")
    assert k.value("latch.holding")
    k.run("latch.open()")
    eventually(lambda: meter.arrays() == 1)  # With no further cell.
    assert k.value("int(b.max())") == 0


def test_a_range_of_a_slab_is_not_reused_under_running_work(k):
    k.run(
        "from latch import Latch",
        "%gpu neighbour = np.array([1])",
        "%gpu a = xp.zeros(999, 'u1')",
        "latch = Latch(a); del a",
    )
    k.run("%gpu b = xp.zeros(999, 'u1')", "latch.open()")
    assert k.value("int(b.max())") == 0


def test_later_work_does_not_delay_a_release(k, meter):
    k.run("from latch import Latch; Latch().open()", f"%gpu a = xp.zeros({BIG}, 'u1')", "del a; latch = Latch()")
    try:
        assert k.value("([a.location for a in ws.snapshot().arrays], latch.holding)") == ([], True)
        assert meter.arrays() == 0
    finally:
        k.run("latch.open()")


def test_an_interrupt_returns_the_prompt_and_frees_nothing_in_use(latched):
    k = latched
    request = k.start(
        "def wait(b):\n    print('started', flush=True)\n    while latch.holding: time.sleep(0.01)\nwait(a)"
    )
    k.finish(request, until="started")
    k.manager.signal_kernel(signal.SIGINT)
    assert k.finish(request).error == "KeyboardInterrupt"
    k.run("del a")
    assert k.value("(latch.holding, row('a').location)") == (True, "pending")


def test_a_declaration_that_needs_the_room_waits_for_pending_frees(latched):
    k = latched
    k.run(f"ws.capacity = {BIG}; ws.auto_park = False; del a")
    k.run("import threading; threading.Timer(0.3, latch.open).start()\n%gpu b = xp.zeros(128 << 20, 'u1')")
    assert k.value("int(b.max())") == 0


def test_parking_waits_for_queued_writes(latched):
    k = latched
    k.run("import threading; threading.Timer(0.3, latch.open).start()\n%gpu park a")
    assert k.value("(int(a[0]), row('a').location)") == (7, "parked")


def test_a_parked_array_stays_parked_while_the_device_is_busy(k):
    k.run("from latch import Latch", "%gpu a = xp.zeros(4 << 20, 'u1')", "%gpu park a", "latch = Latch()", "a.shape")
    assert k.value("(latch.holding, row('a').location)") == (True, "parked")
    k.run("latch.open()", "a.shape")
    assert k.value("row('a').location") == "device"


def test_a_drop_does_not_spoil_a_graph_capture(k):
    k.run("%gpu a = xp.zeros(4 << 20, 'u1')\n%gpu b = xp.zeros(4 << 20, 'u1')\n%gpu c = xp.zeros(9)", "c += 1")
    k.run(
        """
        del a
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture(xp.cuda.runtime.streamCaptureModeGlobal)
            c += 1
            del b
            time.sleep(0.6)
            graph = stream.end_capture()
            graph.launch()
            stream.synchronize()
        """
    )
    assert k.value("(float(c[0]), [a.name for a in ws.snapshot().arrays])") == (2, ["c"])
