"""A dropped array's memory goes back, by the system's count, whatever IPython has tucked away."""

import signal

import pytest
from harness import BIG, NATIVE_REFERENCE, Meter, eventually

DECLARE = f"%gpu x = xp.ones({BIG}, 'u1')"


@pytest.mark.parametrize("drop", ["del x", "x = None", "x = x[:1].copy()", "%xdel x", "%reset -f", "%gpu free x"])
def test_dropping_the_name_frees_the_array(k, meter, drop):
    k.run(DECLARE, "x")
    assert meter.arrays() == 1
    k.run(drop)
    assert meter.arrays() == 0


@pytest.mark.parametrize(
    "cells",
    [
        ["x"],
        ["x", "x", "x", "1", "x"],
        ["x[:1]"],
        ["x.__dlpack__(), x.__dlpack__(max_version=(1, 0)), x.flat"],
        ["{'a': [(x, 1)], 'b': 2}"],
        ["class Box: pass\nbox = Box(); box.a = x", "box", "del box"],
        ["def f(a): raise ValueError\nf(x)"],
        ["def f(a):\n    part = {'k': a[:2]}\n    g(part)\ndef g(p): 1 / 0\nf(x)", "%tb"],
        ["def f(a): return [a[i] / b for i in range(2)]\nf(x)"],
        ["def f(a): 1 / 0\ntry: f(x)\nexcept Exception as e: raise KeyError from e"],
        ["def f(a): 1 / 0\nf(x)", "raise ValueError"],
        ["raise ValueError(x)"],
        ["x.shpe"],
        ["class Own(dict):\n    values = items = None", "x", "eval('undefined', {}, Own())"],
        ["class Frozen(Exception):\n    args = __setattr__ = None\ndef f(error): 1 / 0\nf(Frozen(x))"],
        ["x.shpe", "%gpu free unknown"],
        ["raise ValueError(x)", "= ="],
        ["def f(a):\n    try: a.shpe\n    except AttributeError as e: kept = e\n    1 / 0\nf(x)"],
        ["%gpu y = x + undefined"],
        ["%%gpu build y\npart = x[:2]\n1 / 0"],
        ["%gpu y = [x, (n for n in ())]"],
        ["%gpu y = x[:3] + 1", "%gpu y = x[:3] + 1"],
        ["%time x"],
        ["loop = [x]; loop.append(loop)", "del loop"],
        ["%gpu ls", "%gpu why x", "s = ws.snapshot(); w = ws.why('x')"],
    ],
    ids=" / ".join,
)
def test_hidden_references_do_not_keep_a_dropped_array(k, meter, cells):
    k.run(DECLARE)
    for cell in cells:
        k.attempt(cell)
    assert meter.arrays() == 1
    k.run("del x")
    assert meter.arrays() == 0


def test_an_errors_message_outlives_the_array_beside_it(k):
    k.attempt("%gpu x = np.array([1])\nraise ValueError('bad input', x)")
    k.run("del x")
    assert k.value("sys.last_value.args") == ("bad input", "<an array that gpuws has released>")


def test_an_interrupted_function_does_not_keep_it(k, meter):
    k.run(DECLARE, "def f(a):\n    print('started', flush=True)\n    time.sleep(60)")
    request = k.start("f(x)")
    k.finish(request, until="started")
    k.manager.signal_kernel(signal.SIGINT)
    assert k.finish(request).error == "KeyboardInterrupt"
    k.run("del x")
    assert meter.arrays() == 0


@pytest.mark.counts_memory
def test_tab_completion_does_not_keep_it(lab):
    k = lab.kernel()  # Jedi's caches would slow every later search of the shared kernel's heap.
    k.run("%gpu warm = xp.ones(4 << 20, 'u1') + 1", "del warm")
    meter = Meter()
    k.run(DECLARE)
    assert "x.shape" in k.complete("x.sha")
    k.run("del x")
    assert meter.arrays() == 0


def test_a_script_that_was_run_does_not_keep_it(k, meter, tmp_path):
    script = f"import gpuws\nx = gpuws.workspace().declare('x', lambda: gpuws.xp.ones({BIG}, 'u1'))\ndef f(): return 1"
    (tmp_path / "script.py").write_text(script)
    k.run("%run script.py")
    assert meter.arrays() == 1
    k.run("del x")
    assert meter.arrays() == 0 and k.value("f()") == 1


@pytest.mark.parametrize(
    ("declare", "show", "drop"),
    [
        ("w = ws.declare('w', make)", "w", "del w"),
        ("box = {'w': ws.declare('w', make)}", "box['w']", "box.clear()"),
        ("%gpu w = {'big': make(), 'small': np.array([1])}", "w['big']", "del w['big']"),
        ("%gpu w = {'big': make(), 'small': np.array([1])}", "w", "del w"),
        ("%gpu w = make()", "w", "%gpu w = np.array([1])"),
    ],
)
def test_other_ways_to_own_an_array_end_the_same(k, meter, declare, show, drop):
    k.run(f"def make(): return xp.ones({BIG}, 'u1')", declare, show)
    assert meter.arrays() == 1
    k.run(drop)
    assert meter.arrays() == 0


def test_a_global_that_a_scripts_function_needs_is_left_and_named(k, tmp_path):
    script = "import gpuws\nx = gpuws.workspace().declare('x', lambda: 5)\ndef g(): return x\ndef f(): return g()"
    (tmp_path / "needs.py").write_text(script)
    k.run("%run needs.py", "del x, g")
    assert k.value("f().tolist()") == 5
    k.run(k.value("ws.why('x').holders[0].release"))
    assert k.value("settled().arrays") == ()


def test_a_hook_does_not_wait_for_a_fence_that_cannot_be_made(k):
    k.run("%gpu x = np.array([1])", "tries = []; internals.backend().fence = tries.append", "del x", "pass")
    assert k.value("(row('x').location, len(tries) < 50)") == ("pending", True)
    k.run("del internals.backend().fence")


def test_shell_commands_cost_no_slabs(k):
    k.run(*(f"!true\n%gpu a{number} = np.array([1])" for number in range(4)))
    assert k.value("settled().device_bytes") == 2 << 20


def test_the_history_keeps_working(k):
    k.run("%gpu x = xp.ones(3)", "[1, 2]", "x", "del x")
    assert k.value("(list(ws), __, 'released' in _)") == ([], [1, 2], True)
    k.run("41")
    assert k.run("_ + 1") == "42"
    assert k.value("(_, __)") == (42, 41)


def test_tracebacks_and_the_debugger_keep_working(k, meter):
    k.run(DECLARE, "def f(a, label):\n    raise ValueError('mine')")
    k.attempt("f(x, 'still here')")

    def debug():
        request = k.client.execute("%debug", allow_stdin=True)
        for command in ("p label, len(a)", "q"):
            k.client.get_stdin_msg(timeout=60)
            k.client.input(command)
        return k.finish(request).stdout

    assert f"('still here', {BIG})" in debug()
    k.run("del x")
    assert meter.arrays() == 0
    assert "raise ValueError('mine')" in k.attempt("%tb").traceback
    assert "('still here'," in debug()


def test_a_closure_in_use_is_never_touched(k):
    k.run("%gpu x = xp.ones(3)", "def of(a):\n    def f(n): return a.sum() / n.real\n    return f\nf = of(x)")
    k.attempt("f(None)")
    k.run("del x")
    assert k.value("float(f(1))") == 3


def test_an_underscore_that_the_user_assigned_is_a_variable(k):
    k.run("%gpu x = xp.ones(3)", "_ = x", "del x")
    assert k.value("(_.tolist(), row('x').holders)") == ([1, 1, 1], ("_",))
    k.run("del _")


def test_a_setting_leaves_the_history_alone(k, meter):
    k.run("%config GPUWorkspace.release_history = False", DECLARE, "x", "del x")
    assert meter.arrays() == 1 and k.value("int(_[0])") == 1
    assert k.value("row('x').holders")[0].startswith("Out[")
    k.run("%config GPUWorkspace.release_history = True")
    assert meter.arrays() == 0


def test_a_view_holds_the_whole_array_and_is_named(k, meter):
    k.run(DECLARE, "head = x[:1]; del x", "head")
    assert meter.arrays() == 1
    assert k.value("(row('x').nbytes, row('x').holders, 'x' in ws, _ is head)") == (BIG, ("head",), False, True)
    assert "name gone, held by head" in k.run("%gpu ls")
    k.run("del head")
    assert meter.arrays() == 0


def test_free_unbinds_and_names_the_holder_that_is_left(k, meter):
    said = k.run(DECLARE, "results = {'best': x}", "%gpu free x")
    assert 'del results["best"]' in said and not k.value("'x' in globals()")
    assert k.value("int(results['best'][-1])") == 1 and meter.arrays() == 1
    k.run("results.pop('best');")
    assert meter.arrays() == 0


def test_a_kept_array_outlives_its_name(k, meter):
    kept = DECLARE.replace("%gpu", "%gpu --keep")
    k.run(kept, "x[0] = 5")
    where = k.value("address(x)")
    for drop in ("del x", "x = None", "%xdel x"):
        assert "reused" in k.run(drop, kept)
        assert k.value("(address(x), int(x[0]))") == (where, 5)
    assert "reused" in k.run("%reset -f", kept)
    k.run("%gpu unkeep x")
    assert meter.arrays() == 1
    k.run("%gpu keep x", "del x")
    assert "dropped x" in k.run("%gpu unkeep x")
    assert meter.arrays() == 0


def test_keep_copies_an_ordinary_array_in_and_leaves_its_views_behind(k):
    k.run("a = xp.arange(4); view = a[:2]", "%gpu keep a", "a += 1")
    assert k.value("(a is ws['a'], row('a').kept, a.tolist(), view.tolist())") == (True, True, [1, 2, 3, 4], [0, 1])
    assert "kept and has no declaration" in k.refusal("%gpu a = xp.zeros(4)")


@pytest.mark.parametrize("shown", [False, True])
def test_memory_goes_back_during_a_long_cell(k, meter, tmp_path, shown):
    k.run(DECLARE, "x" if shown else "pass")
    request = k.start("del x\nwhile not os.path.exists('done'): time.sleep(0.01)")
    try:
        eventually(lambda: meter.arrays() == 0)
    finally:
        (tmp_path / "done").touch()
    assert k.finish(request).error is None


def test_a_declaration_that_needs_the_room_gets_it_at_once(k):
    k.run(f"ws.capacity = {BIG}; ws.reclaim = False", DECLARE, "x")
    assert k.run(f"del x\n{DECLARE.replace('x =', 'y =')}").endswith("created")


@pytest.mark.parametrize(
    "cell",
    [
        "%gpu x = xp.ones(4 << 20)",
        "%gpu x = xp.ones(3)\n%gpu x = xp.ones(3)\n%gpu y = x[:2] * 2\n%gpu y = x[:2] * 2",
        "%%gpu build x\ndef f(): return x\nx = xp.ones(3)",
        "%gpu x = xp.ones(3)\n%gpu x = x + 1\n%gpu ls\n%gpu why x\n%gpu why\n%gpu park x",
        "x = ws.declare('x', lambda: xp.ones(3), key=1); y = ws.declare('y', lambda: x * 2, key=x)",
        "x = xp.ones(3)\n%gpu keep x\n%gpu unkeep x",
    ],
)
def test_gpuws_leaves_no_cycle_that_would_delay_a_drop(k, cell):
    k.run("import weakref; gc.disable()")
    try:
        assert k.run(cell, "alive = weakref.ref(x); del x; print(alive())") == "None"
    finally:
        k.run("gc.enable()")


COUNT_WORK = """
counting = internals.counting_searches(); work = counting.__enter__()
def note(phase, info): work.append('collection') if phase == 'start' and info['generation'] == 2 else None
gc.callbacks.append(note); gc.disable()
"""


@pytest.mark.parametrize("hold", ["held = x[:1]", "held = native_reference(x)"])
def test_a_lingering_array_is_not_searched_for_on_every_cell(k, hold):
    k.run(NATIVE_REFERENCE, "%gpu x = xp.ones(3)", hold, "n = 1; a = xp.ones(2)", "del x", COUNT_WORK)
    try:
        k.run("pass", "n = 2", "a = a + 1", "a", "new = [1]", "del n")
        assert k.value("work") == []
    finally:
        k.run("counting.__exit__(None, None, None); gc.callbacks.remove(note); gc.enable()")
    k.run("del held")
    assert k.value("settled().arrays") == ()


@pytest.mark.parametrize("cells", [["x", "del x"], ["del x", "peek()"], ["del x", "fail()"]], ids=" / ".join)
def test_a_holder_that_lets_go_unnamed_leaves_nothing_to_hidden_references(k, meter, cells):
    k.run(DECLARE, "box = [[x]]\ndef peek(): return box[0][0]\ndef forget(): box[0].clear()")
    k.run("def fail():\n    part = peek()[:2]\n    1 / 0")
    for cell in cells:
        k.attempt(cell)
    assert meter.arrays() == 1
    k.run("forget()")
    assert meter.arrays() == 0


def test_a_destructor_in_a_cycle_can_still_read_its_array(k):
    k.run(
        "seen = []\nclass Reader:\n    def __del__(self):\n        ws.snapshot(); time.sleep(0.1)\n"
        "        seen.append(int(self.a[-1]))",
        "r = Reader(); r.me = r; r.a = ws.declare('a', lambda: xp.ones(4 << 20, 'u1'))",
        "del r; gc.collect();",
    )
    assert k.value("seen") == [1]


def test_a_function_made_in_a_build_cell_can_be_called_later(sh):
    body = (
        "%%gpu build x\noffset, temporary = 1, xp.ones(9)\nlater.append(lambda: scale * 2 + offset)\nx = temporary * 2"
    )
    sh.run("scale, later = 10, []", body)
    assert sh.value("later[0]()") == 21
    sh.run("scale = 20")
    assert sh.value("(later[0](), 'temporary' in later[0].__globals__, 'offset' in globals())") == (41, False, False)


@pytest.mark.gpu
def test_an_empty_array_has_a_null_pointer(sh):
    sh.run("%gpu e = xp.zeros(0)")
    assert sh.value("(e.data.ptr, e.__cuda_array_interface__['data'][0], (e + 1).shape)") == (0, 0, (0,))


def test_an_empty_array_ends_with_its_last_view(sh):
    sh.run("%gpu e = xp.zeros(0)", "view = e[:]")
    assert sh.run("%gpu e = xp.zeros(0)").endswith("reused")
    sh.run("del e")
    assert sh.value("row('e').holders") == ("view",)
    sh.run("del view")
    assert sh.value("settled().arrays") == ()
