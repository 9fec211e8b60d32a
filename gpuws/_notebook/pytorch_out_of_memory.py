"""When PyTorch runs out of memory: saying what holds the card, and then taking back the cell's room.

PyTorch cannot be made to retry an allocation, so unlike CuPy's, its failures do not reach the reclaim ladder.
"""

import sys

from .._workspace.runtime import Runtime

_SIGNS = {
    "cuda": ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"),
    "host": ("DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory"),
}
_LONGEST_CHAIN = 20


def _is_out_of_memory(error: BaseException | None, backend: str) -> bool:
    """Libraries wrap PyTorch's error in their own, so the causes count too."""
    own_error = getattr(sys.modules.get("torch.cuda"), "OutOfMemoryError", ())
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        text = error.args[0] if isinstance(error, RuntimeError) and error.args and type(error.args[0]) is str else ""
        if isinstance(error, own_error) or any(sign in text for sign in _SIGNS[backend]):
            return True
        error = error.__cause__
    return False


def explain_and_release(error: BaseException | None, runtime: Runtime) -> None:
    """Call when a cell has ended. By then a debugger that `%pdb` opened has seen the frames whole."""
    if "torch" not in sys.modules or not any(_is_out_of_memory(error, name) for name in _SIGNS):
        return
    backend = runtime.backend()  # It is started only now, if gpuws has not been used yet.
    if _is_out_of_memory(error, backend.name):
        releases = runtime.settings.release_history and runtime.settings.reclaim
        print(runtime.overview.no_room_for_pytorch(backend.current_device(), releases))
        if releases:
            runtime.old_outputs.release_traceback(list(backend.active_devices()))
            runtime.ladder.collect_garbage()
