"""The copies that automatic checkpoints and runs are made of: entries and ordinary variables, taken in mid-cell."""

import pytest
from frameworks import SETUP
from harness import eventually, require

# When to take these copies is decided by other packages, so the tests ask for them directly.
SAVER = """
checkpoints = ws._runtime.checkpoints
saver = checkpoints.saver()
def chosen(names):
    found = {name: ws._runtime.store.entry(name) for name in names.split()}
    return list(filter(None, found.values())), {name: globals()[name] for name in found if not found[name]}
def save(names, label="~test", **options): return saver.save(label, *chosen(names), **options)
def blocks(): return {block.id for block in ws._runtime.store.blocks.all()}
"""
MODEL = "torch.manual_seed(0)\n%gpu --keep model = nn.Sequential(mlp(), nn.Dropout(0.3)).to(DEVICE)"
ORDINARY = """
opt = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9)
losses = []; log = {"losses": losses}
def accumulate(): model(X).sum().backward()
def go_on(): accumulate(); opt.step(); losses.extend(train(model, opt, 2, schedule)); return losses
"""
HALF_A_STEP = (
    "losses += train(model, opt, 2, schedule); accumulate(); step = 2\n"
    "save('model opt schedule losses log step', gradients=True, notes={'at': [2]})\n"
    "step = 4; expected = list(go_on())"
)


@pytest.fixture
def saving(sh):
    sh.run(SAVER)
    yield sh
    sh.run("saver.close()")


def test_entries_variables_and_gradients_go_back_in_place(saving):
    require("torch")
    saving.run(SETUP, MODEL, ORDINARY, HALF_A_STEP)
    same = "[model, opt, schedule, losses, log, *moments(opt)]"
    saving.run(f"same = {same}", "checkpoints.put_back('~test');")
    assert saving.value(f"list(map(id, same)) == list(map(id, {same})), step, len(losses)") == (True, 2, 2)
    assert saving.value("go_on() == expected, sorted(ws), ws.snapshot().checkpoints") == (True, ["model"], ())
    assert "no checkpoint" in saving.refusal("%gpu rollback")
    assert "No checkpoint" in saving.refusal("%gpu rollback --label ~test")


def test_they_are_made_anew_after_a_crash_and_still_share(forked):
    forked.run(SAVER, SETUP, MODEL, ORDINARY, HALF_A_STEP)
    expected = forked.value("expected")
    forked.crash_in("go_on(); die()")
    forked.run(SAVER, SETUP, "checkpoints.put_back('~test', keep_waiting=True, random_state=False);")
    assert forked.value("row('model').location, 'model' in globals(), 'opt' in globals()") == ("waiting", False, False)
    assert "torn" not in forked.run(MODEL, ORDINARY)
    forked.run("checkpoints.put_back('~test');")
    assert forked.value("log['losses'] is losses, schedule.optimizer is opt, step") == (True, True, 2)
    assert forked.value("go_on(), checkpoints.find('~test').notes") == (expected, {"at": [2]})


def test_waiting_entries_take_the_contents_before_their_classes_are_defined(forked):
    declarations = """
        class Box:
            def __init__(self): self.values, self.count = xp.zeros(5000), 0
        %gpu --keep box = Box()
        %gpu --keep x = xp.zeros(3)
        %gpu --keep gone = xp.zeros(3)
    """
    forked.run(SAVER, declarations)
    step = "box.values += 1; box.count += 1; x += 1; gone += 1\n"
    forked.crash_in(f"{step}box.late = xp.ones(5000); save('box x gone')\n{step}die()")
    forked.run(SAVER, "%gpu free gone", "checkpoints.put_back('~test', keep_waiting=True); checkpoints.drop('~test')")
    forked.restart(crash=True)
    assert forked.run(declarations).count("reattached (modified") == 3
    assert forked.value("[float(a[0]) for a in (box.values, box.late, x, gone)], box.count") == ([1] * 4, 1)


def test_views_of_one_array_come_back_as_views(saving):
    saving.run("grid = xp.arange(4000.0); rows = {'even': grid[::2]}", "save('rows grid'); del grid, rows")
    saving.run("checkpoints.put_back('~test'); grid[2] = -1")
    assert saving.value("float(rows['even'][1])") == -1


def test_a_series_copies_what_changed_into_room_that_it_has_used_before(saving):
    saving.run("%gpu --keep frozen = xp.arange(1 << 20)", "%gpu --keep x = xp.zeros(1 << 18)")
    saving.run("for _ in range(3): x += 1; save('frozen x')", "settled(); before = blocks()")
    saving.run("for _ in range(5): x += 1; save('frozen x')", "x += 1; checkpoints.put_back('~test');")
    assert saving.value("float(x[0]), blocks() == before") == (8, True)
    assert saving.value("settled().device_bytes >> 20, settled().parked_bytes >> 20") == (10, 12)
    saving.run("saver.close(); checkpoints.drop('~test')")
    assert saving.value("settled().parked_bytes") == 0


def test_a_kill_during_a_copy_leaves_the_one_before_whole(forked):
    forked.run(SAVER, "%gpu --keep x = xp.zeros(1 << 20)")
    loop = "for _ in range(3): x += 1; save('x')\n"
    forked.crash_in(f"{loop}x += 1; internals.after_next_copy(die); save('x')")
    forked.run(SAVER, "checkpoints.put_back('~test');")
    assert forked.value("float(x.min()), float(x.max())") == (3, 3)


def test_much_room_is_made_in_the_background(saving):
    saving.run("%gpu --keep x = xp.ones(70 << 20, 'u1')")
    assert saving.value("save('x', wait=False)") is None
    eventually(lambda: saving.value("saver.can_save()"))
    saving.run("before = blocks()")
    assert saving.value("save('x', wait=False).nbytes >> 20, blocks() == before") == (70, True)


def test_what_cannot_be_saved_changes_nothing(saving):
    saving.run("from unittest import mock; a = [1]; save('a'); a.append(n for n in a); x = xp.ones(3 << 20, 'u1')")
    assert "a[1] is a generator" in saving.attempt("save('a')").traceback
    little_ram = "with mock.patch('gpuws._memory.system.available_ram', lambda: 5 << 20): save('x')"
    assert "half of the available RAM" in saving.attempt(little_ram).traceback
    saving.run("checkpoints.amend('~test', '~other', {'n': 1}); checkpoints.put_back('~other');")
    assert saving.value("a, [(each.label, each.notes) for each in checkpoints.all()]") == ([1], [("~other", {"n": 1})])


def test_digests_go_by_contents(saving):
    saving.run("%gpu --keep x = xp.zeros(3)", "a, b = [1], {'w': xp.ones(2000)}", "save('x a b');")
    changed = "[n for n, d in checkpoints.survey(*chosen('x a b')).digests.items() if d != before[n]]"
    saving.run("before = checkpoints.digests_in('~test'); a = [1]")
    assert saving.value(changed) == []
    saving.run("x += 1; b['w'][7] = 0")
    assert saving.value(changed) == ["x", "b"]


def test_a_large_value_that_is_replaced_is_not_kept_alive(saving):
    saving.run("import weakref; params = {'w': xp.ones(20 << 20, 'u1')}; old = weakref.ref(params['w'])")
    saving.run("save('params'); params = None; assert old() is None")
