"""The names of a sharded checkpoint's files, and removing the shards that a killed save left behind."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO

INDEX_SUFFIX = ".safetensors.index.json"
# Hugging Face's libraries put a variant, such as fp16, on either side of "index".
INDEX_ENDING = re.compile(r"\.safetensors(?:\.[\w-]+)?\.index(?:\.[\w-]+)?\.json$", re.IGNORECASE)
OWN_SHARD = re.compile(r"[^/\\]*-\d{5}-of-\d{5}-[0-9a-f]{8}\.safetensors")

_JOURNAL = re.compile(r"\.gpuws-[0-9a-f]{8}\.saving")


def named_by(index: str) -> set[str]:
    is_damaged = AttributeError, KeyError, RecursionError, TypeError, ValueError
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, *is_damaged), open(index, "rb") as file:
        return set(map(str, json.load(file)["weight_map"].values()))
    return set()


def in_use(directory: str, but_for: str | None = None) -> set[str]:
    """The shards that the directory's indexes name."""
    indexes = (name for name in os.listdir(directory) if INDEX_ENDING.search(name) and name != but_for)
    return {shard for name in indexes for shard in named_by(os.path.join(directory, name))}


def remove(directory: str, names: Iterable[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(directory, name))


def _takes_lock(file: IO[str]) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def journal(directory: str, mark: str, shards: Iterable[str]) -> Iterator[None]:
    """List the shards that a save may leave unused. The lock shows that the save is alive, and ends with it."""
    name = f".gpuws-{mark}.saving"
    try:
        with open(os.path.join(directory, name), "x") as file:
            if _takes_lock(file):
                json.dump(list(shards), file)
                file.flush()
            yield
    finally:
        remove(directory, [name])


def clear_up_after_killed_saves(directory: str) -> None:
    for name in filter(_JOURNAL.fullmatch, os.listdir(directory)):
        # An empty journal is one that could not be locked, or is about to be.
        with contextlib.suppress(OSError, TypeError, ValueError), open(os.path.join(directory, name), "r+") as file:
            if os.fstat(file.fileno()).st_size and _takes_lock(file):
                remove(directory, [*(set(filter(OWN_SHARD.fullmatch, json.load(file))) - in_use(directory)), name])
