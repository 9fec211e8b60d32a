"""One device's primary context: checked driver calls, fences, and noticing a fatal error."""

from typing import Any

import cupy
from cuda.bindings import driver as cu

from .._errors import Error, OutOfMemory
from . import captures
from .bus import Fence, Waiter

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_SLEEP_WHILE_WAITING = int(cu.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC)
_WAITING_FLAGS = int(cu.CUctx_flags.CU_CTX_SCHED_MASK)
_IMPLIED_FLAGS = int(cu.CUctx_flags.CU_CTX_MAP_HOST)  # The driver reports it, but it cannot be set.
_SPARE_STREAMS = 44  # For the threads of both rings, and a few channels.

# After one of these, every call in the context fails until the process ends.
_FATAL = {214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}


def check(result: tuple[Any, ...]) -> Any:
    """Unpack what a driver call returned, or raise."""
    status = result[0]
    if status == _SUCCESS:
        return result[1] if len(result) == 2 else result[1:]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemory("The CUDA driver is out of memory.")
    remedy = "Restart the kernel." if int(status) in _FATAL else "%gpu doctor checks the set-up."
    raise Error(f"The CUDA driver answered {status.name}. {remedy}")


class Context:
    """Entering it makes the context current on this thread without disturbing CuPy's choice of device."""

    def __init__(self, device: int, has_context_events: bool) -> None:
        self._device = check(cu.cuDeviceGet(device))
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self._device))
        self.spare_events: list[Any] = []
        self._spare_streams: list[Any] = []
        with self:
            self.stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._waiter = None if has_context_events else Waiter(self._synchronize)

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
        return EventFence(self) if self._waiter is None else self._waiter.fence()

    def _synchronize(self) -> bool:
        """Wait asleep, where by default the driver would spin on a core. The user's own choice is then put back."""
        cu.cuCtxSetCurrent(self.handle)
        flags = int(cu.cuDevicePrimaryCtxGetState(self._device)[1] or 0) & ~_IMPLIED_FLAGS
        cu.cuDevicePrimaryCtxSetFlags(self._device, flags & ~_WAITING_FLAGS | _SLEEP_WHILE_WAITING)
        try:
            return not captures.of_process().under_way and cu.cuCtxSynchronize()[0] == _SUCCESS
        finally:
            cu.cuDevicePrimaryCtxSetFlags(self._device, flags)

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
