"""The store's bookkeeping: an entry's states, what it costs, and faults in the middle of it."""

import ast
import re
import textwrap

import pytest
from harness import ROOT, repeats

from gpuws._entries.entry import NEXT_STATES

# Work is counted in lines of gpuws that run, on any thread, which a busy machine does not change.
COUNTING = """
import os, sys, threading, gpuws, numpy as np
ws, lines, package = gpuws.workspace(), 0, os.path.dirname(gpuws.__file__)
def count(frame, event, argument):
    global lines
    lines += 1
    return count if frame.f_code.co_filename.startswith(package) else None
threading.settrace(count)
def cost(action):
    before = lines
    sys.settrace(count); action(); sys.settrace(None)
    return lines - before
"""
FREE_A_DICT = """
def measure(n):
    ws.declare("d", lambda: {key: np.zeros(1) for key in range(n)}, keep=True)
    spent = cost(lambda: ws.free("d"))
    assert "d" not in ws
    return spent
"""
PIN_NEIGHBOURS = """
def measure(n):
    memory = np.zeros(n * 8, "u1")
    def pin_and_close():
        for pin in [gpuws.pin(memory[start : start + 8]) for start in range(0, memory.size, 8)]: pin.close()
    return cost(pin_and_close)
"""


def run(lab, code, **env):
    start = "import time, gpuws, internals\nws, xp = gpuws.workspace(), gpuws.xp\n"
    finished = lab.python("-c", start + textwrap.dedent(code), **env)
    assert finished.returncode == 0, finished.stderr
    return finished


def test_the_manual_draws_the_states_that_the_code_has():
    drawn = re.findall(r"^ +(\w+) --> (\w+)$", (ROOT / "docs/internals/architecture.md").read_text(), re.MULTILINE)
    assert set(drawn) == {(state, following) for state in NEXT_STATES for following in NEXT_STATES[state]}


@pytest.mark.parametrize(
    ("ending", "state"), [("del x", "live"), ("%gpu free x", "freed"), ("%gpu x = np.array([5])", "replaced")]
)
def test_an_entry_is_released_only_with_its_last_view(sh, ending, state):
    sh.run("%gpu x = np.array([1, 2])", "entry, view = internals.entry('x'), x[1:]", ending)
    assert sh.value("(entry.state, view.tolist())") == (state, [2])
    sh.run("del view", "settled();")
    assert sh.value("entry.state") == "released"


@pytest.mark.parametrize("work", [FREE_A_DICT, PIN_NEIGHBOURS], ids=["freeing a dict", "pins that share pages"])
def test_four_times_as_many_cost_about_four_times_as_much(lab, work):
    code = f"{COUNTING}{work}\nmeasure(9); print((measure(150), measure(600)))"
    # The bookkeeping is the same on CUDA, where polling the device would add to the count.
    few, many = ast.literal_eval(lab.script(code, GPUWS_WORKSPACE="w", GPUWS_BACKEND="host"))
    assert many < 6 * few


def test_a_chore_that_fails_is_said_once_and_stops_no_other(lab):
    code = """
    def fail(): raise RuntimeError("out of order")
    internals.routine_chores().insert(0, fail)
    a = ws.declare("a", lambda: xp.ones(1 << 20)); entry = internals.entry("a")
    internals.await_housekeeping()
    del a
    deadline = time.monotonic() + 20
    while entry.state != "released" and time.monotonic() < deadline: internals.await_housekeeping()
    print(entry.state)
    """
    finished = run(lab, code)
    assert finished.stdout == "released\n" and finished.stderr.count("housekeeping failed (RuntimeError: out of") == 1


def test_a_release_that_fails_halfway_repeats_none_and_loses_no_other(lab):
    code = """
    backend, released = internals.backend(), []
    def release(block, release=backend.release):
        released.append(block.id)
        if len(released) == 2: raise OSError("the driver refuses")
        release(block)
    arrays = [ws.declare(f"a{n}", lambda: xp.ones(2 << 20, "u1")) for n in range(4)]
    ws.trim(); backend.release = release
    with internals.transaction(): arrays.clear()
    deadline = time.monotonic() + 20
    while len(released) < 4 and time.monotonic() < deadline: internals.await_housekeeping()
    state = ws.snapshot()
    b = ws.declare("b", lambda: xp.asarray([1]))
    print(len(released), len(set(released)), state.device_bytes >> 20, state.arrays, b)
    """
    finished = run(lab, code, GPUWS_WORKSPACE="w")
    assert finished.stdout == "4 4 2 () [1]\n"  # The block that the driver kept still counts.
    assert finished.stderr.count("the driver refuses") == 1


def test_an_array_that_expires_while_its_declaration_is_checked_is_built_again(lab):
    start = "import os, gpuws; a = gpuws.workspace().declare('a', lambda: gpuws.xp.asarray([1])); os._exit(0)"
    lab.script(start, GPUWS_WORKSPACE="w")
    code = """
    backend = internals.backend()
    def checksum_after_expiry(array):
        del backend.checksum
        ws.linger = 0.001; ws.keep("a"); ws.unkeep("a")  # This starts its clock again.
        while "a" in ws: internals.await_housekeeping()
        return backend.checksum(array)
    assert "a" in ws
    backend.checksum = checksum_after_expiry
    a = ws.declare("a", lambda: xp.asarray([2]))
    print(a, ws["a"] is a, [info.name for info in ws.snapshot().arrays if not info.dropped])
    """
    finished = run(lab, code, GPUWS_WORKSPACE="w")
    assert (finished.stdout, finished.stderr) == ("[2] True ['a']\n", "")


def test_listing_and_sweeping_are_safe_while_other_threads_declare_and_free(sh):
    churn = """
    import threading
    is_over, failures = threading.Event(), []
    def churn(name):
        try:
            while not is_over.is_set():
                ws.declare(name, lambda: {key: np.array([key]) for key in range(5)}, keep=True); ws.free(name)
        except Exception as error: failures.append(repr(error))
    threads = [threading.Thread(target=churn, args=[name]) for name in "pq"]
    interval = sys.getswitchinterval(); sys.setswitchinterval(1e-5)
    for thread in threads: thread.start()
    """
    sh.run(churn)
    try:
        for _ in range(repeats(10, 60)):
            sh.run("%gpu x = {'a': np.array([1]), 'b': np.array([2])}", "x", "%gpu ls", "del x")
    finally:
        sh.run("is_over.set(); sys.setswitchinterval(interval)\nfor thread in threads: thread.join()")
    assert sh.value("(failures, settled().arrays)") == ([], ())
