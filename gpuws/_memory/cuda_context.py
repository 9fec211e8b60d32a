"""One device's primary context: checked driver calls, fences, and noticing a fatal error."""

import sys
import threading
from typing import Any

import cupy
from cuda.bindings import driver as cu

from .._errors import Error, OutOfMemory
from .bus import Fence

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_CONTEXT_EVENTS_SINCE = 12050
_SPARE_STREAMS = 44  # For the threads of both rings, and a few channels.

# After one of these, every call in the context fails until the process ends.
_FATAL = {214, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721}


def check(result: tuple[Any, ...]) -> Any:
    """Unpack what a driver call returned, or raise."""
    status = result[0]
    if status == _SUCCESS:
        return result[1] if len(result) == 2 else result[1:]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemory("The CUDA driver is out of memory.")
    remedy = "Restart the kernel." if int(status) in _FATAL else "%gpu doctor checks the set-up."
    raise Error(f"The CUDA driver answered {status.name}. {remedy}")


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph, which a context-wide event would spoil."""
    stream = cupy.cuda.get_current_stream()
    if stream.ptr and stream.is_capturing():
        return True
    torch_cuda = sys.modules.get("torch.cuda")
    return bool(torch_cuda and torch_cuda.is_initialized() and torch_cuda.is_current_stream_capturing())


class Context:
    """Entering it makes the context current on this thread without disturbing CuPy's choice of device."""

    def __init__(self, device: int) -> None:
        self.handle = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(device))))
        self.spare_events: list[Any] = []
        self._spare_streams: list[Any] = []
        self._has_context_events = check(cu.cuDriverGetVersion()) >= _CONTEXT_EVENTS_SINCE
        with self:
            self.stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.handle))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def reserve_streams(self) -> None:
        """Now and then the driver has to make room for a new stream, and waits for every running kernel to do so."""
        while len(self._spare_streams) < _SPARE_STREAMS:
            self._spare_streams.append(cupy.cuda.Stream(non_blocking=True))

    def new_stream(self) -> Any:
        """One that waits for no other. Like `reserve_streams`, this needs the device to be CuPy's current one."""
        try:
            return self._spare_streams.pop()
        except IndexError:
            return cupy.cuda.Stream(non_blocking=True)

    def fence(self) -> Fence:
        return EventFence(self) if self._has_context_events else ThreadFence(self)

    def fatal_error(self) -> str | None:
        (status,) = cu.cuStreamQuery(self.stream)
        return str(status.name) if int(status) in _FATAL else None


class EventFence:
    """An event behind every stream of the context, the non-blocking ones too."""

    def __init__(self, context: Context) -> None:
        self._context = context
        with context:
            try:
                self._event = context.spare_events.pop()
            except IndexError:
                self._event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            check(cu.cuCtxRecordEvent(context.handle, self._event))

    def passed(self) -> bool:
        if self._event is not None and cu.cuEventQuery(self._event)[0] == _SUCCESS:
            self._context.spare_events.append(self._event)
            self._event = None
        return self._event is None

    def __del__(self) -> None:
        if getattr(self, "_event", None) is not None:
            self._context.spare_events.append(self._event)  # Recording it again overwrites the mark.


class ThreadFence:
    """For drivers before CUDA 12.5: a thread does the waiting."""

    def __init__(self, context: Context) -> None:
        self._passed = False
        threading.Thread(target=self._wait, args=(context,), name="gpuws-fence", daemon=True).start()

    def _wait(self, context: Context) -> None:
        cu.cuCtxSetCurrent(context.handle)
        self._passed = cu.cuCtxSynchronize()[0] == _SUCCESS

    def passed(self) -> bool:
        return self._passed
