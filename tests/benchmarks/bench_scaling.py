"""What each operation costs with ten times as many arrays, or with a list that is ten times as long."""

from common import gpuws_kernel, measure, ms, size

# With `n` small arrays, each bound to a variable. An operation on one array is repeated for a steady figure.
SETUP = """
import contextlib, io
def quietly(action, repeats=1):
    with contextlib.redirect_stdout(io.StringIO()): return seconds(action, repeats)
def each(line): return lambda: [gpu(line.format(i)) for i in range(n)] and None
def cell(code): return lambda: get_ipython().run_cell(code)
"""
OPERATIONS = {
    "declare them all": "quietly(each('a{} = xp.ones(256)'))",
    "re-run one declaration": "quietly(lambda: gpu('a7 = xp.ones(256)'), 50)",
    "an empty cell": "quietly(cell('pass'), 50)",
    "declare and delete one": "quietly(lambda: (cell('%gpu b = np.array([1])')(), cell('del b')()), 20)",
    "a snapshot": "quietly(ws.snapshot, 9)",
    "`%gpu ls`": "quietly(lambda: gpu('ls'), 5)",
    "`%gpu why a7`": "quietly(lambda: gpu('why a7'), 3)",
    "`%gpu why`": "quietly(lambda: gpu('why'), 3)",
    "keep and unkeep them all": "quietly(lambda: [mark(*ws) for mark in (ws.keep, ws.unkeep)], 3)",
    "park and unpark them all": "quietly(lambda: (gpu('park --all'), gpu('unpark --all')), 3)",
    "`%gpu free --all`": "quietly(lambda: gpu('free --all'))",
}
ARRAY_LIST = "%gpu --keep x = [np.ones(4) for _ in range(n)]\n%gpu checkpoint\nx[0] += 1; x.append(None)"
TENSOR_LIST = "import torch\n%gpu --keep x = [torch.ones(4) for _ in range(n)]"
ON_TENSORS = {
    "a cell that appends one": "quietly(cell('x.append(torch.ones(4))'))",
    "`len(x)`": "quietly(cell('len(x)'))",
}


def run(lab):
    yield from tenfold(lab, "10,000 arrays", 10_000, "pass", OPERATIONS)
    yield from tenfold(lab, "a list of 40,000 arrays", 40_000, ARRAY_LIST, {"a rollback": "quietly(ws.rollback)"})
    yield from tenfold(lab, "a list of 100,000 tensors", 100_000, TENSOR_LIST, ON_TENSORS)
    yield from replacing(gpuws_kernel(lab))


def tenfold(lab, title, count, setup, operations):
    times = {what: [] for what in operations}
    for n in (count // 10, count):
        k = gpuws_kernel(lab)
        k.run(SETUP, f"n = {n}", setup)
        for what, expression in operations.items():
            times[what].append(measure(k, expression))
        k.run("%gpu free --all")
        k.stop(now=False)
    for what, (few, many) in times.items():
        figures = f"{ms(many)}, {many / few:.1f}x", f"{ms(few)} with a tenth"
        yield f"With {title}: {what}", *figures, "12x", many <= 12 * few


def replacing(k):
    k.run("%gpu free --all", "%gpu --keep run = {'w': xp.zeros(8 << 20, 'u1'), 'log': []}")
    k.run(*["run['w'] = run['w'] + 1; run['log'].append(xp.ones(4))"] * 100)
    held = k.value("settled().device_bytes")
    title = "Memory after 100 cells that each replace 8 MiB and append a small array"
    yield title, size(held), "", "in proportion", held <= 16 << 20
