"""Launches: waiting for them, cancelling them, and keeping what they use alive."""

import contextlib
import ctypes
import math
import struct
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import Error, public
from .._memory.backend import wait_until
from .._memory.idle import IdleWork
from .._memory.selection import LazyBackend
from .._process import uninterrupted
from .._progress import Progress
from . import output
from .interrupts import InterruptWatch

if TYPE_CHECKING:
    from .._memory.cuda_code import CudaCode, Mark

_CONTROL_BYTES = 128
_CONTROLS_AT_ONCE = 512
_STOP_SECONDS = 0.5
_OUTPUT_SECONDS = 0.1
_PERCENT = 100


class _Words(ctypes.Structure):
    """The host's part of a gpuws::task, as gpuws.cuh lays it out. The device's part is set from `zeros`."""

    _fields_ = (
        ("stop_asked", ctypes.c_uint64),
        ("fraction_done", ctypes.c_float),
        ("zeros", ctypes.c_uint64 * 2),
    )


class _Control(NamedTuple):
    words: _Words
    on_device: int


def _stream_pointer(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    pointer = getattr(stream, "ptr", getattr(stream, "cuda_stream", None))
    if not isinstance(pointer, int):
        raise Error(f"stream= must be a CuPy or PyTorch stream, not {type(stream).__name__}.")
    return pointer


class Launch:
    """A kernel that has been started. Dropping this does not stop it."""

    _mark: "Mark | None" = None
    # Set for a kernel that cooperates. It is reached when the earlier work on the stream has ended.
    _mark_before: "Mark | None" = None
    _control: _Control | None = None
    _kept: object = None
    _cooperates = False
    _cancelled = False
    _finished = False
    _fraction = 0.0

    def __init__(self, launches: "Launches", name: str, stream: Any, device: int) -> None:
        self._launches = launches
        self._name = name
        self._stream = stream
        self._device = device
        self._era = launches.era

    def _marked(self) -> "Mark":
        # A mark costs as much as a launch, so a plain kernel gets one only when it is asked about.
        if self._mark is None:
            stream = _stream_pointer(self._stream)
            later = (each for each in list(self._launches.running) if each._era >= self._era and each._mark_before)
            same = (each for each in later if (each._device, _stream_pointer(each._stream)) == (self._device, stream))
            # A new mark would lie behind any kernel that has been started since, and that may never end.
            self._mark = next((each._mark_before for each in same), None)
            self._mark = self._mark or self._launches.code.mark(stream, self._device)
        return self._mark

    @property
    def done(self) -> bool:
        """Raises if a kernel has faulted."""
        if not self._finished and self._marked().passed():
            self._launches.finish(self)
        return self._finished

    @property
    def cancelled(self) -> bool:
        """Whether it was asked to stop before it was known to be done."""
        return self._cancelled

    @property
    def progress(self) -> float:
        """From 0 to 1, as the kernel reports it; 1 once it has run to its end."""
        if self.done and not self._cancelled:
            return 1.0
        with self._launches.lock:
            return self._note_progress()

    def _note_progress(self) -> float:
        reported = self._control.words.fraction_done if self._control else 0.0
        if reported > self._fraction:  # Blocks' reports may overtake each other.
            self._fraction = min(reported, 1.0)
        return self._fraction

    def _ask_to_stop(self) -> None:
        """Makes no driver call, so it works while another thread is stuck in one."""
        with self._launches.lock:
            if self._control is not None:
                self._control.words.stop_asked = self._cancelled = True

    @public
    def cancel(self) -> None:
        """Ask the kernel to stop, and give it a moment to do so."""
        if self.done:
            return
        if not self._cooperates:
            raise Error(f"{self._name} cannot be stopped. Give it a gpuws::task parameter, and check task.cancelled().")
        self._ask_to_stop()
        wait_until(lambda: self.done, _STOP_SECONDS)

    @public
    def wait(self, timeout: float | None = None) -> None:
        """Wait until the kernel has ended, or raise `TimeoutError`. An interrupt cancels it if it cooperates."""
        try:
            with Progress(self._name, "%") as bar:

                def is_done() -> bool:
                    bar.show(int(self.progress * _PERCENT), _PERCENT if self._fraction else None)
                    return self._finished

                if not wait_until(is_done, math.inf if timeout is None else timeout):
                    raise TimeoutError(f"{self._name} is still running after {timeout} s.")
        except KeyboardInterrupt:
            self._ask_to_stop()
            stopped = wait_until(lambda: self.done, _STOP_SECONDS if self._cooperates else 0)
            busy = (
                "is still running, so the GPU is busy until it ends. Only a kernel that checks a gpuws::task can stop"
            )
            self._launches.say(f"{self._name} {'has stopped' if stopped else busy}.")
            raise
        finally:
            self._launches.show_output()

    def _expect_output(self) -> None:
        """Most kernels that print are short, and their lines belong before whatever Python prints next."""
        if self._launches.code.capturing_stream() is None:
            self._launches.printing.append(self)
            wait_until(lambda: self.done, _OUTPUT_SECONDS)
            self._launches.show_output()

    def __repr__(self) -> str:
        try:
            state = ("cancelled" if self._cancelled else "done") if self.done else "running"
        except Error:
            return f"<Launch of {self._name}: failed>"
        return f"<Launch of {self._name}: {state}{f', {self.progress:.0%}' if 0 < self.progress < 1 else ''}>"


class Launches:
    """The launches that hold something: arguments, a task's memory, or output that has not been shown."""

    def __init__(
        self, backend: LazyBackend, idle: IdleWork, say: Callable[[str], None], start_housekeeping: Callable[[], None]
    ) -> None:
        self.backend = backend
        self.idle = idle
        self.say = say
        self._start_housekeeping = start_housekeeping
        self.lock = threading.RLock()  # Never held over a driver call.
        self.running: dict[Launch, None] = {}
        self.printing: list[Launch] = []
        self.era = 0  # How many kernels that cooperate have been started.
        self._showing = threading.RLock()
        self._spare_controls: dict[int, list[_Control]] = {}
        self._watch = InterruptWatch(self.ask_all_to_stop)

    @property
    def code(self) -> "CudaCode":
        backend: Any = self.backend()
        code: CudaCode = backend.code
        return code

    def prepare_to_load(self, device: int) -> None:
        """Loading code blocks in the driver until every kernel has ended, which one on a channel may never do."""
        backend = self.backend()
        self.reap()
        if names := [launch._name for launch in list(self.running) if launch._cooperates]:
            raise Error(
                f"No code can be loaded while {names[0]} runs. Call wait() or cancel() on its launch, or press "
                "the stop button during any cell, such as time.sleep(9)."
            )
        backend.drain([device])
        # `using` loads gpuws's checksum kernel. Loading it later, for a declaration, would wait for the user's kernel.
        with backend.using(device):
            self._spare_controls.setdefault(device, []).append(self._take_control(device))
        self._start_housekeeping()

    def _take_control(self, device: int) -> _Control:
        spares = self._spare_controls.setdefault(device, [])
        with contextlib.suppress(IndexError):
            return spares.pop()
        on_host, on_device = self.code.lasting_memory(_CONTROLS_AT_ONCE * _CONTROL_BYTES, device)
        offsets = range(0, _CONTROLS_AT_ONCE * _CONTROL_BYTES, _CONTROL_BYTES)
        spares += [_Control(_Words.from_address(on_host + n), on_device + n) for n in offsets]
        return spares.pop()

    def start(
        self,
        name: str,
        device: int,
        start: Callable[[int, bytes], None],
        stream: Any,
        kept: object,
        cooperates: bool,
        runs_aside: bool,
    ) -> Launch:
        """`start(stream, task)` queues the kernel. `kept` lives until it has ended."""
        code = self.code
        if (capturing := code.capturing_stream()) is not None:
            if cooperates:
                raise Error(f"{name} takes a task or a channel, so it cannot be captured in a graph. Launch it apart.")
            launch = Launch(self, name, capturing if stream is None else stream, device)
            start(_stream_pointer(launch._stream), b"")
            return launch
        self._reap_oldest()
        if cooperates and not any(launch._cooperates for launch in list(self.running)):
            code.reserve_streams(device)  # It may never end, and transfers must be able to go on beside it.
        has_own_stream = runs_aside and stream is None
        if stream is None:
            stream = code.side_stream(device) if runs_aside else code.current_stream()
        launch, pointer = Launch(self, name, stream, device), _stream_pointer(stream)
        launch._kept, launch._cooperates = kept, cooperates
        # Work that waits for an idle device must not begin just as a kernel that may never end does.
        with self.idle.held_off() if cooperates else uninterrupted():
            try:
                if cooperates and not has_own_stream:
                    launch._mark_before = code.mark(pointer, device)
                start(pointer, self._give_control(launch, pointer) if cooperates else b"")
                launch._mark = code.mark(pointer, device, is_last=has_own_stream)
            except BaseException:
                launch._control = None  # The copy that clears it may still be queued, so it is not reused.
                raise
            self.running[launch] = None
            self.era += cooperates
        return launch

    def _give_control(self, launch: Launch, stream: int) -> bytes:
        self._watch.start()
        words, on_device = launch._control = self._take_control(launch._device)
        on_host = ctypes.addressof(words)
        ctypes.memset(on_host, 0, ctypes.sizeof(words))
        self.code.copy(on_device, on_host + _Words.zeros.offset, _Words.zeros.size, stream)
        return struct.pack("=2Q", on_host, on_device)

    def finish(self, launch: Launch) -> None:
        with self.lock:
            launch._note_progress()
            control, launch._control, launch._finished = launch._control, None, True
            self.running.pop(launch, None)
            if control is not None:
                self._spare_controls[launch._device].append(control)
        launch._kept = None

    def _reap_oldest(self) -> None:
        """Cheap enough for every launch, so that a loop of them does not hoard its arguments."""
        with contextlib.suppress(Error, RuntimeError, StopIteration):
            while next(iter(self.running)).done:
                pass

    def reap(self) -> None:
        for launch in list(self.running):
            try:
                launch.done  # noqa: B018
            except Error:
                # After a fatal CUDA error nothing runs any more.
                return

    def show_output(self) -> None:
        """Of the kernels that print and have ended."""
        if self.printing:
            with self._showing, contextlib.suppress(Error), output.from_c():
                for launch in [launch for launch in self.printing if launch.done]:
                    self.printing.remove(launch)
                    launch._marked().flush_printf()

    def ask_all_to_stop(self) -> None:
        for launch in list(self.running):
            launch._ask_to_stop()

    def stop_all(self, seconds: float) -> None:
        self.ask_all_to_stop()
        with contextlib.suppress(Error):
            wait_until(lambda: all(launch.done for launch in list(self.running) if launch._cooperates), seconds)
