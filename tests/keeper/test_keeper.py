"""Arrays outlive the kernel: restarts, crashes and fatal errors, with real processes."""

import json
import os
import textwrap

import psutil
import pytest
from harness import BACKEND, BIG, PRELUDE, Meter, MiB, eventually, is_running, kill, repeats

# Each declaration prints when it is evaluated.
MAKE = "def make(n, value=1):\n    print('evaluated')\n    return xp.full(n, value, 'u1')"
CELL = f"""
%gpu --keep big = make({BIG})
%gpu --keep small = make(5, 2)
%gpu --keep weights = {{'a': make(3, 3), 7: make(3 << 20, 4).reshape(3, -1).T}}
"""
CONTENTS = (
    "(int(big[0]), int(big[-1]), small.tolist(), weights['a'].tolist(), weights[7].shape, int(weights[7][-1, 2]))"
)


def restarted(k, crash=False):
    """Restart, load again, and return what loading said."""
    k.restart(crash)
    return k.run(f"{PRELUDE}\n{MAKE}")


@pytest.mark.counts_memory
def test_kept_arrays_survive_any_number_of_restarts_and_the_rest_is_freed(lab):
    meter = Meter()
    k = lab.kernel()
    k.run(MAKE, CELL, f"%gpu plain = make({BIG})")
    for restart, crash in enumerate((False, True, False), 1):
        k.run("big[0] += 1")
        said = restarted(k, crash)
        assert f"big, small, weights: {BIG // MiB + 3}.0 MiB waiting" in said and len(said.splitlines()) == 1
        assert "%gpu restore" in said and "%gpu free" in said
        assert k.value("[a.location for a in ws.snapshot().arrays]") == ["waiting"] * 3
        statuses = k.run(CELL)
        assert statuses.count("reattached") == 3 and statuses.count("modified") == 1 and "evaluated" not in statuses
        assert k.value(CONTENTS) == (1 + restart, 1, [2] * 5, [3] * 3, (1 << 20, 3), 4)
    keeper = lab.keeper()
    k.stop(now=False)
    eventually(lambda: meter.arrays() == 1)
    assert lab.python("-m", "gpuws", "free", "--all").returncode == 0
    eventually(lambda: meter.arrays() == 0 and not is_running(keeper))


def test_the_keeper_starts_with_the_first_array_and_leaves_with_the_last(lab):
    k = lab.kernel()
    assert lab.keeper() is None
    k.run("%gpu x = xp.asarray([1])")
    keeper = psutil.Process(lab.keeper())
    assert os.getsid(keeper.pid) == keeper.pid and keeper.ppid() != k.pid
    assert not [m.path for m in keeper.memory_maps() if any(word in m.path for word in ("numpy", "cupy", "cuda"))]
    other = lab.kernel()
    other.run("%gpu y = xp.asarray([1])")
    assert lab.keeper() == keeper.pid
    k.run("del x")
    other.run("del y")
    eventually(lambda: not is_running(keeper.pid))
    k.run("%gpu --keep x = xp.asarray([5])")
    restarted(k, crash=True)
    assert k.value("ws['x'].tolist()") == [5]


def test_a_crash_rescues_arrays_and_a_modified_one_needs_a_decision(lab):
    k = lab.kernel()
    k.run(MAKE, "%gpu clean = make(3)\n%gpu dirty = make(3)\n%gpu redo = make(3)\n%gpu gone = make(3)")
    k.run("dirty += 1; redo += 1; del gone")
    k.attempt("%gpu failed = make(3) + undefined")
    greeting = restarted(k, crash=True)
    assert "clean (rescued), dirty (rescued), redo (rescued): 9 B waiting" in greeting and "is dropped at" in greeting
    assert k.run("%gpu ls").count("rescued, possibly half-written") == 3
    assert k.run("%gpu clean = make(3)") == "clean  (3,) uint8  3 B  reattached"
    for name in ("dirty", "redo"):
        message = k.refusal(f"%gpu {name} = make(3)")
        assert "half-written" in message and f"%gpu restore {name}" in message and f"%gpu free {name}" in message
    k.run("%gpu --fresh redo = make(3)", "%gpu restore")
    assert k.run("%gpu dirty = make(3)").endswith("reused (modified since it was declared)")
    assert k.value("(dirty.tolist(), redo.tolist(), row('dirty').rescued)") == ([2] * 3, [1] * 3, True)
    k.run("del dirty")
    assert k.value("list(ws)") == ["clean", "redo"]
    assert restarted(k) == ""


def test_what_changed_over_a_restart_decides_as_usual(lab, tmp_path):
    (tmp_path / "data.txt").write_text("1 2 3")
    setup = """
    class Frame:
        values = property(lambda self: [1])
        def __reduce__(self): raise TypeError("It cannot be taken apart, and so cannot be compared.")
    df = Frame(); a = xp.arange(4); n = {}
    """
    cell = """
    %gpu --keep by_value = make(n)
    %gpu --keep by_array = a * 2
    %gpu --keep by_file = np.loadtxt('data.txt')
    %gpu --keep by_object = df.values
    %gpu --keep by_skipped = make(skipped)
    """
    k = lab.kernel()
    k.run(MAKE, setup.format(3), "skipped = 2", cell)
    (tmp_path / "data.txt").write_text("1 2 3 4")
    restarted(k)
    statuses = [line.split("  ")[-1] for line in k.run(setup.format(4), cell).splitlines() if line != "evaluated"]
    assert statuses == [
        "rebuilt (n changed)",
        "reattached",
        "rebuilt (data.txt changed)",
        "rebuilt (df cannot be compared)",
        "reattached",
    ]
    assert "rebuilt (df cannot be compared)" in k.run("df = Frame()", cell)


def test_restore_overwrites_no_variable_unless_asked(lab):
    k = lab.kernel()
    k.run("%gpu --keep a = xp.asarray([1])\n%gpu --keep b = xp.asarray([2])\n%gpu --keep c = xp.asarray([3])")
    restarted(k)
    assert "waiting from before" in k.refusal("b = xp.zeros(1)\n%gpu keep b")
    assert k.run("%gpu free c") == "freed c"
    assert "still waiting, as the name is in use: b" in k.run("%gpu restore")
    assert k.value("(a.tolist(), b.tolist())") == ([1], [0])
    k.run("%gpu restore b")
    assert k.value("b.tolist()") == [2] and k.run("%gpu restore") == "nothing is waiting"


def test_a_rescued_arrays_clock_runs_over_restarts_and_a_kept_ones_only_while_closed(lab):
    k = lab.kernel(GPUWS_LINGER=3600)
    k.run("%gpu rescued = xp.asarray([1])\n%gpu --keep kept = xp.asarray([2])")
    restarted(k, crash=True)
    deadline = k.value("row('rescued').expires")
    restarted(k)
    assert k.value("(row('rescued').expires, row('kept').expires)") == (deadline, None)
    k.run("%gpu keep rescued", "ws.linger = 0.2", "%gpu unkeep rescued")
    eventually(lambda: k.value("list(ws)") == ["kept"])
    keeper = lab.keeper()
    k.stop(now=False)
    eventually(lambda: not is_running(keeper))


@pytest.mark.parametrize(
    "hindrance", ["pass", "import threading; threading.Thread(target=time.sleep, args=[99]).start()"]
)
def test_exit_and_shutdown_are_deliberate(lab, hindrance):
    for ending in ("exit", "shutdown"):
        k = lab.kernel(GPUWS_WORKSPACE=ending)
        k.run("%gpu plain = xp.asarray([1])\n%gpu --keep kept = xp.asarray([2])", hindrance)
        if ending == "exit":
            k.run("exit()")  # The kernel answers first, and leaves afterwards.
            eventually(lambda: "open in process" not in lab.python("-m", "gpuws", "ls").stdout)
        k.stop(now=ending == "exit")
        listing = "import gpuws; print(list(gpuws.workspace()))"
        assert lab.script(listing, GPUWS_WORKSPACE=ending) == "['kept']"


def test_a_second_kernel_gets_its_own_workspace_and_finds_it_again(lab):
    first = lab.kernel(GPUWS_WORKSPACE="shared")
    first.run("%gpu --keep x = xp.asarray([1])")
    second = lab.kernel(load=False, GPUWS_WORKSPACE="shared")
    assert "has the workspace shared open, so this one is shared#2" in second.run(PRELUDE)
    second.run("%gpu --keep x = xp.asarray([2])")
    first.stop(now=False)
    restarted(second, crash=True)
    assert second.value("ws['x'].tolist()") == [2]
    second.run("%config GPUWorkspace.name = 'other'", "%config GPUWorkspace.name = 'shared'")
    assert second.value("(ws['x'].tolist(), ws['x_earlier'].tolist())") == ([2], [1])


SCRIPT = """
import gpuws
ws = gpuws.workspace()
counter = ws.declare("counter", lambda: print("evaluated") or gpuws.xp.zeros(1 << 20), key="v1", keep=True)
counter += 1
print(float(counter[-1]))
"""


def test_a_script_finds_its_kept_arrays_under_one_name(lab):
    assert [lab.script(SCRIPT, GPUWS_WORKSPACE="job") for _ in range(2)] == ["evaluated\n1.0", "2.0"]
    restore = "import gpuws; ws = gpuws.workspace(); ws.restore(); print(float(ws['counter'][0]))"
    assert lab.script(restore, GPUWS_WORKSPACE="job") == "2.0"
    assert lab.script(SCRIPT, GPUWS_WORKSPACE="job", GPUWS_LINGER=0) == "evaluated\n1.0"


JOB = """
import sys, gpuws
print(gpuws.workspace().declare("own", lambda: gpuws.xp.array([int(input())]), keep=True)[0], flush=True)
sys.stdin.read()
"""


def run_jobs_and_kill_them(lab, *jobs):
    """Start each job, given as its arguments and its number, in turn. Return what each had and was told."""
    processes, values = [], []
    for arguments, number in jobs:
        processes.append(lab.spawn("-c", JOB, *arguments, GPUWS_WORKSPACE="job"))
        print(number, file=processes[-1].stdin, flush=True)
        values.append(int(processes[-1].stdout.readline()))
    for process in processes:
        kill(process.pid)
    return values, [process.stderr.read() for process in processes]


def test_scripts_that_share_a_name_get_their_own_arrays_in_any_order(lab):
    assert run_jobs_and_kill_them(lab, (["first"], 1), (["second"], 2))[0] == [1, 2]
    values, told = run_jobs_and_kill_them(lab, (["second"], 0), (["first"], 0))
    assert values == [2, 1] and "cannot be known" not in "".join(told)


@pytest.mark.parametrize("later", [[], ["other"]], ids=["the same command", "a new command"])
def test_scripts_that_cannot_be_told_apart_are_told_so(lab, later):
    run_jobs_and_kill_them(lab, ([], 1), ([], 2))
    for told in run_jobs_and_kill_them(lab, (later, 0), (later, 0))[1]:
        assert "it cannot be known whether the entries waiting in job" in told and "a workspace name of its own" in told


def test_a_dict_too_large_for_one_message_survives_and_can_be_freed_from_a_terminal(lab):
    code = """
    import gpuws, numpy as np
    make = lambda: print("evaluated") or {f"{'layer.' * 200}{n}": np.full(2, n) for n in range(MEMBERS)}
    weights = gpuws.workspace().declare("weights", make, keep=True)
    assert [int(member[1]) for member in weights.values()] == list(range(MEMBERS))
    print(gpuws.workspace().snapshot().arrays[0].at_risk)
    """.replace("MEMBERS", str(members := repeats(4000, 8000)))
    assert [lab.script(code, GPUWS_WORKSPACE="job") for _ in range(2)] == ["evaluated\nNone", "None"]
    (workspace,) = json.loads(lab.python("-m", "gpuws", "ls", "--json").stdout)["workspaces"]
    assert [(a["name"], a["shape"], a["cards"] == ["host"]) for a in workspace["arrays"]] == [
        ("weights", [members], BACKEND == "host")
    ]
    keeper = lab.keeper()
    assert lab.python("-m", "gpuws", "free", "job", "weights").stdout == "Freed weights in job.\n"
    eventually(lambda: not is_running(keeper))


def test_an_array_on_a_card_that_is_out_of_reach_gives_a_clear_message(lab):
    cards = "import internals; internals.backend().cards = ('GPU-other',)\n"
    lab.script(SCRIPT if BACKEND == "cuda" else cards + SCRIPT, GPUWS_WORKSPACE="job")
    hidden = {"GPUWS_WORKSPACE": "job", "GPUWS_BACKEND": "auto", "CUDA_VISIBLE_DEVICES": ""}
    stderr = lab.python("-c", SCRIPT, **hidden).stderr
    assert "counter is waiting on GPU-" in stderr and "CUDA_VISIBLE_DEVICES" in stderr
    assert lab.script(SCRIPT if BACKEND == "cuda" else cards + SCRIPT, GPUWS_WORKSPACE="job") == "2.0"


@pytest.mark.gpu
def test_a_card_is_matched_by_its_uuid(lab):
    card = lab.script(
        SCRIPT + "import internals; print(internals.backend().cards[0])", GPUWS_WORKSPACE="job"
    ).splitlines()[-1]
    assert lab.script(SCRIPT, GPUWS_WORKSPACE="job", CUDA_VISIBLE_DEVICES=card) == "2.0"


def test_a_waiting_array_that_is_no_longer_kept_goes_with_a_deliberate_exit(lab):
    start = "import gpuws; ws = gpuws.workspace(); "
    lab.script(start + "ws.declare('a', lambda: gpuws.xp.array([1]), keep=True)", GPUWS_WORKSPACE="job")
    assert lab.script(start + "ws.unkeep('a'); print(list(ws))", GPUWS_WORKSPACE="job") == "['a']"
    assert lab.script(start + "print(list(ws))", GPUWS_WORKSPACE="job") == "[]"


@pytest.mark.gpu
def test_a_fatal_error_is_said_once_and_a_restart_rescues_the_arrays(lab, tmp_path):
    k = lab.kernel()
    k.run(MAKE, "from latch import ruin_context", "%gpu x = make(4 << 20, 9)\n%gpu doomed = make(4 << 20)")
    k.run("ordinary = xp.ones(99) * 2")
    failed = k.attempt("ruin_context()")
    assert failed.error and "Restart the kernel: x, doomed will be waiting" in failed.stdout
    assert k.run("1 + 1") == "2" and k.run("del doomed") == ""
    assert "fatal CUDA error" in k.run("%gpu ls") and "fatal CUDA error" in k.run("%gpu doctor")
    assert "workspace" in k.run("%gpu why")
    k.run("%gpu panel")
    assert "Restart the kernel" in k.refusal("%gpu y = xp.asarray([1])")
    assert "x (rescued): 4.0 MiB" in restarted(k)
    assert "Traceback" not in (tmp_path / "kernel.log").read_text()
    assert k.run("%gpu x = make(4 << 20, 9)").endswith("reattached") and k.value("int(x[-1])") == 9


@pytest.mark.gpu
def test_a_script_with_a_fatal_error_exits_cleanly_and_is_rescued(lab):
    ruin = """
    import latch
    ordinary = counter * 2; stream = gpuws.xp.cuda.Stream(); ws.unkeep("counter")
    try: latch.ruin_context()
    except RuntimeError: pass
    """
    lab.script(SCRIPT + textwrap.dedent(ruin), GPUWS_WORKSPACE="job")
    check = "import gpuws; ws = gpuws.workspace(); print(ws.snapshot().arrays[0].rescued, float(ws['counter'][0]))"
    assert lab.script(check, GPUWS_WORKSPACE="job") == "True 1.0"


def test_coming_back_to_a_workspace_loses_no_waiting_work(lab):
    lab.script(
        "import gpuws; gpuws.workspace().declare('x', lambda: gpuws.xp.array([1]), keep=True)", GPUWS_WORKSPACE="w"
    )
    there_and_back = "import gpuws; ws = gpuws.workspace(); list(ws); ws.name = 'other'; ws.name = 'w'; print(ws['x'])"
    assert lab.script(there_and_back, GPUWS_WORKSPACE="w") == "[1]"
