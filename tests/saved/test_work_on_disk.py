"""Work that went to disk when its wait ran out is still waiting, only elsewhere."""

import json
import os
import shutil
import stat

import pytest
import releases
from harness import PRELUDE, eventually, is_running, require
from releases import released  # noqa: F401

NIGHT = """
class Box:
    def __init__(self, array): self.array, self.label = array, 'made'
%gpu --keep x = xp.arange(70_000.0)
%gpu --keep clean = xp.ones(3)
%gpu --keep box = Box(xp.ones(1000))
%gpu unkept = xp.ones(1)
"""
WORK = ("x += 1; unkept += 1", "%gpu checkpoint x", "x += 1; box.label = 'changed'")
ALL = ["box", "checkpoint latest", "x"]

# The dumping process reads this as it starts. The disk then has room for as many bytes as the file `room` says.
SMALL_DISK = """
import pathlib, shutil, sys
if "--overnight" in sys.orig_argv:
    here = pathlib.Path(__file__).parent
    used = lambda: sum(path.stat().st_size for path in here.glob("dumps/*/*.safetensors"))
    shutil.disk_usage = lambda path: (10, 0, int((here / "room").read_text()) - used())
"""
TALKATIVE = """
import atexit, sys
if "--overnight" in sys.orig_argv:
    print("no end of line", end="")
    atexit.register(print, "goodbye")
"""


def listed(lab, **env):
    finished = lab.python("-m", "gpuws", "ls", "--json", **env)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)["workspaces"]


def on_disk(lab, **env):
    return sorted(a["name"] for workspace in listed(lab, **env) for a in workspace["arrays"] if a["directory"])


def files(lab):
    return sorted(path.name for path in lab.directory.glob("dumps/*"))


def start(lab, *cells, **env):
    k = lab.kernel(GPUWS_WORKSPACE="night", **env)
    k.run("internals.record_patiently()", *cells)
    return k


def let_the_wait_run_out(lab, k, until_empty=True):
    k.run("ws.linger = 0.05")
    keeper = lab.keeper()
    k.stop()
    if until_empty:
        eventually(lambda: not is_running(keeper), 110)


def leave_for_the_night(lab, *cells, **env):
    let_the_wait_run_out(lab, start(lab, NIGHT, *WORK, *cells, **env))


def customised(lab, code, env=None):
    (lab.directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{(env or lab.env)['PYTHONPATH']}{os.pathsep}{lab.directory}"}


def assert_run_all_gives_the_work(lab, **env):
    k = lab.kernel(load=False, GPUWS_WORKSPACE="night", **env)
    assert "waiting on disk" in k.run("%load_ext gpuws")
    assert k.run(PRELUDE, NIGHT).count("reattached (modified") == 2
    assert k.value("float(x[0]), box.label") == (2, "changed")
    k.run("%gpu rollback")
    assert k.value("float(x[0])") == 1
    eventually(lambda: files(lab) == [])


def test_work_is_listed_and_comes_back_at_run_all_whatever_the_dumping_process_prints(lab):
    leave_for_the_night(lab, "os.umask(0);", PYTHONUNBUFFERED=1, **customised(lab, TALKATIVE))
    assert on_disk(lab) == ALL and lab.python("-m", "gpuws", "ls").stdout.count("waiting on disk") == 3
    assert on_disk(lab, GPUWS_DUMP_DIR=lab.directory / "elsewhere") == ALL
    assert stat.S_IMODE((lab.directory / "dumps").stat().st_mode) == 0o700
    k = lab.kernel(load=False, GPUWS_WORKSPACE="night")
    assert "checkpoint latest: x; 546.9 KiB on disk" in k.run("%load_ext gpuws")
    assert k.value("__import__('gpuws').workspace()._runtime.backend.started is None")
    listing = k.run(PRELUDE, "%gpu ls")
    assert listing.count("kept; on disk") == 2 and "0 B in use" in listing
    assert "waiting" in k.run("%gpu why x") and "nothing" in k.run("%gpu park x").lower()
    k.run("%config GPUWorkspace.name = 'another'")
    assert k.value("list(ws)") == [] and on_disk(lab) == ALL
    k.stop()
    assert_run_all_gives_the_work(lab)


@pytest.mark.slow
def test_a_trained_model_is_back_at_run_all_and_trains_on_as_if_it_had_never_left(lab):
    require("torch")
    declarations = """
        import torch
        torch.manual_seed(0)
        device = "cpu" if xp is np else "cuda"
        %gpu --keep model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)).to(device)
        %gpu --keep opt = torch.optim.AdamW(model.parameters())
        def train():
            for _ in range(5):
                loss = model(torch.ones(4, 64, device=device)).square().mean()
                opt.zero_grad(); loss.backward(); opt.step()
            return loss.item()
    """
    k = start(lab, declarations, "train()", "%gpu checkpoint")
    expected = k.run("train()")
    k.run("%gpu rollback")
    let_the_wait_run_out(lab, k)
    k = start(lab)
    assert k.run(declarations).count("reattached (modified") == 2
    assert k.run("%gpu restore model", "train()") == expected == k.run("%gpu rollback", "train()")


def test_all_that_could_not_be_made_again_goes_to_disk_and_nothing_else(lab):
    declarations = """
        %gpu --keep draw = xp.asarray(np.random.rand(5))
        %gpu --keep work = draw * 2
        %gpu --keep derived = draw + 1
        %gpu --keep unseen = np.random.default_rng().normal(size=3)
        %gpu --keep plain = xp.ones(3)
        %gpu --keep from_plain = plain + 1
        np.save("table.npy", np.ones(3)) if not os.path.exists("table.npy") else None
        %gpu load --keep loaded table.npy
        %gpu --once baseline = plain * 3
        ordinary = xp.zeros(100_000)
        %gpu --keep from_ordinary = ordinary + 1
    """
    values = "[each.tolist() for each in (draw, work, derived, unseen, baseline)]"
    k = start(lab, declarations, "work += 1; undeclared = xp.ones(2)", "%gpu keep undeclared")
    expected = k.value(values)
    let_the_wait_run_out(lab, k)
    assert on_disk(lab) == ["baseline", "derived", "draw", "from_ordinary", "undeclared", "unseen", "work"]
    assert start(lab, declarations).value(values) == expected


def test_entries_that_share_go_and_come_back_together(lab):
    k = start(lab, "history = [1]; a, b, alone = {'of': history}, {'of': history}, [2]", "%gpu keep a b alone")
    let_the_wait_run_out(lab, k)
    k = start(lab, "ws['a']['of'].append(2)")
    assert on_disk(lab) == ["alone"]
    assert k.value("ws['b']['of'] is ws['a']['of'], ws['b']") == (True, {"of": [1, 2]})


def test_checkpoints_that_share_do_so_on_disk_and_afterwards(lab):
    automatic = "runtime = ws._runtime; runtime.checkpoints.saver().save('~run', runtime.store.current(), {'n': [7]})"
    declarations = "%gpu --keep frozen = xp.arange(1 << 20)\n%gpu --keep x = xp.zeros(3)"
    k = start(lab, declarations, automatic, "for label in 'ab': x += 1; ws.checkpoint(label=label)")
    let_the_wait_run_out(lab, k)
    assert sum(path.stat().st_size for path in lab.directory.glob("dumps/*/*.safetensors")) >> 20 == 8
    k = start(lab, "%gpu rollback --label a", "%gpu dump --to saved")
    assert k.value("float(x[0]), int(frozen[5]), settled().parked_bytes >> 20") == (1, 5, 10)
    k.run("%gpu free --all", "%gpu restore --from saved", "ws._runtime.checkpoints.put_back('~run');")
    assert k.value("float(x[0]), int(frozen[5]), n") == (0, 5, [7])


def test_what_has_not_come_back_stays_over_a_second_night(lab):
    leave_for_the_night(lab, "%gpu --keep gone = xp.zeros(3)", "%gpu --keep too = xp.zeros(3)", "gone += 1; too += 1")
    k = start(lab, "ws['x'][0] = 7", "%gpu free gone")
    assert on_disk(lab) == ["box", "checkpoint latest", "too"]
    assert "Freed too" in lab.python("-m", "gpuws", "free", "night", "too").stdout
    eventually(lambda: k.value("sorted(ws)") == ["box", "x"])
    let_the_wait_run_out(lab, k)
    assert on_disk(lab) == ALL and len(files(lab)) == 6
    assert "checkpoint latest to saved" in lab.python("-m", "gpuws", "dump", "night", "--to", "saved").stdout
    k = start(lab, NIGHT.partition("%gpu")[0], "%gpu restore")
    assert k.value("float(x[0]), box.label") == (7, "changed")
    k.run("%gpu free --all")
    assert files(lab) == [] and listed(lab) == []
    k.run("%gpu restore --from saved")
    assert k.value("float(x[0]), box.label") == (7, "changed")
    assert k.value("float(ws.rollback()['x'][0])") == 1


def test_work_that_cannot_be_brought_back_fails_its_declaration_and_goes_on_waiting(lab):
    leave_for_the_night(lab, "%gpu --keep large = xp.zeros(8 << 20, 'u1')", "large += 1")
    (damaged,) = lab.directory.glob("dumps/*/x.*.safetensors")
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-1] + b"?")
    shutil.rmtree(next(lab.directory.glob("dumps/*/box.*.skeleton")).parent)
    k = start(lab, NIGHT.partition("%gpu")[0], "ws.capacity = '4MiB'")
    for line, cause in {
        "x = xp.arange(70_000.0)": "has been altered",
        "box = Box(xp.ones(1000))": "no such folder",
        "large = xp.zeros(8 << 20, 'u1')": "No room",
    }.items():
        said, name = k.refusal(f"%gpu --keep {line}"), line.partition(" ")[0]
        assert "could not be brought back" in said and cause in said and f"%gpu free {name}" in said
        assert k.value(f"{name!r} in globals(), {name!r} in ws") == (False, True)
    assert k.value("settled().device_bytes") == 0
    damaged.write_bytes(whole)
    k.run("ws.capacity = None", "%gpu free box", "%gpu restore")
    assert k.value("float(x[0]), int(large[0])") == (2, 1) and on_disk(lab) == ["checkpoint latest"]


def test_the_dump_stays_until_the_keeper_has_the_work_again(lab):
    leave_for_the_night(lab)
    (lab.directory / "file").touch()
    k = start(lab, GPUWS_RUNTIME_DIR=lab.directory / "file/run")
    assert k.value("float(ws['x'][0])") == 2
    k.stop()
    assert on_disk(lab) == ALL


def test_ctrl_c_while_work_comes_back_loses_nothing_and_the_lock_is_free_meanwhile(lab):
    leave_for_the_night(lab)
    interrupt_each_read = """
        from concurrent.futures import ThreadPoolExecutor
        from gpuws._data.mover import Mover
        def interrupted(*arguments):
            ThreadPoolExecutor().submit(ws.snapshot).result(20)
            raise KeyboardInterrupt
        upload, Mover.upload = Mover.upload, interrupted
    """
    k = start(lab, interrupt_each_read)
    for line in (NIGHT, "ws['x']", "%gpu restore", "%gpu rollback", "%gpu checkpoint", "%gpu dump --to saved"):
        assert k.attempt(line).error == "KeyboardInterrupt", line
    k.run("Mover.upload = upload", "gc.collect();")
    assert on_disk(lab) == ALL and k.value("float(ws['x'][0])") == 2


@pytest.mark.parametrize("keeper", ["present", releases.LAST])
def test_with_little_room_entries_go_first_and_the_rest_is_tried_again(lab, released, keeper):  # noqa: F811
    (lab.directory / "room").write_text(str(1_300_000))  # For x, box and one checkpoint.
    if keeper != "present":
        other = lab.kernel(GPUWS_WORKSPACE="other", **released(keeper))
        other.run("%gpu starts_the_keeper = xp.ones(1)")
    k = start(lab, NIGHT, *WORK, "%gpu checkpoint --label newest x", **customised(lab, SMALL_DISK))
    let_the_wait_run_out(lab, k, until_empty=False)

    def in_memory():
        return [a["name"] for w in listed(lab) if w["name"] == "night" for a in w["arrays"] if not a["directory"]]

    eventually(lambda: in_memory() == ["checkpoint latest"], 60)
    assert on_disk(lab) == ["box", "checkpoint newest", "x"]
    if keeper == "present":
        said = lab.python("-m", "gpuws", "ls").stdout
        assert "stays in memory, and is tried again" in said and "Make room" in said
        (lab.directory / "room").write_text(str(1 << 30))
        eventually(lambda: in_memory() == [], 60)
    k = start(lab, NIGHT, "%gpu rollback --label latest")
    assert k.value("float(x[0]), float(ws.rollback(label='newest')['x'][0])") == (1, 2)


def test_work_stays_in_memory_if_the_dump_fails_or_takes_too_long(lab):
    (lab.directory / "file").touch()
    k = start(lab, NIGHT, *WORK, GPUWS_DUMP_DIR=lab.directory / "file/dumps")
    let_the_wait_run_out(lab, k, until_empty=False)
    eventually(lambda: "Not a directory" in lab.python("-m", "gpuws", "ls").stdout, 60)
    k = start(lab, "internals.limit_night_dumps(1e-6); ws.dump_days = 1")
    let_the_wait_run_out(lab, k, until_empty=False)
    eventually(lambda: "the dump took over" in lab.python("-m", "gpuws", "ls").stdout, 60)
    assert start(lab, NIGHT).value("float(x[0]), box.label") == (2, "changed")


@pytest.mark.slow
def test_200_checkpoints_of_500_arrays_all_go_to_disk(lab):
    declaration = "%gpu --keep model = {f'transformer.layers.{n}.weight': xp.zeros(4) for n in range(500)}"
    step = "for n in range(200): model['transformer.layers.0.weight'] += 1; ws.checkpoint(label=f'step{n}')"
    let_the_wait_run_out(lab, start(lab, declaration, step))
    k = start(lab, declaration)
    first = "float(model['transformer.layers.0.weight'][0])"
    assert k.value(f"{first}, len(ws.snapshot().checkpoints)") == (200, 200)
    k.run("%gpu rollback --label step0")
    assert k.value(first) == 1


@pytest.mark.parametrize("days", [0, 1e-9])
def test_dump_days_turns_dumps_off_or_gives_them_a_date(lab, days):
    leave_for_the_night(lab, GPUWS_DUMP_DAYS=days)
    assert len(files(lab)) == (6 if days else 0)
    assert lab.python("-m", "gpuws", "ls").stdout == "No workspace holds anything.\n"
    assert files(lab) == []


def test_scripts_that_share_a_name_find_their_own_work_in_any_order(lab):
    leave = """
import gpuws, os, sys
ws = gpuws.workspace()
ws.declare("w", lambda: gpuws.xp.zeros(1), keep=True)[0] += int(os.environ["RANK"])
print(int(ws["w"][0]), flush=True)
sys.stdin.read()
"""

    def run_together(*ranks, **env):
        processes, printed = [], []
        for rank in ranks:
            processes.append(lab.spawn("-c", leave, GPUWS_WORKSPACE="job", RANK=rank, **env))
            printed.append(int(processes[-1].stdout.readline()))
        for process in processes:
            process.communicate()
        return printed

    assert run_together(1, 5, GPUWS_LINGER=0.05) == [1, 5]
    eventually(lambda: lab.keeper() is None, 60)
    assert run_together(5, 1) == [10, 2]


# What earlier releases left.


def change_note(lab, **fields):
    for path in lab.directory.glob("**/*.gpuws-note.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_last_releases_dump_comes_back_although_its_date_has_passed(lab, released):  # noqa: F811
    leave_for_the_night(lab, **released(releases.LAST))
    change_note(lab, expires=1.0)
    assert on_disk(lab) == ALL
    k = start(lab)
    assert k.value("float(ws['x'][0])") == 2 and on_disk(lab) == ["box", "checkpoint latest"]
    let_the_wait_run_out(lab, k)
    assert_run_all_gives_the_work(lab)


def test_of_the_last_releases_dumps_the_newest_has_the_names_and_none_is_lost(lab, released):  # noqa: F811
    leave_for_the_night(lab, "x += 10", **released(releases.LAST))
    leave_for_the_night(lab, **released(releases.LAST))
    k = start(lab)
    assert k.value("float(ws['x'][0])") == 2
    k.run("%gpu free x")
    k.restart()
    k.run(PRELUDE)
    assert k.value("'x' in ws, float(ws['x_earlier'][0])") == (False, 12)
    change_note(lab, expires=1.0)
    assert on_disk(lab, GPUWS_DUMP_DAYS=7) == [] == files(lab)


def test_the_last_releases_keeper_starts_todays_dumping_process(lab, released):  # noqa: F811
    # A copy that is then upgraded in place, as pip would do it.
    old, installed = released(releases.LAST)["PYTHONPATH"].split(os.pathsep)[0], lab.directory / "installed"
    shutil.copytree(old, installed)
    env = customised(lab, TALKATIVE, {"PYTHONPATH": f"{installed}{os.pathsep}{lab.env['PYTHONPATH']}"})
    k = start(lab, NIGHT, *WORK, PYTHONUNBUFFERED=1, **env)
    (installed / "gpuws").rename(installed / "replaced")
    shutil.copytree(releases.ROOT / "gpuws", installed / "gpuws")
    let_the_wait_run_out(lab, k)
    assert on_disk(lab) == sorted([*ALL, "clean"])  # Its inputs cannot be compared, so it might come out differently.
    assert_run_all_gives_the_work(lab)


def test_todays_keeper_keeps_the_dump_of_the_last_releases_process(lab, released):  # noqa: F811
    other = lab.kernel(GPUWS_WORKSPACE="other")
    other.run("%gpu starts_the_keeper = xp.ones(1)")
    k = start(lab, NIGHT, *WORK, PYTHONUNBUFFERED=1, **customised(lab, TALKATIVE, released(releases.LAST)))
    other.stop(now=False)
    let_the_wait_run_out(lab, k)
    assert_run_all_gives_the_work(lab)


def test_work_comes_back_to_the_first_releases_keeper(lab, released):  # noqa: F811
    leave_for_the_night(lab)
    other = lab.kernel(GPUWS_WORKSPACE="other", **released(releases.FIRST))
    other.run("%gpu starts_the_keeper = xp.ones(1)")
    keeper = lab.keeper()
    assert_run_all_gives_the_work(lab)
    assert lab.keeper() == keeper
