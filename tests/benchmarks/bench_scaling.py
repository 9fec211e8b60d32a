"""What each operation costs with ten times as many arrays."""

from common import gpuws_kernel, measure, ms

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


def run(lab):
    times = {what: [] for what in OPERATIONS}
    for count in (1000, 10_000):
        k = gpuws_kernel(lab)
        k.run(SETUP, f"n = {count}")
        for what, expression in OPERATIONS.items():
            times[what].append(measure(k, expression))
        k.stop(now=False)
    for what, (few, many) in times.items():
        figures = f"{ms(many)}, {many / few:.1f}x", f"{ms(few)} with 1,000"
        yield f"With 10,000 arrays: {what}", *figures, "12x", many <= 12 * few
