"""Checkpoints and rollback: in place, from one step, and never at the cost of the last good copy."""

import signal

import pytest
from frameworks import SETUP
from harness import BIG, PRELUDE, eventually, require

TRAINING = """
%gpu --keep model = nn.Sequential(mlp(), nn.BatchNorm1d(4), nn.Dropout(0.3)).to(DEVICE)
%gpu --keep opt = torch.optim.AdamW(model.parameters(), lr=0.01)
%gpu --keep schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step)
"""
LABELS = "[each.label for each in ws.snapshot().checkpoints]"


@pytest.fixture
def trained(sh):
    require("torch")
    sh.run(SETUP, "torch.manual_seed(0);", TRAINING, "train(model, opt, 2, schedule);")
    return sh


def test_the_same_steps_give_the_same_losses_after_a_rollback(trained):
    trained.run("same = [model, opt, opt.param_groups, opt.param_groups[0], *model.parameters(), *moments(opt)]")
    assert trained.run("%gpu checkpoint").startswith("checkpoint latest: model, opt, schedule;")
    trained.run("first = train(model, opt, 3, schedule); model.eval();", "%gpu rollback")
    now = "[model, opt, opt.param_groups, opt.param_groups[0], *model.parameters(), *moments(opt)]"
    assert trained.value(f"list(map(id, same)) == list(map(id, {now}))")
    assert trained.value("(schedule.last_epoch, model.training, {p.grad for p in model.parameters()})") == (
        2,
        True,
        {None},
    )
    assert trained.run("train(model, opt, 3, schedule) == first and len(set(first))") == "3"


def test_a_diverged_run_never_displaces_the_last_finite_copy(trained):
    trained.run("%gpu checkpoint", "before = total(*model.parameters())")
    loop = "opt.param_groups[0]['lr'] = float('inf')\nfor _ in range(5):\n    train(model, opt); ws.checkpoint()"
    said = trained.run(loop)
    assert said.count("no checkpoint was taken: model.0.0.weight") == 1 and "%gpu rollback" in said
    assert "no checkpoint was taken" in trained.run("%gpu checkpoint;")
    trained.run("%gpu rollback")
    assert trained.value("total(*model.parameters()) == before and opt.param_groups[0]['lr'] < 0.01")
    trained.run("opt.param_groups[0]['lr'] /= 10; losses = train(model, opt, 3)")
    assert trained.value("bool(np.isfinite(losses).all())")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_values_that_were_never_finite_do_not_block_a_checkpoint(sh, dtype):
    sh.run(f"import ml_dtypes; mask = np.zeros(100_003, {dtype!r}); mask[7] = -np.inf", "%gpu --keep x = mask")
    assert "x has NaN or infinite values" in sh.run("%gpu checkpoint")
    assert sh.run("%gpu checkpoint").startswith("checkpoint latest")
    sh.run("mask[-1] = np.nan; gpuws.to_device(mask, out=x);")
    assert "no checkpoint was taken: x now has NaN" in sh.run("%gpu checkpoint")
    assert sh.run("%gpu checkpoint --label bad").startswith("checkpoint bad")


def test_a_rollback_undoes_changes_to_a_models_structure(trained):
    trained.run("model.eval(); expected = model(X).tolist(); weight = model[0][0].weight", "%gpu checkpoint")
    trained.run("model[0][2] = nn.Linear(64, 4).to(DEVICE); model.extra = 1; model.double().requires_grad_(False);")
    trained.run("calls = (n for n in range(9)); model.register_forward_hook(lambda *_, c=calls: next(c) * 0 or None);")
    trained.run("%gpu rollback")
    assert trained.value("model(X).tolist() == expected and not hasattr(model, 'extra') and next(calls)") == 1
    assert trained.value("model[0][0].weight is weight and weight.requires_grad")
    assert trained.value("parameters_of(opt) == set(map(id, model.parameters())) and row('model').copied_bytes") == 0


def test_state_that_came_after_the_checkpoint_goes(sh):
    require("torch")
    sh.run(SETUP, TRAINING, "%gpu checkpoint", "train(model, opt, 2, schedule);", "%gpu rollback")
    assert sh.value("(len(opt.state), row('opt').nbytes)") == (0, 0)


def test_a_wrapper_counts_as_its_entry(trained):
    trained.run("inner = model; model = torch.compile(model, backend='eager'); before = total(*inner.parameters())")
    trained.run("%gpu checkpoint model", "train(inner, opt);", "%gpu rollback")
    assert trained.value("model._orig_mod is inner and total(*inner.parameters()) == before")


def test_a_model_with_weight_norm_is_rolled_back_twice(sh):
    require("torch")
    sh.run(SETUP, "%gpu --keep model = nn.utils.parametrizations.weight_norm(nn.Linear(16, 4)).to(DEVICE)")
    sh.run("expected = model(X).tolist()", "%gpu checkpoint")
    for _ in range(2):
        sh.run("train(model, torch.optim.SGD(model.parameters(), 0.1)); model.eval();", "%gpu rollback")
        assert sh.value("model(X).tolist() == expected and model.training")


@pytest.mark.filterwarnings("ignore:Sparse:UserWarning")
@pytest.mark.parametrize("size", [2, 3000])
@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("change", ["graph.values().mul_(2)", "graph.add_(graph)", "graph.zero_()"])
def test_a_sparse_tensor_is_rolled_back(sh, layout, size, change):
    require("torch")
    sh.run(SETUP, f"%gpu --keep graph = torch.eye({size}, device=DEVICE).to_sparse(layout=torch.sparse_{layout})")
    sh.run("%gpu checkpoint")
    for _ in range(2):
        sh.run(change, "%gpu rollback")
        assert sh.value(f"graph.to_dense().equal(torch.eye({size}, device=DEVICE))")


def test_views_and_plain_containers_see_the_old_values(sh):
    sh.run("%gpu --keep x = xp.arange(6.0).reshape(2, 3).T", "%gpu --keep d = {'a': xp.zeros(3), 7: xp.ones(2)}")
    sh.run("%gpu --keep --object log = {'losses': [1], 'small': np.zeros(2), 'large': xp.zeros(5000), 'seen': {1}}")
    sh.run("view, a, whole = x[1:], d['a'], log; losses, small, large, seen = log.values(); part = large[:2]")
    sh.run("%gpu checkpoint", "x += 1; a += 1; losses.append(2); small += 1; large += 1; seen.add(2); log['new'] = 0")
    sh.run("d[7] = None", "%gpu rollback")
    assert sh.value("view.tolist(), a.tolist(), d[7].tolist()") == ([[1, 4], [2, 5]], [0, 0, 0], [1, 1])
    assert sh.value("losses, small.tolist(), part.tolist(), seen") == ([1], [0, 0], [0, 0], {1})
    assert sh.value("whole is log and list(log), log['large'] is large") == (["losses", "small", "large", "seen"], True)


def test_a_rebound_variable_is_what_a_checkpoint_takes(sh):
    require("pandas")
    sh.run(
        "import pandas as pd",
        "%gpu --keep df = pd.DataFrame({'a': np.arange(500.0), 't': 'x'})",
        "%gpu --keep u = xp.ones(3)",
    )
    sh.run("df = df[df.a > 99]; u = xp.arange(5)[::2]", "%gpu checkpoint")
    sh.run("earlier = df; df = df.head(); del u", "%gpu rollback")
    assert sh.value("len(df), df.equals(earlier), u.tolist(), ws['u'] is u") == (400, True, [0, 2, 4], True)
    assert "kept and has been modified" in sh.refusal("%gpu --keep u = xp.ones(4)")


def test_a_table_is_built_anew_and_leaves_its_copies_alone(sh):
    require("pandas")
    sh.run(
        "import pandas as pd", "%gpu --keep --object df = pd.DataFrame({'a': np.zeros(500), 'b': np.zeros(500, 'i1')})"
    )
    sh.run("%gpu checkpoint", "df.loc[0] = 5; backup = df.copy(deep=False)", "%gpu rollback")
    assert sh.value("df.iloc[0].tolist(), backup.iloc[0].tolist(), row('df').copied_bytes") == ([0, 0], [5, 5], 0)


def test_a_tree_of_jax_arrays_is_built_anew(framework_kernel):
    require("jax")
    k = framework_kernel
    k.run("import jax", "%gpu --keep --object params = {'w': jax.numpy.ones(2000)}")
    k.run("step = lambda p: jax.tree.map(lambda a: a + 1, p); params = step(params)", "%gpu checkpoint")
    k.run("later = params = step(params)", "%gpu rollback")
    assert k.value("float(params['w'][0]), float(later['w'][0])") == (2, 3)


def test_the_random_state_comes_back(sh):
    draws = "(random.random(), np.random.rand(), float(xp.random.rand(3)[2]))"
    sh.run(f"import random; {draws};", "%gpu --keep x = [1]", "%gpu checkpoint", f"first = {draws}", "%gpu rollback")
    assert sh.run(f"{draws} == first != {draws}") == "True"


def test_a_label_keeps_the_copy_before_it(sh):
    sh.run("%gpu --keep x = xp.zeros(1 << 19)", "%gpu --keep y = xp.zeros(1)", "%gpu unkept = xp.zeros(1)")
    for _ in range(4):
        sh.run("x += 1; y += 1; unkept += 1", "%gpu checkpoint")
    sh.run("%gpu checkpoint --label 'only y' y")
    assert sh.value(LABELS) == ["latest~1", "latest", "only y"]
    assert sh.value("settled().device_bytes") == (4 + 2 + 2 * 6 + 2) << 20
    assert "checkpoint latest~1: x, y; 4.0 MiB " in sh.run("%gpu ls")
    sh.run("%gpu rollback --label latest~1 x")
    assert sh.value("float(x[0]), int(y[0]), int(unkept[0])") == (3, 4, 4)
    sh.run("%gpu rollback x")  # The newest that has it.
    assert sh.value("float(x[0])") == 4
    assert sh.run("%gpu free --checkpoint latest") == "freed checkpoint latest; latest~1 is still there"
    assert sh.complete("%gpu rollback --label l") == ["%gpu rollback --label latest~1"]
    assert "freed checkpoint latest~1, checkpoint only y" in sh.run("%gpu free --all")


def test_a_labels_only_copy_is_not_written_over(sh):
    sh.run("%gpu --keep x = xp.ones(9)", "%gpu checkpoint", "x += 1", "%gpu checkpoint")
    sh.run("%gpu free --checkpoint latest", "x += 1", "%gpu checkpoint", "%gpu rollback --label latest~1")
    assert sh.value(f"{LABELS}, float(x[0])") == (["latest~1", "latest"], 1)


def test_a_rebuilt_or_freed_entry_comes_back_protected(trained):
    trained.run(
        "%gpu --keep x = xp.zeros(3)", "%gpu --keep clean = xp.ones(3)", "x += 1; before = total(*model.parameters())"
    )
    trained.run(
        "%gpu checkpoint",
        "%gpu free opt schedule clean",
        "%gpu --fresh model = mlp(3)",
        "%gpu --fresh x = xp.full(1, 5)",
    )
    trained.run("%gpu rollback --label latest")
    assert trained.value("total(*model.parameters()) == before, x.tolist(), schedule.optimizer is opt") == (
        True,
        [1] * 3,
        True,
    )
    assert trained.run(TRAINING).count("reused (modified") == 3
    assert trained.run("%gpu clean = xp.ones(3)").endswith("reused")
    assert "kept and has been modified" in trained.refusal("%gpu x = xp.zeros(4)")


def test_what_does_not_fit_on_the_device_is_parked_without_being_asked(sh):
    sh.run("ws.capacity = '10MiB'", "%gpu --keep x = xp.zeros(6 << 20, 'u1')")
    for value in (1, 2, 3):
        assert sh.run(f"x[...] = {value}", "%gpu checkpoint").endswith("6.0 MiB parked")
    sh.run("x[...] = 9", "%gpu rollback")
    assert sh.value("int(x.min()), int(x.max()), row('x').location") == (3, 3, "device")


def test_checkpoints_are_the_first_to_be_parked(sh):
    sh.run(
        "ws.capacity = '14MiB'",
        "%gpu old = xp.ones(4 << 20, 'u1')",
        "%gpu --keep x = xp.ones(4 << 20, 'u1')",
        "%gpu checkpoint",
    )
    assert "parked checkpoint latest (4.0 MiB)" in sh.run("%gpu y = xp.ones(4 << 20, 'u1')")
    sh.run("x += 1", "%gpu rollback")
    assert sh.value("int(x.max()), ws.snapshot().checkpoints[0].location") == (1, "parked")


def test_frozen_weights_are_held_once_for_any_number_of_checkpoints(sh):
    require("torch")
    adapted = "nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 1 << 17))"
    sh.run(SETUP, f"%gpu --keep model = {adapted}.to(DEVICE)", "model[2].requires_grad_(False);")
    sh.run("%gpu --keep opt = torch.optim.AdamW(model[:2].parameters())", "train(model, opt);", "%gpu checkpoint")
    sh.run("before, expected = settled().device_bytes, []")
    step = "train(model, opt); ws.checkpoint(label=f'step {n}'); expected.append(total(*model.parameters()))"
    sh.run(f"for n in range(3): {step}")
    assert sh.value("settled().device_bytes - before") == 3 * (2 << 20)  # The smallest block.
    assert "(8.5 MiB of it shared)" in sh.run("%gpu ls")
    # No version counter sees this write.
    sh.run("model[2].weight.data[77, 3] += 1; ws.checkpoint(label='last'); expected.append(total(*model.parameters()))")
    sh.run("%gpu free --checkpoint latest", "%gpu free --checkpoint 'step 0'")
    for position, label in ((1, "step 1"), (3, "last"), (2, "step 2")):
        sh.run(f"%gpu rollback --label '{label}'")
        assert sh.value(f"total(*model.parameters()) == expected[{position}]")


def test_equal_arrays_stay_apart_and_a_small_shared_one_keeps_no_block_alive(sh):
    sh.run("%gpu --keep d = {'a': xp.zeros(9), 'b': xp.zeros(9), 'large': xp.zeros(1 << 20)}")
    sh.run("%gpu checkpoint --label first", "d['large'] += 1", "%gpu checkpoint", "%gpu free --checkpoint first")
    sh.run("%gpu free d")
    assert sh.value("settled().device_bytes") == 10 << 20
    sh.run("%gpu rollback", "d['a'] += 1")
    assert sh.value("float(d['b'][0]), float(d['large'][0])") == (0, 1)


def test_checkpoints_that_share_outlive_a_crash_and_each_other(forked):
    forked.run("%gpu --keep frozen = xp.arange(1 << 20)", "%gpu --keep x = xp.zeros(3)")
    forked.run("for label in 'abc': x += 1; ws.checkpoint(label=label)")
    forked.restart(crash=True)
    forked.run("%gpu free --checkpoint a", "%gpu free frozen x", "%gpu rollback --label b", "%gpu checkpoint")
    assert forked.value("int(frozen[-1]), float(x[0])") == ((1 << 20) - 1, 2)
    assert forked.value("ws.snapshot().checkpoints[-1].shared_bytes >> 20") == 8
    forked.run("%gpu free --all")
    assert forked.value("settled().device_bytes") == 0


@pytest.mark.parametrize("failure", ["torch.empty(1 << 50, device=DEVICE)", "xp.empty(1 << 50)"])
def test_after_an_out_of_memory_error_checkpoints_leave_the_card(trained, failure):
    trained.run("%gpu checkpoint", "before = total(*model.parameters()); train(model, opt);")
    assert "parked the checkpoints" in trained.attempt(failure).stdout
    trained.run("%gpu checkpoint")
    assert trained.value("[each.location for each in ws.snapshot().checkpoints]") == ["parked", "parked"]
    trained.run("%gpu rollback --label latest~1")
    assert trained.value("total(*model.parameters()) == before")
    trained.run("%gpu free --all", "%gpu --keep x = xp.ones(3)")
    assert trained.value("ws.checkpoint().location") == "device"


@pytest.mark.gpu
@pytest.mark.occupies_card
def test_a_checkpoint_leaves_room_for_the_largest_batch_so_far(lab):
    require("torch")
    k = lab.kernel()
    k.run("import torch", "%gpu --keep x = xp.ones(1 << 30, 'u1')", "free, _ = torch.cuda.mem_get_info()")
    batch = "torch.empty(free - (1 << 30), dtype=torch.uint8, device='cuda');"
    assert k.value("ws.checkpoint().location") == "device"
    k.run("%gpu free --checkpoint latest", "settled();", batch, "torch.cuda.empty_cache()")
    assert k.value("ws.checkpoint().location") == "parked"
    k.run(batch)


@pytest.mark.gpu
@pytest.mark.occupies_card
def test_a_batch_that_fits_without_checkpoints_fits_when_its_cell_is_run_again(lab):
    require("torch")
    k = lab.kernel()
    k.run("import torch", "%gpu --keep x = xp.ones(1 << 30, 'u1')", "free, _ = torch.cuda.mem_get_info()")
    k.run("for _ in range(2): x += 1; ws.checkpoint()")
    batch = "torch.empty(free - (1 << 30), dtype=torch.uint8, device='cuda');"
    assert k.attempt(batch).error == "OutOfMemoryError"
    k.run(batch, "x += 1", "%gpu rollback")
    assert k.value("int(x.max())") == 3


def test_with_no_room_anywhere_the_older_checkpoint_is_whole(lab):
    k = lab.kernel(GPUWS_SHAREABLE=0, GPUWS_CAPACITY="10MiB")  # Plain allocations cannot be parked.
    k.run("%gpu --keep x = xp.ones(4 << 20, 'u1')", "%gpu checkpoint", "x += 1")
    assert "needs 4.0 MiB, and the device has 2.0 MiB to spare" in k.refusal("%gpu checkpoint")
    k.run("%gpu rollback")
    assert k.value("int(x.max())") == 1


MISTAKES = [
    ("%gpu checkpoint unheard", "nothing called unheard"),
    ("%gpu checkpoint --label", "%gpu checkpoint [--label L]"),
    ("%gpu checkpoint --label a~1", "without ~"),
    ("%gpu checkpoint --lable a", "Did you mean --label?"),
    ("%gpu chekpoint", "Did you mean checkpoint?"),
    ("%gpu rollback --label latst", "Did you mean latest?"),
    ("%gpu rollback xx", "has no xx. Did you mean x?"),
    ("%gpu free --checkpoint other", "There are: latest"),
    ("%gpu free x --checkpoint latest", "%gpu free --checkpoint LABEL"),
    ("%gpu dump", "--to DIR"),
    ("%gpu restore --trust", "--from DIR"),
    ("%gpu restore --from nowhere", "no such folder"),
]


def test_mistakes_are_refused_and_change_nothing(sh):
    assert "Nothing is kept" in sh.refusal("%gpu checkpoint") and "no checkpoint" in sh.refusal("%gpu rollback")
    sh.run("%gpu --keep x = xp.ones(1)", "%gpu checkpoint", "x += 1")
    for cell, expected in MISTAKES:
        assert expected in sh.refusal(cell), cell
    assert sh.value(f"x.tolist(), {LABELS}") == ([2], ["latest"])
    assert sh.run("%gpu checkpoint = [1]").endswith("created")


LOOP = """
def losses_from(step):
    while True:
        loss = train(model, opt, 1, schedule)[0]
        with open("losses", "a") as file: print(schedule.last_epoch, loss, file=file)
        ws.checkpoint()
        if schedule.last_epoch == step: print("ready", flush=True); {fault}
losses_from(4)
"""
TRAP = """xp.RawKernel('extern "C" __global__ void fault() { __trap(); }', "fault")((1,), (1,), ())"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["pass", pytest.param(TRAP, marks=[pytest.mark.gpu, pytest.mark.occupies_card], id="trap")]
)
def test_after_a_crash_in_the_loop_everything_is_from_one_step(lab, fault):
    require("torch")
    k = lab.kernel()
    k.run(SETUP, TRAINING, "ws.checkpoint_budget = 0")
    request = k.start(LOOP.format(fault=fault))
    if fault == "pass":
        k.finish(request, until="ready")
    else:
        assert k.finish(request).error
    k.restart(crash=fault == "pass")
    assert "checkpoint latest: model, opt, schedule" in k.run(PRELUDE)
    assert "%gpu rollback  # Go back to checkpoint latest" in k.refusal(SETUP + TRAINING)
    assert "may be torn" in k.refusal("%gpu checkpoint")
    # The older copy, whose next loss is on file. A kill during a checkpoint leaves only one, of which that is true too.
    labels = k.value("[checkpoint.label for checkpoint in ws.snapshot().checkpoints]")
    k.run(f"%gpu rollback --label {'latest~1' if 'latest~1' in labels else 'latest'}")
    step = k.value("schedule.last_epoch")
    assert step >= 3 and k.value("{int(state['step']) for state in opt.state.values()}") == {step}
    recorded = dict(line.split() for line in (lab.directory / "losses").read_text().splitlines())
    assert k.run("train(model, opt, 1, schedule)[0]") == recorded[str(step + 1)]
    assert k.run("%gpu checkpoint").startswith("checkpoint latest")


def test_a_torn_array_is_refused_until_it_is_accepted(lab):
    k = lab.kernel()
    k.run("%gpu --keep x = xp.zeros(9)", "%gpu checkpoint")
    k.finish(k.start("x[:4] = 1; print(x.sum(), flush=True); time.sleep(60)"), until="4.0")
    k.manager.signal_kernel(signal.SIGKILL)
    k.restart(crash=True)
    assert "%gpu restore x accepts it" in k.run(PRELUDE) + k.refusal("%gpu checkpoint")
    k.run("%gpu restore x", "%gpu checkpoint", "%gpu rollback --label latest~1")
    assert k.value("float(x.sum())") == 0


def test_a_checkpoints_memory_goes_back(k, meter):
    k.run(f"%gpu --keep x = xp.ones({BIG}, 'u1')", "for _ in range(5): x += 1; ws.checkpoint()")
    eventually(lambda: meter.arrays() == 3)
    k.run("ws.drop_checkpoint('latest~1')", "%gpu free x")
    eventually(lambda: meter.arrays() == 1)
    k.run("%gpu rollback", "%gpu free --checkpoint latest")
    eventually(lambda: meter.arrays() == 1)
