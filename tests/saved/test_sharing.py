"""Attaching another workspace's entries, with real processes on both sides."""

import contextlib
import os
import re
import signal

import harness
import pytest
from harness import BACKEND, PRELUDE, ROOT, Lab, Meter, eventually, kill, require
from panel_client import PanelClient

HELPERS = """
def total(a): return int(gpuws.to_host(a).sum(dtype="i8"))
def mark(name): return row(name).out_of_date
"""
LARGE = 4 << 20  # Too large for a slab.
READER = """
import sys, gpuws
x = gpuws.attach("x", "train")
for line in sys.stdin:
    print(eval(line), flush=True)
"""
TOTAL = "int(gpuws.to_host(x).sum(dtype='i8'))"


def kernel(lab, name):
    k = lab.kernel(GPUWS_WORKSPACE=name)
    k.run(HELPERS, "internals.record_patiently()", "gc.collect(); gc.freeze()")
    return k


def ask(process, expression):
    print(expression, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


@pytest.fixture(scope="module")
def their_lab(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("sharing"))) as lab:
        yield lab


@pytest.fixture(scope="module")
def owner_and_reader(their_lab):
    return kernel(their_lab, "train"), kernel(their_lab, "eval")


@pytest.fixture
def owner(owner_and_reader):
    owner, reader = owner_and_reader
    yield owner
    reader.run("%gpu free --all", "%reset -f", PRELUDE.replace("%load_ext gpuws", ""), HELPERS, "ws.trim();")
    owner.run("%gpu free --all", "ws.capacity = None")
    eventually(lambda: owner.value("ws.snapshot().loans == ()"))


@pytest.fixture
def reader(owner_and_reader, owner):
    return owner_and_reader[1]


def test_a_reader_sees_the_owners_writes_and_both_list_who_holds_it(owner, reader):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')", "%gpu d = {'f': xp.arange(6.).reshape(2, 3).T, 'none': xp.ones(0)}")
    assert reader.run("%gpu attach x --from train --as y").endswith("4.0 MiB  attached read-only from train")
    reader.run("%gpu attach d --from=train;")
    assert reader.value("(d['f'].tolist(), d['none'].shape)") == ([[0, 3], [1, 4], [2, 5]], (0,))
    owner.run("x += 2; total(x);")
    assert reader.value("(total(y), type(y) is xp.ndarray, mark('y'))") == (3 * LARGE, True, None)
    assert reader.value("(settled().device_bytes, ws.snapshot().variables)") == (0, ())
    assert reader.value("(row('y').attached_from, row('y').at_risk, row('y').location)") == ("train", None, "device")

    who = f"eval (process {reader.pid})"
    assert owner.value("row('x').readers") == (who,)
    assert f"attached by {who}" in owner.run("%gpu ls") and "attached read-only from train" in reader.run("%gpu ls")
    assert who in (why := owner.run("%gpu why x")) and "%gpu free y" in why
    assert f"train (process {owner.pid})" in reader.run("%gpu why y")
    assert "attached from other workspaces" in reader.run("%gpu why")
    assert re.search(rf"train +{owner.pid} .* x, d +x by eval", reader.run("%gpu ls --workspaces"))

    assert "reused" in reader.run("%gpu attach x --from train --as y")
    reader.run("y", "del y")  # An old output must not hold it.
    eventually(lambda: owner.value("row('x').readers") == ())


@pytest.mark.parametrize(
    ("change", "reason", "afterwards"),
    [
        ("%gpu free x", "train no longer has it", None),
        (f"%gpu x = xp.full({LARGE}, 5, 'u1')", "train has rebuilt it", 5),
        ("%gpu park x", "train has parked or unparked it", 1),
    ],
)
def test_the_readers_memory_stays_valid_and_is_marked(owner, reader, change, reason, afterwards):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')")
    reader.run("%gpu attach x --from train", "%gpu head = x[:4] + 1")
    said = owner.run(change)
    assert "rebuilt" in said or f"is still held by eval (process {reader.pid})" in said
    assert "is still held by eval" in owner.run("settled();", "%gpu ls") and "is still held by eval" in owner.run(
        "%gpu why x"
    )
    assert "still held by readers" in owner.run("%gpu why")
    assert f"x is out of date, as {reason}" in reader.run("pass")
    assert reader.value("(total(x), mark('x'))") == (LARGE, reason)
    assert reader.value("mark('head')") == "declared from x, which is out of date"
    refreshed = reader.run("%gpu refresh")
    if afterwards is None:
        assert "passed over" in refreshed and reader.value("total(x)") == LARGE
    else:
        now = reader.value("(total(x), total(head), mark('x'), mark('head'))")
        assert now == (afterwards * LARGE, 4 * (afterwards + 1), None, None)
        eventually(lambda: "still held" not in owner.run("%gpu ls"))


def test_the_panel_and_the_command_line_name_the_holders(their_lab, owner, reader):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')")
    reader.run("%gpu attach x --from train")
    who = f"eval (process {reader.pid})"
    assert f"x is attached by {who}" in their_lab.python("-m", "gpuws", "ls").stdout
    there, here = PanelClient(owner).show(), PanelClient(reader).show()
    try:
        assert (there.rows["x"]["readers"], here.rows["x"]["attachedFrom"]) == (who, "train")
        assert f"{who} still holds it" in there.click("free", "x")["text"]
        assert f"is still held by {who}" in owner.value("ws.snapshot().devices[0].notes")[-1]
    finally:
        for k in (owner, reader):
            del k.client.get_iopub_msg
            k.run("__import__('ipywidgets').Widget.close_all()")


def test_a_small_arrays_place_is_not_given_to_another(owner, reader):
    owner.run("%gpu anchor = xp.ones(8)", "%gpu x = xp.full(100, 7, 'u1')")
    reader.run("%gpu attach x --from train")
    owner.run("%gpu free x", "settled();", *(f"%gpu other{n} = xp.zeros(100, 'u1')" for n in range(3)))
    assert reader.value("total(x)") == 700


def test_a_checkpoint_does_not_change_under_its_reader(owner, reader):
    owner.run(f"%gpu --keep x = xp.ones({LARGE}, 'u1')", "%gpu checkpoint")
    assert "from checkpoint latest of train" in reader.run("%gpu attach x --from train --checkpoint latest")
    assert "x in checkpoint latest (4.0 MiB) is attached by eval" in owner.run("%gpu ls")
    owner.run("for _ in range(4): x += 1; ws.checkpoint()")
    assert reader.value("(total(x), mark('x'))")[0] == LARGE
    assert "checkpoint latest" in reader.value("mark('x')")
    reader.run("%gpu attach x --from train --checkpoint latest")
    owner.run("x += 1", "%gpu rollback")
    assert reader.value("(total(x), mark('x'))") == (5 * LARGE, None)


def test_a_checkpoint_can_be_attached_while_a_loop_takes_it(owner, reader):
    owner.run("%gpu --keep x = xp.zeros(1000, 'i4')", "%gpu checkpoint")
    loop = owner.start("while not os.path.exists('stop'): x += 1; ws.checkpoint(); time.sleep(0.01)")
    try:
        reader.run(
            "seen = [(a := gpuws.attach('x', 'train', 'latest'), total(a), time.sleep(0.01)) for _ in range(15)]"
        )
    finally:
        reader.run("open('stop', 'w').close()")
    assert owner.finish(loop).error is None
    assert reader.value("[total(a) == then and then % 1000 == 0 for a, then, _ in seen]") == [True] * 15


def test_what_is_attached_is_not_parked_to_make_room(owner, reader):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')", f"%gpu y = xp.ones({LARGE}, 'u1')", f"ws.capacity = {2 * LARGE}")
    reader.run("%gpu attach x --from train")
    owner.run("%gpu ls", f"%gpu z = np.ones({LARGE}, 'u1')")
    assert owner.value("(row('x').parked, row('y').parked)") == (False, True)


def test_an_attached_entry_is_left_out_of_all_that_needs_ownership(owner, reader):
    owner.run("%gpu x = xp.arange(1000.)")
    reader.run("%gpu attach x --from train", "%gpu --keep box = {'inner': {'x': x}}", "%gpu checkpoint")
    for line in ("keep x", "park x", "unpark x", "checkpoint x", "dump x --to never"):
        assert "x is attached read-only from train" in reader.refusal(f"%gpu {line}")
    reader.run("%gpu rollback", "%gpu keep --all", "%gpu park --all", "%gpu save x x.npy")
    assert "dumped box (" in reader.run("%gpu dump --to all")
    assert reader.value("(total(box['inner']['x']), total(x), row('x').kept)") == (499500, 499500, False)
    assert not re.search(r"^eval .*\bx\b", owner.run("%gpu ls --workspaces"), re.MULTILINE)
    assert "has a box of its own" in reader.refusal("%gpu attach x --from train --as box")
    reader.run("%gpu x = x + 1", "x += 1")
    assert owner.value("total(x)") == 499500


def test_bad_input_gets_the_nearest_names(owner, reader):
    owner.run("%gpu --keep weights = xp.ones(4)", "%gpu checkpoint --label best")
    for line, answer in {
        "attach weights --from trian": "Did you mean train?",
        "attach wieghts --from train": "Did you mean weights?",
        "attach weights --from train --checkpoint bets": "Did you mean best?",
        "attach wieghts --from train --checkpoint best": "Did you mean weights?",
        "attach weights": "Write: %gpu attach NAME --from WORKSPACE",
        "attach weights train": "required: --from",
        "atach weights --from train": "Did you mean attach?",
        "attach weights --from": "--from needs a workspace's name",
        "attach weights --form train": "--from",
        "attach weights --from train --as class": "cannot be a variable's name",
    }.items():
        assert answer in reader.refusal(f"%gpu {line}"), line
    for call in ("3, 'train'", "'weights', None", "'weights', 'train', 7"):
        assert ", not " in reader.attempt(f"gpuws.attach({call})").traceback
    assert "gpuws.attach('weights', 'train')" in reader.refusal("def f():\n %gpu attach weights --from train\nf()")
    reader.run("%gpu attach = xp.ones(2)")
    assert reader.value("list(ws)") == ["attach"]


def test_a_reader_that_writes_harms_only_itself(their_lab, owner, reader):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')", "%gpu host = {'inner': {'a': np.ones(5000)}}")
    reader.run("%gpu attach host --from train", "%gpu attach x --from train")
    for array in ["host['inner']['a']", *["x"] * (BACKEND == "host")]:
        assert "read-only" in reader.attempt(f"{array}[0] = 9").traceback
        assert reader.attempt(f"{array}.flags.writeable = True").error == "ValueError"
    write = "x += 1; gpuws.xp.cuda.runtime.deviceSynchronize()" if BACKEND == "cuda" else "memset(x.ctypes.data, 9, 64)"
    start = "import gpuws, resource; from ctypes import memset; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    writer = their_lab.python("-c", f"{start}; x = gpuws.attach('x', 'train'); print('attached', flush=True); {write}")
    assert writer.stdout == "attached\n" and (writer.returncode != 0) == (BACKEND == "cuda")
    assert owner.value("total(x)") == reader.value("total(x)") == LARGE


def test_twenty_readers_at_once(their_lab, owner, request):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')")
    readers = [their_lab.spawn("-c", READER) for _ in range(20)]
    for each in readers:
        request.addfinalizer(each.kill)  # After a failure their loans would fail the tests that follow.
    assert [ask(each, TOTAL) for each in readers] == [str(LARGE)] * 20
    assert owner.value("len(row('x').readers)") == 20
    eventually(lambda: ask(readers[0], "len(gpuws.workspace().snapshot().arrays[0].readers)") == "19")
    for each in readers[10:]:
        kill(each.pid)
    owner.run("x += 1; total(x);", "%gpu free x")
    assert [ask(each, TOTAL) for each in readers[:10]] == [str(2 * LARGE)] * 10
    eventually(lambda: owner.value("len(ws.snapshot().loans[0].readers)") == 10)
    eventually(lambda: "no longer has it" in ask(readers[0], "gpuws.workspace().snapshot().arrays[0].out_of_date"))
    assert "x is out of date" in readers[0].communicate()[1]
    assert [(each.communicate()[0], each.returncode) for each in readers[1:10]] == [("", 0)] * 9


@pytest.mark.skipif(BACKEND != "host", reason="CUDA cannot be used in a forked child")
def test_a_forked_child_reads_what_its_parent_attached(their_lab, owner):
    owner.run(f"%gpu x = xp.ones({LARGE}, 'u1')")
    code = f"""
        import gpuws, os
        x = gpuws.attach("x", "train")
        if not (child := os.fork()):
            os._exit({TOTAL} != {LARGE} or int(gpuws.attach("x", "train").sum()) != {LARGE})
        print(os.waitpid(child, 0)[1], gpuws.workspace().snapshot().arrays[0].out_of_date)
    """
    assert their_lab.script(code) == "0 None"


@pytest.mark.gpu
def test_an_entry_on_a_card_out_of_sight_says_so(their_lab, owner):
    owner.run("%gpu x = xp.ones(4)")
    refused = their_lab.python("-c", READER, GPUWS_BACKEND="host")
    assert re.search("x from train lies on GPU-.* CUDA_VISIBLE_DEVICES=GPU-", refused.stderr)


@pytest.mark.counts_memory
def test_memory_is_held_once_and_goes_back_with_its_last_holder(owner, reader):
    owner.run("%gpu warm = xp.ones(4)", f"%gpu x = np.ones({LARGE}, 'u1')")
    reader.run("%gpu attach warm --from train")
    meter = Meter()
    owner.run(f"%gpu big = np.ones({harness.BIG}, 'u1')")
    reader.run("%gpu attach big --from train", "view = big[5:]", "del big")
    assert meter.arrays() == 1
    owner.run("%gpu free big", "settled();")
    assert meter.arrays() == 1 and reader.value("int(view[-1:].get()[0] if xp is not np else view[-1])") == 1
    reader.run("del view")
    eventually(lambda: meter.arrays() == 0)


def test_the_owner_restarts_and_is_killed_and_then_the_keeper_is(lab):
    owner = lab.kernel(JPY_SESSION_NAME=lab.directory / "train.ipynb")
    declare = [HELPERS, f"%gpu --keep x = xp.ones({LARGE}, 'u1')"]
    owner.run(*declare, "%gpu --keep small = xp.ones(9, 'u1')", "%gpu checkpoint")
    reader, attach = kernel(lab, "eval"), "%gpu attach x --from train.ipynb"
    for crash in (False, True):
        reader.run(attach)
        before = reader.value("total(x)")
        owner.restart(crash=crash)
        assert "open has ended" in eventually(lambda: reader.value("mark('x')"))
        assert reader.value("total(x)") == before
        reader.run(attach, f"{attach} --checkpoint latest --as old")  # It is waiting now.
        owner.run(PRELUDE, *declare, "x += 1; total(x);", "for _ in range(3): ws.checkpoint()")
        assert reader.value("(total(x), mark('x'), total(old))") == (before + LARGE, None, before)
        assert owner.value("row('x').readers") == (f"eval (process {reader.pid})",)

    os.kill(keeper := lab.keeper(), signal.SIGSTOP)
    assert reader.value("(total(x), mark('x'))") == (3 * LARGE, None)
    kill(keeper)
    assert "the keeper has ended" in eventually(lambda: reader.value("mark('x')"))
    owner.run("x += 1; total(x);")
    assert reader.value("total(x)") == 4 * LARGE
    eventually(lambda: lab.keeper() not in (None, keeper) and owner.value("row('x').readers"))
    assert "attached read-only" in reader.run("%gpu refresh x") and reader.value("mark('x')") is None


MODEL = """
import copy, torch
from frameworks import DEVICE
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
        self[3].weight, self.calls = self[0].weight, torch.zeros(1, device=DEVICE)
    def forward(self, x): self.calls += 1; return super().forward(x)
X = torch.arange(32.0, device=DEVICE).reshape(4, 8).sin()
def output(model): return model(X).sum().item()
torch.optim.SGD(Net().parameters()); gc.collect(); gc.freeze()
"""
LOADER = """
import gpuws, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, row): return float(gpuws.attach("rows", "train")[row].sum())

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn")
    print([batch.item() for batch in loader])
"""


def test_a_model_is_evaluated_while_its_owner_trains(their_lab, owner, reader):
    require("torch")
    step = "opt.zero_grad(); model(X).square().sum().backward(); opt.step(); output(model);"
    owner.run(
        MODEL, "%gpu --keep model = Net().to(DEVICE)", "%gpu --keep opt = torch.optim.SGD(model.parameters(), 0.1)"
    )
    owner.run(step, "%gpu checkpoint", "expected = output(copy.deepcopy(model).eval())")
    assert "It needs Net" in reader.refusal("%gpu attach model --from train")
    reader.run(MODEL, "%gpu attach model --from train", "%gpu attach model --from train --checkpoint latest --as best")
    assert reader.value("[m.training for m in model.modules()]") == [False] * 5
    assert reader.value("(model[3].weight is model[0].weight, settled().device_bytes)") == (True, 0)
    assert reader.value("[output(model), output(best)]") == pytest.approx([owner.value("expected")] * 2, abs=1e-4)

    state = "(model.calls.item(), model[1].running_mean.tolist())"
    before = owner.value(state)
    reader.run("output(model.train()); model.eval();")  # This writes to its buffers.
    assert owner.value(state) == before != reader.value(state)
    owner.run(step)
    assert reader.value("(model[0].weight.tolist(), mark('model'))") == (owner.value("model[0].weight.tolist()"), None)
    owner.run("ws.checkpoint(); ws.checkpoint(); ws.checkpoint();")
    assert reader.value("output(best)") == pytest.approx(owner.value("expected"), abs=1e-4)

    assert "read-only" in reader.attempt("torch.optim.SGD(model.parameters(), 0.1).step()").traceback
    assert "copy.deepcopy" in reader.attempt("model.load_state_dict(best.state_dict())").traceback
    reader.run("%gpu mine = copy.deepcopy(model)", "mine.load_state_dict(best.state_dict());")
    reader.run("model, opt = mine, torch.optim.SGD(mine.parameters(), 0.1)", step, "%gpu attach model --from train")
    owner.run("model.append(nn.Linear(8, 2).to(DEVICE));")
    assert reader.value("mark('model')") == "train has changed more of it than its numbers"
    reader.run("%gpu refresh model")
    assert reader.value("len(model)") == 5
    assert [holder for holder in reader.value("[h.path for h in ws.why('best').holders]") if "train" not in holder] == [
        "best"
    ]
    reader.run("%gpu --keep both = nn.Sequential(model, nn.ReLU())", "%gpu checkpoint both")
    weights = reader.value("model[0].weight.tolist()")
    owner.run("model[0].weight.data += 1; model[0].weight.sum().item();")
    reader.run("%gpu rollback")
    assert "moved it onto a copy" in reader.value("mark('model')")
    assert reader.value("model[0].weight.tolist()") == weights != owner.value("model[0].weight.tolist()")


WRITING_MODEL = """
class Merging(nn.Linear):
    is_merged = False
    def train(self, mode=True):
        if not mode and not self.is_merged: self.weight.data += 1; self.is_merged = True
        return super().train(mode)
class Rescaling(nn.Linear):
    def forward(self, x): self.weight.data /= 2; return super().forward(x)
"""


def test_a_model_that_writes_to_its_parameters_does_so_privately(owner, reader):
    require("torch")
    owner.run(MODEL, WRITING_MODEL, "%gpu model = nn.Sequential(Merging(8, 64), nn.Linear(64, 64)).to(DEVICE)")
    owner.run("%gpu on_host = Rescaling(8, 64)")  # On a card there are no private pages.
    weights = "[each.weight.tolist() for each in (*model, on_host)]"
    before = owner.value(weights)
    reader.run(MODEL, WRITING_MODEL, "%gpu attach model --from train", "%gpu attach on_host --from train")
    for name, inputs in (("model", "X"), ("on_host", "X.cpu()")):
        expected = owner.value(f"copy.deepcopy({name}).eval()({inputs}).sum().item()")
        assert reader.value(f"{name}({inputs}).sum().item()") == pytest.approx(expected, abs=1e-3)
    assert owner.value(weights) == before
    owner.run("model[1].weight.data.zero_(); output(model);")
    assert reader.value("model[1].weight.count_nonzero().item()") == 0


def test_a_spawned_data_loader_worker_attaches(their_lab, owner):
    require("torch")
    owner.run("%gpu rows = xp.arange(8.).reshape(4, 2)")
    (their_lab.directory / "loader.py").write_text(LOADER)
    finished = their_lab.python("loader.py", GPUWS_WORKSPACE="train")
    assert finished.stdout.strip() == "[1.0, 5.0, 9.0, 13.0]", finished.stderr


def test_the_manuals_example_runs(owner, reader):
    there, here = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sharing.md").read_text(), re.DOTALL)[:2]
    owner.run(there)
    reader.run(here)
    assert reader.value("sorted(ws)") == ["before", "data"]


def test_a_workspace_can_attach_its_own_checkpoint(owner):
    owner.run("%gpu --keep box = {'inner': {'a': xp.ones(5000)}}", "%gpu checkpoint", "box['inner']['a'] += 1")
    owner.run("%gpu attach box --from train --checkpoint latest --as before")
    assert owner.value("(total(before['inner']['a']), total(box['inner']['a']))") == (5000, 10000)
    owner.run("a = box['inner']['a']", "%gpu rollback")
    assert owner.value("(a is box['inner']['a'], total(a))") == (True, 5000)
    owner.run("del a")
