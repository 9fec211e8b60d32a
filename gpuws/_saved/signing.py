"""The user's own key, by which a dump is known to be theirs before any of it is unpickled."""

import contextlib
import hashlib
import hmac
import os
import secrets
import stat
import tempfile

import platformdirs

_KEY_BYTES = 32


def key_path() -> str:
    """Not in the cache, which is cleaned now and then, while dumps elsewhere would outlive that."""
    return os.path.join(platformdirs.user_state_dir("gpuws"), "dump.key")


def _read_key() -> bytes | None:
    """None unless there is one that no other user can have read or written."""
    with contextlib.suppress(OSError), open(key_path(), "rb") as file:
        facts = os.fstat(file.fileno())
        is_private = os.name != "posix" or (facts.st_uid == os.geteuid() and not stat.S_IMODE(facts.st_mode) & 0o077)
        if is_private and len(key := file.read(_KEY_BYTES + 1)) == _KEY_BYTES:
            return key
    return None


def _make_key() -> None:
    os.makedirs(directory := os.path.dirname(key_path()), mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        file.write(secrets.token_bytes(_KEY_BYTES))
        file.flush()
        os.fsync(file.fileno())
        os.link(file.name, key_path())  # Unlike a rename, this leaves alone a key that another process has just made.


def sign(message: bytes) -> str | None:
    """None if there can be no private key. The dump is then worth making all the same."""
    if not os.path.lexists(key_path()):
        with contextlib.suppress(OSError):
            _make_key()
    return _signature(message)


def _signature(message: bytes) -> str | None:
    key = _read_key()
    return None if key is None else hmac.new(key, message, hashlib.sha256).hexdigest()


def is_own(message: bytes, signature: object) -> bool:
    expected = _signature(message)
    return (
        expected is not None
        and isinstance(signature, str)
        and hmac.compare_digest(expected.encode(), ascii(signature)[1:-1].encode())
    )
