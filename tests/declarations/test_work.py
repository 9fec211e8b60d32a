"""Work is never discarded unasked: the question and its two answers, `--once`, and what is set aside."""

import re

import pytest
from frameworks import SETUP
from harness import PRELUDE, require

CHAIN = "%gpu --keep x = xp.zeros(n)\n%gpu --keep y = x[:1] * 0\n%gpu --keep z = y + 1\n%gpu --keep other = xp.ones(1)"


def status(text):
    return text.splitlines()[-1].split("  ")[-1]


def answers(refusal):
    """The lines that a question offers, as they would be pasted."""
    return [line.strip() for line in refusal.splitlines() if line.startswith("    ")]


def without_comments(lines):
    return [line.partition("  #")[0] for line in lines]


@pytest.fixture
def nb(sh):
    require("torch")
    sh.run(SETUP, "internals.record_patiently()")
    yield sh
    sh.run("internals.record_patiently(False)")


@pytest.fixture
def asked(sh):
    """`x` and `z` hold work, and the input of `x` has changed."""
    sh.run("n = 3", CHAIN, "x += 1; z += 1; n = 4")
    return answers(sh.refusal(CHAIN))


# The question.


def test_freeing_is_typed_once_as_it_takes_along_what_was_declared_from_the_entry(sh, asked):
    assert without_comments(asked) == ["%gpu free x y z", "%gpu restore x"]
    assert sh.run(asked[0], CHAIN).count("created") == 3
    assert sh.value("(x.tolist(), z.tolist())") == ([0] * 4, [1])


def test_restoring_accepts_the_work_once_and_the_next_change_asks_again(sh, asked):
    assert "accepted as it is" in sh.run(asked[1])
    assert "accepted as it is" in sh.run(CHAIN) and "rebuilt" not in sh.run(CHAIN)
    assert sh.value("(x.tolist(), z.tolist())") == ([1] * 3, [2])
    assert "(n changed)" in sh.run("n = 5") + sh.refusal(CHAIN)


def test_accepted_contents_never_pass_for_what_the_line_gives(sh, asked):
    sh.run(asked[1], CHAIN, "x -= 1")
    assert "modified" in sh.run("%gpu --keep x = xp.zeros(n)")


def test_a_restore_that_answers_no_question_accepts_no_later_change(sh):
    sh.run("n = 3", CHAIN, "x += 1; del x", "%gpu restore x", "n = 4")
    assert "(n changed)" in sh.refusal(CHAIN)
    sh.run("n = 3", CHAIN, "%gpu restore x", "n = 4")  # Undoing the edit has settled that question.
    assert "(n changed)" in sh.refusal(CHAIN)


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ("pass", "make() + 0"),
        ("def make(): return np.load('a.npy') * scale * 2", "make()"),
        ("scale = xp.ones(1) * 2", "make()"),
        ("np.save('a.npy', np.ones(9))", "make()"),
    ],
    ids=["expression", "code", "input", "file"],
)
def test_every_kind_of_change_can_be_accepted(sh, change, line):
    sh.run("np.save('a.npy', np.ones(2)); scale = xp.ones(1)\ndef make(): return xp.load('a.npy') * scale")
    sh.run("%gpu --keep x = make()", "x += 1", change)
    sh.run(answers(sh.refusal(f"%gpu x = {line}"))[1], f"%gpu x = {line}")
    assert status(sh.run(f"%gpu x = {line}")) == "reused (modified since it was declared)"
    assert sh.value("x.tolist()") == [2, 2]


def test_an_entry_with_no_declaration_is_work(nb):
    line = "%gpu --keep opt = torch.optim.AdamW(model.parameters())"
    nb.run("model = mlp(); opt = torch.optim.AdamW(model.parameters())", "%gpu keep model opt")
    assert "opt is kept and has no declaration" in nb.refusal(line)
    nb.run("%gpu restore opt", line, "train(model, opt);")
    assert "reused" in nb.run(line) and nb.value("len(opt.state)") == 4


def test_a_question_and_its_answer_outlast_restarts(lab):
    kernel = lab.kernel()
    kernel.run("n = 3", CHAIN, "x += 1; n = 4")
    _, restore = answers(kernel.refusal(CHAIN))
    for cells in ([restore], ["n = 4", CHAIN], ["n = 4", CHAIN]):
        kernel.restart(crash=True)
        kernel.run(PRELUDE, *cells)
    assert kernel.value("x.tolist()") == [1] * 3


def test_in_python_the_answers_are_calls(sh):
    declare = "x = ws.declare('x', lambda: xp.zeros(n), key=n, keep=True)"
    sh.run(f"n = 3; {declare}; x += 1; n = 4")
    free, restore = answers(sh.attempt(declare).traceback.rpartition("Error: ")[2])
    assert without_comments([free, restore]) == ["ws.free('x')", "ws.restore('x')"]
    sh.run(restore, declare, declare)
    assert sh.value("x.tolist()") == [1] * 3


# What a declaration does to its input.

OPTIMIZER = "%gpu --keep model = mlp()\n%gpu --keep opt = torch.optim.SGD(model.parameters(), lr)"
SCHEDULER = "%gpu --keep sched = torch.optim.lr_scheduler.LinearLR(opt, {})"
RATE = "opt.param_groups[0]['lr']"


def test_making_a_scheduler_is_no_work_on_its_optimizer(nb):
    cell = f"{OPTIMIZER}\n{SCHEDULER.format(0.5)}"
    assert "it changed opt" in nb.run("lr = 1.0", cell)
    said = nb.run(cell)
    assert said.count("reused") == 3 and "modified" not in said
    assert nb.run("lr = 4.0", cell).count("rebuilt") == 2 and nb.value(RATE) == 2
    nb.run("train(model, opt, 1, sched); lr = 8.0")
    assert without_comments(answers(nb.refusal(cell))) == ["%gpu free opt sched", "%gpu restore opt"]


def test_an_edited_or_freed_scheduler_leaves_no_trace_in_its_optimizer(nb):
    nb.run("lr = 1.0", OPTIMIZER, SCHEDULER.format(0.5), "first = opt")
    nb.run(OPTIMIZER, SCHEDULER.format(0.25))
    assert nb.value(f"({RATE}, opt is first, sched.optimizer is opt)") == (0.25, True, True)
    assert "modified" not in nb.run("%gpu free sched", OPTIMIZER) and nb.value(RATE) == 1


def test_two_schedulers_on_one_optimizer_are_no_work_on_each_other(nb):
    cell = f"{OPTIMIZER}\n{SCHEDULER}\n%gpu --keep second = torch.optim.lr_scheduler.ConstantLR(opt, 0.5)"
    assert "modified" not in nb.run("lr = 1.0", cell.format(0.5), cell.format(0.5))
    nb.run(cell.format(0.25))
    assert nb.value(RATE) == 0.125
    nb.run("lr = 8.0", cell.format(0.25))
    assert nb.value(RATE) == 1


ADAPT = "def adapt(m, width): m.requires_grad_(False).append(nn.Linear(4, width).to(DEVICE)); return nn.Sequential(m)"


@pytest.mark.parametrize("name", ["adapted", "model"])
def test_what_is_built_into_a_model_is_never_built_in_twice(nb, name):
    cell = f"%gpu --keep model = mlp()\n%gpu --keep {name} = adapt(model, width)"
    layers = f"[layer.out_features for layer in {name}[0][2:]]"
    nb.run(ADAPT, "width = 2", cell, f"first = {name}[0]")
    assert "rebuilt" not in nb.run(cell) and "modified" not in nb.run(cell)
    nb.run("width = 3", cell)
    assert nb.value(f"({layers}, {name}[0] is first)") == ([4, 3], True)
    nb.run(f"{name}[0][3].bias.data += 1; width = 5")
    free, restore = answers(nb.refusal(cell))
    assert "rebuilt" not in nb.run(restore, cell, cell) and nb.value(layers) == [4, 3]
    nb.run("width = 6")
    assert answers(nb.refusal(cell))[0] == free
    nb.run(free, cell)
    assert nb.value(layers) == [4, 6]


def test_it_is_refused_on_a_trained_model_even_when_asked_for(nb):
    nb.run(ADAPT, "%gpu model = mlp()", "%gpu adapted = adapt(model, 2)", "model[3].bias.data += 1")
    assert without_comments(answers(nb.refusal("%gpu --fresh adapted = adapt(model, 2)"))) == [
        "%gpu free model adapted"
    ]


def test_an_array_that_a_declaration_writes_to_holds_no_work(sh):
    cell = "%gpu --keep a = xp.ones(n)\n%gpu b = xp.add(a, 1, out=a) * 2"
    assert "it changed a" in sh.run("n = 2", cell)
    assert sh.run("n = 3", cell).count("rebuilt") == 2 and sh.value("b.tolist()") == [4] * 3


def test_a_write_that_cannot_be_undone_is_not_made_twice_under_run_all(sh):
    first, second = "%gpu --keep a = xp.ones(999)", "%gpu b = xp.add(a, n, out=a) * 2"
    assert sh.run("n = 1", f"{first}\n{second}", f"{first}\n{second}").count("reused") == 2
    (free,) = answers(sh.refusal(f"n = 2\n{first}\n{second}"))
    sh.run(free, first, second)
    assert sh.value("int(b[0])") == 6
    sh.run(second.replace("%gpu", "%gpu --fresh"))  # Alone, it adds up, as in plain Python.
    assert sh.value("int(b[0])") == 10
    assert status(sh.run("del b", first)) == "rebuilt (an earlier b wrote to it)"


COUNTER = "class Counter:\n    def __init__(self): self.n = 0\n    def add(self, k): self.n += k; return self.n"


def test_any_other_change_to_an_object_is_undone_under_run_all(sh):
    cell = "%gpu --keep counter = Counter()\n%gpu x = counter.add(k)"
    assert sh.run(COUNTER, "k = 1", cell, "first = counter", cell).count("reused") == 2
    sh.run("k = 2", cell)
    assert sh.value("(int(x), counter.n, counter is first)") == (2, 2, True)
    sh.run("del x", cell, "k = 3", "%gpu x = counter.add(k)")
    assert sh.value("(int(x), counter is first)") == (5, True)


def test_what_is_written_only_once_is_work(sh):
    sh.run("n = 999", "%gpu --keep a = xp.ones(n)", "%gpu --once b = xp.add(a, 1, out=a).sum()", "n += 1")
    assert "a is kept and has been modified" in sh.refusal("%gpu --keep a = xp.ones(n)")


def test_work_is_set_aside_if_a_new_line_may_only_seem_to_read_it(sh):
    sh.run("def init(n, again=False): return w if again else xp.zeros(n)", "%gpu --keep w = init(2)", "w += 7")
    sh.run(line_back(sh.run("%gpu --keep w = init(3)")))
    assert sh.value("w.tolist()") == [7, 7]


# Edits to methods.

NET = """
class Net(nn.Module):
    def __init__(self): super().__init__(); self.w = nn.Parameter(torch.ones(1))
    def forward(self): return self.w * {}
def warmed(net): net.first = net().item(); return net
"""


def test_an_edit_to_a_method_changes_only_the_entries_whose_evaluation_called_it(nb):
    nb.run(NET.format(2), "%gpu --keep net = Net()", "%gpu --keep warm = warmed(Net())", "net.w.data += 1")
    assert status(nb.run(NET.format(3), "%gpu net = Net()")) == "reused (modified since it was declared)"
    assert status(nb.run("%gpu warm = warmed(Net())")) == "rebuilt (Net changed)"
    assert nb.value("(net().item(), warm.first)") == (6, 3)
    assert status(nb.run("%gpu warm = warmed(Net())")) == "reused"


def test_a_method_that_only_a_library_calls_counts(sh):
    sink = "class Sink:\n    def write(self, text): self.n = len(text) + {}"
    cell = "%%gpu build n\nsink = Sink(); print('abc', end='', file=sink); n = sink.n"
    assert status(sh.run(sink.format(1), cell, cell)) == "reused"
    assert status(sh.run(sink.format(2), cell)) == "rebuilt (Sink changed)"


# --once.


@pytest.mark.parametrize(
    "line", ["%gpu {} x = w * np.load('a.npy').size", "%%gpu build {} x\nx = w * 2", "%gpu load {} x a.npy"]
)
def test_once_looks_at_no_input(sh, line):
    sh.run("w = xp.ones(2); np.save('a.npy', np.full(2, 2.0))", line.format("--once"))
    sh.run("w += 1; np.save('a.npy', np.ones(9)); del x")
    assert status(sh.run(line.format("--once"))) == "reused" and sh.value("(x.tolist(), row('x').kept)") == (
        [2, 2],
        True,
    )
    assert status(sh.run(line.format("--once --fresh"))) == "rebuilt (--fresh)"


def test_adding_or_removing_once_evaluates_nothing_and_another_expression_does(sh):
    sh.run("n = 2", "%gpu x = xp.ones(n)")
    assert [status(sh.run(f"%gpu {flag} x = xp.ones(n)")) for flag in ("--once", "")] == ["reused"] * 2
    assert status(sh.run("n = 3", "for _ in range(2):\n    %gpu --once x = xp.ones(n)")) == "reused"
    assert status(sh.run("%gpu --once x = xp.zeros(n)")) == "rebuilt (expression changed)"
    assert "(expression changed)" in sh.run("x += 1") + sh.refusal("%gpu --once x = xp.ones(n)")
    assert "once" in sh.refusal("%gpu --once --watch . y = 1")


def test_once_in_python_passes_over_the_key(sh):
    sh.run("for n in (2, 3): ws.declare('x', lambda: xp.ones(n), key=n, once=True)")
    assert sh.value("ws['x'].shape") == (2,)


def test_a_draw_that_is_evaluated_once_still_moves_its_generator_on(sh):
    cell = "rng = np.random.default_rng(0)\n%gpu --once x = rng.random(2);\nprint(rng.random())"
    assert sh.run(cell) == sh.run(cell)


# Setting aside, and rolling back.


def line_back(text):
    return re.search(r"%gpu rollback --label [^)\s]+", text)[0]


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("w = xp.ones(999)", "w += 1"),
        ("%gpu w = xp.ones(2)", "w += 1"),
        ("%gpu --keep w = Model()", "w.scale += 1"),
        ("w = Model()", "w.scale += 1"),
    ],
)
def test_a_kept_value_whose_input_changed_in_place_is_set_aside_off_the_card(sh, setup, change):
    line = "%gpu --keep baseline = w.max() * xp.ones(2);"
    sh.run("class Model:\n    scale = 1\n    def max(self): return self.scale", setup, line, "%gpu checkpoint baseline")
    sh.run(change, line, change)
    back = line_back(sh.run(line))
    assert sh.value("baseline.tolist()") == [3, 3]
    copies = sh.value("[(copy.label, copy.location == 'parked') for copy in ws.snapshot().checkpoints]")
    assert copies == [("latest", False), ("baseline~aside", True)]
    sh.run(back)
    assert sh.value("baseline.tolist()") == [2, 2]
    assert sh.run(line.replace("--keep", "--once")) == "" and sh.value("baseline.tolist()") == [2, 2]


def test_nothing_is_set_aside_that_could_be_made_again_or_is_not_kept(sh):
    cell = "%gpu --keep a = xp.ones(999) * n\n%gpu --keep b = a + w\n%gpu c = v + 1"
    sh.run("n, w, v = 1, xp.ones(999), xp.ones(2)", cell)
    assert sh.run("n, w = 2, xp.zeros(999); v += 1", cell).count("rebuilt") == 3
    assert sh.value("ws.snapshot().checkpoints") == ()


def test_a_baseline_is_set_aside_after_a_restart_too(lab):
    cell = "%gpu --keep w = xp.ones(2)\n%gpu --keep baseline = w * 2"
    kernel = lab.kernel()
    kernel.run(cell, "w += 1")
    kernel.restart(crash=True)
    back = line_back(kernel.run(PRELUDE, cell))
    assert back.removeprefix("%gpu rollback ") in kernel.refusal("%gpu rollback")
    kernel.run(back)
    assert kernel.value("(w.tolist(), baseline.tolist())") == ([2, 2], [2, 2])


@pytest.mark.parametrize("anew", ["%gpu --keep --fresh w = xp.ones(2)", "%gpu free w\n%gpu --keep w = xp.ones(2)"])
def test_a_rollback_with_no_label_refuses_a_checkpoint_from_before_a_rebuild(sh, anew):
    sh.run("%gpu --keep w = xp.ones(2)", "w += 1; ws.checkpoint();", anew)
    refusal = sh.attempt("if ws.snapshot().checkpoints: ws.rollback()").traceback
    assert "before w was rebuilt" in refusal and sh.value("w.tolist()") == [1, 1]
    sh.run(line_back(refusal), "w += 5", "%gpu rollback")
    assert sh.value("w.tolist()") == [2, 2]


def test_stepping_on_or_keeping_anew_is_no_rebuild_to_a_rollback(sh):
    sh.run("%gpu --keep w = xp.ones(2)", "%gpu checkpoint", "%gpu w = w + 1", "%gpu rollback")
    sh.run("w = w + 1\n%gpu keep w", "%gpu rollback", "%gpu free w", "%gpu rollback", "w += 1", "%gpu rollback")
    assert sh.value("w.tolist()") == [1, 1]


# What entries share.

SHARED = """
%gpu --keep log = {"losses": [], "every": 10}
%gpu --keep view = {"train": log["losses"]}
%gpu --keep runner = Runner(log)
"""
RUNNER = "class Runner:\n    def __init__(self, log): self.losses, self.every = log['losses'], log['every']"


@pytest.mark.parametrize("crash", [False, True])
def test_a_write_to_what_two_entries_share_is_no_change_of_input(lab, crash):
    kernel = lab.kernel()
    kernel.run(RUNNER, SHARED, "runner.losses.append(xp.ones(999))")
    if crash:
        kernel.restart(crash=True)
    assert kernel.run(PRELUDE, RUNNER, SHARED).count("(modified") == 3
    assert kernel.value("log['losses'] is view['train'] is runner.losses")
    assert "runner is kept" in kernel.run("log['every'] = 5") + kernel.refusal(SHARED)
    assert "view is kept" in kernel.refusal(SHARED.replace("--keep log", "--fresh log"))
