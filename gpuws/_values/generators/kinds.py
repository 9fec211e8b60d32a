"""Finding the generators of the libraries that the user has imported."""

import functools
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..._library_internals import RELIANCES, fits
from ..._process import identity
from .cupy_streams import BitGeneratorStream, RandomStateStream, follow_cupy
from .host_streams import NumpyStream, PythonStream
from .stream import Stream
from .torch_streams import CudaStream, TorchStream, UnstartedCudaStream

PYTHON, NUMPY, TORCH = "random", "numpy.random", "torch"
TORCH_CUDA, CUPY = "torch.cuda:", "cupy.random:"  # The device's number follows.
VARIABLE = "variable "  # Its label follows.
_RELIED_ON = ("seeding functions", "PyTorch's queued seeds", "CuPy's generators", "cuRAND's calls")


@functools.cache
def _all_fit(keys: tuple[str, ...]) -> bool:
    return all(map(fits, keys))


def can_follow() -> bool:
    """False if a library has changed the internals by which its draws are followed."""
    return _all_fit(tuple(key for key in _RELIED_ON if _imported(RELIANCES[key].module.partition(".")[0])))


def _imported(name: str) -> Any:
    """None until its import is complete."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def imported_torch() -> Any:
    return _imported("torch")


def _classes(module: str, *names: str) -> tuple[type, ...]:
    found = vars(sys.modules[module]) if sys.modules.get(module) else {}
    return tuple(found[name] for name in names if name in found)


def _viewer(kind: type) -> Callable[[Any], Stream] | None:
    if issubclass(kind, random.Random):
        # A subclass with a source of its own, as SystemRandom is, does not use the state.
        return PythonStream if kind.random is random.Random.random else None
    if issubclass(kind, _classes("numpy.random", "Generator", "RandomState", "BitGenerator")):
        return NumpyStream
    if issubclass(kind, _classes("torch", "Generator")):
        return _torch_stream
    if issubclass(kind, _classes("cupy.random._generator", "RandomState")):
        return lambda generator: RandomStateStream(sys.modules["cupy"], generator)
    cupy_kinds = _classes("cupy.random._generator_api", "Generator")
    if issubclass(kind, cupy_kinds + _classes("cupy.random._bit_generator", "_cuRANDGenerator")):
        return BitGeneratorStream
    return None


def _torch_stream(generator: Any) -> Stream:
    return CudaStream(generator) if generator.device.type == "cuda" else TorchStream(sys.modules["torch"], generator)


def is_generator_type(kind: type) -> bool:
    return _viewer(kind) is not None


def global_streams(wanted: Iterable[str] = ()) -> dict[str, Stream]:
    """Those that exist. Of PyTorch's before it starts CUDA, the first device's and those that are `wanted`."""
    if not can_follow():
        return {}
    streams: dict[str, Stream] = {
        PYTHON: PythonStream(vars(random)["_inst"]),
        NUMPY: NumpyStream(vars(np.random.mtrand)["_rand"]),
    }
    if (torch := imported_torch()) is not None:
        streams[TORCH] = TorchStream(torch, torch.default_generator)
        if torch.cuda.is_initialized():
            streams |= {f"{TORCH_CUDA}{n}": CudaStream(g) for n, g in enumerate(torch.cuda.default_generators)}
        else:
            for key in {f"{TORCH_CUDA}0", *(key for key in wanted if key.startswith(TORCH_CUDA))}:
                streams[key] = UnstartedCudaStream(torch, int(key.removeprefix(TORCH_CUDA)))
    follow_cupy()
    for device, generator in list(getattr(sys.modules.get("cupy.random._generator"), "_random_states", {}).items()):
        streams[f"{CUPY}{device}"] = RandomStateStream(sys.modules["cupy"], generator, device)
    return streams


def all_streams(variables: Mapping[str, object], wanted: Iterable[str] = ()) -> dict[str, Stream]:
    """With those of the generators in `variables`, each once."""
    streams = global_streams(wanted)
    cores = {identity(stream.core) for stream in streams.values()}
    for label in sorted(variables) if can_follow() else ():
        viewer = _viewer(type(variables[label]))
        if viewer is not None and identity((stream := viewer(variables[label])).core) not in cores:
            cores.add(identity(stream.core))
            streams[VARIABLE + label] = stream
    return streams


def make_cupy_global(key: str) -> Stream | None:
    """CuPy makes a device's generator when it is first used, as the evaluation that is being skipped would have."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not key.startswith(CUPY) or not can_follow():
        return None
    device = int(key.removeprefix(CUPY))
    try:
        with cupy.cuda.Device(device):
            return RandomStateStream(cupy, cupy.random.get_random_state(), device)
    except cupy.cuda.runtime.CUDARuntimeError:  # The entry was made on another machine.
        return None
