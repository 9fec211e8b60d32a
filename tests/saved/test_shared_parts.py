"""A rollback writes only to what it saved, and what two entries share stays shared."""

import pytest
from frameworks import SETUP
from harness import PRELUDE, require

BOX = "class Box:\n    def __init__(self, **parts): vars(self).update(parts)"


def test_a_rollback_leaves_alone_the_lists_that_it_never_saved(sh):
    sh.run(BOX, "%gpu --keep model = Box(history=[0], log={'rates': []})", "%gpu --keep other = Box(notes=['kept'])")
    sh.run("%gpu checkpoint model", "runs = {}")
    sh.run(
        "for rate in range(5):\n    ws.rollback('model')\n    assert model.history == [0]\n"
        "    model.history = [rate]; model.log['rates'] = [rate]; runs[rate] = model.history, model.log['rates']"
    )
    sh.run("model.history = other.notes", "%gpu rollback model")
    assert sh.value("runs") == {rate: ([rate], [rate]) for rate in range(5)}
    assert sh.value("other.notes, model.history, model.log") == (["kept"], [0], {"rates": []})


def test_a_rollback_leaves_alone_the_memory_that_a_tensor_was_pointed_at(sh):
    require("torch")
    sh.run(SETUP, "%gpu --keep model = mlp()", "weight = model[0].weight; before = weight.tolist()", "%gpu checkpoint")
    sh.run("ema = torch.full_like(weight, 7); weight.data = ema", "%gpu rollback")
    assert sh.value("ema.unique().tolist(), model[0].weight is weight, weight.tolist() == before") == ([7], True, True)
    sh.run("view = weight.detach(); view += 1", "%gpu rollback")
    assert sh.value("view.tolist() == before and view.data_ptr() == weight.data_ptr()")


def test_entries_that_only_refer_to_the_same_globals_are_rolled_back_apart(sh):
    require("torch")
    sh.run(SETUP, "import logging\ndef make(): return [mlp(), torch.int8, np.add, ..., logging.getLogger('a'), 0]")
    sh.run("%gpu --keep a = make()", "%gpu --keep b = make()", "%gpu checkpoint", "a[-1] = b[-1] = 1")
    sh.run("%gpu rollback a")
    assert sh.value("a[-1], b[-1], list(ws.checkpoint('a').names)") == (0, 1, ["a"])


def test_a_rollback_leaves_alone_the_arrays_that_it_never_saved(sh):
    sh.run("table = xp.zeros((500, 2))", "%gpu --keep --object d = {'column': table[:, 0]}")
    sh.run("%gpu --keep x = xp.zeros(3)", "%gpu --keep y = xp.zeros(3)", "%gpu --keep z = {'a': xp.zeros(3)}")
    sh.run("first = y; y = y + 1", "%gpu checkpoint", "table += 1; z = grown = {**z, 'b': 1}")
    sh.run("%gpu --fresh x = xp.ones(3)", "result = x", "%gpu rollback --label latest")
    assert sh.value("table.sum(0).tolist(), list(grown), list(z)") == ([0, 500], ["a", "b"], ["a"])
    assert sh.value("[each.tolist() for each in (x, result, y, first)]") == [[0] * 3, [1] * 3, [1] * 3, [0] * 3]
    sh.run("view = x[1:]; x += 5", "%gpu rollback --label latest")
    assert sh.value("view.tolist()") == [0, 0]


@pytest.mark.parametrize(
    ("value", "change", "probe", "expected"),
    [
        ("[1, [2]]", "x[1].append(3); x.append(4)", "x", [1, [2]]),
        ("{1}", "x.add(2)", "x", {1}),
        ("([1], 2)", "x[0].clear()", "x[0] is held[0] and x", ([1], 2)),
        ("bytearray(b'a')", "x += b'b'", "bytes(x)", b"a"),
        ("collections.deque([1], 2)", "x.extend([2, 3])", "list(x), x.maxlen", ([1], 2)),
        ("collections.defaultdict(list, a=[1])", "x['b'].append(2)", "dict(x)", {"a": [1]}),
        ("types.SimpleNamespace(n=1, a=xp.zeros(999))", "x.n = x.m = 2; x.a += 1", "x.n, len(vars(x))", (1, 2)),
        ("Slotted(1, xp.zeros(999))", "x.n = 2; x.a += 1", "x.n, float(x.a.sum())", (1, 0)),
        ("np.zeros(3)", "x += 1", "x.tolist()", [0, 0, 0]),
        ("7", "x = 8", "x", 7),
    ],
)
def test_a_bare_value_is_rolled_back_in_place(sh, value, change, probe, expected):
    sh.run(
        "import collections, dataclasses, types\n@dataclasses.dataclass(slots=True)\nclass Slotted: n: int; a: object"
    )
    sh.run(f"%gpu --keep --object x = {value}", "%gpu checkpoint", "held = x")
    for _ in range(2):
        sh.run(change, "%gpu rollback")
        assert sh.value(probe) == expected and sh.value("x is held or type(x) is tuple")


def test_an_object_that_its_own_list_refers_to_goes_with_its_variable(sh):
    sh.run(BOX, "def make():\n    box = Box(a=xp.ones(1 << 20)); box.owners = [box]; return box", "%gpu box = make()")
    sh.run("import weakref; link = weakref.ref(box)", "del box", "gc.collect();")
    assert sh.value("link() is None, settled().device_bytes") == (True, 0)


OUTER = """
class Outer:
    def __init__(self, base): self.param_groups = base.param_groups
"""
PAIR = [
    "%gpu --keep base = torch.optim.SGD([nn.Parameter(torch.ones(3, device=DEVICE))], lr=0.5)",
    "%gpu --keep opt = Outer(base)",
]


def test_two_optimizers_share_their_groups_after_a_rollback_a_dump_and_a_crash(lab):
    require("torch")
    k, shared = lab.kernel(), "opt.param_groups is base.param_groups, base.param_groups[0]['lr']"
    k.run(SETUP, OUTER, *PAIR, "%gpu checkpoint", "opt.param_groups[0]['lr'] = 0.1", "%gpu rollback")
    assert k.value(shared) == (True, 0.5)
    k.run("opt.param_groups = [dict(base.param_groups[0], lr=9)]", "%gpu rollback opt")
    assert k.value(shared) == (True, 0.5)
    k.run("opt.param_groups[0]['lr'] = 0.25", "%gpu dump opt --to saved")
    k.restart(crash=True)
    k.run(PRELUDE, SETUP, OUTER, "%gpu restore opt", "%gpu restore base")
    assert k.value(shared) == (True, 0.25)
    k.run("groups = base.param_groups; weight = groups[0]['params'][0].detach(); weight += 1", "%gpu rollback")
    assert k.value(shared) == (True, 0.5) and k.value("groups is base.param_groups, weight.tolist()") == (True, [1] * 3)
    k.run("del groups, weight", "%gpu free --all", "%gpu restore --from saved")
    assert k.value(shared) == (True, 0.25)


def test_entries_that_share_only_a_list_go_back_together(sh):
    sh.run("%gpu --keep a = {'log': [1], 'n': 'old'}", "%gpu --keep b = {'log': a['log'], 'n': 'old'}")
    sh.run("%gpu --keep apart = {'log': [1]}")
    assert sh.run("%gpu checkpoint b").startswith("checkpoint latest: a, b;")
    sh.run("%gpu checkpoint", "b['log'].append(2); a['n'] = b['n'] = 'new'; apart['log'].append(2)", "%gpu rollback a")
    assert sh.value("a['log'] is b['log'], b, apart") == (True, {"log": [1], "n": "old"}, {"log": [1, 2]})
    sh.run("%gpu dump --to saved", "%gpu free --all", "%gpu restore b --from saved")
    assert sh.value("a['log'] is b['log'], 'apart' in globals()") == (True, False)


def test_a_write_to_a_shared_list_lasts_while_its_other_holder_waits(lab):
    k = lab.kernel()
    k.run("%gpu --keep log = [0]", "%gpu --keep holder = {'log': log, 'pair': (log, {1})}")
    for first, line in [("log", "log.append(1)"), ("holder", "holder['log'].append(2)")]:
        k.restart(crash=True)
        k.run(PRELUDE, f"%gpu restore {first}", line)
    k.restart(crash=True)
    k.run(PRELUDE, "%gpu restore log")
    assert k.value("log") == [0, 1, 2]
    k.run("%gpu restore holder")
    assert k.value("holder['log'] is log is holder['pair'][0], log") == (True, [0, 1, 2])


def test_views_are_still_views_after_a_restart(lab):
    k, names = lab.kernel(), ["large", "small", "host", "late", "declared"]
    k.run("large, small, host, late = xp.zeros(5000), np.zeros(6), np.zeros(5000), xp.zeros(5000)")
    k.run("%gpu --keep declared = xp.zeros(5000)", "early = {'late': late[2::2], 'n': 1}", "%gpu keep early")
    k.run("views = {name: globals()[name][2::2] for name in ['large', 'small', 'host', 'declared']} | {'n': 1}")
    k.run("%gpu keep --object large small host late views", "large[2] = small[2] = host[2] = late[2] = declared[2] = 1")
    k.run("%gpu checkpoint")
    k.restart()
    k.run(PRELUDE, "%gpu restore views early", "%gpu restore")
    seen = f"[(views | early)[name][:2].tolist() for name in {names}]"
    k.run("large[4] = small[4] = host[4] = late[4] = declared[4] = 2")
    assert k.value(seen) == [[1, 2]] * 5
    k.run("%gpu rollback", "large[4] += 3; small[4] += 3; host[4] += 3; late[4] += 3; declared[4] += 3")
    assert k.value(seen) == [[1, 3]] * 5


def test_a_jax_array_in_any_layout_is_unchanged(framework_kernel):
    require("jax")
    k = framework_kernel
    k.run("import jax; source = xp.arange(2400, dtype='f4').reshape(20, 30, 4).transpose(1, 2, 0)")
    k.run("d = {'w': jax.dlpack.from_dlpack(source), 'n': 1}", "%gpu keep d")
    is_right = "np.asarray(d['w']).tolist() == source.tolist() == (d['w'] + 0).tolist()"
    assert k.value(is_right)
    k.run("%gpu dump --to saved", "%gpu free d", "%gpu restore --from saved")
    assert k.value(is_right)


def test_what_getstate_leaves_out_stays_unless_it_could_be_stale(sh):
    sh.run(
        "class Logger:\n    def __init__(self): self.n, self.file = 0, open('log', 'w')\n"
        "    def __getstate__(self): return {'n': self.n}"
    )
    sh.run("%gpu --keep logger = Logger()", "%gpu checkpoint", "logger.n = logger.cache = 1", "%gpu rollback")
    assert sh.value("logger.n, hasattr(logger, 'cache'), logger.file.write('x'), logger.file.close()") == (
        0,
        False,
        1,
        None,
    )


def test_pruning_goes_back_with_the_model(sh):
    require("torch")
    sh.run(SETUP, "from torch.nn.utils import prune", "%gpu --keep model = mlp()", "whole = model(X).tolist()")
    sh.run("%gpu checkpoint --label whole", "prune.l1_unstructured(model[0], 'weight', 0.5);")
    sh.run("pruned = model(X).tolist()", "%gpu checkpoint --label pruned", "%gpu rollback --label whole")
    assert sh.value("model(X).tolist() == whole != pruned")
    sh.run("%gpu rollback --label pruned", "prune.remove(model[0], 'weight');", "%gpu rollback --label pruned")
    assert sh.value("model(X).tolist() == pruned")
    sh.run("model(X).sum().backward()")
    assert sh.value("bool(model[0].weight_orig.grad.any())")


def test_a_rollback_leaves_alone_the_lazy_copies_of_a_table_in_a_dict(sh):
    require("pandas")
    sh.run("import pandas as pd", "%gpu --keep d = {'t': pd.DataFrame({'a': pd.array([0] * 500, 'Int64')})}")
    sh.run(
        "%gpu checkpoint", "d['t'].loc[0, 'a'] = 5; d['t'].columns = ['b']; old = d['t']; lazy = old.copy(deep=False)"
    )
    sh.run("%gpu rollback")
    assert sh.value("int(d['t'].a[0]), int(lazy.b[0]), int(old.b[0])") == (0, 5, 5)


def test_a_checkpoint_refuses_a_file_that_it_could_not_roll_back(sh):
    sh.run("np.zeros(9).tofile('data')", "%gpu --keep d = {'rows': np.memmap('data', mode='r+'), 'n': 1}")
    assert "could not undo changes to that file" in sh.refusal("%gpu checkpoint")
    sh.run("d['rows'] = np.memmap('data', mode='r')", "%gpu checkpoint")


def test_text_that_was_replaced_by_text_is_what_a_checkpoint_takes(sh):
    sh.run("%gpu --keep --object name = 'a'", "name = 'b'", "%gpu checkpoint", "name = 'c'", "%gpu rollback")
    assert sh.value("name") == "b"


def test_a_change_through_vars_is_recorded(lab):
    k = lab.kernel()
    k.run("%gpu --keep log = [0]", "vars()['log'].append(1)")
    k.restart(crash=True)
    k.run(PRELUDE, "%gpu restore log")
    assert k.value("log") == [0, 1]


def test_many_small_arrays_are_rolled_back_in_place(sh):
    sh.run("%gpu --keep rows = [np.zeros(2) for _ in range(10_000)]", "%gpu checkpoint", "last = rows[-1]")
    sh.run("last += 1; rows.pop(0);", "%gpu rollback")
    assert sh.value("len(rows), rows[-1] is last, last.tolist()") == (10_000, True, [0, 0])
