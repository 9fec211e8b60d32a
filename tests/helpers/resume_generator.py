"""Random notebooks with one or two resume cells, for `resume_trials`."""

import random
import textwrap

DEFINITIONS = """
import contextlib, copy, itertools, random
import numpy as np
from tqdm import tqdm
random.seed({seed}); np.random.seed({seed})
class Box:
    def __init__(self, n): self.n, self.items, self.grid = n, [], np.zeros(3)
    def add(self, x): self.n += 1; self.items.append(x); self.grid[self.n % 3] += x
def mix(a, b): return (a * {factor} + b) % 1009
def counted(n):
    for i in range(n): yield i * 2
def shuffled(items):
    random.shuffle(items)
    yield from items[:3]
def walk(n, draw):
    at = 0
    for _ in range(n):
        at += int(draw() * 10)
        yield at
def numbered(n):
    Tally.n += 1
    yield from range(Tally.n, Tally.n + n)
def bump():
    global calls
    calls += 1
@contextlib.contextmanager
def forked_random():
    state = random.getstate()
    yield 7
    random.setstate(state)
@contextlib.contextmanager
def doubled(array):
    earlier = array.copy(); array *= 2
    yield
    array += earlier
"""
VARIABLES = """
%gpu {keep}w = np.arange(4.0) + {start}
%gpu {keep}box = Box({start})
k, total, calls, best = {k}, {total}, 0, {best}
log = []
holder = dict(log=log, box=box)
rng = np.random.default_rng({seed})
data = [3, 1, 4, 1, 5]
grid = np.arange(6.0)
view = grid[1:4]
class Tally:
    n, items = {start}, []
"""
BASELINE = "before = (w.copy(), box.n, list(log))"
BETWEEN = "middle = float(w.sum()) + total + random.random()"
AFTER = "after = (random.random(), np.random.rand(), rng.random(), len(holder['log']), holder['box'].n, view.sum())"
AFTER += "\ntally = (Tally.n, list(Tally.items), getattr(Tally, 'last', -1))"

_REBINDINGS = ("", "", "", "w = w[:]", "box = copy.copy(box)")  # The new value shares with the entry.
_ITERABLES = (
    "range({n})",
    "range(k)",
    "range(total % 3, 3)",
    "range(len(log) % 2, 3)",
    "list(data)[:{n}]",
    "data[:2] + [k]",
    "{{1: 2, 5: 6}}",
    "counted({n})",
    "numbered({n})",
    "shuffled(data)",
    "walk({n}, random.random)",
    "walk({n}, rng.random)",
    "rng.permutation({n}).tolist()",
    "np.random.permutation({n})",
    "(x + 1 for x in range({n}))",
    "itertools.islice(itertools.count(k), {n})",
    "tqdm(range({n}), disable=True)",
    "tqdm(walk({n}, np.random.rand), disable=True)",
    "tqdm(rng.permutation({n}).tolist(), disable=True)",
)
_STEPS = (
    "total = mix(total, {x})",
    "total += {x}",
    "log.append({x})",
    "log.append(random.random())",
    "log = log[-3:] + [{x}]",
    "w += {x}",
    "w[{x} % 4] *= np.random.rand()",
    "w = w + {x}",
    "box.add({x})",
    "grid[2] += rng.random()",
    "grid = grid + 1",
    "data.reverse()",
    "bump()",
    "random.seed({x} % 2)",
    "np.random.seed({x} % 2)",
    "Tally.n += {x} % 5; Tally.items.append(Tally.n)",
    "Tally.last = {x}; Tally.items = Tally.items[-2:]",
    "if {x} % 3 == 0: best = {x}",
    "last = {x}",
    "scratch = [{x}]; total += scratch[0]; del scratch",
    "import math; total += math.isqrt({x})",
    "def scaled(a, by=total): return a + by\ntotal = scaled({x}) % 997",
    "print({x})",
)


class Notebook:
    def __init__(self, seed):
        self.random = random.Random(seed)
        keep = self.random.choice(["--keep ", "--keep ", ""])
        self.values = {"seed": 0, "factor": 3, "start": 1, "k": 2, "total": 0, "best": -1, "keep": keep}
        self._variables = 0
        self.runs = {name: self._block(0, [], False, needs_loop=True) for name in "ab"[: self.random.choice([1, 1, 2])]}
        self.rebindings = self.random.choices(_REBINDINGS, k=2)

    def cells(self):
        runs = [f"%%gpu resume {name}\n{body}" for name, body in self.runs.items()]
        above, (before, between) = [cell.format(**self.values) for cell in (DEFINITIONS, VARIABLES)], self.rebindings
        return [*above, f"{BASELINE}\n{before}", runs[0], f"{BETWEEN}\n{between}", *runs[1:], AFTER]

    def edit(self):
        name = self.random.choice(["seed", "factor", "start", "k", "total", "best", "cell"])
        if name == "cell":
            self.runs[self.random.choice(list(self.runs))] += "\ntotal += 1"
        else:
            self.values[name] += self.random.choice([1, -1]) if self.values[name] > 1 else 1
        return name

    def _block(self, depth, known, in_loop, needs_loop=False):
        kinds = [self._step] * 5 + ([self._for, self._for, self._while, self._other] if depth < 3 else [])
        makers = [self.random.choice(kinds) for _ in range(self.random.randint(1, 3))]
        makers.insert(self.random.randint(0, len(makers)), self._for if needs_loop else self._step)
        return "\n".join(make(depth, known, in_loop) for make in makers)

    def _inner(self, depth, known, in_loop, **options):
        return textwrap.indent(self._block(depth + 1, known, in_loop, **options), "    ")

    def _number(self, known):
        return f"int({self.random.choice([*known, *known, 'k', 'total', 'calls'])})"

    def _step(self, depth, known, in_loop):
        if in_loop and self.random.random() < 0.12:
            return f"if {self._number(known)} % 3 == 1: {self.random.choice(['break', 'continue'])}"
        return "tick(); pass\n" + self.random.choice(_STEPS).format(x=self._number(known))

    def _name(self):
        self._variables += 1
        return f"v{self._variables}"

    def _else(self, depth, known, in_loop):
        return f"\nelse:\n{self._inner(depth, known, in_loop)}" if self.random.random() < 0.2 else ""

    def _for(self, depth, known, in_loop):
        first, second = self._name(), self._name()
        one, other = (self.random.choice(_ITERABLES).format(n=self.random.randint(0, 3) or 2) for _ in range(2))
        header, names = self.random.choice(
            [(f"for {first} in {one}:", [first])] * 4
            + [
                (f"for {first}, {second} in enumerate({one}, 1):", [first, second]),
                (f"for {first}, {second} in zip({one}, {other}):", [first, second]),
                (f"{second} = iter({one})\ntotal += 1\nfor {first} in {second}:", [first]),
            ]
        )
        return f"{header}\n{self._inner(depth, known + names, True)}{self._else(depth, known, in_loop)}"

    def _while(self, depth, known, in_loop):
        name = self._name()
        body = self._inner(depth, [*known, name], True)
        return f"{name} = 0\nwhile {name} < 2:\n    {name} += 1\n{body}{self._else(depth, known, in_loop)}"

    def _other(self, depth, known, in_loop):
        x = self._number(known)
        one, other = (self._inner(depth, known, in_loop, needs_loop=self.random.random() < 0.6) for _ in range(2))
        cases = textwrap.indent(f"case 0:\n{one}\ncase _:\n{other}", "    ")
        return self.random.choice(
            [
                f"if {x} % 2:\n{one}\nelse:\n{other}",
                f"try:\n{one}\n    1 // ({x} % 2)\nexcept ZeroDivisionError:\n{other}\nfinally:\n    total += 2",
                f"try:\n    1 // ({x} % 3)\nexcept Exception:\n    total += 5\nelse:\n{one}",
                f"with forked_random() as {self._name()}:\n{one}",
                f"with doubled(grid), contextlib.suppress(KeyError):\n{one}",
                f"match {x} % 2:\n{cases}",
            ]
        )
