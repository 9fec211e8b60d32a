#!/usr/bin/env python3
"""Set gpuws up in .venv and use it. Needs only Python 3.11 or later.

python run.py tour           open the tour in JupyterLab
python run.py test           run the tests
python run.py bench          run the benchmarks
python run.py install ...    only install, with any further extras

Other arguments go to JupyterLab, pytest or the benchmarks.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = PROGRAMS / ("python.exe" if sys.platform == "win32" else "python")

# PyPI's PyTorch for Linux brings gigabytes of CUDA. The CPU build is sought where pip looks anyway, and then here.
CPU_TORCH, CPU_TORCH_INDEX = "torch==2.13.0+cpu", "https://download.pytorch.org/whl/cpu"

FOR_TESTS = ["test", "frameworks", "dask"]
COMMANDS = {
    # JupyterLab opens a file only in a browser that it starts itself. The address also serves the link that it prints.
    "tour": (["lab"], ["-m", "jupyterlab", "notebooks", "--LabApp.default_url=/lab/tree/tour.ipynb"]),
    "test": (FOR_TESTS, ["-m", "pytest"]),
    "bench": (FOR_TESTS, ["tests/benchmarks/run.py"]),
}


def cuda_extras() -> list[str]:
    """The extra that suits the NVIDIA driver, if there is one."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    if major < 12:
        return []
    return ["cuda12" if major == 12 or has_card_before_turing(driver) else "cuda13"]


def has_card_before_turing(driver: ctypes.CDLL) -> bool:
    """CUDA 13 cannot compile for one."""
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return False
    for device in range(count.value):
        failed = driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        if not failed and (major.value, minor.value) < (7, 5):
            return True
    return False


def install_cpu_torch() -> None:
    """If it cannot be had, the extra that asks for PyTorch gets the usual build."""
    if not subprocess.call([PYTHON, "-c", "import importlib.util as u; exit(not u.find_spec('torch'))"]):
        return
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "--retries=1", CPU_TORCH]
    for source in ([], ["--index-url", CPU_TORCH_INDEX]):
        if not subprocess.call([*pip, *source], stderr=subprocess.DEVNULL):
            return
    print("PyTorch's build for the CPU is out of reach, so the larger one is installed.", flush=True)


def install(extras: list[str]) -> None:
    requirement = f".[{','.join(sorted({*extras, *cuda_extras()}))}]".removesuffix("[]")
    digest = hashlib.sha256(requirement.encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    done = ENVIRONMENT / f"installed-{digest[:16]}"
    if done.exists():
        return
    print(f"Installing {requirement} in {ENVIRONMENT}", flush=True)
    if not (ENVIRONMENT / "made").exists():
        try:
            venv.create(ENVIRONMENT, with_pip=True, symlinks=sys.platform != "win32")
        except subprocess.CalledProcessError:
            sys.exit("This Python cannot put pip in an environment. On Debian or Ubuntu, install python3-venv.")
        (ENVIRONMENT / "made").touch()
    if "frameworks" in extras and sys.platform == "linux" and not cuda_extras():
        install_cpu_torch()
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--editable", requirement], cwd=ROOT):
        sys.exit("The installation failed. Mend what pip reports above, and run this again.")
    done.touch()


def main(command: str = "", *arguments: str) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("gpuws needs Python 3.11 or later.")
    if command == "install":
        install(list(arguments))
        return 0
    if command not in COMMANDS:
        sys.exit(__doc__)
    extras, program = COMMANDS[command]
    install(extras)
    if command == "tour":
        program = [*program, "--MappingKernelManager.default_kernel_name=gpuws"]
    if command == "tour" and hasattr(os, "geteuid") and os.geteuid() == 0:
        program = [*program, "--allow-root"]  # As in most GPU containers.
    os.chdir(ROOT)
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', '')}"
    if sys.platform != "win32":
        os.execv(PYTHON, [str(PYTHON), *program, *arguments])
    return subprocess.call([PYTHON, *program, *arguments])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
