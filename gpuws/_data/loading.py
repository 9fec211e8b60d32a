"""Telling a file's format by its content, and finding its arrays without reading them yet."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

from .._errors import Error, suggestion
from .._memory.dtypes import is_float8
from .._units import format_list, printable
from . import advice, npy, npz, safetensors_file
from .shards import INDEX_ENDING, INDEX_SUFFIX
from .stored import DataFile, FileExtras, Inventory, StoredArray

MOST_MEMBERS = 100_000

_ONE_OF_SEVERAL = re.compile(r"-\d+-of-(?!0*1\D)\d+")
_NOT_THE_DATA = (b"<", b"version https://git-lfs")  # An error page and a pointer have advice of their own.


def path_text(path: str | os.PathLike[str]) -> str:
    try:
        text = os.path.expanduser(os.fsdecode(path))
    except TypeError:
        raise Error(f"A path must be text or a pathlib.Path, not {type(path).__name__}.") from None
    if not text or "\0" in text:
        raise Error(f"{text!r} is not a path. Give the name of a file.")
    return text


def checkpoint_in(directory: str) -> str:
    """The file that loading this directory reads."""
    shown = printable(directory)
    try:
        names = sorted(os.listdir(directory))
    except OSError as error:
        raise Error(f"Cannot load {shown}: {error.strerror}. Check its permissions.") from None
    names = [name for name in names if not name.startswith(".")]
    indexes = list(filter(INDEX_ENDING.search, names))
    singles = [name for name in names if name.lower().endswith(".safetensors")]
    if indexes:  # If a single file lies beside an index of the same name, either could be the newer save.
        singles = [name for name in singles if any(index.startswith(f"{name}.") for index in indexes)]
    found = [*indexes, *singles]
    if not indexes and any(map(_ONE_OF_SEVERAL.search, found)):
        raise Error(f"Cannot load {shown}: it holds shards, but no *{INDEX_SUFFIX}. Finish the download or copy.")
    if len(found) > 1:
        raise Error(f"Cannot load {shown}: it holds {format_list(found)}. Give the path of one.")
    if not found:
        raise Error(f"Cannot load {shown}: it is a directory with no safetensors checkpoint. Give a file's path.")
    return os.path.join(directory, found[0])


@contextlib.contextmanager
def opened(
    path: str,
    key: str | None,
    name: str = "x",
    as_tensors: bool = False,
    tell: Callable[[FileExtras], object] = lambda extras: None,
) -> Iterator[StoredArray | dict[str, StoredArray]]:
    """The file's array or arrays, checked against its size. `name` is for the declarations in advice.

    `tell` is given what else the file holds.
    """
    with contextlib.closing(_data_file(path)) as file:
        start = file.read(0, 512)
        if start.startswith(npy.MAGIC):
            if key is not None:
                raise file.refusal("a .npy file holds one array, which has no key. Leave the key out")
            array = npy.open_array(file)
            tell(file.extras)
            yield array
            return
        archive = _archive(file, start, name)
        if key is not None and key not in archive.entries:
            names = list(archive.entries)
            hint = suggestion(key, names[:1000])
            raise file.refusal(f"it has no such member.{hint} It has {format_list(names, 10) or 'none'}", key)
        if key is None and len(archive.entries) > MOST_MEMBERS:
            raise file.refusal(f"it has more than {MOST_MEMBERS:,} members. Pick one with --key or key=")
        members = {member: archive.open_array(member) for member in (archive.entries if key is None else [key])}
        for member, stored in members.items():
            if is_float8(stored.layout.dtype) and not as_tensors:
                raise stored.file.refusal(
                    f"CuPy cannot hold its dtype, {stored.layout.dtype}. --torch or framework='torch' loads it as "
                    "a PyTorch tensor; --key or key= loads another member alone",
                    member,
                )
        tell(file.extras)
        yield members if key is None else members[key]


def inventory(path: str) -> Inventory | None:
    """What a file holds, even if not all of it could be loaded. None if it is missing or cannot be understood."""
    if not os.path.exists(path):
        return None
    with contextlib.suppress(Error), contextlib.closing(_data_file(path)) as file:
        start = file.read(0, 512)
        if start.startswith(npy.MAGIC):
            npy.open_array(file)
            return Inventory([], file.extras)
        archive = _archive(file, start, "x")
        for member in archive.entries if isinstance(archive, safetensors_file.Shards) else ():
            with contextlib.suppress(Error):
                archive.open_array(member)  # This reads its shard's metadata.
        return Inventory(list(archive.entries), file.extras)
    return None


def _data_file(path: str) -> DataFile:
    return DataFile(checkpoint_in(path) if os.path.isdir(path) else path)


def _archive(
    file: DataFile, start: bytes, name: str
) -> npz.Archive | safetensors_file.Archive | safetensors_file.Shards:
    if start.startswith(npz.MAGICS):
        archive = npz.Archive(file)
        filenames = [entry.filename for entry in archive.entries.values()]
        if filenames and not any(filename.endswith(".npy") for filename in filenames):
            raise file.refusal(advice.for_zip(file.path, filenames, name))
        return archive
    if safetensors_file.is_tensor_file(start):
        return safetensors_file.Archive(file)
    is_named_index = INDEX_ENDING.search(file.path) and start and not start.lstrip().startswith(_NOT_THE_DATA)
    if is_named_index or safetensors_file.is_index(file, start):
        return safetensors_file.Shards(file)
    if not start or npy.MAGIC.startswith(start):
        raise file.damage("it is empty" if not start else "it ends within its header")
    raise file.refusal(advice.for_other(file.path, file.read(0, 1 << 16), name))
