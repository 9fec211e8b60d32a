"""What gpuws costs other code while it is idle, beside a kernel without it."""

from common import gpuws_kernel, measure, ms, stock_kernel

ROUNDS = 5
WORK = """
import copy, importlib, os, sys
records = [{"sizes": [1, 2, 3], "pair": (number, "x")} for number in range(3000)]
def copy_records(): copy.deepcopy(records)
def open_files():
    for _ in range(2000): open(os.__file__, "rb").close()
def import_modules():
    for name in ("argparse", "calendar", "difflib", "ftplib", "optparse", "smtplib", "tarfile") * 5:
        spec = importlib.util.find_spec(name)
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""
TASKS = {
    "`copy.deepcopy` of 3,000 small records": "copy_records",
    "2,000 calls of `open`": "open_files",
    "35 imports": "import_modules",
}


def run(lab):
    kernels = {"stock": stock_kernel(lab), "loaded": lab.kernel(), "after a declaration": gpuws_kernel(lab)}
    for kernel in kernels.values():
        kernel.run("from timing import seconds", WORK)
    for label, task in TASKS.items():
        # In turns, and the best of each, so that other work on the machine weighs on all alike.
        rounds = [[measure(kernel, f"seconds({task}, 5)") for kernel in kernels.values()] for _ in range(ROUNDS)]
        stock, *others = map(min, zip(*rounds, strict=True))
        for state, time in zip(list(kernels)[1:], others, strict=True):
            yield f"{label}, {state}", f"{ms(time)} ({time / stock:.2f}x)", f"{ms(stock)} (no gpuws)", "", None
