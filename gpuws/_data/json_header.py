"""Reading a JSON header that may be of any size, without letting it fill the memory."""

import json
from typing import Any

from .._units import MiB
from .stored import DataFile

LONGEST_HEADER = 100_000_000  # The safetensors library's own limit.


def _has_more_tokens_than(most: int, file: DataFile, offset: int, length: int) -> bool:
    """Count the strings, and the commas and opening brackets outside them. Each costs the parser an object."""
    count, is_in_string, carried = 0, False, b""
    for start in range(0, length, MiB):
        text = (carried + file.read(offset + start, min(MiB, length - start))).replace(b"\\\\", b"")
        carried = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[is_in_string::2])
        count += len(pieces) // 2 + sum(map(outside.count, (b",", b"[", b"{")))
        is_in_string ^= len(pieces) % 2 == 0
        if count > most:
            return True
    return False


def read_object(file: DataFile, offset: int, length: int, most_tokens: int, what: str) -> dict[str, Any]:
    if length > LONGEST_HEADER:
        raise file.damage(f"{what} claims {length:,} bytes, and the limit is {LONGEST_HEADER:,}")
    file.require_bytes(offset, length, None)
    if length > most_tokens and _has_more_tokens_than(most_tokens, file, offset, length):
        raise file.refusal(f"{what} has more than {most_tokens:,} parts. Unless it is damaged, split the checkpoint")
    try:
        header = json.loads(file.read(offset, length))
    except (RecursionError, ValueError) as error:
        raise file.damage(f"{what} is not JSON ({error!s:.100})") from None
    except MemoryError:
        raise file.refusal(f"there is not enough RAM to read {what} of {length:,} bytes. Free some") from None
    if not isinstance(header, dict):
        raise file.damage(f"{what} is not a JSON object")
    return header
