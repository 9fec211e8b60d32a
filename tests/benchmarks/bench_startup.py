"""What `%load_ext gpuws` takes in a new kernel, beside the last release."""

import contextlib
import os
import signal
import statistics
from pathlib import Path

import pytest
from common import measure, ms
from front_ends import Server, write_notebook
from releases import LAST, unpacked

ROUNDS = 9
# The wall time, and the part of it in which the kernel's own thread ran, which other work disturbs less.
TIMED = """
import time
def timed_load():
    start = time.perf_counter(), time.thread_time()
    get_ipython().run_line_magic("load_ext", "gpuws")
    return time.perf_counter() - start[0], time.thread_time() - start[1]
"""


def load_time(kernel):
    kernel.run(TIMED)
    return measure(kernel, "timed_load()")


def run(lab):
    try:
        yield from beside_the_release(lab)
        yield from asking_a_server(lab)
    except pytest.skip.Exception as lack:
        yield "Start-up", f"not all measured, as it {lack}", "", "", None


def beside_the_release(lab):
    released = unpacked(LAST, lab.directory / "released")
    lab.env |= {"PYTHONDONTWRITEBYTECODE": "", "OPENBLAS_NUM_THREADS": "1"}
    paths = {"now": lab.env["PYTHONPATH"], "then": f"{Path(released).resolve()}{os.pathsep}{lab.env['PYTHONPATH']}"}
    lab.script("import gpuws; gpuws.workspace().declare('a', lambda: 1, keep=True)", GPUWS_WORKSPACE="another")
    times = {version: [] for version in paths}
    for _ in range(1 + ROUNDS):  # The first compiles.
        for version, path in paths.items():
            kernel = lab.kernel(load=False, PYTHONPATH=path, JPY_SESSION_NAME=write_notebook(lab.directory / "a.ipynb"))
            times[version].append(load_time(kernel))
            kernel.stop()
    for column, clock in enumerate(("wall", "processor")):
        now, then = (statistics.median(pair[column] for pair in times[version][1:]) for version in paths)
        yield f"`%load_ext gpuws`, {clock} time", ms(now), f"{ms(then)} ({LAST})", "50 ms more", now - then <= 0.05


def asking_a_server(lab):
    ask = "seconds(lambda: sessions_of(Path(get_connection_file())), 9)"
    with contextlib.closing(Server(lab, "jupyterlab")) as server:
        kernel = server.open(server.new_notebook())
        server.process.send_signal(signal.SIGSTOP)
        silent = load_time(kernel)[0]
        server.process.send_signal(signal.SIGCONT)
        kernel.run(
            "from pathlib import Path; from ipykernel import get_connection_file; from timing import seconds",
            "from gpuws._notebook.jupyter_server import sessions_of",
        )
        yield "Asking a Jupyter server adds", ms(measure(kernel, ask)), "", "", None
        yield "`%load_ext gpuws` with a stopped server", ms(silent), "", "a wait of at most 1 s", None
