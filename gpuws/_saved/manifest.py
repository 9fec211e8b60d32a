"""Signs a dump's manifest, and reads one without trusting it. docs/internals/dump-format.md is the specification."""

import contextlib
import hashlib
import hmac
import json
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import platformdirs
import xxhash

from .._data.stored import DataFile
from .._errors import Error
from .._keeper.protocol import Message
from .._units import KiB, MiB, format_size

VERSION = 1
MANIFEST = "gpuws-dump.json"
LARGEST_MANIFEST = 512 * MiB
CHUNK_BYTES = 256 * KiB

_FORMAT = "gpuws dump"
_OWN_FILE = re.compile(r"[\w.~-]+\.gpuws-[0-9a-f]{8}\.(safetensors|skeleton|tmp)", re.ASCII)
_KEY_BYTES = 32


class File(msgspec.Struct):
    size: int
    sha256: str | None = None  # Of a skeleton.
    header: str | None = None  # The same, of a safetensors file's length and header.


class Buffer(msgspec.Struct):
    file: str
    tensor: str
    nbytes: Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
    checksum: str
    on_gpu: bool = False
    card: str | None = None


class Contents(msgspec.Struct):
    backend: str
    machine: str
    moment: float
    files: dict[str, File] = {}
    buffers: list[Buffer] = []
    entries: list[Message] = []  # These are descriptions, which are checked as they are read.
    checkpoints: list[Message] = []


def is_own_file(name: str) -> bool:
    """Only files with such names are ever read as part of a dump, or deleted with one."""
    return _OWN_FILE.fullmatch(name) is not None


def digest_of_chunks(start: int, data: memoryview) -> int:
    """These add up to a buffer's checksum, however it is cut at whole chunks and in whatever order it is read."""
    starts = range(0, len(data), CHUNK_BYTES)
    return sum(xxhash.xxh3_64_intdigest(data[at : at + CHUNK_BYTES], (start + at) // CHUNK_BYTES) for at in starts)


def checksum_text(total: int) -> str:
    return f"{total % 2**64:016x}"


class RunningChecksum:
    """The same checksum, of a buffer that comes in order but is cut anywhere."""

    def __init__(self) -> None:
        self._total = self._position = 0
        self._started = b""  # The chunk that is not complete yet.

    def update(self, data: memoryview) -> None:
        if self._started:
            missing = CHUNK_BYTES - len(self._started)
            self._started, data = self._started + data[:missing], data[missing:]
            if len(self._started) < CHUNK_BYTES:
                return
            self._add(memoryview(self._started))
        whole = len(data) - len(data) % CHUNK_BYTES
        self._add(data[:whole])
        self._started = bytes(data[whole:])

    def _add(self, chunks: memoryview) -> None:
        self._total += digest_of_chunks(self._position, chunks)
        self._position += len(chunks)

    def text(self) -> str:
        return checksum_text(self._total + digest_of_chunks(self._position, memoryview(self._started)))


def _key_path() -> str:
    """Not in the cache, which is cleaned now and then, while dumps elsewhere would outlive that."""
    return os.path.join(platformdirs.user_state_dir("gpuws"), "dump.key")


def _make_key() -> None:
    os.makedirs(directory := os.path.dirname(_key_path()), mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        file.write(secrets.token_bytes(_KEY_BYTES))
        file.flush()
        os.fsync(file.fileno())
        os.link(file.name, _key_path())  # Unlike a rename, this leaves alone a key that another process has just made.


def _signature(message: bytes) -> str | None:
    """It shows a dump to be the user's own. None unless they have a key that no one else can have read or written."""
    with contextlib.suppress(OSError), open(_key_path(), "rb") as file:
        facts = os.fstat(file.fileno())
        is_private = os.name != "posix" or (facts.st_uid == os.geteuid() and not stat.S_IMODE(facts.st_mode) & 0o077)
        if is_private and len(key := file.read(_KEY_BYTES + 1)) == _KEY_BYTES:
            return hmac.new(key, message, hashlib.sha256).hexdigest()
    return None


def _canonical(contents: object) -> bytes:
    return json.dumps(contents, sort_keys=True, separators=(",", ":")).encode()


def seal(contents: Contents) -> bytes:
    if not os.path.lexists(_key_path()):
        with contextlib.suppress(OSError):  # A dump is worth making even if it cannot be signed.
            _make_key()
    message = _canonical(plain := json.loads(json.dumps(contents, default=msgspec.structs.asdict)))
    seals = {"checksum": hashlib.sha256(message).hexdigest(), "signature": _signature(message)}
    text = json.dumps({"format": _FORMAT, "version": VERSION, **seals, "contents": plain}).encode()
    if len(text) > LARGEST_MANIFEST:
        raise Error(f"its manifest would be over {format_size(LARGEST_MANIFEST)}. Dump fewer entries at a time.")
    return text


def damage(path: str, cause: str) -> Error:
    return Error(f"Cannot restore from {path}: {cause}. Nothing was restored. Copy the dump again, or use another.")


def _parse(path: str) -> Any:
    with contextlib.closing(DataFile(path)) as file:
        if file.size > LARGEST_MANIFEST:
            raise damage(path, f"it is larger than {format_size(LARGEST_MANIFEST)}, which no manifest is")
        try:
            stored = json.loads(file.read(0, file.size))
        except (RecursionError, ValueError):
            raise damage(path, "it is cut short, or is not JSON") from None
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT or type(stored.get("version")) is not int:
        raise damage(path, "it is not the manifest of a gpuws dump")
    if stored["version"] != VERSION:
        raise Error(f"{path} has version {stored['version']} of the dump format, from a later gpuws. Upgrade gpuws.")
    return stored


def require_replaceable(directory: str) -> None:
    """Refuse to write over a file of that name that is someone else's, or a later release's."""
    if os.path.lexists(path := os.path.join(directory, MANIFEST)):
        try:
            _parse(path)
        except Error:
            raise Error(
                f"{path} is not a manifest that this gpuws can read. Move it away, or choose another folder."
            ) from None


def read(directory: str) -> tuple[Contents, bool]:
    """The contents, and whether they are signed with this user's key."""
    path = os.path.join(directory, MANIFEST)
    if not os.path.lexists(path):
        cause = f"it has no {MANIFEST}" if os.path.isdir(directory) else "there is no such folder"
        raise Error(f"Cannot restore from {directory}: {cause}. Give the folder that %gpu dump wrote to.")
    stored = _parse(path)
    with checking(directory):
        message = _canonical(stored["contents"])
        if hashlib.sha256(message).hexdigest() != stored.get("checksum"):
            raise damage(path, "it has been altered, as its checksum does not match")
        expected, given = _signature(message), ascii(stored.get("signature"))
        is_own = expected is not None and hmac.compare_digest(ascii(expected), given)
        return msgspec.convert(stored["contents"], Contents), is_own


@contextlib.contextmanager
def checking(directory: str) -> Iterator[None]:
    """Turns whatever a malformed manifest makes its reader raise into one refusal."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = f"it is malformed ({type(error).__name__}: {error!s:.100})"
        raise damage(os.path.join(directory, MANIFEST), cause) from None


def path_of(directory: str, name: str, size: int) -> str:
    """The path of one of the dump's files, which is there and has the right size."""
    path = os.path.join(directory, name)
    if not is_own_file(name) or os.path.dirname(os.path.realpath(path)) != os.path.realpath(directory):
        raise damage(os.path.join(directory, MANIFEST), f"it points to {name!r:.100}, which is outside the dump")
    if not os.path.isfile(path):
        raise damage(path, "this file is missing")
    if (actual := os.path.getsize(path)) != size:
        raise damage(path, f"this file has {actual:,} bytes, and should have {size!s:.30}")
    return path
