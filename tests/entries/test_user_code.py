"""The user's code runs on the user's threads, and never while the workspace's lock is held."""

import textwrap

import pytest

# Each finalizer records its thread, and whether another thread could have used the workspace just then.
WITNESS = """
import threading, weakref
seen = []
def witness(*_): seen.append((threading.current_thread().name, internals.lock_is_free()))
class Witness:
    def __init__(self, held=None): self.held = held
    def __del__(self): witness()
cell_thread = threading.current_thread().name
"""
WATCH_X = "watch = weakref.ref(x, witness)"


@pytest.mark.parametrize(
    "cells",
    [
        ["x = Witness()", "%gpu x = xp.ones(1)"],
        ["%gpu --keep x = xp.ones(1)", "x = Witness()", "%gpu --keep x = xp.ones(1)"],
        ["%gpu --keep x = xp.ones(1)", "x = Witness()", "%gpu restore x"],
        ["%gpu x = xp.ones(1)", WATCH_X, "%gpu x = xp.ones(2)"],
        ["%gpu --keep x = xp.ones(1)", WATCH_X, "%gpu free x"],
        ["%gpu --keep x = xp.ones(1)", WATCH_X, "del x", "%gpu unkeep x"],
        ["%gpu --keep x = xp.ones(1)", WATCH_X, "del x", "ws.free('x')"],
        ["%gpu x = {'a': xp.ones(1)}", "x['extra'] = Witness()", "%gpu free x"],
        ["x = xp.ones(3)", WATCH_X, "%gpu keep x"],
    ],
    ids=" / ".join,
)
def test_a_finalizer_of_what_gpuws_drops_may_use_the_workspace_from_a_thread(sh, cells):
    sh.run(WITNESS, *cells)
    assert sh.value("seen") == [(sh.value("cell_thread"), True)]


def test_no_collection_starts_under_the_lock(sh):
    cell = """
    thresholds = gc.get_threshold(); gc.set_threshold(1)
    with internals.transaction():
        cycle = Witness(); cycle.held = cycle; del cycle
        allocations = [[n] for n in range(5000)]
    after = gc.get_threshold()[0]; gc.set_threshold(*thresholds); gc.collect();
    """
    sh.run(WITNESS, cell)
    assert sh.value("([is_free for _, is_free in seen], after)") == ([True], 1)


def test_a_logging_handler_may_use_the_workspace_from_a_thread(lab, tmp_path):
    (tmp_path / "file").write_text("No keeper can start in here, which gpuws says.")
    code = """
    import logging, gpuws, internals
    class Handler(logging.Handler):
        def emit(self, record): print("restart" in record.getMessage() and internals.lock_is_free())
    logging.getLogger("gpuws").addHandler(Handler())
    a = gpuws.workspace().declare("a", lambda: 1)
    """
    assert "True" in lab.script(textwrap.dedent(code), GPUWS_WORKSPACE="w", GPUWS_RUNTIME_DIR=tmp_path / "file").split()


@pytest.mark.parametrize(
    "hold",
    ["cycle = Witness([x]); cycle.held.append(cycle); del cycle", "Witness(x)", "[x, Witness()]", f"{WATCH_X}; x"],
    ids=["garbage", "an output", "an output's neighbour", "a weak reference"],
)
def test_a_drop_during_a_cell_runs_no_finalizer_and_no_collection_on_gpuws_thread(sh, hold):
    sh.run(WITNESS, "%gpu x = xp.ones(1 << 20)", "collectors = set()")
    sh.run("def note(*_): collectors.add(threading.current_thread().name)", "gc.disable(); gc.callbacks.append(note)")
    try:
        sh.run(hold, "del x; internals.await_housekeeping(); during = list(seen)")
    finally:
        sh.run("gc.enable(); gc.callbacks.remove(note)")
    assert sh.value("(during, settled().arrays)") == ([], ())
    assert sh.value("[name for name, _ in seen]") == [sh.value("cell_thread")]
    assert sh.value("collectors <= {cell_thread}")


def test_the_housekeeping_thread_starts_no_automatic_collection(sh):
    cell = """
    collectors = set()
    def note(*_): collectors.add(threading.current_thread().name)
    def allocate(): return [[n] for n in range(5000)]
    gc.callbacks.append(note); internals.routine_chores().append(allocate)
    try: internals.await_housekeeping()
    finally: gc.callbacks.remove(note); internals.routine_chores().remove(allocate)
    """
    sh.run("import threading", "%gpu x = xp.ones(1)", cell)
    assert sh.value("[name for name in collectors if name.startswith('gpuws')]") == []
