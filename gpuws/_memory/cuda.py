"""The CUDA backend: CuPy arrays on shareable blocks, or on plain allocations where there are none."""

import contextlib
import errno
import functools
import io
import os
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cu

from .._errors import Error
from .._units import GiB
from . import capabilities, captures, cuda_blocks, cuda_capabilities, extras, nvml, system
from .backend import RAM_CARD, Array, Backend, Block, DeviceState, Layout, Owner, piece_indices
from .bus import Fence, JointFence
from .cuda_bus import CudaBus
from .cuda_checksum import Checksummer
from .cuda_code import CudaCode
from .cuda_context import Context, check
from .host import HostBackend, host_checksum
from .scans import Scan, Scanned

_RAM_RESERVE = GiB  # Parked pages are locked, so the system must be left something to run in.


@dataclass
class _OpenDevice:
    context: Context
    memory: cuda_blocks.VirtualMemory
    checksum: Checksummer


def _text(buffer: bytes) -> str:
    return buffer.split(b"\0")[0].decode()


def _architecture(device: int) -> int:
    attribute = cu.CUdevice_attribute
    major = check(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = check(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return int(10 * major + minor)


def _card(get_uuid: Callable[[int], Any], device: int) -> str:
    return f"GPU-{uuid.UUID(bytes=bytes(check(get_uuid(device)).bytes))}"


class CudaBackend(Backend):
    name = "cuda"
    xp = cupy

    def __init__(self, shareable: bool) -> None:
        check(cu.cuInit(0))
        devices = range(check(cu.cuDeviceGetCount()))
        # In CUDA 12 the plain call gives all the MIG slices of a card the same identifier. CUDA 13 has only the other.
        self.cards = tuple(_card(getattr(cu, "cuDeviceGetUuid_v2", cu.cuDeviceGetUuid), d) for d in devices)
        self.earlier_cards = {_card(cu.cuDeviceGetUuid, d): self.cards[d] for d in devices}
        self._names = [_text(check(cu.cuDeviceGetName(128, d))) for d in devices]
        self._pci_bus_ids = [_text(check(cu.cuDeviceGetPCIBusId(32, d))) for d in devices]
        self._architectures = [_architecture(d) for d in devices]
        self._total_bytes = [int(check(cu.cuDeviceTotalMem(d))) for d in devices]
        self.shareable = (
            shareable and sys.platform == "linux" and all(map(cuda_capabilities.has_shareable_memory, devices))
        )
        self.release_waits = not self.shareable
        off = capabilities.switched_off()
        self._peers = [[] if "peer_access" in off else cuda_capabilities.peers_of(d, len(devices)) for d in devices]
        self._capabilities = [
            cuda_capabilities.capabilities_of(d, len(devices), functools.partial(self._trial, d), off) for d in devices
        ]
        if self.shareable:
            self.granularity = max(self.granularity, *(self._virtual_memory(d).granularity() for d in devices))
        self._captures = captures.of_process()
        self.follow_captures()
        self._contexts: dict[int, Context] = {}
        self._open_devices: dict[int, _OpenDevice] = {}
        self._opening = threading.RLock()
        self._forked = False
        self._fatal_error: str | None = None
        self._ram = HostBackend(self.shareable, RAM_CARD)
        self.code = CudaCode(self._context)
        self.bus = CudaBus(lambda: self._context(self.current_device()))

    def _virtual_memory(self, device: int, is_read_only: bool = False) -> cuda_blocks.VirtualMemory:
        return cuda_blocks.VirtualMemory(device, self._peers[device], self._capabilities[device], is_read_only)

    def _trial(self, device: int, **options: bool) -> None:
        with self._context(device):
            self._virtual_memory(device).trial(**options)

    def _is_slice(self, device: int) -> bool:
        return " MIG " in self._names[device]

    def _compiler_problem(self, device: int) -> str | None:
        architecture = self._architectures[device]
        if architecture >= extras.OLDEST_CARD_OF_CUDA_13 or cupy.cuda.runtime.runtimeGetVersion() < 13000:
            return None
        return (
            f"CUDA 13 cannot compile for {self._names[device]} (sm_{architecture}). Change to CUDA 12, and restart: "
            f"{extras.pip_command('uninstall -y cupy-cuda13x')} && {extras.install_command('cuda12')}"
        )

    def findings(self, device: int) -> list[tuple[str, str]]:
        rows = [("architecture", self._compiler_problem(device) or f"sm_{self._architectures[device]}")]
        if self._is_slice(device):
            rows.append(("MIG", "this is one slice of a card. Its arrays can be reattached only on the same slice."))
        asked: list[capabilities.Capability] = ["own_memory", "context_events"]
        # A trial needs a context, which takes memory, so the cards that this process does not use are left alone.
        if self.shareable and device in self.active_devices() and not self.fatal_error():
            asked += ["host_blocks", "host_access", "rdma"]
        if len(self.cards) > 1:
            asked.append("peer_access")
        return rows + [(name, self._capabilities[device].describe(name)) for name in asked]

    def _context(self, device: int) -> Context:
        if self._forked:
            raise Error("CUDA cannot be used in a forked child. Start workers with the 'spawn' method.")
        if device not in self._contexts:
            try:
                self._contexts.setdefault(device, Context(device, self._capabilities[device].has("context_events")))
            except Error as error:
                raise Error(
                    f"Device {device} ({self._names[device]}) is full or busy. {error} nvidia-smi and "
                    "`gpuws ls` show what holds it; GPUWS_BACKEND=host works without it."
                ) from None
        return self._contexts[device]

    def _open(self, device: int | None) -> _OpenDevice:
        assert device is not None
        context = self._context(device)
        with self._opening:
            if device not in self._open_devices:
                if problem := self._compiler_problem(device):
                    raise Error(problem)
                with cupy.cuda.Device(device):
                    memory = self._virtual_memory(device)
                    self._open_devices[device] = _OpenDevice(context, memory, Checksummer())
        return self._open_devices[device]

    def serving(self, card: str) -> Backend:
        return self._ram if card == RAM_CARD else self

    def create(self, size: int, device: int) -> Block:
        block = Block(size, self.cards[device], device, shareable=self.shareable)
        opened = self._open(device)
        with opened.context:
            if self.shareable:
                opened.memory.create(block)
            else:
                block.address = int(check(cu.cuMemAlloc(size)))
        return block

    def create_parked(self, size: int, device: int, directory: str | None) -> Block:
        block = Block(size, self.cards[device], device, parked=True)
        opened = self._open(device)
        with opened.context:
            opened.memory.create(block)
        return block

    def release(self, block: Block) -> None:
        if self._forked:
            return
        opened = self._open(block.device)
        with opened.context:
            if self.shareable:
                opened.memory.release(block)
            else:
                check(cu.cuMemFree(block.address))
        block.close_descriptor()

    def export(self, block: Block) -> int:
        if block.descriptor is not None:  # The driver will not export an imported block again.
            return os.dup(block.descriptor)
        opened = self._open(block.device)
        try:
            with opened.context:
                return opened.memory.export(block)
        except Error as error:
            raise OSError(errno.EMFILE, str(error)) from None

    def attach(self, block: Block) -> None:
        opened = self._open(block.device)
        with opened.context:
            is_read_only, device = block.is_read_only, block.device or 0
            (self._virtual_memory(device, is_read_only) if is_read_only else opened.memory).attach(block)

    def move(self, block: Block, parked: bool, directory: str) -> Callable[[], None]:
        opened = self._open(block.device)
        with opened.context:
            old_handle = opened.memory.move(block, parked, opened.context.stream)
        old = Block(block.size, block.card, descriptor=block.descriptor)
        block.descriptor = None

        def give_back() -> None:
            old.close_descriptor()
            with opened.context:
                check(cu.cuMemRelease(old_handle))

        return give_back

    def why_no_parking(self) -> str | None:
        devices = (self._capabilities[device] for device in self.active_devices())
        return next(filter(None, (each.why_not("own_memory") or each.why_not("host_blocks") for each in devices)), None)

    def parking_room(self, directory: str) -> tuple[int, str]:
        if not self.shareable or self.why_no_parking():
            return 0, "host RAM, which this device cannot use,"
        return max(system.available_ram() - _RAM_RESERVE, 0), "host RAM"

    def make_owner(self, address: int, nbytes: int) -> Owner:
        return np.empty(0)

    def wrap(self, owner: Owner, address: int, device: int, layout: Layout) -> Array:
        memory = cupy.cuda.UnownedMemory(address, layout.nbytes, owner, device)
        # CuPy expects a null pointer of an empty array. Its memory keeps the address, by which holders are found.
        pointer = cupy.cuda.MemoryPointer(memory, 0 if layout.nbytes else -address)
        return cupy.ndarray(layout.shape, layout.dtype, pointer, order=layout.order)

    def write(self, target: Array, source: Array) -> None:
        if target.size == 0:
            return
        if target.flags.f_contiguous and not target.flags.c_contiguous:
            target, source = target.T, source.T
        with target.device:
            if source.device != target.device:
                for index in piece_indices(target.shape, target.nbytes):
                    # Through RAM, which needs no peer access, and after the work on the source's own stream.
                    with source.device:
                        piece = source[index].get()
                    target[index] = cupy.asarray(piece, blocking=True)
            elif source.flags.c_contiguous and target.flags.c_contiguous:
                target.data.copy_from_device_async(source.data, target.nbytes)
            else:
                cupy.copyto(target, source)
            # The source may belong to another framework, which reuses it as soon as it is dropped.
            cupy.cuda.get_current_stream().synchronize()

    def copy_bytes(self, device: int, copies: Sequence[tuple[int, int, int]]) -> None:
        with (context := self._open(device).context):
            for target, source, nbytes in copies:
                check(cu.cuMemcpyDtoDAsync(target, source, nbytes, context.stream))
            check(cu.cuStreamSynchronize(context.stream))

    def scan(self, device: int, scans: Sequence[Scan]) -> list[Scanned]:
        with self.using(device):
            return self._open(device).checksum.scan(scans)

    def checksums(self, arrays: Sequence[Array]) -> list[int]:
        by_device: dict[int, dict[int, Scan]] = {}
        for position, array in enumerate(arrays if len(arrays) > 1 else ()):
            if isinstance(array, cupy.ndarray) and (array.flags.c_contiguous or array.flags.f_contiguous):
                by_device.setdefault(array.device.id, {})[position] = Scan(array.data.ptr, array.nbytes)
        found: dict[int, Scanned] = {}
        for device, scans in by_device.items():
            found.update(zip(scans, self.scan(device, list(scans.values())), strict=True))
        return [found[n].checksum if n in found else self.checksum(array) for n, array in enumerate(arrays)]

    def checksum(self, array: Array) -> int:
        if isinstance(array, np.ndarray):
            return host_checksum(array)
        opened = self._open(array.device.id)
        with array.device:
            return opened.checksum(array)

    def state(self, device: int) -> DeviceState:
        pci_bus_id = self._pci_bus_ids[device]
        free, total = None, self._total_bytes[device]
        # Asking CUDA about a card that has no context yet would create one, which takes memory.
        if self.has_context(device):
            with contextlib.suppress(Error), self._context(device):
                free, total = check(cu.cuMemGetInfo())
        asks_nvml = not self._forked and not self._is_slice(device)  # Its figures are those of the whole card.
        if not self._forked and not self._capabilities[device].has("own_memory"):
            free = min(system.available_ram(), total)  # The driver counts the page cache as taken.
        elif free is None and asks_nvml:
            free = nvml.free_bytes(pci_bus_id)
        busy = nvml.utilisation(pci_bus_id) if asks_nvml else None
        return DeviceState(self._names[device], total, free, busy)

    def device_holding(self, address: int, nbytes: int) -> int | None:
        attribute = cu.CUpointer_attribute
        with self._context(self.current_device()):
            status, kind = cu.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
            if status != cu.CUresult.CUDA_SUCCESS or int(kind) != int(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE):
                return None
            device = int(cupy.cuda.runtime.pointerGetAttributes(address).device)
        with self._context(device):
            status, start, size = cu.cuMemGetAddressRange(address)
        return device if status == cu.CUresult.CUDA_SUCCESS and address + nbytes <= int(start) + size else None

    def _in_use(self, device: int) -> bool:
        return device in self._contexts or bool(cu.cuDevicePrimaryCtxGetState(device)[2])

    def has_context(self, device: int) -> bool:
        return not self._forked and not self._fatal_error and self._in_use(device)

    def current_device(self) -> int:
        return 0 if self._forked or self._fatal_error else int(cupy.cuda.runtime.getDevice())

    def active_devices(self) -> list[int]:
        return [d for d in range(len(self.cards)) if self._in_use(d)] or [self.current_device()]

    def using(self, device: int) -> AbstractContextManager[object]:
        self._open(device)
        selection: AbstractContextManager[object] = cupy.cuda.Device(device)
        return selection

    def fence(self, device: int) -> Fence | None:
        try:
            context = self._context(device)
            peers = [self._context(peer) for peer in self._peers[device] if self._in_use(peer)]
            with self._captures.lock:
                if self._fatal_error or self._captures.may_be_under_way():
                    return None
                # Kernels on a peer can read this device's memory too.
                return JointFence([each.fence() for each in (context, *peers)]) if peers else context.fence()
        except (Error, RuntimeError):
            # There has been a fatal CUDA error, or CUDA may not be called on this thread.
            return None

    def follow_captures(self) -> None:
        self._captures.follow_libraries()

    def wait_all_idle(self, seconds: float) -> bool:
        return not self._forked and super().wait_all_idle(seconds)

    def fatal_error(self) -> str | None:
        if self._fatal_error is None and not self._forked:
            errors = (context.fatal_error() for context in list(self._contexts.values()))
            self._fatal_error = next(filter(None, errors), None)
            if self._fatal_error:
                _silence_destructors()
        return self._fatal_error

    def enter_background_thread(self) -> None:
        # In the default mode, polling an event here would spoil another thread's graph capture.
        cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def leave_to_parent(self, blocks: list[Block]) -> None:
        self._forked = True
        self._ram.leave_to_parent([block for block in blocks if block.card == RAM_CARD])
        if sys.platform == "linux":
            _close_driver_files()


def _close_driver_files() -> None:
    """The driver's own open files would keep all of the parent's memory taken after its death."""
    null = os.open(os.devnull, os.O_RDWR)
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/dev/nvidia"):
                # The descriptor is replaced and not closed, as libcuda would use its number for whatever file came
                # next.
                os.dup2(null, int(name), inheritable=False)
    os.close(null)


def _silence_destructors() -> None:
    """After a fatal error every CuPy destructor fails, and each would print that error again."""
    # Only closure variables are used below: module globals are gone by the time these run at exit.
    repeats = (cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError)
    is_subclass = issubclass
    report_unraisable, report_uncaught = sys.unraisablehook, sys.excepthook

    def unraisable(details: Any) -> None:
        if not is_subclass(details.exc_type, repeats):
            report_unraisable(details)

    def uncaught(kind: Any, error: Any, traceback: Any) -> None:
        # Cython reports a destructor's error here too. A script's own last error starts in Python code.
        from_destructor = traceback is None or traceback.tb_frame.f_code.co_filename.endswith(".pyx")
        if not (from_destructor and is_subclass(kind, repeats)):
            report_uncaught(kind, error, traceback)

    sys.unraisablehook, sys.excepthook = unraisable, uncaught
    # The last destructors run after the hooks are gone. Python goes back to this stream only after the exit handlers.
    sys.__stderr__ = io.StringIO()  # type: ignore[assignment, misc]
