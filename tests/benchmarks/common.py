"""What the benchmarks share: the stock kernel, sizes, and figures."""

from harness import BACKEND

ON_GPU = BACKEND == "cuda"
GiB = 1 << 30
LARGE = 8 * GiB if ON_GPU else GiB // 4
HEAP = "heap = [[[number] for number in range(1000)] for _ in range(2000)]"  # 2M lists.

# Leaves as much free as an idle H100 with 80 GB has.
FILL_TO_80_GB = "filler = xp.cuda.Memory(max(xp.cuda.runtime.memGetInfo()[0] - int(78.6 * 2**30), 0))"


def stock_kernel(lab):
    k = lab.kernel(load=False)
    k.run(f"import numpy as np, {'cupy' if ON_GPU else 'numpy'} as xp; from timing import *")
    return k


def gpuws_kernel(lab, **env):
    k = lab.kernel(**env)
    k.run("from timing import *", "%gpu warm = xp.ones(4 << 20, 'u1')")
    return k


def measure(k, expression):
    """Time in a real cell, so that output costs what it costs the user."""
    k.run(f"_measured = {expression}")
    return k.value("_measured")


def ms(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def size(nbytes):
    unit, name = (GiB, "GiB") if nbytes >= GiB else (1 << 20, "MiB") if nbytes >= 1 << 19 else (1 << 10, "KiB")
    return f"{nbytes / unit:.3g} {name}"
