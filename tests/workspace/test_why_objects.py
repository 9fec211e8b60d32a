"""`why`, `ls`, `free`, `trim` and out-of-memory errors speak of a model, and not of its tensors."""

import re

import pytest
from frameworks import DEVICE
from harness import PRELUDE, require

NET = f"""
import torch, weakref
class Net(torch.nn.Module):
    def __init__(self, layers=20, width=128):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to({DEVICE!r})
    def forward(self, x): return self.layers(x)
def batch(rows=4): return torch.ones(rows, 128, device={DEVICE!r})
def train(model, opt): model(batch()).sum().backward(); opt.step()
"""
WEIGHTS = 20 * (128 * 128 + 128) * 4  # Over 1 MiB, in tensors of 64 KiB at most.
TOO_MUCH = f"torch.empty(1 << 50, dtype=torch.uint8, device={DEVICE!r})"


@pytest.fixture
def sh(sh):
    require("torch")
    sh.run(NET)
    return sh


def holders(sh, name):
    return sh.value(f"[(h.path, h.what, h.release) for h in ws.why({name!r}).holders]")


def table(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


@pytest.mark.parametrize("prefix", ["%gpu ", ""])
def test_each_variable_that_holds_a_model_is_one_line(sh, prefix):
    sh.run(f"{prefix}model = Net()", "opt = torch.optim.SGD(model.parameters()); first = model.layers[0].weight")
    assert sorted(holders(sh, "model")) == [
        ("first", "a PyTorch tensor", "del first"),
        ("model", "a Net with 40 tensors", "del model"),
        ("opt", "an SGD with 40 tensors", "del opt"),
    ]


def test_a_deleted_model_is_held_by_the_container_that_has_it_and_goes_with_that_line(sh):
    sh.run("%gpu model = Net()", "runs = {'best': model, 'notes': []}; del model")
    assert holders(sh, "model") == [('runs["best"]', "a Net with 40 tensors", 'del runs["best"]')]
    assert 'name gone, held by runs["best"]\n' in sh.run("%gpu ls")
    sh.run('del runs["best"]')
    assert sh.value("settled().arrays") == ()


def test_thirty_views_in_a_list_are_one_line_that_releases_them(sh):
    sh.run("%gpu x = xp.arange(90)", "views = [x[n:] for n in range(30)]; del x")
    assert holders(sh, "x") == [("views", "a list with 30 arrays", "del views")]
    sh.run("del views")
    assert sh.value("settled().arrays") == ()


def test_freeing_weights_that_a_model_uses_names_the_model_without_a_full_search(sh, searches):
    sh.run("model = Net()", "%gpu w = {key: tensor.cpu().numpy() for key, tensor in model.state_dict().items()}")
    sh.run("model.load_state_dict({k: torch.from_dlpack(a) for k, a in w.items()}, assign=True);")
    title, line = table(sh.run(searches.start, "%gpu free w"))
    assert title[0].endswith("freed) is held by model:") and line == ["model", "a Net with 40 tensors", "del model"]
    assert sh.value(searches.full) == 0


@pytest.fixture
def searches(sh):
    """Counts the searches that have no budget, and all of them."""

    class Counter:
        start = "counting = internals.counting_searches(); budgets = counting.__enter__()"
        full, total = "budgets.count(None)", "len(budgets)"

    yield Counter
    sh.run("counting.__exit__(None, None, None);")


def test_a_deleted_model_that_its_optimizer_shares_costs_no_search_and_goes_with_it(sh, searches):
    sh.run("%gpu model = Net()", "%gpu --keep opt = torch.optim.AdamW(model.parameters())")
    sh.run(searches.start, "del model", "anything = object()", "del anything")
    assert (sh.value(searches.total), sh.value("row('model').holders")) == (0, ("opt",))
    assert holders(sh, "model") == [("opt", "a kept AdamW that shares its memory", "%gpu free opt")]
    sh.run("%gpu free opt")
    assert sh.value("settled().arrays") == ()


def test_a_model_under_another_name_is_searched_for_once(sh, searches):
    sh.run("%gpu model = Net()", "other = model", searches.start, "del model")
    after_del = sh.value(searches.total)
    sh.run("other(batch());", "anything = object()", "del anything")
    assert (sh.value(searches.total), sh.value(searches.full)) == (after_del, 0)
    assert sh.value("row('model').holders") == ("other",)


def test_a_freed_optimizer_is_not_listed_for_what_it_had_borrowed(sh):
    sh.run("%gpu model = Net()", "%gpu opt = torch.optim.AdamW(model.parameters())", "train(model, opt)")
    assert "backend: 2 objects," in sh.run("%gpu ls")
    assert sh.run("%gpu free opt") == "freed opt"
    assert sh.value("[a.name for a in settled().arrays]") == ["model"]
    assert "backend: 1 array and 1 object," in sh.run("%gpu x = xp.ones(1)", "%gpu ls")


def test_a_shown_weight_does_not_outlast_its_deleted_model(sh):
    sh.run("%gpu model = Net()", "model.layers[0].weight", "del model")
    assert sh.value("settled().arrays") == ()


def test_an_object_with_no_memory_is_explained_too(sh):
    sh.run("%gpu settings = {'rate': 0.1, 'name': 'run'}")
    assert holders(sh, "settings") == [("settings", "a dict", "del settings")]


def test_parking_a_model_names_its_optimizer(sh):
    sh.run("%gpu model = Net()", "%gpu opt = torch.optim.SGD(model.parameters())")
    assert sh.run("%gpu park model") == "parked model; also opt, in the same memory"


def test_a_waiting_optimizer_is_named_as_a_holder(lab):
    require("torch")
    k = lab.kernel()
    k.run(NET, "%gpu --keep model = Net()", "%gpu --keep opt = torch.optim.SGD(model.parameters())")
    k.restart(crash=True)
    assert "array" not in k.run(PRELUDE) + k.run("%gpu ls") + k.run("%gpu why")
    assert ["opt", "a waiting SGD that shares its memory", "%gpu free opt"] in table(k.run("%gpu free model"))
    assert "held by opt" in k.run("%gpu ls")


def test_out_is_named_as_the_holder_of_a_deleted_model_and_trim_releases_it(sh):
    sh.run("model = Net(width=8); alive = weakref.ref(model)", "model.eval()")
    shown, _ = sorted(holders(sh, "model"))
    sh.run("torch.ones(1 << 20)", "in_use = Net()", "in_use", "del model")
    assert holders(sh, "model") == [shown] and shown[0].startswith("Out[")
    assert shown[1:] == ("a Net with 40 tensors", "%gpu trim")
    assert "let go of a Net that only old outputs" in sh.run("%gpu trim")
    assert sh.value("(alive(), _ is in_use, len(__))") == (None, True, 1 << 20)


def test_trim_leaves_outputs_alone_if_history_is_not_to_be_released(sh):
    sh.run("ws.release_history = False; model = Net(); alive = weakref.ref(model)", "model", "del model", "%gpu trim")
    assert sh.value("alive() is not None")
    sh.run(holders(sh, "model")[0][2], "gc.collect();")
    assert sh.value("alive()") is None


@pytest.mark.occupies_card
def test_the_ladder_releases_a_shown_model_of_many_small_tensors(sh):
    sh.run("model = Net(); alive = weakref.ref(model)", "model", "del model")
    result = sh.attempt("%gpu b = np.broadcast_to(np.uint8(1), ws.snapshot().devices[0].total_bytes - (4 << 20))")
    assert result.error == "OutOfMemory" and "let go of a Net that only old outputs" in result.stdout
    assert sh.value("alive()") is None


@pytest.mark.parametrize("prefix", ["%gpu ", ""])
def test_bare_why_divides_training_into_parameters_gradients_and_optimizer_state(sh, prefix):
    sh.run(f"{prefix}model = Net()", f"{prefix}opt = torch.optim.AdamW(model.parameters())", "train(model, opt)")
    sh.run("loss = model(batch(64)).sum(); (card,) = ws.why().devices")
    parts = dict(sh.value("[each for p in card.parts for each in [(p.label, p.nbytes), *p.entries]]"))
    assert parts["model (parameters)"] == parts["model (gradients)"] == WEIGHTS
    assert 2 * WEIGHTS <= parts["opt (optimizer state)"] < 2.01 * WEIGHTS
    assert parts["loss (autograd graph)"] == 20 * 64 * 128 * 4
    assert sh.value("sum(p.nbytes for p in card.parts) == card.total_bytes - card.free_bytes")
    assert ["1.3 MiB", "model (parameters)"] in table(sh.run("%gpu why"))


FAILING_STEP = f"""
def step(model, rows):
    hidden = model(batch(rows))
    scratch = batch(rows) + 1
    alive.extend(map(weakref.ref, (hidden, scratch)))
    return {TOO_MUCH}
alive = []
"""


@pytest.mark.parametrize("cell", ["step(model, 4096)", "%gpu result = step(model, 4096)"])
@pytest.mark.occupies_card
def test_pytorchs_error_names_the_holders_and_the_next_cell_has_the_room(sh, cell):
    sh.run("%gpu model = Net()", "opt = torch.optim.AdamW(model.parameters())", "train(model, opt)", FAILING_STEP)
    sh.run("batch(4096)")
    result = sh.attempt(cell)
    rows = table(result.traceback + result.stdout)
    assert result.error in ("OutOfMemoryError", "RuntimeError") and "in step(" in result.traceback
    assert ["model (parameters)", "1.3 MiB", "%gpu park model"] in rows
    assert ["model (gradients)", "1.3 MiB", "model.zero_grad()"] in rows
    assert ["opt (optimizer state)", "2.5 MiB", "del opt"] in rows
    assert ["the last traceback", "44.0 MiB"] in rows
    assert sh.value("([each() for each in alive], len(_))") == ([None, None], 4096)


@pytest.mark.occupies_card
def test_releasing_a_traceback_leaves_the_magic_whole(sh):
    sh.run("gpuws.to_device(np.ones((9, 9))[:, ::2]);")  # gpuws now has a buffer of its own, which the magic can reach.
    sh.run("model = Net()", FAILING_STEP)
    assert sh.attempt("%gpu result = step(model, 4096)").error
    assert "created" in sh.run("%gpu x = np.array([1])")


@pytest.mark.occupies_card
def test_the_debugger_works_after_the_activations_are_released(sh):
    sh.run("model = Net()", FAILING_STEP)
    sh.attempt("step(model, 4096)")
    script = "p rows, type(model).__name__, hidden\nq\n"
    sh.run(f"import io, pdb; debugger = pdb.Pdb(stdin=io.StringIO({script!r}), stdout=(out := io.StringIO()))")
    sh.run("debugger.use_rawinput = False; debugger.reset(); debugger.interaction(None, sys.last_traceback)")
    assert "(4096, 'Net', '<an array that gpuws has released>')" in sh.value("out.getvalue()")


def test_other_errors_keep_their_frames_and_get_no_advice(sh):
    sh.run("model = Net()", FAILING_STEP.replace(TOO_MUCH, "hidden @ hidden"))
    result = sh.attempt("step(model, 4096)")
    assert "gpuws" not in result.traceback + result.stdout
    assert sh.value("[len(each()) for each in alive]") == [4096, 4096]
