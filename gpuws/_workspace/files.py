"""The public functions for loading and saving arrays, and what the magics share with them."""

import ast
import contextlib
import functools
import importlib.util
import math
import operator
import os
import re
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._data import loading, saving
from .._data.mover import Pair
from .._data.stored import FileExtras, StoredArray
from .._declarations import file_reads
from .._entries.entry import Entry, refuse_on_cluster
from .._errors import Error, public
from .._memory import foreign
from .._memory.backend import Array, bytes_layout
from .._memory.dtypes import as_dtype, is_float8
from .._memory.extras import pip_command
from .._process import once
from .._units import format_list, parse_size, printable
from .._values import conversion
from .._values.adapters import tensors
from .._values.conversion import Key
from .transfers import the_copier, to_host
from .workspace import the_runtime

_UNSAVEABLE = re.compile("[\0-\x1f\ud800-\udfff]")

_LOAD = re.compile(r"""load \w+ ('(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*")(?: --key .*)?""")  # A declaration's text.


@public
def load(path: str | os.PathLike[str], key: str | None = None, framework: str | None = None) -> Any:
    """Read a .npy, .npz or .safetensors file onto the current device. An archive gives a dict, or its member `key`.

    With `framework="torch"` the arrays are PyTorch tensors.
    """
    path, copier = loading.path_text(path), the_copier()
    if key is not None and not isinstance(key, str):
        raise Error(f"key must be the name of a member, not {key!r:.60}.")
    if framework not in (None, "torch"):
        raise Error(f"framework cannot be {framework!r:.60}. Give 'torch', or leave it out for arrays.")

    def new_bytes(sizes: list[int]) -> list[Array]:
        return list(copier.new_arrays(dict(enumerate(map(bytes_layout, sizes))), on_device=True).values())

    label, file_extras = printable(os.path.basename(path)), list[FileExtras]()
    with loading.opened(path, key, as_tensors=framework is not None, tell=file_extras.append) as found:
        if framework is not None:
            loaded = _as_tensors(label, found, new_bytes)
        else:
            members = found if isinstance(found, dict) else {"": found}
            arrays = copier.new_arrays({name: stored.layout for name, stored in members.items()}, on_device=True)
            copier.mover.upload([Pair(arrays[name], stored) for name, stored in members.items()], f"loading {label}")
            loaded = arrays if isinstance(found, dict) else arrays[""]
    _note_loaded(loaded, *file_extras)
    return loaded


def load_tensors(name: str, found: StoredArray | dict[str, StoredArray]) -> Any:
    """Read straight into the workspace's memory, for a declaration."""
    runtime = the_runtime()
    device = runtime.backend().current_device()
    return _as_tensors(name, found, lambda sizes: runtime.intake.allocate(name, sizes, device))


def _as_tensors(
    label: str, found: StoredArray | dict[str, StoredArray], new_bytes: Callable[[list[int]], list[Array]]
) -> Any:
    if importlib.util.find_spec("torch") is None:
        raise Error(f"Loading {label} as tensors needs PyTorch. Load arrays, or run {pip_command('install torch')}")
    members = found if isinstance(found, dict) else {"": found}
    # An empty tensor gets a byte too, by which it is on the right device.
    memories = dict(zip(members, new_bytes([max(stored.nbytes, 1) for stored in members.values()]), strict=True))
    the_copier().mover.upload([Pair(memories[name], stored) for name, stored in members.items()], f"loading {label}")
    loaded = {name: tensors.tensor_on(memories[name], stored.layout) for name, stored in members.items()}
    return loaded if isinstance(found, dict) else loaded[""]


@public
def save(path: str | os.PathLike[str], a: Any, compress: bool = False, shard_size: int | str = "5GB") -> None:
    """Write an array, or a dict of them, in the format that the suffix names. The old file stays until it is whole.

    In an archive, a single array is named after the file. `compress` is for .npz, and `shard_size` for a
    path that ends in .safetensors.index.json.
    """
    if foreign.family_of(type(path)) or isinstance(path, Mapping):
        raise Error("The path comes first: gpuws.save(path, array)")
    save_as(loading.path_text(path), None, a, compress, shard_size)


def save_as(path: str, name: str | None, value: Any, compress: bool = False, shard_size: int | str = "5GB") -> int:
    """Returns the bytes of data. `name` is that of a single array, in messages and archives."""
    store = the_runtime().store
    entry = (store.entry(name) if name else None) or next((e for e in store.current() if e.is_value(value)), None)
    name = name or saving.stem_of(path)
    return _save(path, name, _to_save(name, value), value, entry, compress, shard_size)


def _to_save(name: str, value: Any) -> dict[Key, Array]:
    """The arrays in `value`. Neither CuPy nor DLPack takes 8-bit floats, so such tensors go to the host as bytes."""
    given = value if isinstance(value, Mapping) else {None: value}
    narrow = {key: item for key, item in given.items() if tensors.is_tensor(item) and "float8" in str(item.dtype)}
    as_bytes = {key: item.detach().view(sys.modules["torch"].uint8) for key, item in narrow.items()}
    plain = {**given, **as_bytes} if given is value else as_bytes.get(None, value)
    sources = conversion.sources_of(name, plain, the_copier().backend.xp)
    for key, item in narrow.items():
        sources[key] = to_host(sources[key]).view(as_dtype(str(item.dtype).removeprefix("torch.")))
    return sources


def save_buffers(path: str, entry: Entry, compress: bool) -> int:
    """Save an object's buffers under their paths. The object need not be one that can still be put together."""
    runtime = the_runtime()
    refuse_on_cluster([entry], "saved")
    if entry.recording.kind in ("dict", "OrderedDict", "Tensor"):
        with contextlib.suppress(Error):
            runtime.contents.put_together(entry)
    value = entry.value()
    items = list(value.values()) if isinstance(value, Mapping) else [value]
    # A state dict is saved by its own keys and shapes, to be loaded again.
    if items and all(map(tensors.is_tensor, items)):
        return _save(path, entry.name, _to_save(entry.name, value), value, entry, compress)
    if entry.state == "live":
        runtime.recorder.record(entry, math.inf)
    arrays: dict[Key, Array] = {}
    for member, memory in zip(entry.members, runtime.store.arrays_of(entry) or (), strict=True):
        assert member.buffer is not None
        dtype = as_dtype(member.buffer.dtype)
        if is_float8(dtype) and not isinstance(memory, np.ndarray):  # CuPy has no such dtype.
            memory = to_host(memory)
        arrays[member.key] = memory.view(dtype).reshape(member.buffer.shape)
    if not arrays:
        raise Error(f"{entry.name} has no buffers to save. Use its own means, or pickle.")
    is_single = len(arrays) == 1 and saving.suffix_of(path) == ".npy"
    return _save(path, entry.name, {None: arrays.popitem()[1]} if is_single else arrays, None, entry, compress)


def _save(
    path: str,
    name: str,
    sources: dict[Key, Array],
    value: object,
    entry: Entry | None,
    compress: bool,
    shard_size: int | str = "5GB",
) -> int:
    suffix, copier, shown = saving.suffix_of(path), the_copier(), printable(path)
    arrays = {name if key is None else str(key): array for key, array in sources.items()}
    if suffix == ".npy" and None not in sources:
        raise Error(f"Cannot save {shown}: a .npy file holds one array. Save a dict as .npz or .safetensors.")
    if len(arrays) < len(sources) or any(_UNSAVEABLE.search(key) for key in arrays if suffix != ".npy"):
        raise Error(f"Cannot save {shown}: as text, the arrays' names must be distinct and printable. Rename them.")
    if compress and suffix != ".npz":
        raise Error(f"Cannot save {shown}: only .npz can be compressed. Change the suffix, or do not compress.")
    try:
        shard_bytes = parse_size(shard_size) if isinstance(shard_size, str) else operator.index(shard_size)
    except (TypeError, ValueError):
        raise Error(f"shard_size cannot be {shard_size!r}. Give a size such as '2GB'.") from None
    carried = _carried_over(value, entry, path, arrays)
    saver = saving.Saver(path, arrays, copier.fetch, carried.extras)
    saver.save(compress, shard_bytes)
    if losses := [*carried.losses, *saver.losses()]:
        the_runtime().notices.say(f"{shown} was saved without {' and '.join(losses)}.")
    if numbered := [str(key) for key in sources if isinstance(key, int)]:
        the_runtime().notices.say(f"{shown} holds keys as text, so {format_list(numbered, 3)} will load as str.")
    return sum(array.nbytes for array in arrays.values())


# Saving a value keeps what else the file held that it was loaded from.


class _CarriedOver(NamedTuple):
    extras: FileExtras
    losses: list[str]  # What the file that is being replaced has, and the new one will not.


def _loaded() -> dict[int, tuple[weakref.ref[Any], FileExtras]]:
    """By id, the arrays that `gpuws.load` read from a file with more than arrays in it."""
    return once("arrays with extras", dict)


def _arrays_in(value: object) -> Collection[object]:
    return value.values() if isinstance(value, Mapping) else [value]


def _note_loaded(value: object, extras: FileExtras) -> None:
    loaded = _loaded()
    for array in _arrays_in(value) if extras else ():
        loaded[id(array)] = weakref.ref(array, functools.partial(loaded.pop, id(array))), extras


def _declared_from(entry: Entry | None) -> str | None:
    signature = entry and entry.origin.signature
    load = _LOAD.fullmatch(signature.text) if signature else None
    return ast.literal_eval(load[1]) if load else None


def _carried_over(value: object, entry: Entry | None, path: str, members: Collection[str]) -> _CarriedOver:
    """For saving `value`, which is `entry`'s if it has one, as `members` at `path`."""
    # A declaration that saves must not come to depend on the file that it replaces.
    source, old = _declared_from(entry), None if file_reads.is_watching() else loading.inventory(path)
    extras = next((found[1] for found in map(_loaded().get, map(id, _arrays_in(value))) if found), None)
    if extras is None and source is not None and (inventory := loading.inventory(source)):
        extras = inventory.extras
    if old is None:
        return _CarriedOver(extras or FileExtras(), [])
    gone = [name for name in old.members if name not in members]
    losses = [f"the old file's {format_list(gone)}"] if gone else []
    if not extras and len(gone) < len(old.members):  # They share names, so this is taken to be an edit of that file.
        extras = old.extras
    elif old.extras != extras:
        losses += [f"{loss} of the old file" for loss in old.extras.lost_in(False, False, False)]
    return _CarriedOver(extras or FileExtras(), losses)
