"""Interrupts at random moments, finalizers at awkward ones, and long runs."""

import ast
import textwrap

import pytest
from harness import repeats

START = """
import contextlib, gc, random, signal, sys, threading, time, gpuws, internals, numpy as np, psutil
ws, xp = gpuws.workspace(), gpuws.xp
internals.wait_patiently_for_keeper()
"""
INTERRUPTS = """
from IPython import InteractiveShell
shell = InteractiveShell.instance(); shell.extension_manager.load_extension("gpuws")
def gpu(line): shell.run_line_magic("gpu", line)
for value in (1, 2): np.save(f"{value}.npy", np.full(20 << 20 if value == 1 else 9, value, "u1"))
signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
sys.unraisablehook = lambda details: None  # Python reports an interrupt that lands in a finalizer.
chance, interrupted, usual = random.Random(0), 0, 1.0
sys.stdout = open("statuses", "w")
for round in range(ROUNDS):
    gpu("load --keep a 1.npy"); gpu("unpark a")
    start = time.perf_counter()
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1.2 * usual) if round else 0)
        gpu(LINE)
        signal.setitimer(signal.ITIMER_REAL, 0)
        usual = min(usual, time.perf_counter() - start)
    except KeyboardInterrupt:
        interrupted += 1
    assert ("a" in ws) == ("a" in shell.user_ns)
    if "a" in ws:
        assert ws["a"] is shell.user_ns["a"] and int(ws["a"].min()) == int(ws["a"].max()) == 1 + (ws["a"].size == 9)
gpu("free --all"); ws.trim(); internals.finish_idle_work()
state = ws.snapshot()
sys.stdout = sys.__stdout__
print(interrupted > ROUNDS / 20, state.device_bytes, state.parked_bytes, state.pinned_bytes, state.arrays)
"""


def run(lab, code, **env):
    return lab.script(START + textwrap.dedent(code), **env)


@pytest.mark.parametrize("line", ["load --fresh a 1.npy", "load a 2.npy", "park a", "free a"])
def test_an_interrupt_at_any_moment_leaves_a_whole_array_and_leaks_nothing(lab, line):
    assert (
        run(lab, f"LINE, ROUNDS = {line!r}, {repeats(25, 200)}{INTERRUPTS}", GPUWS_WORKSPACE="interrupts")
        == "True 0 0 0 ()"
    )


@pytest.mark.slow
def test_an_interrupt_at_each_place_where_python_hears_one(lab):
    stdout, stderr = lab.spawn("-m", "interrupt_rounds", repeats(2, 3), GPUWS_WORKSPACE="places").communicate(
        timeout=280
    )
    assert not stderr and int(stdout) > 500, stderr


def test_a_second_interrupt_at_each_place_in_the_clean_up_strands_nothing(lab):
    finished = lab.python("-m", "interrupt_rounds", 3, "twice", GPUWS_WORKSPACE="places")
    assert not finished.stderr and int(finished.stdout) > 30, finished.stderr


def test_finalizers_may_fire_while_the_lock_is_held(lab):
    """A collection at every few allocations lands them inside each of gpuws's critical sections."""
    code = """
    def doomed(array):
        cycle = [array]; cycle.append(cycle)
    with internals.transaction():
        doomed(ws.declare("by_this_thread", lambda: xp.ones(1 << 20))); gc.collect()
        doomed(ws.declare("by_another", lambda: xp.ones(9)))
        collector = threading.Thread(target=gc.collect); collector.start(); collector.join(20)
        assert not collector.is_alive()
    gc.freeze(); gc.set_threshold(3, 2, 2)
    live = {}
    for n in range(600):
        live[n % 7] = n, ws.declare(f"a{n}", lambda: xp.full(9 if n % 5 else 1 << 18, n))
        doomed(live[n % 7][1]); doomed(gpuws.pinned(9))
        assert all(int(array[-1]) == value for value, array in live.values())
    live.clear(); ws.trim(); internals.finish_idle_work()
    print(ws.snapshot().device_bytes, ws.snapshot().pinned_bytes)
    """
    assert run(lab, code, GPUWS_WORKSPACE="finalizers") == "0 0"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_thousands_of_rounds_leave_the_process_as_it_was(lab):
    warm_up, count = repeats((1000, 3000), (5000, 100_000))
    code = f"""
    def rounds(numbers):
        for n in numbers:
            ws.declare(f"a{{n}}", lambda: xp.empty(9 if n % 100 else 2 << 20, "u1"))
        ws.trim()
        return np.array([(*p.memory_info()[:2], p.num_fds(), p.num_threads()) for p in processes])
    anchor = ws.declare("anchor", lambda: xp.ones(9))
    # Asked once, here: the keeper holds a descriptor for each question until a moment after its answer.
    processes = psutil.Process(), psutil.Process(internals.surveyed_keeper_pid())
    before, after = rounds(range({warm_up})), rounds(range({warm_up}, {warm_up + count}))
    print((after - before).tolist())
    """
    process = lab.spawn("-c", START + textwrap.dedent(code), GPUWS_WORKSPACE="rounds")
    stdout, stderr = process.communicate(timeout=580)
    own, keepers = ast.literal_eval(stdout or pytest.fail(stderr))
    for ram, address_space, descriptors, threads in (own, keepers):
        assert max(ram, address_space) < 4 << 20 and descriptors == threads == 0
