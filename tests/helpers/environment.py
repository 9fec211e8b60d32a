"""The environment of the test process, which every kernel and script inherits."""

import os
import sys

from harness import BACKEND, ROOT

CACHE = (ROOT / ".test_cache").resolve()
_CACHE_FOLDERS = {
    "XDG_CACHE_HOME": "xdg",  # Jedi, pip and Chromium's fonts, among others.
    "XDG_STATE_HOME": "state",  # The key that signs dumps.
    "CUDA_CACHE_PATH": "cuda",
    "CUPY_CACHE_DIR": "cupy",
    "HF_HOME": "huggingface",
    "HF_HUB_CACHE": "huggingface/hub",
    "NUMBA_CACHE_DIR": "numba",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "npm_config_cache": "npm",
}
_OWN_FOLDERS = {
    "GPUWS_RUNTIME_DIR": "run",
    "GPUWS_PARK_DIR": "parked",
    "CHROME_CONFIG_HOME": "chromium",
    "IPYTHONDIR": "ipython",
    "JUPYTER_CONFIG_DIR": "jupyter/config",
    "JUPYTER_DATA_DIR": "jupyter/data",
}
_OPTIONS_OF_THE_TESTS = ("GPUWS_REQUIRE_ALL", "GPUWS_RELEASED_DIR", "GPUWS_STRESS_")


def prepare(directory):
    """`directory` is this process's own, for what gpuws, Jupyter and Chromium would otherwise put in the user's."""
    for name in list(os.environ):
        if name.startswith("GPUWS_") and not name.startswith(_OPTIONS_OF_THE_TESTS):
            del os.environ[name]
    os.environ["GPUWS_BACKEND"] = BACKEND  # Workers then need not probe for a GPU again.
    for name, folder in _OWN_FOLDERS.items():
        os.environ[name] = os.path.join(directory, folder)
    for name, folder in _CACHE_FOLDERS.items():
        (CACHE / folder).mkdir(parents=True, exist_ok=True)
        os.environ[name] = str(CACHE / folder)
    # Many container images set this, and every process would then compile gpuws again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # The workers already fill the cores, and the idle threads of these pools spin.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take three quarters of the card from other tests.
