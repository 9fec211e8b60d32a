"""Whatever happens to the keeper or the kernel, the notebook carries on and nothing is lost or leaked."""

import json
import os
import signal
import socket
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from harness import BACKEND, BIG, PRELUDE, Meter, eventually, is_running, kill

from gpuws._keeper import protocol, rendezvous
from gpuws._keeper.client import Client

ANCHOR = "import gpuws; gpuws.workspace().declare('anchor', lambda: gpuws.xp.array([1]), keep=True)"
DECLARE = "import gpuws; a = gpuws.workspace().declare('a', lambda: gpuws.xp.ones(1 << 20), keep=True); print(a.sum())"


def held(lab, **env):
    listing = json.loads(lab.python("-m", "gpuws", "ls", "--json", **env).stdout)
    return {workspace["name"]: sorted(a["name"] for a in workspace["arrays"]) for workspace in listing["workspaces"]}


def test_a_killed_keeper_is_replaced_and_gets_everything_again(lab):
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run("%gpu --keep reattached = xp.full(1 << 20, 1)\n%gpu --keep waiting = xp.full(1 << 20, 2)")
    k.restart()
    k.run(
        PRELUDE,
        "%gpu restore reattached",
        "%gpu parked = xp.full(1 << 20, 3)\n%gpu park parked\n%gpu small = xp.asarray([4])",
    )
    for _ in range(2):
        kill(lab.keeper())
        eventually(lambda: held(lab) == {"w": ["parked", "reattached", "small", "waiting"]})  # With no cell run.
    kill(lab.keeper())
    assert k.run("%gpu new = xp.asarray([5])") == "new  (1,) int64  8 B  created"
    k.restart(crash=True)
    k.run(PRELUDE, "%gpu restore")
    assert k.value("[int(a[-1]) for a in (reattached, waiting, parked, small, new)]") == [1, 2, 3, 4, 5]


def test_protection_returns_by_itself_after_an_outage_and_each_outage_is_said(lab):
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run("%gpu --keep a = xp.asarray([1])")
    directory = Path(rendezvous.keeper_directory(str(lab.runtime_dir)))
    for name in ("b", "c"):
        keeper = lab.keeper()
        directory.chmod(0o755)  # No new keeper may start in a directory that is open to others.
        kill(keeper)
        eventually(lambda: k.value("row('a').at_risk"))
        said = k.run(f"%gpu --keep {name} = xp.asarray([2])") + k.run("%gpu ls")
        assert said.count("will not survive a restart") == 1 and "lost at a restart" in said
        directory.chmod(0o700)
        eventually(lambda: k.value("row('a').at_risk") is None)  # With no cell run.
        assert k.run("pass") == "gpuws: the keeper is back, and entries will survive a restart again."
    k.restart(crash=True)
    k.run(PRELUDE, "%gpu restore")
    assert k.value("[int(x[0]) for x in (a, b, c)]") == [1, 2, 2]


def test_a_stopped_keeper_costs_one_warning_and_catches_up(lab):
    k = lab.kernel(GPUWS_WORKSPACE="w")
    k.run("%gpu neighbour = xp.asarray([0])\n%gpu freed = xp.asarray([1])\n%gpu big = xp.ones(1 << 20)")
    where = k.value("address(freed)")
    os.kill(keeper := lab.keeper(), signal.SIGSTOP)
    said = [
        k.run(cell)
        for cell in ("del freed, big", "%gpu new = xp.asarray([2])", "%gpu newer = xp.asarray([3])", "%gpu ls")
    ]
    assert "".join(said).count("between kernels) does not answer") == 1
    # The keeper still holds these, so they are not shown as freed and their bytes are not given out again.
    assert k.value(f"(row('big').location, address(new) != {where})") == ("pending", True)
    assert f"kill -CONT {keeper}" in k.run("%gpu doctor")
    os.kill(keeper, signal.SIGCONT)
    eventually(lambda: held(lab) == {"w": ["neighbour", "new", "newer"]})
    eventually(lambda: k.value("ws.snapshot().device_bytes") == 2 << 20)


def test_the_kernels_own_work_does_not_count_as_the_keepers_silence():
    def exchange():
        time.sleep(0.2)
        yield
        return "answered"

    assert Client().drive(exchange(), seconds=0.1) == "answered"


def test_a_keeper_that_is_stopped_at_loading_loses_no_kept_work(lab):
    k = lab.kernel()
    k.run("%gpu --keep u = xp.zeros(2)", "u += 5")
    k.restart()
    os.kill(keeper := lab.keeper(), signal.SIGSTOP)
    assert "between kernels) does not answer" in k.run(PRELUDE)
    assert k.run("%gpu --keep u = xp.zeros(2)").endswith(
        "created (lost at a restart, as the keeper is stopped or hung)"
    )
    os.kill(keeper, signal.SIGCONT)
    eventually(lambda: k.value("'u_earlier' in ws"))
    assert "It is now called u_earlier" in k.run("pass")
    assert k.value("(u.tolist(), ws['u_earlier'].tolist())") == ([0, 0], [5, 5])


def test_processes_that_start_the_keeper_at_once_share_one(lab):
    code = "import gpuws; gpuws.xp.ones(1); print(flush=True); input()\n" + DECLARE
    racers = [lab.spawn("-c", code, GPUWS_WORKSPACE=f"w{number}") for number in range(4)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate(timeout=60)[1] for racer in racers] == [""] * 4
    assert held(lab) == {f"w{number}": ["a"] for number in range(4)}
    directory = rendezvous.keeper_directory(str(lab.runtime_dir))
    assert sum(directory in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])) == 1


def test_a_stale_socket_is_replaced(lab, monkeypatch):
    directory = Path(rendezvous.keeper_directory(str(lab.runtime_dir)))
    directory.mkdir(0o700, parents=True)
    monkeypatch.chdir(directory)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(protocol.SOCKET_NAME)
    lab.script(DECLARE, GPUWS_WORKSPACE="w")
    assert held(lab) == {"w": ["a"]}


def test_a_runtime_directory_too_long_for_a_socket_works(lab, tmp_path):
    deep = tmp_path / ("long" * 40) / ("longer" * 30)
    lab.script(DECLARE, GPUWS_WORKSPACE="w", GPUWS_RUNTIME_DIR=deep)
    assert held(lab, GPUWS_RUNTIME_DIR=deep) == {"w": ["a"]}
    assert os.stat(rendezvous.keeper_directory(str(deep))).st_mode & 0o777 == 0o700


@pytest.mark.parametrize("flaw", ["unwritable", "open to others", "a link", "another user's"])
def test_an_unusable_or_unsafe_directory_costs_one_warning(lab, tmp_path, flaw):
    runtime_dir, expected = tmp_path / "flawed", "cannot use"
    directory = Path(rendezvous.keeper_directory(str(runtime_dir)))
    if flaw == "unwritable":
        runtime_dir.write_text("Not even root can make a directory in a file.")
    elif flaw == "a link":
        runtime_dir.mkdir()
        directory.symlink_to(tmp_path)
    else:
        directory.mkdir(0o700, parents=True)
    if flaw == "open to others":
        directory.chmod(0o755)
        expected = "open to other users"
    elif flaw == "another user's":
        if os.geteuid():
            pytest.skip("needs root")
        os.chown(directory, 12345, -1)
        expected = "belongs to user 12345"
    finished = lab.python("-c", f"{DECLARE}\n{ANCHOR}", GPUWS_WORKSPACE="w", GPUWS_RUNTIME_DIR=runtime_dir)
    assert (finished.returncode, finished.stdout) == (0, "1048576.0\n")
    assert finished.stderr.count("will not survive a restart") == 1 and expected in finished.stderr


def test_at_the_descriptor_limit_arrays_and_the_users_files_still_work(lab):
    code = """
    import gpuws, numpy as np, resource
    ws = gpuws.workspace(); gpuws.xp.ones(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
    arrays = [ws.declare(f"a{i}", lambda: np.full(300_000, i, "i4"), keep=True) for i in range(200)]
    assert [int(a[-1]) for a in arrays] == list(range(200))
    files = [open("/dev/null") for _ in range(20)]
    print(*sorted(info.name for info in ws.snapshot().arrays if not info.at_risk))
    """
    code = textwrap.dedent(code)
    first = lab.python("-c", code, GPUWS_WORKSPACE="w")
    assert first.returncode == 0 and first.stderr.count("the descriptor limit is reached") == 1, first.stderr
    survivors = held(lab)["w"]
    assert 50 < len(survivors) < 200 and first.stdout.split() == survivors
    reattach = f"""
    import gpuws, resource
    ws = gpuws.workspace(); gpuws.xp.ones(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    assert all(int(ws[name][-1]) == int(name[1:]) for name in {survivors})
    """
    lab.script(reattach, GPUWS_WORKSPACE="w")
    assert held(lab)["w"] == survivors


def test_an_array_that_the_keeper_cannot_take_is_marked_wherever_it_is_listed(lab):
    k = lab.kernel()
    k.run("%gpu --keep safe = xp.asarray([1])")
    if BACKEND == "cuda":  # A block needs a descriptor only for a moment there, so no limit would be sure to stop it.
        k.run("def refuse(block): raise OSError(24, 'Too many open files')", "internals.backend().export = refuse")
    else:
        k.run(
            "import psutil, resource",
            "resource.setrlimit(resource.RLIMIT_NOFILE, [psutil.Process().num_fds() + 30] * 2)",
        )
    mark = "lost at a restart, as the descriptor limit is reached"
    assert mark in k.run("%gpu --keep unsafe = xp.ones(1 << 20)")
    assert [line.split()[0] for line in k.run("%gpu ls").splitlines() if mark in line] == ["unsafe"]
    assert k.value("[a.name for a in ws.snapshot().arrays if a.at_risk]") == ["unsafe"]
    k.restart(crash=True)
    k.run(PRELUDE)
    assert k.value("list(ws)") == ["safe"]


def test_locks_that_other_threads_hold_at_a_fork_do_not_stop_the_child(lab):
    code = """
    import os, signal, threading, warnings, gpuws, internals
    warnings.simplefilter("ignore", DeprecationWarning)
    ws = gpuws.workspace()
    a = ws.declare("a", lambda: gpuws.xp.array([1])); gpuws.to_host(a); gpuws.pinned(9); ws.trim()
    locks = internals.own_locks()
    del locks["StoreLock.bare"]  # A fork waits for this one.
    for label, lock in locks.items():
        is_held, is_over = threading.Event(), threading.Event()
        def hold():
            with lock: is_held.set(); is_over.wait()
        holder = threading.Thread(target=hold); holder.start(); is_held.wait()
        if not (child := os.fork()):
            b = ws.declare("b", lambda: gpuws.xp.array([2])); ws.park("b"); ws.snapshot(); ws.trim(); gpuws.pinned(9)
            os._exit(int(gpuws.to_host(b)[0]))
        is_over.set(); holder.join()
        watchdog = threading.Timer(20, os.kill, [child, signal.SIGKILL]); watchdog.start()
        status = os.waitpid(child, 0)[1]; watchdog.cancel()
        assert os.waitstatus_to_exitcode(status) == 2, label
    print(len(locks))
    """
    # A forked child cannot use CUDA, whatever gpuws does.
    assert int(lab.script(code, GPUWS_WORKSPACE="w", GPUWS_BACKEND="host")) >= 6


@pytest.mark.counts_memory
def test_a_forked_child_frees_nothing_and_does_not_hide_the_parents_death(lab):
    meter = Meter()
    code = f"""
    import os, sys, warnings, gpuws
    warnings.simplefilter("ignore", DeprecationWarning)
    ws = gpuws.workspace()
    a = ws.declare("a", lambda: gpuws.xp.ones({BIG}, "u1")); small = ws.declare("small", lambda: gpuws.xp.array([1]))
    on_host = gpuws.xp.__name__ == "numpy"
    if not os.fork():  # This child leaves as a program does, running every destructor.
        if on_host:
            a[0] = 9
            assert ws["a"][:2].tolist() == [9, 1] and ws.declare("own", lambda: gpuws.xp.array([3]))[0] == 3
        ws.free("a"); del a, small; ws.trim() if on_host else None
        sys.exit()
    assert os.wait()[1] == 0 and int(a[0]) == 1
    if not (child := os.fork()):
        if on_host:  # There, a child's copy-on-write view keeps the pages until it lets go.
            del a; ws.trim()
        links = [os.readlink(f"/proc/self/fd/{{n}}") for n in range(3, 200) if os.path.exists(f"/proc/self/fd/{{n}}")]
        print(os.getpid(), sum("memfd:gpuws" in link or "nvidia" in link for link in links), flush=True)
    sys.stdin.read()
    """
    parent = lab.spawn("-c", textwrap.dedent(code), GPUWS_WORKSPACE="w")
    child, descriptors = map(int, parent.stdout.readline().split())
    try:
        assert descriptors == 0
        kill(parent.pid)
        assert lab.script("import gpuws; print(int(gpuws.workspace()['a'][0]))", GPUWS_WORKSPACE="w") == "1"
        lab.python("-m", "gpuws", "free", "--all")
        eventually(lambda: meter.arrays() == 0)
        assert is_running(child)
    finally:
        kill(child)
