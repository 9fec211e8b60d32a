"""The libraries' global settings that shape results, such as PyTorch's default dtype."""

import sys
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from ..._library_internals import fits


class _Default(NamedTuple):
    module: str
    label: str
    stock: str
    read: Callable[[Any], object]


def _torch_device(torch: Any) -> object:
    """torch.get_default_device() would start CUDA to learn the device's number."""
    if not fits("PyTorch's default device"):
        return torch.get_default_device()
    modes = torch.overrides._get_current_function_mode_stack()
    devices = [mode.device for mode in modes if type(mode).__name__ == "DeviceContext"]
    return devices[-1] if devices else "cpu"


def _torch_matmul_precision(torch: Any) -> object:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It refuses to answer once the newer setting for each backend has been used.
        return f"{torch.backends.cuda.matmul.fp32_precision} {torch.backends.mkldnn.matmul.fp32_precision}"


def _torch_autocast(torch: Any) -> object:
    enabled = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return " ".join(f"{kind} {torch.get_autocast_dtype(kind)}" for kind in enabled) or "off"


_DEFAULTS = {
    "torch.dtype": _Default("torch", "PyTorch's default dtype", "torch.float32", lambda t: t.get_default_dtype()),
    "torch.device": _Default("torch", "PyTorch's default device", "cpu", _torch_device),
    "torch.matmul": _Default("torch", "PyTorch's matmul precision", "highest", _torch_matmul_precision),
    "torch.autocast": _Default("torch", "PyTorch's autocast", "off", _torch_autocast),
    "jax.x64": _Default("jax", "jax_enable_x64", "False", lambda jax: jax.config.jax_enable_x64),
    "jax.matmul": _Default(
        "jax", "jax_default_matmul_precision", "None", lambda jax: jax.config.jax_default_matmul_precision
    ),
    "jax.prng": _Default("jax", "jax_default_prng_impl", "threefry2x32", lambda jax: jax.config.jax_default_prng_impl),
    "jax.threefry": _Default(
        "jax", "jax_threefry_partitionable", "True", lambda jax: jax.config.jax_threefry_partitionable
    ),
    "sklearn.output": _Default(
        "sklearn", "scikit-learn's transform_output", "default", lambda sk: sk.get_config()["transform_output"]
    ),
}


# Code that uses only these cannot be affected. Any other library may be built on PyTorch or JAX.
_UNAFFECTED = sys.stdlib_module_names | {
    "gpuws",
    "numpy",
    "cupy",
    "cupyx",
    "scipy",
    "pandas",
    "pyarrow",
    "h5py",
    "zarr",
}


def may_matter(packages: Set[str]) -> bool:
    return not packages <= _UNAFFECTED


def present_defaults() -> dict[str, str]:
    """The settings that are not at their stock values. A library that is not imported has none."""
    found = {}
    for key, default in _DEFAULTS.items():
        if (module := sys.modules.get(default.module)) is not None:
            try:
                value = str(default.read(module))
            except (AttributeError, TypeError):  # This release lacks the setting, or is still being imported.
                continue
            if value != default.stock:
                found[key] = value
    return found


def changed(recorded: Mapping[str, str]) -> list[str]:
    """The labels of the settings that differ now. Those of a library that is not imported yet are ignored."""
    present = present_defaults()
    differing = (default for key, default in _DEFAULTS.items() if recorded.get(key) != present.get(key))
    return [default.label for default in differing if default.module in sys.modules]
