"""`%gpu why`: each holder as a path that can be typed, and a line that really lets go."""

import pytest
from harness import BACKEND, BIG, NATIVE_REFERENCE, require

CLASSES = """
import collections, dataclasses, functools, types
class Model: pass
class Slotted: __slots__ = ("w",)
@dataclasses.dataclass(frozen=True)
class Frozen: w: object
def closure(a): return lambda: a
def generator(a): yield a
"""
HOLDERS = "[(h.path, h.what, h.release) for h in ws.why('x').holders]"


@pytest.mark.parametrize(
    ("hold", "path", "what", "release"),
    [
        ("y = x", "y", "the array", "del y"),
        ("head = x[:1]", "head", "a view", "del head"),
        ("results = {'best': x}", 'results["best"]', "the array", 'del results["best"]'),
        ("d = {(1, 'a'): (0, x[1:])}", "d[(1, 'a')][1]", "a view", "del d[(1, 'a')]"),
        ("model = Model(); model.cache = [x]", "model.cache[0]", "the array", "model.cache[0] = None"),
        ("model = Model(); vars(model)['w'] = x", "model.w", "the array", "del model.w"),
        ("s = Slotted(); s.w = x", "s.w", "the array", "del s.w"),
        ("f = Frozen(x)", "f.w", "the array", "del f"),
        ("Model.w = x", "Model.w", "the array", "del Model.w"),
        ("q = collections.deque([1, x])", "q[1]", "the array", "q[1] = None"),
        ("o = collections.OrderedDict(k=x)", 'o["k"]', "the array", 'del o["k"]'),
        ("n = types.SimpleNamespace(w=x)", "n.w", "the array", "del n.w"),
        ("p = functools.partial(print, x)", "p.args[0]", "the array", "del p"),
        ("f = closure(x)", "f.__closure__[0].cell_contents", "the array in a closure", "del f"),
        ("def f(a=x): pass", "f.__defaults__[0]", "the array", "del f"),
        ("m = collections.UserList(); m._inner = [x]", "m._inner[0]", "the array", "del m"),
        ("model = Model(); model._own = x", "model._own", "the array", "del model._own"),
        (
            "f = functools.cache(closure(x))",
            "f.__wrapped__.__closure__[0].cell_contents",
            "the array in a closure",
            "del f",
        ),
        ("g = generator(x)", "g", "the array inside this generator", "del g"),
        ("d = {Model(): x}", "d", "the array inside this dict", "del d"),
        ("o = np.empty(1, object); o[0] = x", "o", "the array inside this ndarray", "del o"),
        ("c = x.__dlpack__()", "c", "a DLPack capsule", "del c"),
        ("import json as j; j.held = x", "j.held", "the array in a module's global", "del j.held"),
        (
            "__import__('html').held = [x]",
            "html.held[0]",
            "the array in a module's global",
            "import html; html.held[0] = None",
        ),
    ],
)
def test_a_holder_is_found_and_its_line_lets_go(k, hold, path, what, release):
    k.run(CLASSES, "%gpu x = xp.arange(9)", hold, "x", "del x")
    assert k.value(HOLDERS) == [(path, what, release)]
    assert [path, what, release] == [part.strip() for part in k.run("%gpu why x").split("\n")[1].split("  ") if part]
    k.run(release)
    assert k.value("settled().arrays") == ()
    assert k.run("%gpu why x") == "Nothing holds x: its memory has been given back."


def test_every_holder_is_listed_for_a_live_a_kept_and_a_replaced_array(k):
    k.run("%gpu x = xp.arange(9)", "pair = [x, x]; deep = {'a': {'b': x[2:]}}", "%gpu --keep x = xp.arange(8)")
    assert sorted(path for path, _, _ in k.value(HOLDERS)) == [
        'deep["a"]["b"]',
        "pair[0]",
        "pair[1]",
        "the workspace",
        "x",
    ]
    assert "x (72 B, replaced) is held by" in k.run("%gpu why x")
    k.run(*(release for _, _, release in k.value(HOLDERS)))
    assert k.value("settled().arrays") == ()


def test_an_ordinary_variable_is_explained_with_its_hidden_holders(k):
    k.run("x = xp.ones(9); head = x[:1]", "x")
    paths = [path for path, _, _ in k.value(HOLDERS)]
    assert paths[:2] == ["x", "head"] and paths[2].startswith("Out[")
    k.run("import weakref; alive = weakref.ref(x)", *(release for _, _, release in k.value(HOLDERS)))
    assert k.value("alive()") is None


def test_a_holder_that_cannot_be_found_is_admitted(k):
    k.run(NATIVE_REFERENCE, "%gpu x = xp.arange(9)", "held = native_reference(x); del x")
    assert "cannot find what holds it" in k.run("%gpu why x") and "%gpu why x" in k.run("%gpu ls")


def test_why_runs_no_user_code_and_imports_no_framework(k):
    k.run(
        """
        ran = []
        def note(*arguments): ran.append(1); return 0
        class Meta(type): __hash__ = __eq__ = __getattr__ = note
        class Nosy(dict, metaclass=Meta):
            __repr__ = __getattribute__ = __getitem__ = __iter__ = __len__ = __eq__ = __hash__ = items = values = note
            __class__ = __dict__ = shape = property(note)
        class NosyArray(xp.ndarray): base = data = nbytes = shape = __array_interface__ = property(note)
        """,
        "%gpu x = xp.arange(9)",
        "box = [Nosy(k=x), x.view(type=NosyArray)]; del x; ran.clear()",
        "%gpu why x\n%gpu why\n%gpu ls",
    )
    assert k.value(f"(sorted(h[0] for h in {HOLDERS}), ran)") == (['box[0]["k"]', "box[1]"], [])
    assert k.value("[name for name in ('torch', 'jax', 'numba') if name in sys.modules]") == []


def test_why_works_in_a_script(lab):
    code = """
import gpuws
ws = gpuws.workspace(); box = {'w': ws.declare('w', lambda: gpuws.xp.asarray([1, 2]))[1:]}; print(ws.why('w'))
"""
    assert lab.script(code) == 'w (16 B) is held by:\n  box["w"]  a view  del box["w"]'


@pytest.mark.counts_memory
def test_the_parts_of_the_card_add_up_to_the_drivers_figure(lab):
    require("torch")
    leave = f"import gpuws; gpuws.workspace().declare('w', lambda: gpuws.xp.ones({BIG}, 'u1'), keep=True)"
    lab.script(leave, GPUWS_WORKSPACE="mine")
    lab.script(leave, GPUWS_WORKSPACE="other")
    k = lab.kernel(GPUWS_WORKSPACE="mine")
    k.run(f"import torch; n = {BIG}; where = {'cuda' if BACKEND == 'cuda' else 'cpu'!r}")
    k.run("%gpu x = xp.ones(n, 'u1')", "a = xp.ones(n, 'u1'); head = a[:1]; of_x = x[:1]")
    k.run("model = [torch.ones(n // 4, device=where) for _ in range(2)]; t = model[0][1:]")
    k.run("xp.ones(n, 'u1'); torch.ones(n // 4, device=where); (card,) = ws.why().devices")
    parts, used = k.value("({p.label: p.nbytes for p in card.parts}, card.total_bytes - card.free_bytes)")
    assert sum(parts.values()) == used
    library = "CuPy" if BACKEND == "cuda" else "NumPy"
    for label in ("workspace", "waiting arrays", "waiting in other workspaces", f"a, head ({library} array)"):
        assert parts[label] == BIG, parts
    assert parts["model, t (PyTorch tensor)"] == parts["model (PyTorch tensor)"] == BIG
    if BACKEND == "cuda":
        assert parts["CuPy's cache"] >= BIG and parts["PyTorch's cache"] >= BIG
        assert used == k.value("(lambda free, total: total - free)(*xp.cuda.runtime.memGetInfo())")
    assert "in use in all" in k.run("%gpu why")


@pytest.mark.parametrize(
    ("heap", "hold", "path"),
    [
        ("[[n] for n in range(30_000)]", "heap[12_345][0] = x", "heap[12345][0]"),
        ("[[[n] for n in range(20)] for _ in range(900)]", "heap[-1][7].append([x])", "heap[899][7][1][0]"),
        ("{n: {'id': n, 'w': None} for n in range(30_000)}", "heap[4097]['w'] = x", 'heap[4097]["w"]'),
        ("tuple(Model() for _ in range(30_000))", "heap[-1].w = x[1:]", "heap[29999].w"),
        ("collections.deque([0.5, 'text'] * 15_000)", "heap[0] = x", "heap[0]"),
        ("{Frozen(n): n for n in range(30_000)}", "heap[closure(x)] = 0", "heap"),
    ],
)
def test_one_holder_among_thousands_of_like_records_is_found(k, heap, hold, path):
    k.run(CLASSES, "%gpu x = xp.arange(9)", f"heap = {heap}\n{hold}", "del x")
    assert [holder[0] for holder in k.value(HOLDERS)] == [path] and k.value("gc.isenabled()")


def test_a_snapshot_lists_a_declared_name_once_it_holds_an_ordinary_array(k):
    names = "[variable.name for variable in ws.snapshot().variables]"
    k.run("%gpu --keep x = xp.ones(1 << 20)")
    assert k.value(names) == []
    k.run("x = x + 1")
    assert k.value(names) == ["x"]


@pytest.mark.parametrize("heap", ["[[n] for n in range(150_000)]", "[[[n] for n in range(300)] for _ in range(600)]"])
def test_a_near_holder_is_given_without_searching_a_vast_variable_unless_asked(k, heap):
    k.run(CLASSES, "%gpu x = xp.arange(9)", f"heap = {heap}; heap[-1].append([[x]]); m = Model(); m.a = {{'b': [x]}}")
    text = k.run("del x", "%gpu why x")
    assert 'm.a["b"][0]' in text and "heap" not in text and "%gpu why --deep x" in text
    text = k.run("%gpu why --deep x")
    assert 'm.a["b"][0]' in text and "heap[" in text and "--deep" not in text


def test_what_many_records_share_is_searched_once(k):
    k.run("%gpu x = xp.arange(9)", "words = list(range(10_000)); rows = [[words] for _ in range(3000)] + [[x]]")
    k.run("del x, words; import tracemalloc; tracemalloc.start()")
    assert "rows[3000][0]" in k.run("%gpu why --deep x")
    assert k.value("tracemalloc.get_traced_memory()[1]") < 100e6  # Listing the words for each row takes 300 MB.
    k.run("tracemalloc.stop()")
