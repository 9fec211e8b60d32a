"""Kernel cells without a notebook, for tests and benchmarks that run in their own process."""

from types import SimpleNamespace

from gpuws._notebook.commands import kernel_cells

# No kernel of the tests may spin for longer.
DEADLINE = """
__device__ unsigned long long deadline() { return gpuws::detail::now() + 20000000000ull; }
__device__ bool before(unsigned long long end) { return gpuws::detail::now() < end; }
"""


def kernels(body, options=""):
    namespace = {}
    kernel_cells.run(namespace, f"{options};", body)
    return SimpleNamespace(**namespace)
