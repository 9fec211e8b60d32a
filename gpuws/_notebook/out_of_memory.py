"""When a cell runs out of memory: saying what holds the card, and making room for the next try.

PyTorch and JAX cannot be made to retry an allocation, so unlike CuPy's, their failures do not reach the reclaim ladder.
"""

import sys

from .._units import format_size
from .._workspace.runtime import Runtime

_PYTORCH_SIGNS = {
    "cuda": ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"),
    "host": ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory"),
}
_JAX_SIGN = "RESOURCE_EXHAUSTED"
_LONGEST_CHAIN = 20


def _with_causes(error: BaseException | None) -> list[BaseException]:
    """Libraries wrap an error in their own."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(error)
        error = error.__cause__
    return chain


def _text_of(error: BaseException) -> str:
    is_plain = isinstance(error, RuntimeError | ValueError) and error.args and type(error.args[0]) is str
    return error.args[0] if is_plain else ""


def _is_pytorchs(error: BaseException, backend: str) -> bool:
    own_error = getattr(sys.modules.get("torch.cuda"), "OutOfMemoryError", ())
    has_sign = any(sign in _text_of(error) for sign in _PYTORCH_SIGNS[backend])
    return "torch" in sys.modules and (isinstance(error, own_error) or has_sign)


def _is_anyones(error: BaseException, backend: str) -> bool:
    """Where there is a card, a plain `MemoryError` is about host RAM, which parking would only make shorter."""
    kind = MemoryError if backend == "host" else sys.modules["cupy"].cuda.memory.OutOfMemoryError
    return isinstance(error, kind) or _JAX_SIGN in _text_of(error) or _is_pytorchs(error, backend)


def explain_and_release(error: BaseException | None, runtime: Runtime) -> None:
    """Call when a cell has ended. By then a debugger that `%pdb` opened has seen the frames whole."""
    errors = _with_causes(error)
    if any(_is_pytorchs(each, name) for each in errors for name in _PYTORCH_SIGNS):
        runtime.backend()  # It is started only now, if gpuws has not been used yet.
    if (backend := runtime.backend.started) is None:
        return
    if any(_is_pytorchs(each, backend.name) for each in errors):
        releases = runtime.settings.release_history and runtime.settings.reclaim
        print(runtime.overview.no_room_for_pytorch(backend.current_device(), releases))
        if releases:
            runtime.old_outputs.release_traceback(list(backend.active_devices()))
            runtime.ladder.collect_garbage()
    if any(_is_anyones(each, backend.name) for each in errors) and (parked := runtime.checkpoints.room.leave_card()):
        runtime.notices.say(
            f"parked the checkpoints ({format_size(sum(block.size for block in parked))}), and later ones will be too, "
            "so that the cell has their room when you run it again."
        )
