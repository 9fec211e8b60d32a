"""What the keeper is told to run when this workspace has waited for as long as it may."""

import contextlib
import os
import sys
from pathlib import Path

from .._keeper.protocol import Message
from .settings import WorkspaceSettings

OWNER_VARIABLE = "GPUWS_DUMP_OWNER"
FOLDER_VARIABLE = "GPUWS_DUMP_CWD"  # What the paths of the files that declarations read are relative to.

_TIME_LIMIT_SECONDS = 15 * 60.0
# Enough to find Python's packages, the driver and the user's key. The rest may hold secrets.
_PASSED_ON = ("PATH", "HOME", "LANG", "LC_", "LD_", "PYTHON", "XDG_", "CUDA_", "CUPY_", "NVIDIA_", "CONDA_PREFIX")


def dump_plan(settings: WorkspaceSettings, owner: str) -> Message | None:
    if settings.dump_days == 0:
        return None
    environment = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    environment |= {"GPUWS_RUNTIME_DIR": settings.runtime_dir, "GPUWS_DUMP_DIR": settings.dump_dir}
    with contextlib.suppress(OSError):
        environment[FOLDER_VARIABLE] = os.getcwd()
    return {
        "command": [sys.executable, "-m", "gpuws", "dump", "--overnight"],
        "cwd": str(Path(__file__).parents[2]),  # From here this very copy of gpuws is found.
        "environment": environment | {"GPUWS_DUMP_DAYS": str(settings.dump_days or ""), OWNER_VARIABLE: owner},
        "directory": settings.dump_dir,
        "days": settings.dump_days or 0,
        "seconds": _TIME_LIMIT_SECONDS,
    }
