"""The Python API, from plain scripts and from threads."""

import pickle
import textwrap

import pytest
from harness import BACKEND, repeats

import gpuws

START = """
import gc, sys, threading, gpuws
ws, xp = gpuws.workspace(), gpuws.xp
"""


def run(lab, code, **env):
    return lab.script(START + textwrap.dedent(code), **env)


def test_a_script_needs_no_ipython_and_no_keeper(lab):
    code = """
    calls = []
    def make(): return calls.append(1) or xp.arange(4)
    w = ws.declare("w", make, key={"n": 4})
    assert ws.declare("w", make, key={"n": 4}) is w is ws["w"] and len(calls) == 1
    assert "w" in ws and list(ws) == ["w"] and "other" not in ws
    w = ws.declare("w", make, key={"n": 5}); w = ws.declare("w", make, key={"n": 5}, fresh=True)
    assert len(calls) == 3
    ws.keep("w"); del w
    assert ws["w"].tolist() == [0, 1, 2, 3]
    ws.unkeep("w")
    assert list(ws) == []
    if xp.__name__ == "cupy": ws.trim()  # On a card that other tests are using, it can be pending for a moment.
    assert ws.snapshot().device_bytes == 0
    v = ws.declare("v", make, keep=True); ws.free("v")
    assert "v" not in ws and v.tolist() == [0, 1, 2, 3] and ws.snapshot().arrays[0].dropped
    print("IPython" in sys.modules, ws.snapshot().backend)
    """
    assert run(lab, code) == f"False {BACKEND}"
    assert lab.keeper() is None


def test_the_api_protects_modified_kept_arrays(sh):
    sh.run("w = ws.declare('w', lambda: xp.zeros(2), key=xp.ones(2), keep=True); w += 1")
    assert sh.value("ws.declare('w', list, key=xp.ones(2)) is w")
    refusal = sh.attempt("ws.declare('w', list, key=xp.zeros(2))").traceback
    assert "(key changed)" in refusal and "ws.free('w')" in refusal and "ws.restore('w')" in refusal


def test_a_snapshot_is_immutable_and_true(sh):
    sh.run("%gpu --keep x = xp.ones((2, 3), 'f4')", "s = ws.snapshot(); (a,) = s.arrays")
    facts = sh.value("(a.name, a.shape, a.dtype, a.nbytes, a.address == address(x), a.location, a.kept, a.holders)")
    assert facts == ("x", (2, 3), "float32", 24, True, "device", True, ())
    assert sh.attempt("a.kept = False").error == sh.attempt("s.arrays = ()").error == "FrozenInstanceError"
    sh.run("%gpu free x")
    assert sh.value("(len(s.arrays), s.device_bytes, settled().device_bytes)") == (1, 2 << 20, 0)


def test_threads_that_declare_one_name_evaluate_it_once(lab):
    code = """
    calls, results, barrier = [], [], threading.Barrier(8)
    def work():
        barrier.wait()
        results.append(ws.declare("shared", lambda: calls.append(1) or xp.ones(1 << 20)))
    threads = [threading.Thread(target=work) for _ in range(8)]
    [t.start() for t in threads]; [t.join() for t in threads]
    print(len(calls), len(results), len(set(map(id, results))))
    """
    assert run(lab, code) == "1 8 1"


def test_threads_never_evaluate_one_name_at_the_same_time(lab):
    code = """
    inside, crowds = [], []
    def make():
        inside.append(1); threading.Event().wait(0.002); crowds.append(len(inside)); inside.pop()
        return xp.ones(1)
    threads = [threading.Thread(target=lambda: [ws.declare("x", make, fresh=True) for _ in range(40)]) for _ in "abc"]
    [t.start() for t in threads]; [t.join() for t in threads]
    print(len(crowds), max(crowds))
    """
    assert run(lab, code) == "120 1"


def test_a_stored_reference_to_a_public_function_names_no_private_module():
    stored = pickle.dumps([gpuws.load, gpuws.to_device])
    assert b"gpuws._" not in stored and pickle.loads(stored) == [gpuws.load, gpuws.to_device]


def test_there_is_no_second_workspace():
    with pytest.raises(gpuws.Error, match=r"gpuws\.workspace\(\)"):
        gpuws.GPUWorkspace()


def test_threads_declare_and_drop_at_once(lab):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    def work(thread):
        for round in range(60):
            value = thread * 100 + round
            a = ws.declare(f"a{thread}", lambda: xp.full(10 if round % 3 else 1 << 19, value), key=round)
            ws.snapshot()
            assert int(a[0]) == int(a[-1]) == value
    with ThreadPoolExecutor(8) as pool: list(pool.map(work, range(8)))
    ws.trim(); print(ws.snapshot().device_bytes)
    """
    assert run(lab, code, GPUWS_WORKSPACE="threads") == "0"


def test_a_declaration_may_declare(sh):
    sh.run("def make(): return ws.declare('inner', lambda: xp.ones(1 << 20), keep=True) * 2", "%gpu outer = make()")
    assert sh.value("(float(ws['inner'][-1]), float(outer[-1]))") == (1, 2)


def test_an_interrupt_at_any_moment_leaves_a_whole_array_and_leaks_nothing(lab):
    code = """
    import random, signal
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.unraisablehook = lambda details: None  # Python reports an interrupt that lands in a finalizer.
    chance, interrupted = random.Random(0), 0
    ws.declare("a", lambda: xp.full(1 << 18, 0), keep=True)
    for round in range(1, 400):
        before = int(ws["a"][0])
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-3))
            ws.declare("a", lambda: xp.full(1 << 18 if round % 2 else 9, round), key=round)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupted += 1
        assert int(ws["a"][0]) == int(ws["a"][-1]) in (before, round)
    ws.free("a"); ws.trim()
    print(interrupted > 10, ws.snapshot().device_bytes)
    """
    assert run(lab, code, GPUWS_WORKSPACE="interrupts") == "True 0"


def test_thousands_of_small_arrays_are_cheap_under_a_low_descriptor_limit(lab):
    count = repeats(2000, 10_000)
    code = f"""
    import resource, numpy as np
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    arrays = [ws.declare(f"a{{i}}", lambda: np.full(256, i, "f4")) for i in range({count})]
    assert all(float(arrays[i][-1]) == i for i in range(0, {count}, 97))
    print(ws.snapshot().device_bytes >> 20)
    """
    assert run(lab, code, GPUWS_WORKSPACE="many") == str(count // 1000)


def test_exit_is_clean_with_arrays_and_work_in_flight(lab):
    code = """
    a = ws.declare("a", lambda: xp.ones(1 << 24), keep=True); b = ws.declare("b", lambda: xp.ones(9))
    head = ws.declare("c", lambda: xp.ones(1 << 22))[:1]
    class Late:
        def __del__(self): self.b.tobytes() if xp.__name__ == "numpy" else self.b.data.memset(0, 8)
    late = Late(); late.b = b
    ws.park("b")
    for _ in range(50): a *= 1.5
    print("end")
    """
    assert run(lab, code, GPUWS_WORKSPACE="exit") == "end"


def test_a_change_of_device_moves_the_contents(lab):
    """Runs on a host backend that has been given two devices, as few machines have two cards."""
    code = """
    import internals
    internals.backend().cards = ("host", "second")
    a = ws.declare("a", lambda: xp.zeros(3), keep=True); a += 1
    a = ws.declare("a", list, device=1)
    (info,) = ws.snapshot().arrays
    assert ws.declare("a", list) is a
    try: ws.declare("a", list, key=1)
    except gpuws.Error: print(a.tolist(), info.device, info.kept)
    """
    assert run(lab, code, GPUWS_BACKEND="host") == "[1.0, 1.0, 1.0] 1 True"
