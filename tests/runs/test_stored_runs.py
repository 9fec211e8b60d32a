"""A run waits, goes to disk, is dumped and is listed as a kept entry is."""

import json

import pytest
from harness import PRELUDE, eventually, is_running

SETUP = """
import cuts
%gpu --keep x = xp.zeros(70_000)
seen = []
"""
LOOP = """
%%gpu resume adding
for step in range(6):
    tick()
    x += 1
    seen.append(step)
"""
OUTCOME = "float(x[0]), seen, cuts.tick.count"
WHERE = "cut short at iteration 4 of line 2"


def start(lab):
    return lab.kernel(GPUWS_WORKSPACE="job")


@pytest.fixture
def k(lab):
    k = start(lab)
    k.run(SETUP, "cuts.plan(True, 4)")
    assert k.attempt(LOOP).error == "KeyboardInterrupt"
    return k


def assert_goes_on(k):
    assert "adding goes on from iteration 4" in k.run(SETUP, "cuts.plan()", LOOP)
    assert k.value(OUTCOME) == (6, [0, 1, 2, 3, 4, 5], 3)


def test_it_is_listed_by_its_name_alone(lab, k):
    listing = k.run("%gpu ls")
    assert WHERE in listing and "1 array and 1 run" in listing and "~" not in listing
    k.restart()
    assert f"the run adding is waiting, {WHERE}" in k.run(PRELUDE)
    assert "run adding" in k.run("%gpu ls --workspaces")
    assert WHERE in (listing := lab.python("-m", "gpuws", "ls").stdout) and "~" not in listing
    assert_goes_on(k)
    assert k.value("[(run.name, run.state) for run in ws.snapshot().runs]") == [("adding", "finished")]


def test_the_api_restores_its_last_save_after_a_crash(lab):
    k = start(lab)
    k.run(SETUP, "cuts.plan([2], 5, 'kill')")
    k.start(LOOP)
    eventually(lambda: not is_running(k.pid))
    k.restart(crash=True)
    assert "put back from the run adding" in k.run(PRELUDE, "ws.restore('x');")
    assert k.value("float(x[0]), seen") == (2, [0, 1])


def test_a_terminal_frees_it_only_with_the_entries_that_hold_its_changes(lab, k):
    k.stop(now=False)
    refused = lab.python("-m", "gpuws", "free", "job", "adding")
    assert refused.returncode == 1 and "gpuws free job adding x" in refused.stderr
    assert lab.python("-m", "gpuws", "free", "job", "adding", "x").returncode == 0
    assert json.loads(lab.python("-m", "gpuws", "ls", "--json").stdout) == {"workspaces": []}


def test_it_goes_on_from_a_dump(lab, k):
    said = k.run("%gpu dump --to saved")
    k.run("%gpu free --all")
    k.restart()
    said += k.run(PRELUDE, "%gpu restore --from saved")
    assert said.count("run adding") == 2 and "~" not in said
    assert_goes_on(k)


def test_it_goes_on_from_a_dump_that_a_terminal_took(lab, k):
    k.stop(now=False)
    assert "run adding" in lab.python("-m", "gpuws", "dump", "job", "--to", "saved").stdout
    k = lab.kernel(GPUWS_WORKSPACE="other")
    k.run("%gpu restore --from saved")
    assert_goes_on(k)


@pytest.mark.parametrize("crash", [False, True], ids=["shutdown", "crash"])
def test_it_goes_on_after_a_night_on_disk(lab, k, crash):
    k.run("ws.linger = 0.05")
    keeper = lab.keeper()
    if crash:
        k.run("cuts.plan((), 1, 'kill')")
        k.start(LOOP)
        k.manager.provisioner.process.wait(60)
    k.stop(now=crash)
    eventually(lambda: not is_running(keeper), 110)
    assert f"waiting on disk, {WHERE}" in lab.python("-m", "gpuws", "ls").stdout
    assert_goes_on(k := start(lab))
    k.run("%gpu free --all")
    eventually(lambda: not any(lab.directory.glob("dumps/*")))


def test_ctrl_c_stops_it_at_once_and_it_goes_on(lab):
    k = start(lab)
    cell = "%%gpu resume adding\nfor step in range(6):\n    tick(); x += 1; pause(); seen.append(step)"
    above = SETUP + "def pause():\n    if tick.count == 4: print('paused', flush=True); time.sleep(600)"
    k.run(above, "cuts.plan(True)")
    request = k.start(cell)
    k.finish(request, until="paused")
    k.manager.interrupt_kernel()
    assert k.finish(request).error == "KeyboardInterrupt"
    k.run("cuts.plan()", cell)
    assert k.value(OUTCOME) == (6, [0, 1, 2, 3, 4, 5], 3)
