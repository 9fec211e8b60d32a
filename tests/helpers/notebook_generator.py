"""Small random notebooks, and a user's session with each: edits, runs of one cell, changed files and restarts.

Every array has three numbers, and every edit changes the result, so a stale value always shows.
"""

import importlib.util
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

LIBRARIES = [name for name in ("pandas", "scipy", "h5py", "zarr", "torch") if importlib.util.find_spec(name)]

IMPORTS = f"""
import {", ".join(["copy", "glob", "os", "random", "numpy as np", *LIBRARIES])}
{"import scipy.sparse" if "scipy" in LIBRARIES else ""}
class Model:
    def __init__(self, scale): self.scale, self.weights = scale, np.arange(3.0)
    def run(self): return self.weights * self.scale + self.scale
def read_hdf5(pattern):
    return sum(h5py.File(path)["a"][:] for path in sorted(glob.glob(pattern)))
def read_hdf5_part(n):
    with h5py.File(f"parts/{{n}}.h5") as file: return file["a"][:]
def read_and_count():
    count = np.load("count.npy"); np.save("count.npy", count + 1)
    return count
"""


@dataclass(frozen=True)
class Cell:
    template: str  # `K` stands for a number that an edit changes.
    writes: frozenset = frozenset()
    reads: frozenset = frozenset()  # Only what may come to differ from plain Python: entries, arrays and generators.
    declares: str | None = None
    keep: bool = False
    number: int = 1

    @property
    def plain(self):
        return self.template.replace("K", str(self.number))

    @property
    def with_gpuws(self):
        return f"%gpu {'--keep ' * self.keep}{self.plain}" if self.declares else self.plain


class Kind(NamedTuple):
    """Something that declarations read."""

    library: str | None
    made_by: str | None  # A cell.
    expressions: tuple[str, ...]
    edits: tuple[str, ...] = ()  # Cells that change it in place.
    replacements: tuple[str, ...] = ()  # Cells that put an equal copy in its place.
    generator: str | None = None
    held_as: str | None = None  # The name that `made_by` declares, if the workspace holds it as an object.
    written_by: tuple[str, ...] = ()  # What another program does to its files. The first of these makes them.


_WRITE_HDF5 = "os.makedirs('parts', exist_ok=True)\nwith h5py.File('parts/{}.h5', 'w') as f: f['a'] = np.full(3, K.5)"
_NEW_STORE = "zarr.create_array('store', shape=(3,), chunks=(2,), dtype='f8', overwrite=True)[:2] = K"
_MOVE_LINK = """
np.save('vK.npy', np.full(3, K.)); os.utime('vK.npy', (1, 1))
os.symlink('vK.npy', 'link'); os.replace('link', 'now.npy')
"""
KINDS = [
    Kind(None, "n = K", ("np.full(3, n)",), ("n += K",)),
    Kind(None, "cfg = dict(lr=K, unread=0)", ("cfg['lr']",), ("cfg['lr'] += K", "cfg['unread'] += K")),
    Kind(None, "w = np.full(3, K.)", ("w", "w[1]"), ("w[1] += K",), ("w = w.copy()",)),
    Kind(
        None,
        "layers = dict(a=np.full(3, K.))",
        ("sum({k: np.ones_like(a) for k, a in layers.items()}.values())", "layers['a']"),
        ("layers['a'] += K",),
    ),
    Kind(
        None,
        "model = Model(K)",
        ("model.run()",),
        ("model.scale += K", "model.weights[1] += K"),
        ("model = copy.deepcopy(model)",),
    ),
    Kind(
        "pandas",
        "df = pandas.DataFrame(dict(a=[1., 2., K.], text=list('abc')))",
        ("df.a.to_numpy()",),
        ("df.loc[0, 'a'] += K",),
        ("df = df.copy()",),
    ),
    Kind(None, "held = Model(K)", ("held.run()",), ("held.scale += K", "held.weights[1] += K"), held_as="held"),
    Kind(
        "torch",
        "net = torch.nn.PReLU(3, init=K / 7)",
        ("net(-torch.ones(1, 3).to(net.weight))[0].detach().numpy()",),
        ("net.weight.data[1] += K",),
        held_as="net",
    ),
    Kind("scipy", "csr = scipy.sparse.csr_array(np.eye(3) * K)", ("csr @ np.ones(3)",), ("csr.data[0] += K",)),
    Kind(None, "def make(): return np.full(3, K.)", ("make()",)),
    Kind(None, "def inner(): return K\ndef outer(): return inner() * np.ones(3)", ("outer()",)),
    Kind(None, "np.random.seed(K)", ("np.random.rand(3)", "np.random.randn(3)"), generator="np.random"),
    Kind(None, "random.seed(K)", ("random.random()",), generator="random"),
    Kind(None, "rng = np.random.default_rng(K)", ("rng.random(3)",), generator="rng"),
    Kind("torch", "torch.manual_seed(K);", ("torch.rand(3).numpy()",), generator="torch"),
    Kind("torch", "torch.set_default_dtype([torch.float32, torch.float64][K % 2])", ("torch.tensor(0.1).item()",)),
    Kind(None, None, ("np.load('a.npy')",), written_by=("np.save('a.npy', np.full(3, K.))",)),
    Kind(None, None, ("np.load('now.npy')",), written_by=(_MOVE_LINK,)),
    Kind(None, None, ("read_and_count()",), written_by=("np.save('count.npy', np.full(3, K000.))",)),
    Kind(
        "h5py",
        None,
        ("read_hdf5('parts/*.h5')", "read_hdf5_part(0)"),
        written_by=(_WRITE_HDF5.format(0), _WRITE_HDF5.format("K")),
    ),
    Kind("zarr", None, ("zarr.open('store', mode='r')[:]",), written_by=(_NEW_STORE, "zarr.open('store')[2] = K")),
]


class Step(NamedTuple):
    action: str  # "run", "write", "refresh", "restart" or "crash".
    cell: Cell | None = None
    in_run_all: bool = False


def _cell(template, writes=(), reads=(), **more):
    return Cell(template, frozenset(writes), frozenset(reads), **more)


class _Author:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kinds = self.random.sample(
            [k for k in KINDS if k.library in (None, *LIBRARIES)], self.random.randint(2, 4)
        )
        self.cells = [self.making(kind) for kind in self.kinds if kind.made_by]
        self.first_free = len(self.cells)
        self.numbers = iter(range(2, 1000))
        self.arrays = []
        for _ in range(self.random.randint(3, 7)):
            self.cells += self.new_cells()

    def making(self, kind):
        writes = filter(None, [kind.generator, kind.held_as])
        return _cell(kind.made_by, writes, declares=kind.held_as, keep=self.random.random() < 0.5)

    def expression(self):
        """With the arrays and held objects that it reads, and the generators that it draws from."""
        kinds = self.random.sample(self.kinds, self.random.randint(1, 2))
        arrays = self.random.sample(self.arrays, min(len(self.arrays), self.random.randint(0, 1)))
        terms = ["np.full(3, K.)", *(self.random.choice(kind.expressions) for kind in kinds), *arrays]
        arrays += [kind.held_as for kind in kinds if kind.held_as]
        # With whole numbers alone, two changes would often cancel.
        total = " + ".join(f"{self.random.uniform(1, 2):.4f} * {term}" for term in terms)
        return total, arrays, {kind.generator for kind in kinds if kind.generator}

    def new_cells(self):
        chance, name = self.random.random(), f"x{len(self.arrays)}"
        if chance < 0.25 and self.arrays:
            return self.edit_in_place(self.arrays)
        expression, arrays, generators = self.expression()
        declares = name if chance < 0.85 else None
        self.arrays.append(name)
        keep = self.random.random() < 0.5
        return [
            _cell(f"{name} = {expression}", {name, *generators}, {*arrays, *generators}, declares=declares, keep=keep)
        ]

    def edit_in_place(self, arrays):
        choices = []
        for kind in self.kinds:
            held = [kind.held_as] if kind.held_as else []
            choices += [_cell(line, held, held) for line in (*kind.edits, *kind.replacements)]
        choices += [_cell(f"{k.expressions[0]};", [k.generator], [k.generator]) for k in self.kinds if k.generator]
        choices += [_cell(f"{name}[0] += K", [name], [name]) for name in self.random.sample(arrays, len(arrays[:1]))]
        return self.random.sample(choices, len(choices[:1]))

    def writing(self, template):
        return Step("write", _cell(template, number=next(self.numbers)))

    def run_all(self):
        return [Step("run", cell, True) for cell in self.cells]

    def between_runs(self):
        """One thing that a user does, as the steps that it takes."""
        chance, position = self.random.random(), self.random.randrange(len(self.cells))
        writes = [line for kind in self.kinds for line in kind.written_by]
        if chance < 0.35:
            position = self.random.randrange(self.first_free) if chance < 0.25 and self.first_free else position
            self.cells[position] = replace(self.cells[position], number=next(self.numbers))
            return [Step("run", self.cells[position])] * self.random.randint(0, 1)
        if chance < 0.45:
            position = self.random.randint(self.first_free, len(self.cells))
            self.cells[position:position] = self.edit_in_place([])
            return []
        if chance < 0.6:
            return [Step("run", cell) for cell in self.edit_in_place(self.arrays)]
        if chance < 0.8 and writes:
            return [self.writing(self.random.choice(writes))]
        if chance < 0.9 or any("read_and_count" in cell.template for cell in self.cells):
            return [Step("run", self.cells[position])]
        return [Step("refresh")]  # Plain Python has no such step, so it must not be one that writes to a file.

    def session(self):
        steps = [self.writing(kind.written_by[0]) for kind in self.kinds if kind.written_by] + self.run_all()
        for _ in range(self.random.randint(2, 3)):
            for _ in range(self.random.randint(0, 3)):
                steps += self.between_runs()
            steps += self.random.choices([[], [Step("restart")], [Step("crash")]], [7, 2, 1])[0] + self.run_all()
        return steps


def session(seed):
    return _Author(seed).session()
