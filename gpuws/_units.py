"""Sizes, times, names and lists as people write them."""

import keyword
import re
import time
import unicodedata
from collections.abc import Sequence

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?b?)|b?)\s*", re.IGNORECASE)
_CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BARE_WORD = re.compile(r"\w[\w.:/+@~-]*")


def printable(text: str) -> str:
    """A name must not be able to move a terminal's cursor or break a row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_controls(message: str) -> str:
    """Like `printable`, for a whole message, which keeps its lines and tabs."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], message)


def is_name(word: str) -> bool:
    """Whether a variable or an attribute can be written so."""
    return word.isidentifier() and not keyword.iskeyword(word)


def as_word(name: str) -> str:
    """A name as it is typed in a %gpu line."""
    return name if _BARE_WORD.fullmatch(name) and unicodedata.is_normalized("NFKC", name) else repr(name)


def parse_size(text: str) -> int:
    """Read `512MiB`, `1.5 GB`, `2G` or a number of bytes. Only KB, MB, GB and TB are decimal."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a size")
    number, prefix, suffix = match.groups()
    if prefix is None:
        return int(float(number))
    base = 1000 if suffix.lower() == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def format_size(nbytes: int | None) -> str:
    if nbytes is None:
        return "unavailable"
    if abs(nbytes) < KiB:
        return f"{nbytes} B"
    value = float(nbytes)
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        value /= 1024
        if abs(value) < 1023.95:
            break
    return f"{value:.1f} {unit}"


def format_count(count: int) -> str:
    """As models are sized: 7.5K, 124.4M, 8.0B."""
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size * 0.99995:
            return f"{count / size:.1f}{unit}"
    return str(count)


def format_moment(moment: float) -> str:
    """Give a time of day, with the date unless it is today."""
    then = time.localtime(moment)
    return time.strftime("%H:%M" if then[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", then)


def format_list(items: Sequence[str], most: int = 5) -> str:
    shown = ", ".join(map(printable, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def with_article(noun: str) -> str:
    vowel_sounds = "AEFHILMNORSX" if noun[:3].isupper() else "AEIOaeio"  # SGD and LSTM are read letter by letter.
    return f"{'an' if noun[:1] in vowel_sounds else 'a'} {noun}"


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def format_age(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return plural(int(seconds // length), unit)
    return plural(max(int(seconds), 0), "second")
