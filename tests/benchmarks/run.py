"""Runs each benchmark beside its peer and prints one table: python tests/benchmarks/run.py [NAME ...]"""

import contextlib
import importlib
import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path[1:1] = [str(HERE.parent / "helpers"), str(HERE.parents[1])]

import harness  # noqa: E402

harness.DEADLINE = 600  # Some peers take minutes over one cell.

DESCRIBE = """
import gpuws, os, platform
(device,) = gpuws.workspace().snapshot().devices
print(f"{device.name}, {gpuws.xp.__name__} {gpuws.xp.__version__}", end=", ")
print(f"Python {platform.python_version()}, {os.cpu_count()} cores")
"""


@contextlib.contextmanager
def new_lab():
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(harness.Lab(directory)) as lab:
        lab.env["PYTHONPATH"] += os.pathsep + str(HERE)
        yield lab


def main(names):
    known = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    if not set(names) <= set(known):
        sys.exit(f"The benchmarks are: {', '.join(known)}")
    with new_lab() as lab:
        print(lab.script(DESCRIBE), end="\n\n")
    print("| What | gpuws | Peer | Target | Met |\n| --- | --- | --- | --- | --- |")
    for name in names or known:
        with new_lab() as lab:
            for *cells, met in importlib.import_module(f"bench_{name}").run(lab):
                print("|", " | ".join([*cells, {True: "yes", False: "**no**", None: ""}[met]]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
