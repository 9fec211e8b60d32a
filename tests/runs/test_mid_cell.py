"""A crash in mid-cell is no worse than Ctrl-C a little earlier, and Run All does not train twice unasked."""

import re

import pytest
from frameworks import SETUP
from harness import PRELUDE, eventually

DECLARATIONS = """
torch.manual_seed(0)
%gpu --keep model = mlp()
%gpu --keep opt = torch.optim.AdamW(model.parameters(), 0.01)
%gpu --keep schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 100)
%gpu --keep losses = []
"""
HELPERS = """
internals.record_patiently(); ws.checkpoint_budget = 0
def steps_of_each():
    return {int(state["step"]) for state in opt.state.values()} | {schedule.last_epoch, len(losses)}
def weights_after(steps):
    torch.manual_seed(0); twin = mlp(); twin_opt = torch.optim.AdamW(twin.parameters(), 0.01)
    train(twin, twin_opt, steps, torch.optim.lr_scheduler.CosineAnnealingLR(twin_opt, 100))
    return total(*twin.parameters())
def weights(): return total(*model.parameters())
def hooks():
    module = sys.modules["torch.optim.optimizer"]
    return len(module._global_optimizer_pre_hooks) + len(module._global_optimizer_post_hooks)
"""
TRAIN = "for _ in range(10): losses += train(model, opt, 1, schedule)"
# It goes on until it has a checkpoint, and for a few more steps.
UNTIL_SAVED = f"""
ws.checkpoint_budget = 1
while not internals.automatic_checkpoints(): losses += train(model, opt, 1, schedule)
internals.stop_automatic_checkpoints(); ws.checkpoint_budget = 0
{TRAIN}
"""


def run_all(shell):
    return shell.run(SETUP + HELPERS, DECLARATIONS)


def offered(message, verb):
    return re.search(rf"%gpu {verb}[^#\n;)]*", message)[0].strip()


@pytest.fixture
def shell(forked):
    run_all(forked)
    return forked


# With an automatic checkpoint.


def test_everything_comes_back_from_one_moment(shell):
    shell.crash_in(f"{UNTIL_SAVED}die()")
    said = run_all(shell)
    assert len(re.findall(r"as it was \d+ seconds? before the crash", said)) == 4
    (steps,) = shell.value("list(steps_of_each())")
    assert steps > 0 and shell.value(f"weights() == weights_after({steps})")
    shell.run(TRAIN)
    assert shell.value(f"weights() == weights_after({steps + 10})")
    assert "before the crash" not in shell.run(DECLARATIONS)
    assert shell.value("internals.automatic_checkpoints(), ws.snapshot().checkpoints") == ([], ())


def test_restore_gives_the_same_and_a_second_restart_loses_nothing(shell):
    shell.crash_in(f"{UNTIL_SAVED}die()")
    shell.restart()
    assert shell.run(SETUP + HELPERS, "%gpu restore").count("before the crash") == 4
    (steps,) = shell.value("list(steps_of_each())")
    shell.restart(crash=True)
    assert "crash" not in run_all(shell) and shell.value(f"weights() == weights_after({steps})")


def test_the_checkpoint_waits_on_disk_too(shell, lab):
    shell.crash_in(f"ws.linger = 0.2\n{UNTIL_SAVED}die()")
    shell.run("ws.linger = 0.2")
    shell.kill()
    eventually(lambda: lab.keeper() is None, 60)
    shell.restart(crash=True)
    assert "on disk" in shell.greeting and run_all(shell).count("before the crash") == 4
    (steps,) = shell.value("list(steps_of_each())")
    assert shell.value(f"weights() == weights_after({steps})")


@pytest.mark.parametrize("is_declared_first", [False, True])
def test_the_memory_as_the_crash_left_it_can_be_had_instead(shell, is_declared_first):
    shell.crash_in(f"{UNTIL_SAVED}model[0].bias.data.fill_(7); weights(); die()")
    line = offered(run_all(shell), "restore --torn") if is_declared_first else "%gpu restore --torn model"
    assert "as the crash left it" in shell.run(SETUP + HELPERS, line)
    run_all(shell)
    assert shell.value("model[0].bias.unique().tolist(), len(opt.state), bool(losses)") == ([7], 0, True)
    assert shell.value("parameters_of(opt) == set(map(id, model.parameters()))")


def test_only_what_a_crash_has_torn_can_be_restored_torn(shell):
    assert "Leave out --torn" in shell.refusal("%gpu restore --torn model")


def test_what_was_freed_does_not_come_back_with_the_rest(shell):
    shell.crash_in(f"{UNTIL_SAVED}die()")
    shell.run("%gpu free model opt schedule")
    assert run_all(shell).count("created") == 3 and shell.value("weights() == weights_after(0) and bool(losses)")
    assert shell.value("internals.automatic_checkpoints()") == []


def test_a_checkpoint_goes_with_its_cell_and_leaves_the_users_own(shell):
    shell.run("%gpu checkpoint", UNTIL_SAVED)
    assert shell.value("internals.automatic_checkpoints(), [c.label for c in ws.snapshot().checkpoints]") == (
        [],
        ["latest"],
    )
    shell.crash_in("model[0].bias.data.fill_(7); weights(); die()")
    assert "half-written" in shell.run(SETUP + HELPERS) + shell.refusal(DECLARATIONS)


def test_checkpoints_take_no_room_on_the_card(shell):
    shell.run(TRAIN)
    before = shell.value("settled().device_bytes")
    shell.run(f"{UNTIL_SAVED}during = settled().device_bytes")
    assert shell.value("during") == before


def test_declaring_and_training_in_one_cell(forked):
    cell = f"{SETUP}{HELPERS}{DECLARATIONS}{UNTIL_SAVED}die()"
    forked.crash_in(cell)
    said = forked.attempt(cell)
    assert said.stdout.count("before the crash") == 4 and "has already trained model" in said.traceback


def test_parameters_that_the_cell_added_count_as_kept(shell):
    shell.crash_in("""
model.append(nn.Linear(4, 4).to(DEVICE)); head = torch.optim.SGD(model[3].parameters(), 0.1)
ws.checkpoint_budget = 1
while not internals.automatic_checkpoints(): train(model, head)
die()""")
    assert "before the crash" in shell.run(SETUP, "%gpu restore model") and shell.value("len(model)") == 4


def test_an_entry_that_cannot_be_stored_is_left_out(shell):
    shell.run("%gpu --keep log = {'name': 'first'}")
    shell.start(f"log['file'] = open('log', 'w'){UNTIL_SAVED}tell(sys.stdout.getvalue()); die()")
    assert shell.hear().count("automatic checkpoints leave out log") == 1
    shell.restart(crash=True)
    assert run_all(shell).count("before the crash") == 4


def test_a_large_data_set_that_is_only_read_is_not_copied(shell):
    shell.run("internals.count_as_large(1 << 20)", "%gpu --keep data, counts = xp.ones(1 << 20), xp.zeros(1 << 20)")
    shell.run(f"counts += data{UNTIL_SAVED}(saved,) = internals.automatic_checkpoints()")
    assert sorted(shell.value("saved")) == ["counts", "losses", "model", "opt", "schedule"]


def test_with_too_little_ram_training_goes_on_and_that_is_said_once(shell):
    shell.run("internals.pretend_available_ram(1000); ws.checkpoint_budget = 1")
    cell = "for _ in range(20): print('step'); time.sleep(0.005); losses += train(model, opt, 1, schedule)"
    said = shell.run(f"{cell}\nassert not internals.automatic_checkpoints()").splitlines()
    assert [number for number, line in enumerate(said) if "half of the available RAM" in line] == [1]
    assert "RAM" not in shell.run(cell) and shell.value("weights() == weights_after(40)")


def test_none_is_taken_without_a_budget(shell):
    shell.run("ws.checkpoint_budget = 0; copies = []; internals.announce_automatic_checkpoints(copies.append)")
    shell.run("train(model, opt); time.sleep(1.2); train(model, opt, 9);")
    assert shell.value("copies") == []


def test_the_hooks_are_there_only_while_something_is_kept(forked):
    forked.run(SETUP + HELPERS, "%gpu plain = mlp()")
    assert forked.value("hooks()") == 0
    assert forked.run("%gpu keep plain\nprint(hooks())").endswith("2")
    forked.run("%gpu free plain")
    assert forked.value("hooks()") == 0
    forked.run("%gpu --keep x = xp.ones(3)", "%unload_ext gpuws")
    assert forked.value("hooks()") == 0


def test_a_compiled_step_is_not_compiled_again_for_each_cell(shell):
    shell.run("graphs = []; step = torch.compile(lambda: opt.step(), backend=lambda g, _: graphs.append(g) or g)")
    cell = "for _ in range(3): model(X).sum().backward(); step()"
    assert shell.attempt(cell).error is None
    before = shell.value("len(graphs), dict(torch._dynamo.utils.counters['frames'])")
    shell.run(cell, cell)
    assert shell.value("len(graphs), dict(torch._dynamo.utils.counters['frames'])") == before
    assert "(9 steps so far)" in shell.run(DECLARATIONS) + shell.refusal(cell)


# Without one.


def test_what_may_be_half_written_asks_until_it_is_answered(shell):
    shell.crash_in(f"{TRAIN}\ndie()")
    shell.run(SETUP + HELPERS)
    for _ in range(2):
        message = shell.refusal(DECLARATIONS)
        assert "half-written" in message and "rollback" not in message
    assert "half-written" in shell.attempt("ws['model']").traceback
    assert "model, opt, schedule may be half-written" in shell.run("%gpu restore")
    assert not shell.value("'model' in globals()")
    shell.restart()
    assert offered(shell.run(SETUP + HELPERS) + shell.refusal(DECLARATIONS), "free") == "%gpu free model opt schedule"
    shell.run(offered(message, "restore"))
    assert "torn" not in shell.run(DECLARATIONS) and shell.value("weights() == weights_after(10)")


def test_it_offers_the_users_checkpoint(shell):
    shell.run(TRAIN, "%gpu checkpoint")
    shell.crash_in(f"{TRAIN}\ndie()")
    shell.run(SETUP + HELPERS)
    shell.run(offered(shell.refusal(DECLARATIONS), "rollback"), DECLARATIONS)
    assert shell.value("steps_of_each(), weights() == weights_after(10)") == ({10}, True)


def test_what_the_cell_only_read_comes_back_as_the_cell_found_it(shell):
    shell.run(TRAIN, "%gpu --keep embeddings = []", "embeddings.append(model(X).detach())")
    shell.crash_in("for _ in range(6): embeddings.append(model(X).detach())\nmodel.eval(); die()")
    said = run_all(shell)
    assert "as it was when the cell that crashed began" in said.splitlines()[0]
    assert shell.value("model.training, steps_of_each(), weights() == weights_after(10)") == (True, {10}, True)
    said = shell.run("%gpu --keep embeddings = []")
    assert "when the cell that crashed began" in said and "%%gpu resume" in said and shell.value("len(embeddings)") == 1


def test_a_kept_array_is_judged_by_its_contents(forked):
    declarations = "%gpu --keep read = xp.zeros(9)", "%gpu --keep written = xp.zeros(9)"
    forked.run("internals.record_patiently()", *declarations, "read += 1")
    forked.crash_in("written[:4] = read[:4]; float(written.sum()); die()")
    assert "when the cell that crashed began" in forked.run(declarations[0])
    forked.run(offered(forked.refusal(declarations[1]), "free"), declarations[1])
    assert forked.value("float(read.sum()), float(written.sum())") == (9, 0)


# Between cells, and deliberate restarts.

COUNTER = """
internals.record_patiently()
import asyncio, threading, types
%gpu --keep box = types.SimpleNamespace(values=xp.zeros(999), count=0)
def bump(): box.values += 1; box.count += 1; float(box.values.sum()); open("bumped", "w").close()
"""
TIMERS = {
    "task": "async def later(): await asyncio.sleep(0.2); bump()\ntask = asyncio.ensure_future(later())",
    "timer": "threading.Timer(0.2, bump).start()",
}


def test_a_change_between_cells_is_whole_after_a_restart_and_asked_about_after_a_crash(lab):
    k = lab.kernel()
    k.run(COUNTER)
    for count, cell in enumerate([*TIMERS.values(), TIMERS["task"]], 1):
        k.run(cell)
        eventually((lab.directory / "bumped").exists)
        (lab.directory / "bumped").unlink()
        k.restart(crash=count == 3)
        k.run(PRELUDE)
        if count < 3:
            k.run(COUNTER)
            assert k.value("int(box.values[0]), box.count") == (count, count)
    assert "half-written" in k.refusal(COUNTER)


def test_a_cell_that_calls_exit_loses_nothing(lab):
    k = lab.kernel()
    k.run(COUNTER)
    k.start("exit(); bump()")
    eventually(lambda: not k.manager.is_alive())
    k.restart(crash=True)
    assert "crash" not in k.run(PRELUDE, COUNTER) and k.value("int(box.values[0]), box.count") == (1, 1)


# Rebinding.


def test_the_new_value_of_a_rebound_name_is_set_aside(forked):
    declaration = '%gpu --keep best = float("inf")'
    forked.run("internals.record_patiently()", declaration, "best = 0.5")
    forked.run("def improve():\n    global best\n    best = 0.3", "improve()")
    forked.restart(crash=True)
    said = forked.run(declaration)
    assert forked.value("str(best)") == "inf"
    forked.run(offered(said, "rollback"))
    assert forked.value("best") == 0.3


def test_later_changes_to_that_value_are_set_aside_too(forked):
    declaration = "%gpu --keep params = {'layer': [xp.zeros(999)]}"
    forked.run("internals.record_patiently()", declaration, "params = {'layer': [params['layer'][0] + 1]}")
    forked.run("params['layer'][0] += 1")
    forked.restart()
    forked.run(offered(forked.run(declaration), "rollback"))
    assert forked.value("int(params['layer'][0][0])") == 2


def test_a_view_or_none_is_not_set_aside(forked):
    forked.run("%gpu --keep x, y = xp.zeros(8), xp.zeros(8)", "x, y = x.reshape(2, 4), None")
    assert forked.value("ws.snapshot().checkpoints") == ()


def test_a_name_that_a_training_loop_rebinds_outlives_a_crash_in_it(shell):
    shell.run('%gpu --keep best = float("inf")')
    shell.crash_in(f"best = 0.3{UNTIL_SAVED}die()")
    shell.run(offered(shell.run('%gpu --keep best = float("inf")'), "rollback"))
    assert shell.value("best") == 0.3


# Run All does not train twice unasked.


def test_run_all_stops_before_the_first_step(shell):
    shell.run(TRAIN, TRAIN)  # Running only this cell again trains further.
    shell.restart()
    run_all(shell)
    for _ in range(2):
        message = shell.refusal(TRAIN)
    assert "20 steps so far" in message and "%%gpu resume" in message and "also uses losses" in message
    assert shell.value("steps_of_each(), weights() == weights_after(20)") == ({20}, True)
    shell.run(offered(message, "restore"))
    shell.restart()  # The answer lasts until the cell has trained.
    run_all(shell)
    shell.run(TRAIN)
    assert shell.value("weights() == weights_after(30)")
    shell.run(DECLARATIONS)
    shell.run(offered(shell.refusal(TRAIN), "free"), DECLARATIONS, TRAIN)
    assert shell.value("weights() == weights_after(10)")


def test_a_cell_is_known_by_its_id_and_other_cells_are_not_stopped(shell):
    assert shell.attempt(TRAIN, cell_id="a").error is None
    shell.run(DECLARATIONS)
    assert shell.attempt("train(model, opt, 2)", cell_id="b").error is None
    assert "12 steps so far" in shell.attempt("train(model, opt, 3)", cell_id="a").traceback


def test_a_restore_or_rollback_since_the_declaration_is_an_answer(shell):
    shell.run(TRAIN, "%gpu checkpoint")
    for line in ("%gpu rollback", "%gpu restore model", "ws.rollback();"):
        shell.run(DECLARATIONS, line, TRAIN)
    shell.run("%gpu restore model", DECLARATIONS)
    assert "already trained" in shell.refusal(TRAIN)


def test_a_notebook_that_puts_the_first_weights_back_is_not_stopped(shell):
    shell.run("import copy; first = copy.deepcopy(model.state_dict())")
    for _ in range(2):
        shell.run(DECLARATIONS, f"model.load_state_dict(first)\n{TRAIN}")


@pytest.mark.parametrize("fused", [False, True])
def test_a_stopped_step_leaves_nothing_behind(forked, fused):
    declarations = f"""
torch.manual_seed(0)
%gpu --keep model = mlp()
%gpu --keep opt = torch.optim.SGD(model.parameters(), 0.1, fused={fused})
"""
    cell = "scaler.scale(model(X).square().mean()).backward(); scaler.step(opt); scaler.update(); opt.zero_grad()"
    forked.run(SETUP + HELPERS, "scaler = torch.amp.GradScaler(DEVICE)", declarations, cell, cell)
    expected = forked.value("weights()")
    forked.run("%gpu free model opt", declarations, cell, declarations)
    forked.run(offered(forked.refusal(cell), "restore"), cell)
    assert forked.value("weights()") == expected
