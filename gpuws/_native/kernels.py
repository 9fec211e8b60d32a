"""The objects that a kernel cell binds: choosing an overload or an instance, checking a call, and launching."""

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

from .._errors import Error, hide_own_frames, public
from .._memory import foreign
from .._units import format_list, plural, round_up
from . import arguments, programs, shapes, templates
from .arguments import Unfit
from .launches import Launch, Launches
from .programs import Build, KernelSource
from .signatures import KernelSignature
from .templates import Template

_SLOT = 16


class Variant:
    """One compiled function on one device."""

    def __init__(self, launches: Launches, build: Build, signature: KernelSignature, device: int) -> None:
        self.signature = signature
        self._launches = launches
        self._build = build  # Keeps the module loaded.
        self._device = device
        backend, parameters = launches.backend(), signature.parameters
        self._function = build.functions(launches, device)[signature.symbol] if backend.name == "cuda" else None
        self._most_threads = self._function.most_threads if self._function else shapes.MOST_THREADS
        self._converters = [arguments.converter_for(p.type, backend, device) for p in parameters]
        sizes = [struct.calcsize(f"={converter.code}") for converter in self._converters]
        codes = (f"{c.code}{round_up(size, _SLOT) - size}x" for c, size in zip(self._converters, sizes, strict=True))
        self._packer = struct.Struct(f"={''.join(codes)}")
        self._offsets = [sum(round_up(size, _SLOT) for size in sizes[:count]) for count in range(len(sizes))]
        self._cooperates = any(p.type.kind in ("task", "channel") for p in parameters)
        self._buffers: list[tuple[Any, Any, int]] = []  # A launch frees the GIL, so each thread takes its own.

    def _new_buffer(self) -> tuple[Any, Any, int]:
        values = ctypes.create_string_buffer(self._packer.size + 1)
        pointers = (ctypes.c_void_p * (len(self._offsets) + 1))(*(ctypes.addressof(values) + n for n in self._offsets))
        return memoryview(values).cast("B"), pointers, ctypes.addressof(pointers)

    def quick_launcher(self) -> Any:
        """For a plain kernel: a function that launches the usual calls in about a microsecond, or gives None."""
        if self._function is None or self._cooperates or self._build.prints:
            return None
        launches, name, device, handle = self._launches, self.signature.name, self._device, self._function.handle
        quick, count = [converter.quick for converter in self._converters], len(self._converters)
        pack, call, buffers, new_buffer = self._packer.pack_into, operator.call, self._buffers, self._new_buffer
        start, current_stream = launches.code.launch, launches.code.current_stream
        captures = launches.code.captures_under_way  # During one, the stream may be PyTorch's.
        threads, failures = min(shapes.THREADS, self._most_threads), (struct.error, *launches.code.launch_errors)

        def launch(given: tuple[Any, ...], size: Any, grid: Any, block: Any) -> Launch | None:
            block = threads if block is None else block
            if type(block) is not int or block <= 0 or len(given) != count or captures:
                return None
            if grid is None and type(size) is int:
                grid = (size + block - 1) // block
            elif size is not None or type(grid) is not int:
                return None
            if grid <= 0:
                return None
            buffer, stream = buffers.pop() if buffers else new_buffer(), current_stream()
            try:
                pack(buffer[0], 0, *map(call, quick, given))
                start(handle, grid, 1, 1, block, 1, 1, 0, stream.ptr, buffer[2], 0)
            except failures:
                return None
            finally:
                buffers.append(buffer)
            return Launch(launches, name, stream, device)

        return launch

    def convert(self, given: Sequence[Any], kept: list[object]) -> list[Any]:
        """A value for each parameter; None for a task, and the channel itself for a channel."""
        signature, remaining, values = self.signature, iter(given), []
        if len(given) != len(signature.given):
            raise Error(f"{signature} takes {plural(len(signature.given), 'argument')}, not {len(given)}.")
        for parameter, converter in zip(signature.parameters, self._converters, strict=True):
            try:
                values.append(None if parameter.type.kind == "task" else converter.thorough(next(remaining), kept))
            except Unfit as problem:
                raise arguments.refusal(signature.name, parameter, problem) from None
        return values

    def launch(self, given: Sequence[Any], size: Any, grid: Any, block: Any, shared: Any, stream: Any) -> Launch:
        kept: list[object] = [self._build]
        values, name, function = self.convert(given, kept), self.signature.name, self._function
        blocks, threads = shapes.launch_shape(size, grid, block, self._most_threads)
        if function is None:
            raise Error(f"{name} compiled and the call is sound, but a launch needs a GPU. %gpu doctor says more.")
        if not hasattr(type(shared), "__index__") or not 0 <= shared <= function.most_shared:
            raise Error(f"shared= must be a number of bytes from 0 to {function.most_shared}, not {shared!r:.40}.")
        kinds = [parameter.type.kind for parameter in self.signature.parameters]
        channels = [value for value, kind in zip(values, kinds, strict=True) if kind == "channel"]

        def start(on: int, task: bytes) -> None:
            for position, kind in enumerate(kinds if self._cooperates else ()):
                if kind in ("task", "channel"):
                    element = self.signature.parameters[position].type.target
                    values[position] = task if element is None else values[position]._kernels_end(task, element.size)
            buffer = self._new_buffer()
            self._packer.pack_into(buffer[0], 0, *values)
            if min(blocks):
                self._start(function.handle, *blocks, *threads, shared, on, buffer[2], 0)

        launch = self._launches.start(name, self._device, start, stream, kept, self._cooperates, bool(channels))
        for channel in channels:
            channel._launch = launch
        if self._build.prints:
            launch._expect_output()
        return launch

    def _start(self, *parameters: int) -> None:
        code = self._launches.code
        try:
            code.launch(*parameters)
        except code.launch_errors as error:
            if code.mend_thread(error):
                return self._start(*parameters)
            remedy = "Restart the kernel." if self._launches.backend().fatal_error() else "Try a smaller block."
            raise Error(f"{self.signature.name} could not be launched ({error}). {remedy}") from None


class Kernel:
    """Call it with the kernel's arguments, and `size=` or `grid=`. `kernel[...]` instantiates a template."""

    def __init__(
        self, launches: Launches, source: KernelSource, name: str, template: Template | None, instance: str | None
    ):
        self.__name__ = name
        self._launches = launches
        self._source = source
        self._template = template
        self._instance = instance
        self._backend = launches.backend()
        self._variants: dict[int, list[Variant]] = {}
        self._instances: dict[str, Kernel] = {}
        variants = self._present_variants()
        self._texts = [str(template)] if template else [str(variant.signature) for variant in variants]
        self._quick = variants[0].quick_launcher() if len(variants) == 1 and not template else None
        if self._quick and len(self._backend.cards) > 1:
            self._quick = functools.partial(self._if_current, self._backend.current_device(), self._quick)

    def _if_current(self, device: int, launch: Any, *call: Any) -> Any:
        return launch(*call) if self._backend.current_device() == device else None

    def _present_variants(self) -> list[Variant]:
        device = self._backend.current_device()
        if device not in self._variants:
            build = build_for(self._launches, self._source, self._instance)
            own = [s for s in build.signatures if self._instance or s.name.partition("<")[0] == self.__name__]
            self._variants[device] = [Variant(self._launches, build, signature, device) for signature in own]
        return self._variants[device]

    def __call__(
        self, *given: Any, size: Any = None, grid: Any = None, block: Any = None, shared: int = 0, stream: Any = None
    ) -> Launch:
        quick = self._quick
        launch: Launch | None = quick(given, size, grid, block) if quick and stream is None and not shared else None
        if launch is not None:
            return launch
        try:
            return self._choose(given).launch(given, size, grid, block, shared, stream)
        except BaseException as error:
            del given
            hide_own_frames(error)
            raise

    def _choose(self, given: Sequence[Any]) -> Variant:
        variants = self._present_variants()
        if len(variants) == 1 and self._template is None:
            return variants[0]
        fitting, refusals = [], []
        for variant in variants:
            try:
                variant.convert(given, [])
                fitting.append(variant)
            except Error as error:
                refusals.append(str(error))
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise Error(
                f"The call fits {' and '.join(str(variant.signature) for variant in fitting)}. Give the functions "
                f"names of their own, or pick an instance with {self.__name__}[...]."
            )
        if self._template is None:
            raise Error("\n  ".join([f"The call fits no {self.__name__}:", *refusals]))
        dtypes = [getattr(foreign.as_native(a, self._backend.xp), "dtype", None) for a in given]
        if (deduced := self._template.deduce(dtypes)) is None:
            raise Error(f"The call does not tell the arguments of {self._template}. Write {self.__name__}[...](...).")
        return self[deduced]._choose(given)

    @public
    def __getitem__(self, given: Any) -> "Kernel":
        text = ", ".join(map(templates.argument_text, given if isinstance(given, tuple) else (given,)))
        if self._template is None and not any("<" in text.partition("(")[0] for text in self._texts):
            raise Error(f"{self.__name__} is not a template. Launch it as {self.__name__}(..., grid=, block=).")
        if text not in self._instances:
            instance = f"{self._template.path if self._template else self.__name__}<{text}>"
            self._instances[text] = Kernel(self._launches, self._source, self.__name__, None, instance)
            if names := build_for(self._launches, self._source, instance).variables:
                self._launches.say(
                    f"{instance} is compiled apart, so it has its own copy of {format_list(names)}. To share a "
                    "variable between kernels, pass it as an array."
                )
        return self._instances[text]

    def succeed(self, old: Any) -> None:
        """A template's errors show only in its instances, so compile those in use before replacing `old`."""
        if self._template is not None and getattr(old, "_template", None) == self._template:
            for text in list(old._instances):
                try:
                    self[text]
                except Error as error:
                    remedy = f"The kernels are as they were. To give up that instance: del {self.__name__}"
                    raise Error(f"{error}\n{remedy}") from None

    def __repr__(self) -> str:
        return "\n".join(self._texts)


def build_for(launches: Launches, source: KernelSource, instance: str | None = None) -> Build:
    backend = launches.backend()
    backend.require_no_fatal_error()
    architecture = launches.code.architecture(backend.current_device()) if backend.name == "cuda" else None
    return programs.build(source, architecture, instance)


def kernels_of(launches: Launches, source: KernelSource, build: Build) -> dict[str, Kernel]:
    found = {template.name: template for text in (*source.headers, source.body) for template in templates.find(text)}
    # Headers such as CUB's bring kernels of their own.
    names = [name for s in build.signatures if not s.symbol.startswith("_ZN3cub") for name in s.name.split("<")[:1]]
    if not names and not found:
        raise Error("The cell compiles, but has no __global__ function to bind. Add one.")
    return {name: Kernel(launches, source, name, found.get(name), None) for name in dict.fromkeys([*names, *found])}
