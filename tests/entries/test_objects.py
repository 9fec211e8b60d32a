"""Objects within one kernel's life: declaring them, taking them in, recording them and letting them go."""

import pytest
from frameworks import SETUP
from harness import MiB, eventually, require

MODEL, OPTIMIZER = "%gpu model = mlp()", "%gpu opt = torch.optim.AdamW(model.parameters())"
BIG_MODEL = "nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(6))).to(DEVICE)"  # 24 MiB.


@pytest.fixture
def nb(sh):
    require("torch")
    sh.run(SETUP, "internals.record_patiently()")
    yield sh
    sh.run("internals.record_patiently(False)")


def recorded(nb, name):
    """The paths of the buffers that a restart would bring back."""
    return nb.value(f"[member.key for member in internals.entry({name!r}).members]")


def is_resident(nb, name):
    return nb.value(f"internals.copied_buffers({name!r})") == [] and recorded(nb, name) != []


# What is held as an object.


def test_the_flag_changes_nothing_for_a_value_that_stays_what_it_is(nb):
    nb.run("%gpu --keep --object t = torch.ones(3)", "t += 1")
    assert "reused" in nb.run("%gpu --keep t = torch.ones(3)")
    assert nb.run("%gpu --object a = np.ones(3)", "%gpu a = np.ones(3)").endswith("rebuilt (--object was taken away)")


@pytest.mark.parametrize("slip", ["None", "'text'", "mlp", "nn.Linear"])
def test_slips_are_held_only_on_request(nb, slip):
    assert "--object" in nb.refusal(f"%gpu x = {slip}")
    assert nb.run(f"%gpu --object x = {slip}").endswith("created") and nb.value(f"x == {slip}")
    assert nb.run(f"%gpu --object x = {slip}").endswith("reused")
    nb.run("del x")
    assert nb.value("list(ws)") == []


def test_what_cannot_be_held_is_named_by_its_path_and_changes_nothing(nb):
    nb.run("import threading", "def locked(): m = mlp(); m[2].guard = [threading.Lock()]; return m")
    nb.run(MODEL, "first = model", "other = locked(); at = other[0].weight.data_ptr()")
    assert "model.2.guard[0] is a lock" in nb.refusal("%gpu model = locked()")
    assert "other.2.guard[0] is a lock" in nb.refusal("%gpu keep other")
    assert nb.value("(model is first, at == other[0].weight.data_ptr(), list(ws))") == (True, True, ["model"])
    assert "reused" in nb.run(MODEL)


def test_bfloat16_goes_from_an_array_entry_to_pytorch_and_float8_comes_from_a_file(nb):
    nb.run("from safetensors.torch import save_file", "t = torch.arange(8.0)")
    nb.run("save_file({'wide': t.bfloat16(), 'narrow': t.to(torch.float8_e4m3fn)}, 'w.safetensors')")
    assert "--torch" in nb.refusal("%gpu load w w.safetensors")
    nb.run("%gpu load --torch w w.safetensors", "again = gpuws.load('w.safetensors', framework='torch')")
    for name in ("w", "again"):
        assert nb.value(f"{{key: (str(v.dtype), total(v), v.device.type == DEVICE) for key, v in {name}.items()}}") == {
            "wide": ("torch.bfloat16", 28, True),
            "narrow": ("torch.float8_e4m3fn", 28, True),
        }
    assert is_resident(nb, "w") and nb.run("%gpu load --torch w w.safetensors").endswith("reused")
    nb.run("%gpu --object half = t.to(DEVICE, torch.bfloat16)")
    assert is_resident(nb, "half") and nb.value("total(half)") == 28


# Lifetimes.


def test_it_is_reused_until_its_expression_changes_and_goes_with_its_variable(nb):
    nb.run(MODEL, "first = id(model)")
    assert "modified" not in nb.run(MODEL) and nb.value("id(model) == first and type(model) is nn.Sequential")
    nb.run("train(model, torch.optim.SGD(model.parameters(), 0.1));")
    assert "reused (modified since it was declared)" in nb.run(MODEL)
    assert nb.run("%gpu model = mlp(32)").endswith("rebuilt (expression changed)")
    nb.run("model", "del model")
    assert nb.value("(settled().device_bytes, ws.snapshot().arrays)") == (0, ())


def test_a_config_that_the_model_fills_in_is_no_change_when_it_is_made_anew(nb):
    nb.run("""
        class Config:
            def __init__(self, width): self.width = width
        def build(config): config.depth = 3; model = mlp(config.width); model.config = config; return model
    """)
    line = "%gpu model = build(config)"
    assert "reused" in nb.run("config = Config(8)", line, line) and "reused" in nb.run("config = Config(8)", line)
    assert nb.run("config = Config(9)", line).endswith("rebuilt (config changed)")
    assert nb.run("config.width = 8", line).endswith("rebuilt (config changed)")


def test_a_container_goes_with_its_variable_even_if_it_was_shown(nb):
    nb.run("%gpu nested = {'a': {'b': torch.ones(999, device=DEVICE)}}", "[nested]", "del nested")
    assert nb.value("(settled().device_bytes, ws.snapshot().arrays)") == (0, ())


def test_a_kept_one_outlives_its_variable_and_guards_its_training(nb):
    nb.run("%gpu --keep model = mlp()", "train(model, torch.optim.SGD(model.parameters(), 0.1));")
    nb.run("before = total(model(X)); del model")
    assert "kept and has been modified" in nb.refusal("%gpu model = mlp(32)")
    assert "reused (modified" in nb.run(MODEL) and nb.value("total(model(X)) == before")


def test_a_parameter_that_outlives_its_model_stays_valid(nb):
    nb.run(f"%gpu model = {BIG_MODEL}", "weight = model[0].weight; before = total(weight); del model")
    nb.run(f"%gpu other = {BIG_MODEL}")
    assert nb.value("total(weight) == before")
    nb.run("del weight, other")
    assert nb.value("settled().device_bytes") == 0


def test_two_models_that_do_not_fit_together_take_turns(nb):
    nb.run(f"ws.capacity = {32 * MiB}", f"%gpu first = {BIG_MODEL}", "sums = [total(*first.parameters())]")
    assert "parked first" in nb.run(f"%gpu second = {BIG_MODEL}")
    nb.run("sums += [total(*second.parameters())]")
    for name, other in [("first", "second"), ("second", "first")]:
        assert f"parked {other}" in nb.run(f"%gpu unpark {name}")
        assert nb.value(f"(row({name!r}).parked, row({other!r}).parked)") == (False, True)
    assert nb.value("sums == [total(*first.parameters()), total(*second.parameters())]")


# Taking in live objects.


def test_keep_all_takes_a_training_run_as_it_is(nb):
    nb.run(
        "import copy, threading",
        "model = mlp(); opt = torch.optim.AdamW(model.parameters()); train(model, opt)",
        "twin, twin_opt = copy.deepcopy((model, opt)); expected = train(twin, twin_opt, 2); del twin, twin_opt",
        "array = xp.ones(999); view = array[1:]; alone = xp.ones(999); text = 'no memory'",
        "stuck = [torch.ones(9, device=DEVICE), threading.Lock()]; ids = id(model), id(opt), id(X)",
    )
    said = nb.run("%gpu keep --all")
    assert "skipped stuck: stuck[1] is a lock" in said
    assert set(nb.value("[name for name in ws if row(name).kept]")) == {
        *("model", "opt", "X", "TOKENS", "array", "view", "alone"),
        *("DEVICE", "text", "expected", "ids"),
    }
    assert nb.value("ids == (id(model), id(opt), id(X))") and is_resident(nb, "model") and is_resident(nb, "opt")
    assert nb.value("row('model').nbytes == row('opt').shared_bytes == size(model)")
    nb.run("losses = train(model, opt, 2); view += 1")
    assert nb.value("(losses == expected, int(array.sum()))") == (True, 999 + 998)


def test_memory_that_a_view_reaches_is_copied_until_the_view_goes(nb):
    nb.run("model = mlp(); view = model[0].weight.detach()[0]", "%gpu keep model", "view.fill_(5);")
    assert nb.value("(model[0].weight[0].unique().tolist(), internals.copied_buffers('model'))") == ([5], ["0.weight"])
    assert nb.value("int((internals.recorded_bytes('model')['0.weight'].view('f4') == 5).sum())") == 16
    nb.run("del view", "model;")
    assert is_resident(nb, "model")


def test_a_value_whose_memory_cannot_be_swapped_is_built_anew_under_all_its_names(nb):
    require("pyarrow")
    nb.run("import pyarrow", "table = alias = pyarrow.table({'x': list(range(999)), 'w': ['a'] * 999})")
    nb.run("before = table.to_pydict()", "%gpu keep table")
    assert is_resident(nb, "table") and nb.value("table is alias and table.to_pydict() == before")


# Recording.


@pytest.mark.parametrize("ending", ["", "1 / 0", "raise KeyboardInterrupt"])
def test_what_a_cell_adds_is_recorded_however_it_ends(nb, ending):
    nb.run(MODEL, OPTIMIZER)
    nb.attempt(f"train(model, opt); model.append(nn.Linear(4, 2).to(DEVICE)); {ending}")
    assert recorded(nb, "model") == [f"{n}.{part}" for n in (0, 2, 3) for part in ("weight", "bias")]
    assert sum("exp_avg" in path for path in recorded(nb, "opt")) == 8
    assert is_resident(nb, "model") and is_resident(nb, "opt")


def test_buffers_that_a_cell_replaces_go_back(nb):
    nb.run(f"%gpu model = {BIG_MODEL}", "model.half();")
    assert nb.value("(settled().device_bytes, len(ws.snapshot().arrays))") == (12 * MiB, 1)


@pytest.mark.parametrize(
    ("cell", "is_recorded"),
    [("unrelated = 1", False), ("model;", True), ("through_a_function()", True), ("layer;", True), ("box;", True)],
)
def test_only_a_cell_that_could_reach_it_has_it_recorded(nb, cell, is_recorded):
    nb.run("""
        class Counted(nn.Linear):
            def __getstate__(self): sys.counted = True; return super().__getstate__()
        def through_a_function(): model.eval()
    """)
    nb.run("%gpu model = nn.Sequential(Counted(2, 2))", "layer, box = model[0], {'in': [model]}")
    nb.value("vars(sys).pop('counted')")
    nb.run(cell)
    assert nb.value("vars(sys).pop('counted', False)") == is_recorded


def test_a_part_that_cannot_be_stored_is_named_once_and_the_last_good_record_stays(nb):
    nb.run("import threading", MODEL)
    assert "model.guard is a lock" in nb.run("model.guard = threading.Lock(); model.append(nn.Linear(4, 2));")
    assert nb.run("model.eval();") == "" and len(recorded(nb, "model")) == 4
    assert "unrecorded, as model.guard cannot be stored" in nb.run("%gpu ls")
    nb.run("del model.guard")
    assert nb.value("row('model').unrecorded") is None and len(recorded(nb, "model")) == 6


def test_a_hook_that_cannot_be_pickled_is_left_out_and_named(nb):
    nb.run("import threading", MODEL, "def hook(guard): return lambda *_: guard and None")
    assert "model._forward_hooks" in nb.run("model.register_forward_hook(hook(threading.Lock()));")
    assert nb.value("(row('model').unrecorded, len(row('model').left_out), len(model._forward_hooks))") == (None, 1, 1)


def test_without_room_to_record_it_the_object_works_and_is_recorded_once_there_is(nb):
    nb.run(f"ws.capacity = {32 * MiB}", f"%gpu model = {BIG_MODEL}", OPTIMIZER)
    said = nb.run("model(torch.ones(1024, device=DEVICE)).sum().backward(); opt.step()")
    assert "as last recorded" in said and "no room" in nb.value("row('opt').unrecorded")
    assert nb.value("(row('model').parked, len(moments(opt)))") == (False, 6)
    nb.run("before = total(*moments(opt)); ws.capacity = None")
    assert nb.value("(row('opt').unrecorded, total(*moments(opt)) == before)") == (None, True)
    assert is_resident(nb, "opt") and nb.value("row('opt').nbytes") >= 48 * MiB


@pytest.mark.parametrize(("given", "is_put_off"), [("model[0]", True), ("'something else'", False)])
def test_recording_waits_only_for_a_thread_that_could_be_using_the_object(nb, given, is_put_off):
    nb.run("""
        import concurrent.futures, threading
        started, stop, pool = threading.Event(), threading.Event(), concurrent.futures.ThreadPoolExecutor()
        def work(part): started.set(); stop.wait(60)
    """)
    said = nb.run(MODEL, f"pool.submit(work, {given}); started.wait(); model.append(nn.Linear(4, 2).to(DEVICE));")
    count = len(recorded(nb, "model"))
    nb.run("stop.set(); pool.shutdown()")
    assert ("another thread" in said, count) == (is_put_off, 4 if is_put_off else 6)
    assert len(recorded(nb, "model")) == 6


@pytest.mark.gpu
@pytest.mark.occupies_card
def test_recording_is_put_off_while_the_device_is_busy(nb):
    nb.run(
        "from latch import Latch; Latch().open(); internals.record_patiently(False)",
        MODEL,
        "head = nn.Linear(4, 2).to(DEVICE)",
    )
    try:
        nb.run("model.append(head); latch = Latch()")
        assert nb.value("(latch.holding, row('model').unrecorded)") == (True, "the device was busy")
    finally:
        nb.value("latch.open()")
    nb.run("internals.record_patiently()")
    assert nb.value("row('model').unrecorded") is None and len(recorded(nb, "model")) == 6


def test_a_recording_that_was_put_off_needs_no_further_cell(k):
    k.run("import threading, types; go_on = threading.Event()", "%gpu --keep box = types.SimpleNamespace(steps=0)")
    k.run("def train():\n    go_on.wait(60); box.steps += 1", "threading.Thread(target=train).start()")
    assert "thread" in k.value("row('box').unrecorded")
    k.value("go_on.set()")
    eventually(lambda: k.value("row('box').unrecorded") is None)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_dataset_stays_in_the_workspace_when_workers_read_it(nb, start):
    nb.run("%gpu --object data = torch.utils.data.TensorDataset(torch.arange(4096.0))", "import warnings")
    nb.run("__spec__ = None  # Spawning needs it, and %reset has deleted it.")
    nb.run(f"""
        with warnings.catch_warnings(action="ignore"):  # JAX warns of every fork.
            loader = torch.utils.data.DataLoader(data, 1024, num_workers=1, multiprocessing_context={start!r})
            read = total(*(batch[0] for batch in loader))
    """)
    assert nb.value("read == total(*data.tensors)") and is_resident(nb, "data")
    assert nb.value("internals.recorded_bytes('data')['tensors[0]'].ctypes.data == data.tensors[0].data_ptr()")


@pytest.mark.parametrize("line", ["%gpu keep model", "ws.keep('model')"])
def test_a_move_that_is_interrupted_leaves_a_whole_object_and_can_be_finished(nb, line):
    nb.run("model = mlp()" if "%" in line else MODEL, "before = total(*model.parameters())")
    growth = "" if "%" in line else "model.double(); "
    with_interrupt = f"{growth}internals.interrupt_move(after=2)\n{line}"
    assert nb.attempt(with_interrupt).error == "KeyboardInterrupt"
    assert nb.value("total(*model.parameters()) == before")
    nb.run(line)
    assert is_resident(nb, "model") and nb.value("total(*model.parameters()) == before")
    nb.run("%gpu free model")
    assert nb.value("settled().device_bytes") == 0


# Entries that share buffers.


def test_run_all_after_training_reuses_model_and_optimizer(nb):
    nb.run(MODEL, OPTIMIZER, "train(model, opt); model.eval(); ids = id(model), id(opt)")
    assert all("reused (modified since it was declared)" in nb.run(line) for line in (MODEL, OPTIMIZER))
    assert nb.value("ids == (id(model), id(opt)) and row('opt').shared_bytes == row('model').nbytes == size(model)")


@pytest.mark.parametrize(
    "result",
    [
        "{'model': model, 'norm': model[0].weight.detach().norm(dim=0)}",
        "[model, __import__('copy').deepcopy(model)]",
    ],
)
def test_a_result_that_also_holds_computed_data_follows_training(nb, result):
    line = f"%gpu both = {result}"
    assert nb.run(MODEL, line, line).endswith("reused")
    nb.run("train(model, torch.optim.SGD(model.parameters(), 0.1));")
    assert nb.run(line).endswith("rebuilt (model changed)")


CHANGES = [
    "%gpu --fresh model = mlp()",
    "model[2] = nn.Linear(64, 4).to(DEVICE)",
    "model[0].weight.requires_grad_(False);",
]


@pytest.mark.parametrize("change", CHANGES)
def test_an_optimizer_is_rebuilt_for_other_parameters_or_flags(nb, change):
    line = OPTIMIZER.replace("%gpu", "%gpu --keep")
    assert nb.run(MODEL, line, change, line).endswith("rebuilt (model changed)")
    assert nb.value("parameters_of(opt) == set(map(id, model.parameters()))")


@pytest.mark.parametrize(
    ("way_on", "moments"),
    [("opt.add_param_group({'params': model[3].parameters()})", 4), ("%gpu free opt", 0)],
)
def test_a_trained_and_kept_optimizer_is_not_rebuilt_and_both_ways_on_work(nb, way_on, moments):
    nb.run(MODEL, OPTIMIZER, "%gpu keep opt", "train(model, opt); model.append(nn.Linear(4, 2).to(DEVICE));")
    refusal = nb.refusal(OPTIMIZER)
    assert "opt.param_groups" in refusal and "%gpu free opt " in refusal
    status = nb.run(way_on, OPTIMIZER)
    assert ("reused" if moments else "created") in status and "out of date" not in status
    assert nb.value("(parameters_of(opt) == set(map(id, model.parameters())), len(opt.state))") == (True, moments)


def test_an_entry_that_wraps_itself_is_neither_reloaded_nor_wrapped_twice(nb):
    wrapping = "%gpu model = nn.Sequential(model)"
    assert nb.run(MODEL, wrapping).endswith("wrapped")
    nb.run("train(model, torch.optim.SGD(model.parameters(), 0.1)); before = id(model), total(model(X))")
    assert all("reused" in nb.run(line) for line in (MODEL, wrapping, wrapping))
    assert nb.value("(before == (id(model), total(model(X))), len(model[0]))") == (True, 3)
    assert nb.run("%gpu --fresh model = mlp()", wrapping).endswith("wrapped") and nb.value("len(model[0])") == 3


def test_a_model_that_is_freed_stays_whole_in_its_optimizer(nb):
    nb.run(MODEL, OPTIMIZER, "nbytes, before = size(model), total(*model.parameters())", "%gpu free model")
    assert nb.value("total(*opt.param_groups[0]['params']) == before")
    assert nb.value("(list(ws), sum(a.nbytes for a in ws.snapshot().arrays) == nbytes)") == (["opt"], True)
    nb.run("del opt")
    assert nb.value("settled().device_bytes") == 0


def test_parameter_groups_count_as_they_were_written_and_not_as_the_optimizer_leaves_them(nb):
    groups = "groups = [{'params': list(model[0].parameters()), 'lr': 0.1}, {'params': list(model[2].parameters())}]"
    line = "%gpu --keep opt = torch.optim.AdamW(groups)"
    nb.run(MODEL, groups, line, "train(model, opt, 2, torch.optim.lr_scheduler.StepLR(opt, 1));")
    assert nb.run(line).endswith("reused (modified since it was declared)")
    assert nb.run(MODEL, groups, line).endswith("reused (modified since it was declared)")
    assert "not rebuilt (groups changed)" in nb.run(groups.replace("0.1", "0.2")) + nb.refusal(line)


@pytest.mark.parametrize("given", ["model[2].parameters()", "[p for p in model.parameters()]", "find()"])
def test_an_optimizer_follows_its_model_however_it_was_given_the_parameters(nb, given):
    line = f"%gpu opt = torch.optim.AdamW({given})"
    nb.run("def find(): return model.parameters()", MODEL, line, "train(model, opt);")
    assert "reused" in nb.run(line) and "rebuilt" in nb.run("%gpu --fresh model = mlp()", line)
    assert nb.value("parameters_of(opt) <= set(map(id, model.parameters()))")


def test_an_object_that_contains_another_entry_is_reused_whatever_happens_within_that(nb):
    nb.run("class State:\n    def __init__(self): self.values, self.step = xp.zeros(999), 0")
    lines = ["%gpu state = State()", "%gpu --keep job = {'state': state, 'name': 'first'}"]
    nb.run(*lines, "state.values = state.values + 1; state.step += 1; job['done'] = True")
    assert nb.run(*lines).endswith("reused (modified since it was declared)") and nb.value("job['state'] is state")
    assert "kept and has been modified" in nb.run("%gpu --fresh state = State()") + nb.refusal(lines[1])


def test_a_model_that_was_built_on_another_entrys_weights_guards_its_training(nb):
    build = "%%gpu build --keep model\nmodel = mlp(); model.load_state_dict(weights, assign=True)"
    nb.run("gpuws.save('w.safetensors', mlp().state_dict())", "%gpu load --torch weights w.safetensors", build)
    assert nb.value("(row('model').nbytes, model[0].weight.data_ptr() == weights['0.weight'].data_ptr())") == (0, True)
    assert "modified" not in nb.run(build)
    nb.run("train(model, torch.optim.SGD(model.parameters(), 0.1));")
    assert "reused (modified" in nb.run(build)
    assert "kept and has been modified" in nb.run("%gpu load --fresh --torch weights w.safetensors") + nb.refusal(build)


def test_shared_bytes_count_for_the_model_whichever_is_named_first(nb):
    nb.run("%%gpu build opt model\nmodel = mlp(); opt = torch.optim.AdamW(model.parameters())")
    assert nb.value("(row('opt').nbytes, row('model').nbytes == size(model))") == (0, True)


def test_in_python_too_an_optimizer_is_rebuilt_with_its_model(nb):
    def both(width):
        nb.run(f"""
            model = ws.declare("model", lambda: mlp({width}), key={width})
            opt = ws.declare("opt", lambda: torch.optim.AdamW(model.parameters()))
        """)
        return nb.value("(parameters_of(opt) == set(map(id, model.parameters())), len(opt.state))")

    assert both(8) == (True, 0)
    nb.run("train(model, opt);")
    assert (both(8), both(9)) == ((True, 4), (True, 0))


def test_optimizers_that_come_and_go_leave_nothing_on_their_model(nb):
    nb.run(MODEL, *[OPTIMIZER.replace("%gpu", "%gpu --fresh"), "train(model, opt);"] * 3, "del opt")
    assert nb.value("(settled().pending_bytes, internals.retired_names())") == (0, [])


# Code is found by name.


def test_a_stored_closure_sees_the_live_globals(nb):
    nb.run("scale = 2", "%gpu rules = {'apply': lambda x: x * scale, 'weights': xp.ones(999)}", "scale = 3")
    assert nb.value("rules['apply'](1)") == 3


def test_a_change_to_a_variable_that_a_function_kept_from_its_declaration_is_work(sh):
    build = "%%gpu build --keep log\nseen = []\nlog = [lambda item: seen.append(item)]"
    assert "modified" not in sh.run(build, build)
    assert "modified" in sh.run("log[0](1)", build)
    assert "was not rebuilt" in sh.refusal(build + " * 2")


def test_what_a_function_from_a_declaration_reads_is_an_input_of_its_caller(sh):
    build = "%%gpu build rules\nrow = {}\nrules = [lambda: xp.full(2, table[row] * scale)]"
    declaration = "%gpu y = rules[0]()"
    sh.run("scale, table, row = 2, [1, 10], 0", build.format(1), declaration)
    assert "reused" in sh.run("row = 'another'", declaration)
    assert "rebuilt (scale changed)" in sh.run("scale = 3", declaration)
    assert "rebuilt (table changed)" in sh.run("row = 0; table[1] = 20", declaration)
    assert sh.value("y.tolist()") == [60, 60]
    assert "rebuilt (rules[0] changed)" in sh.run(build.format(-2), declaration)
