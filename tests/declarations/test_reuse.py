"""When a declaration reuses its array, and when it builds it again."""

import os

import numpy as np
import pytest


def status(line):
    return line.splitlines()[-1].split("  ")[-1]


def test_a_rerun_gives_the_same_array_without_evaluating(sh):
    sh.run("def make():\n    print('evaluated')\n    return xp.arange(6, dtype='f4').reshape(2, 3)")
    assert sh.run("%gpu x = make()") == "evaluated\nx  (2, 3) float32  24 B  created"
    sh.run("first = x")
    assert sh.run("%gpu x = make()") == "x  (2, 3) float32  24 B  reused"
    assert sh.value("(x is first, type(x) is xp.ndarray, x.tolist())") == (True, True, [[0, 1, 2], [3, 4, 5]])


def test_spacing_quotes_and_comments_make_no_difference(sh):
    sh.run("%gpu x = xp.ones((2,3),'f4')")
    assert status(sh.run('y = 1\n%gpu   x=xp.ones( (2, 3), "f4" )  # it\'s {y} $y')) == "reused"
    assert status(sh.run("%gpu x = xp.ones(\n    (2, 3),  # rows (and columns\n    'f4',\n)")) == "reused"
    assert status(sh.run("%gpu x = xp.ones((2, 3), \\\n 'f4')")) == "reused"


def test_a_semicolon_hides_the_status(sh):
    assert sh.run("%gpu x = xp.ones(3);") == sh.run("%gpu x = xp.ones(3) ;  # quiet") == ""
    assert sh.run("%%gpu build y;\ny = xp.ones(1)") == ""
    assert sh.value("list(ws)") == ["x", "y"]


def test_a_changed_expression_or_fresh_rebuilds(sh):
    sh.run("%gpu x = xp.ones(3)", "x += 1")
    assert status(sh.run("%gpu --fresh x = xp.ones(3)")) == "rebuilt (--fresh)"
    assert sh.value("x.tolist()") == [1, 1, 1]
    assert status(sh.run("%gpu x = xp.ones(4)")) == "rebuilt (expression changed)"


RECORDS = """
import argparse, collections, dataclasses, enum, functools, pathlib, types
@dataclasses.dataclass
class Config:
    n: int
    other: int = 0
class Plain:
    def __init__(self, n): self.n, self.other = n, 0
class Slotted:
    __slots__ = ("n",)
    def __init__(self, n): self.n = n
Pair = collections.namedtuple("Pair", "n other")
Mode = enum.Enum("Mode", "A B")
def anything(*values): return xp.ones(2)
"""


THROUGH_A_HELPER = """
n = 3
class Model:
    def build(self): return xp.ones(n)
def use(model): return model.build()
def f(): model = Model(); return use(model)
"""
DISPATCHED = "n = 3\n@functools.singledispatch\ndef f(v): return 0\n@f.register(int)\ndef of_int(v): return n"


@pytest.mark.parametrize(
    ("setup", "expression", "unrelated", "change", "label"),
    [
        ("n = 3", "xp.ones(n)", "n = int('3')", "n = 4", "n"),
        ("n = 1", "anything(n)", "", "n = 1.0", "n"),
        ("n = np.float32(1)", "anything(n)", "n = np.float32(1)", "n = np.float32(2)", "n"),
        ("t = 'f4'", "xp.ones(2, t)", "", "t = 'f8'", "t"),
        ("t = np.float32", "xp.ones(2, t)", "", "t = np.float64", "t"),
        ("t = np.dtype('f4')", "xp.ones(2, t)", "t = np.dtype('float32')", "t = np.dtype('i4')", "t"),
        ("p = pathlib.Path('a')", "anything(p)", "p = pathlib.Path('a')", "p = pathlib.Path('b')", "p"),
        ("m = Mode.A", "anything(m)", "", "m = Mode.B", "m"),
        ("s = [1, (2, {3}), {'k': 4}]", "anything(s)", "s = list(s)", "s[2]['k'] = 5", "s"),
        ("s = [1, 2]", "xp.ones(len(s))", "s[0] = 9", "s.append(3)", "s"),
        ("s = []; s.append(s)", "anything(s)", "", "s.append(1)", "s"),
        ("cfg = Plain(3)", "xp.ones(cfg.n)", "cfg = Plain(3); cfg.other = 1", "cfg.n = 4", "cfg.n"),
        ("cfg = Slotted(3)", "xp.ones(cfg.n)", "cfg = Slotted(3)", "cfg.n = 4", "cfg.n"),
        ("cfg = Pair(3, 0)", "xp.ones(cfg.n)", "cfg = Pair(3, 1)", "cfg = Pair(4, 1)", "cfg.n"),
        ("cfg = {'n': 3}", "xp.ones(cfg['n'])", "cfg['other'] = object()", "cfg['n'] = 4", "cfg['n']"),
        ("cfg = {}", "xp.ones(cfg.get('n', 3))", "cfg['other'] = 1", "cfg['n'] = 4", "cfg['n']"),
        ("cfg = Config(3)", "anything(cfg)", "cfg = Config(3)", "cfg.other = 1", "cfg"),
        ("cfg = argparse.Namespace(n=3)", "anything(cfg)", "cfg = argparse.Namespace(n=3)", "cfg.n = 1", "cfg"),
        ("class C: n = 3", "xp.ones(C.n)", "class C: n = 3", "C.n = 4", "C.n"),
        ("n = 3", "xp.asarray([i * n for i in range(2)])", "i = 5", "n = 4", "n"),
        ("n = 3\ndef f(): return xp.ones(n)", "f()", "def f(): return xp.ones(n)", "n = 4", "n"),
        ("n = 3\ndef g(): return n\ndef f(): return xp.ones(g())", "f()", "", "n = 4", "n"),
        ("c = Plain(3)\nf = lambda: xp.ones(c.n)", "f()", "c.other = 1", "c.n = 4", "c.n"),
        ("n = 3\nclass S:\n def f(self): return xp.ones(n)\n def g(self): return m", "S().f()", "m = 1", "n = 4", "n"),
        ("n = 3\n@functools.cache\ndef f(): return n", "xp.ones(f())", "", "n = 4", "n"),
        ("def of(n): return lambda: xp.ones(n)\nf = of(3)", "f()", "f = of(3)", "f = of(4)", "f"),
        ("f = functools.partial(xp.ones, 3)", "f()", "", "f = functools.partial(xp.ones, 4)", "f"),
        ("os.environ['N'] = '3'", "xp.ones(int(os.environ['N']))", "", "os.environ['N'] = '4'", "os.environ['N']"),
        ("os.environ['N'] = '3'", "xp.ones(int(os.getenv('N')))", "", "os.environ['N'] = '4'", "os.environ['N']"),
        (THROUGH_A_HELPER, "f()", "", "n = 4", "n"),
        ("n = 3\nclass G(Pair):\n def f(self): return [n]\ng = G(1, 2)", "g.f()", "", "n = 4", "n"),
        ("class L(list): pass\ns = L(); s.n = 3", "anything(s)", "", "s.n = 4", "s"),
        (DISPATCHED, "f(1)", "", "n = 4", "n"),
        (
            "f = functools.cache(functools.partial(max, 3))",
            "f(1)",
            "",
            "f = functools.cache(functools.partial(max, 4))",
            "f",
        ),
        ("def size(a): return a.sum()\na = xp.ones(3)", "size(a)", "", "a[0] = 9", "a"),
        ("a = xp.arange(9)", "a * 2", "a = a.copy()", "a[4] = 0", "a"),
        ("a = xp.arange(9)", "a * 2", "", "a[:2] = a[1::-1].copy()", "a"),
        ("a = np.arange(9)", "a * 2", "", "a[8] = 0", "a"),
        ("a = xp.zeros(4, 'i4')", "a + 1", "", "a = a.view('f4')", "a"),
        ("a = [xp.ones(2), xp.ones(2)]", "xp.stack(a)", "", "a[1][1] = 0", "a"),
        ("a = xp.arange(20)", "a[:9] * 2", "a[9] = 0", "a[8] = 0", "a[:9]"),
        ("a = xp.arange(20); n = 9", "a[1 : n + 1] * 2", "a[10] = a[0] = 5", "a[9] = 0", "a[1:n + 1]"),
        ("a = xp.ones((4, 4))", "a[:, 1] + 0", "a[:, 0] = 0", "a[3, 1] = 0", "a[:, 1]"),
        ("a = xp.ones(9)\ndef f(): return a[:3] * 2", "f()", "a[3] = 0", "a[2] = 0", "a[:3]"),
        ("a = xp.ones(9); i = 0", "xp.stack([a[i] for i in range(5)])", "", "a[4] = 0", "a"),
        ("w = xp.ones(9)", "xp.zeros_like(w)", "w += 1", "w = w.astype('f4')", "w"),
        ("w = xp.ones(9)", "xp.zeros(w.shape)", "w = xp.zeros(9, 'f4')", "w = w[1:]", "w.shape"),
        ("w = xp.ones(9)", "xp.zeros(len(w))", "w += 1", "w = w[1:]", "w"),
    ],
)
def test_only_what_is_read_rebuilds(sh, setup, expression, unrelated, change, label):
    declaration = f"%gpu x = {expression}"
    assert status(sh.run(RECORDS, setup, declaration)) == "created"
    assert status(sh.run(unrelated or "pass", declaration)) == "reused"
    assert status(sh.run(change, declaration)) == f"rebuilt ({label} changed)"
    assert status(sh.run(declaration)) == "reused"


def test_inputs_are_recorded_after_evaluation(sh):
    sh.run("calls = []\ndef make():\n    calls.append(1)\n    return xp.ones(2)", "%gpu x = make()")
    assert status(sh.run("%gpu x = make()")) == "reused"
    assert sh.value("calls") == [1]


def test_checking_runs_no_property(sh):
    sh.run("class C:\n    @property\n    def n(self):\n        print('ran')\n        return 3\nc = C()")
    sh.run("%gpu x = xp.ones(c.n)")
    assert sh.run("%gpu x = xp.ones(c.n)") == "x  (3,) float64  24 B  reused"


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        ("", "np.load('scan.npy')"),
        ("def load(name): return np.load(name + '.npy')", "load('sc' + 'an')"),
        ("name = 'ypn.nacs'", "list(open(name[::-1].lower(), 'rb').read())"),
        ("import pathlib; p = pathlib.Path('scan.npy')", "np.load(p, mmap_mode='r')"),
        ("import concurrent.futures as c", "c.ThreadPoolExecutor().submit(np.load, ''.join('scan.npy')).result()"),
        # Named, and opened by no Python call, as with a library written in C.
        ("", "[os.path.getsize('scan.npy')]"),
        ("stem = 'scan'", "[os.path.getsize(f'./{stem}.npy')]"),
        ("here = '.'", "[os.path.getsize(os.path.join(here, 'scan' + '.npy'))]"),
    ],
)
def test_a_changed_file_rebuilds(sh, tmp_path, setup, expression):
    np.save(tmp_path / "scan.npy", np.arange(3))
    sh.run(setup or "pass", f"%gpu x = {expression}")
    assert status(sh.run(f"%gpu x = {expression}")) == "reused"
    os.utime(tmp_path / "scan.npy", ns=(1, 1))
    assert status(sh.run(f"%gpu x = {expression}")) == "rebuilt (scan.npy changed)"
    np.save(tmp_path / "scan.npy", np.arange(4))
    os.utime(tmp_path / "scan.npy", ns=(1, 1))
    assert status(sh.run(f"%gpu x = {expression}")) == "rebuilt (scan.npy changed)"
    (tmp_path / "scan.npy").unlink()
    assert sh.attempt(f"%gpu x = {expression}").error == "FileNotFoundError" and sh.value("'x' in ws")


def test_a_new_file_in_a_listed_directory_rebuilds(sh, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    declaration = "%gpu x = np.stack([np.load(f) for f in sorted(glob.glob('*.npy'))])"
    sh.run("import glob", declaration)
    (tmp_path / "notes.ipynb").touch()
    assert status(sh.run(declaration)) == "reused"
    np.save(tmp_path / "b.npy", np.arange(3))
    assert sh.run(declaration).startswith("x  (2, 3)")


def test_a_new_subdirectory_or_an_awaited_file_rebuilds_and_a_log_does_not(sh, tmp_path):
    (tmp_path / "runs/1").mkdir(parents=True)
    np.save(tmp_path / "runs/1/x.npy", 1)
    sh.run("import glob\ndef log(v):\n    with open('run.log', 'a') as file: file.write('.')\n    return v")
    cell = """
    %gpu runs = log([np.load(f) for f in glob.glob('runs/*/x.npy')])
    %gpu cached = log(np.load('cache.npy') if os.path.exists('cache.npy') else 0)
    """
    assert sh.run(cell, cell).count("  reused") == 2
    (tmp_path / "runs/2").mkdir()
    np.save(tmp_path / "runs/2/x.npy", 2)
    np.save(tmp_path / "cache.npy", 3)
    statuses = [status(line) for line in sh.run(cell).splitlines()]
    assert statuses == ["rebuilt (the list of files in runs/ changed)", "rebuilt (cache.npy changed)"]


def test_a_data_set_of_many_files_is_watched_by_directory(k, tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(20_000):
        (tmp_path / "images" / f"picture-with-quite-a-long-name-{number}.raw").write_bytes(b"1")
    declaration = "%gpu --keep x = np.array([p.read_bytes()[0] for p in pathlib.Path('images').iterdir()])"
    assert k.run("import pathlib", declaration) == "x  (20000,) int64  156.2 KiB  created"
    assert "holding 1 entry" in k.run("%gpu doctor") and status(k.run(declaration)) == "reused"
    (tmp_path / "images" / "picture-with-quite-a-long-name-77.raw").write_bytes(b"22")
    assert status(k.run(declaration)) == "rebuilt (a file in images/ changed)"


def test_imports_do_not_count_as_files(sh, tmp_path):
    (tmp_path / "lazily.py").write_text("N = 3\n")
    sh.run("sys.path.insert(0, os.getcwd())\ndef make():\n    import lazily\n    return xp.ones(lazily.N)")
    sh.run("%gpu x = make()")
    os.utime(tmp_path / "lazily.py", ns=(1, 1))
    assert status(sh.run("%gpu x = make()")) == "reused"


def test_a_read_only_memmap_counts_as_its_file(sh, tmp_path):
    path = tmp_path / "m.npy"
    np.save(path, np.arange(100))
    sh.run("m = np.load('m.npy', mmap_mode='r')", "%gpu x = m[10:]")
    times = path.stat()
    np.load(path, mmap_mode="r+")[50] = 0
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert status(sh.run("m = np.load('m.npy', mmap_mode='r')", "%gpu x = m[10:]")) == "reused"  # It was not read.
    os.utime(path, ns=(1, 1))
    assert status(sh.run("%gpu x = m[10:]")) == "rebuilt (m[10:] changed)"


def test_what_cannot_be_compared_rebuilds_unless_there_is_work(sh):
    sh.run("class Frame:\n    def __reduce__(self): raise TypeError\n    def values(self): return xp.ones(2)")
    sh.run("df = Frame()", "%gpu --keep x = df.values()")
    assert status(sh.run("%gpu x = df.values()")) == "rebuilt (df cannot be compared)"
    assert (
        status(sh.run("x += 1", "%gpu x = df.values()")) == "reused (modified since it was declared) (df not checked)"
    )
    assert "not rebuilt (df changed)" in sh.run("df.rows = 3") + sh.refusal("%gpu x = df.values()")
    sh.run("numbers = (i for i in range(9))", *["%gpu y = next(numbers)"] * 2)
    assert sh.value("int(y)") == 1
    assert status(sh.run(*["%gpu z = eval('1')"] * 2)) == "rebuilt (what eval() reads cannot be compared)"


def test_inputs_are_not_kept_alive(sh):
    sh.run("import weakref\nclass Model: pass\nm = Model(); a = xp.ones(3); refs = weakref.ref(m), weakref.ref(a)")
    sh.run("%gpu x = a + (m is None)", "%gpu x = a + (m is None)", "del m, a")
    assert sh.value("[ref() for ref in refs]") == [None, None]


def test_edited_code_gives_the_new_value(sh):
    sh.run("def make(): return xp.ones(3)", "%gpu --keep x = make()")
    sh.run("n = 5\ndef make(): return xp.ones(n)")
    assert sh.run("%gpu x = make()") == "x  (5,) float64  40 B  rebuilt (make changed)"
    assert status(sh.run("%gpu x = make()")) == "reused"


TERSE = """
def make(n=2):
    class Sizes:
        wide = 3
    try: a, b = n, Sizes.wide
    except KeyError: pass
    for _ in range(2): a += b; b = a
    return xp.ones((a, b), dtype="f4") if a else None
"""
WORDY = '''
# It has moved down.
def make(
    n=2,
):
    """Make some ones."""
    class Sizes:
        """How many."""
        wide = 3  # Columns.
    try:
        a, b = (
            n,
            Sizes.wide,
        )
    except KeyError:
        pass
    for _ in range(2):
        a += b
        b = a
    return (
        xp.ones((a, b), dtype='f4')
        if a
        else None
    )
'''


def test_comments_docstrings_and_layout_are_no_change_to_code(sh):
    assert status(sh.run(TERSE, "%gpu x = make()", WORDY, "%gpu x = make()")) == "reused"
    for old, new in [("wide = 3", "wide = 4"), ("a += b", "a -= -b"), ("dtype='f4'", "order='F'"), ("Key", "OS")]:
        sh.run(WORDY, "%gpu x = make()")
        assert status(sh.run(WORDY.replace(old, new), "%gpu x = make()")) == "rebuilt (make changed)"
    assert status(sh.run(*(f"%%gpu build y\n{code}\ny = make()" for code in (TERSE, WORDY)))) == "reused"


def test_a_reloaded_module_rebuilds_even_if_only_a_helper_changed(sh, tmp_path):
    source = "import numpy\ndef size(): return {}\ndef make(): return numpy.ones(size())\n"
    (tmp_path / "edited.py").write_text(source.format(3))
    sh.run("sys.path.insert(0, os.getcwd()); import edited, importlib", "%gpu x = edited.make()")
    assert status(sh.run("importlib.reload(edited);", "%gpu x = edited.make()")) == "reused"
    build = "%%gpu build y\nfrom edited import make\ny = make()"
    assert status(sh.run(build, build)) == "reused"
    (tmp_path / "edited.py").write_text(source.format(40))
    assert status(sh.run("importlib.reload(edited);", build)) == "rebuilt (edited changed)"
    assert sh.run("%gpu x = edited.make()") == "x  (40,) float64  320 B  rebuilt (edited.make changed)"


def test_an_input_that_is_no_longer_defined_is_ignored(sh):
    sh.run("a = xp.arange(9); n = 3", "%gpu x = a[:n] * 2")
    assert status(sh.run("del n", "%gpu x = a[:n] * 2")) == "reused"
    assert status(sh.run("del a", "%gpu x = a[:n] * 2")) == "reused"
    assert status(sh.run("a = xp.ones(9); n = 3", "%gpu x = a[:n] * 2")) == "rebuilt (a[:n] changed)"


def test_writes_survive_and_are_reported(sh):
    sh.run("%gpu x = xp.zeros(3)", "x[1] = 5")
    assert status(sh.run("%gpu x = xp.zeros(3)")) == "reused (modified since it was declared)"
    assert sh.value("x.tolist()") == [0, 5, 0]


def test_adding_keep_reuses_and_marks(sh):
    sh.run("%gpu x = xp.zeros(3)")
    assert status(sh.run("%gpu --keep --device 0 x = xp.zeros(3)")) == "reused"
    sh.run("%gpu x = xp.zeros(4)")
    assert sh.value("row('x').kept")


def test_a_kept_array_that_was_modified_is_never_rebuilt_without_fresh(sh):
    sh.run("n = 3", "%gpu --keep x = xp.zeros(n)", "n = 4")
    assert status(sh.run("%gpu --keep x = xp.zeros(n)")) == "rebuilt (n changed)"
    sh.run("x += 1; n = 5")
    assert "so it was not rebuilt (n changed)" in sh.refusal("%gpu --keep x = xp.zeros(n)")
    assert "expression changed" in sh.refusal("%gpu x = xp.ones(1)")
    assert "in a loop" in sh.refusal("n = 4\nfor _ in range(2):\n    %gpu x = xp.zeros(n)")
    assert sh.value("x.tolist()") == [1] * 4
    sh.run("%gpu --fresh x = xp.zeros(n)")
    assert sh.value("(x.tolist(), row('x').kept)") == ([0] * 4, True)


@pytest.mark.parametrize(
    ("cell", "evaluations"),
    [
        ("for _ in range(3):\n    %gpu x = make()", 3),
        ("i = 0\nwhile i < 3:\n    i += 1\n    if i:\n        %gpu x = make()", 3),
        ("for _ in range(3):\n    try: 1 / 0\n    except Exception:\n        %gpu x = make()", 3),
        ("%%time\nfor _ in range(3):\n    %gpu x = make()", 3),
        ("if True:\n    for _ in range(3): pass\n    %gpu x = make()", 0),
        ("if True:\n    try: 1 / 0\n    except Exception: pass\n    %gpu x = make()\n    y = 1\n    z = [y, y, y]", 0),
        ("%%capture\n%gpu x = make()", 0),
    ],
)
def test_a_declaration_in_a_loop_is_evaluated_every_time(sh, cell, evaluations):
    sh.run("calls = []\ndef make():\n    calls.append(1)\n    return xp.ones(2)", "%gpu x = make()", cell)
    assert sh.value("len(calls)") == 1 + evaluations


def test_a_declaration_that_reads_itself_is_evaluated_every_time(sh):
    sh.run("def step(u): return u + 1", "%gpu --keep u = xp.zeros(2)")
    for _ in range(2):
        assert status(sh.run("%gpu u = step(u)")) == "rebuilt (it reads itself)"
    sh.run("def advance(): return u * 2", "%gpu u = advance()", "%gpu u = advance()")
    assert sh.value("(u.tolist(), row('u').kept)") == ([8, 8], True)
    assert "has been modified" in sh.refusal("%gpu --keep u = xp.zeros(2)")


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        (
            "class Net:\n    def init(self): return xp.zeros(2)\n    def forward(self): return w\nnet = Net()",
            "net.init()",
        ),
        ("class Net:\n    def __call__(self): return w\ndef init(net): return xp.zeros(2)", "init(Net())"),
        ("def init(again=False): return w if again else xp.zeros(2)", "init()"),
    ],
)
def test_code_that_only_mentions_the_array_does_not_make_it_read_itself(sh, setup, expression):
    sh.run(setup, f"%gpu --keep w = {expression}", f"%gpu --fresh w = {expression}", "w += 7")
    assert status(sh.run(f"%gpu --keep w = {expression}")).startswith("reused (modified")
    assert sh.value("w.tolist()") == [7, 7]


def test_reading_itself_excuses_only_the_array_that_is_read(sh):
    sh.run("%gpu --keep a, b = xp.zeros((2, 2))", "state = {}\ndef init(state): return xp.zeros(2)")
    sh.run(*["%gpu a, b = a + 1, xp.zeros(2)"] * 2, "b += 1")
    assert "b is kept and has been modified" in sh.refusal("%gpu a, b = a + 1, xp.zeros(2)")
    sh.run("%gpu --keep c = init(state)", "c += 1; state['c'] = c")
    assert "state changed" in sh.refusal("%gpu --keep c = init(state)")


def test_a_method_or_a_dict_can_read_itself_and_a_kept_array_needs_no_variable(sh):
    sh.run("class Sim:\n    def step(self): return u + 1\nsim = Sim()", "%gpu --keep u = xp.zeros(1)")
    sh.run("%gpu p = {'a': xp.zeros(1)}")
    sh.run(*["%gpu u = sim.step()\n%gpu p = {key: a + 1 for key, a in p.items()}"] * 2)
    sh.run("%gpu u = u + 1", "del u", "%gpu u = u + 1")
    assert sh.value("(u.tolist(), p['a'].tolist())") == ([4], [2])


@pytest.mark.parametrize(
    "update", ["for key in p: p[key] = p[key] + 1", "p['a'] = p['a'] + 1", "p['new'] = xp.ones(1)"]
)
def test_items_assigned_in_a_kept_dict_are_not_lost(sh, update):
    declaration = "%gpu --keep p = {'a': xp.zeros(1), 'b': xp.zeros(1)}"
    assert "%gpu keep p" in sh.run(declaration, update)
    contents = sh.value("{key: a.tolist() for key, a in p.items()}")
    assert status(sh.run(declaration)) == "reused (modified since it was declared)"
    assert "has been modified" in sh.refusal("%gpu p = {'other': [1]}")
    sh.run("%gpu keep p", "del p")
    assert sh.value("{key: a.tolist() for key, a in ws['p'].items()}") == contents


def test_a_dropped_array_is_evaluated_again_even_if_a_view_is_left(sh):
    sh.run("%gpu x = xp.zeros(3)", "x += 1; head = x[:1]")
    assert status(sh.run("del x\n%gpu x = xp.zeros(3)")) == "created"
    assert sh.value("(x.tolist(), head.tolist())") == ([0, 0, 0], [1])


def test_an_array_bound_to_another_declared_name_is_not_shared(sh):
    cell = "%gpu --keep a = xp.zeros(2)\n%gpu --keep b = xp.ones(2)"
    sh.run(cell, "b = a")
    assert "rebuilt (its array is now b)" in sh.run(cell)
    assert sh.value("(a.tolist(), b.tolist())") == ([0, 0], [1, 1])
    sh.run("%gpu p = xp.zeros(2)\n%gpu q = xp.ones(2)", "p, q = q, p", "%gpu p = xp.zeros(2)\n%gpu q = xp.ones(2)")
    assert sh.value("(p.tolist(), q.tolist())") == ([0, 0], [1, 1])


def test_plain_rebinding_of_a_kept_array_is_explained_once(sh):
    sh.run("%gpu --keep u = xp.zeros(2)")
    said = sh.run("u = u + 1")
    assert "still holds the earlier" in said and "u[...] =" in said and "%gpu keep u" in said
    assert sh.run("u = u + 1") == ""
    assert sh.value("ws['u'].tolist()") == [0, 0]
    sh.run("%gpu keep u")
    assert status(sh.run("%gpu --keep u = xp.zeros(2)")) == "reused (modified since it was declared)"
    assert sh.value("(u.tolist(), u is ws['u'])") == ([2, 2], True)


def test_tuples_are_reused_and_rebuilt_together(sh):
    declaration = "%gpu q, r = xp.linalg.qr(xp.eye(3))"
    assert sh.run(declaration).count("created") == 2
    assert sh.run(declaration).count("reused") == 2
    assert sh.run("del r", declaration).count("rebuilt (r was dropped)") == 2
    sh.run("%gpu first, _ = xp.ones((2, 3))")
    assert status(sh.run("%gpu first, _ = xp.ones((2, 3))")) == "reused"
    assert sh.value("sorted(ws)") == ["first", "q", "r"]


def test_a_dict_is_one_entry(sh):
    declaration = "%gpu w = {'a': xp.ones(3), 0: np.zeros((2, 2), 'f4')}"
    assert sh.run(declaration) == "w  2 arrays  40 B  created"
    sh.run("before = w; w['a'] += 1")
    assert status(sh.run(declaration)) == "reused (modified since it was declared)"
    assert sh.value("(w is before, type(w) is dict, list(w), list(ws))") == (True, True, ["a", 0], ["w"])
    assert status(sh.run("del w['a']", declaration)) == "rebuilt (a member of w was dropped)"


BUILD = """%%gpu build --keep a b
print("evaluated")
scratch = xp.arange(n)
def twice(v): return v * 2 + scratch[0]
for i in range(2):
    a = twice(scratch)
a += i
n = n + 1
b = {"n": xp.array([n])}
"""


def test_a_build_cell_declares_its_names_and_drops_the_rest(sh):
    assert sh.run("n = 3; i = 0", BUILD).count("created") == 2
    assert sh.value("(a.tolist(), b['n'].tolist(), n, i)") == ([1, 3, 5], [4], 3, 0)
    assert sh.value("[name for name in ('scratch', 'twice') if name in globals()]") == []
    rerun = sh.run("i = 7; scratch = 1", BUILD.replace("a += i", "a+=i  # comment"))
    assert rerun.count("reused") == 2 and "evaluated" not in rerun
    assert sh.run("n = 4", BUILD).count("rebuilt (n changed)") == 2


def test_a_build_cell_reads_what_it_assigns_only_sometimes(sh):
    cell = "%%gpu build a\nif False:\n    n = 1\na = xp.ones(n)"
    assert status(sh.run("n = 2", cell, "n = 3", cell)) == "rebuilt (n changed)"
    assert status(sh.run("%%gpu build a\na = a + 1")) == "rebuilt (it reads itself)"


def test_xp_and_gpuws_are_in_scope_unless_the_user_has_bound_them(sh):
    sh.run("del xp, gpuws", "%gpu x = xp.array([(lambda: xp is gpuws.xp)()])")
    assert sh.value("(x.tolist(), 'xp' in globals())") == ([True], False)
    sh.run("xp = 5", "%gpu y = xp")
    assert sh.value("y.tolist()") == 5


def test_a_subcommand_can_be_a_name(sh):
    sh.run("%gpu free = [1]\n%gpu ls, keep = [2], [3]\n%gpu --keep build: int = 4")
    assert sh.value("list(ws)") == ["free", "ls", "keep", "build"]


def test_a_magic_inside_a_string_is_left_alone(sh):
    sh.run('text = """\n%gpu x = (\n1)\n"""\n%gpu y = xp.array([\n  len(text),\n])\nz = y + 1')
    assert sh.value("(text, z.tolist())") == ("\n%gpu x = (\n1)\n", [16])
