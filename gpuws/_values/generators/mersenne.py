"""Recognising the seed in a Mersenne Twister's state, as neither Python nor NumPy remembers it.

Seeding fills the 624 words by a simple recurrence, which a few neighbouring words are enough to test. The words
are twisted at the first draw and after every 624, and one twist is undone here. Later states show no seed.
"""

import functools
from collections.abc import Sequence

_WORD = 0xFFFFFFFF
_TOP_BIT = 0x80000000
_TWIST_MATRIX = 0x9908B0DF
_TWIST_LAG = 227  # From this index on, a twisted word depends on the twisted word this far before it.
_FIRST, _COUNT = 300, 6  # The words that are tested.
WORDS_NEEDED = _FIRST + _COUNT
_PYTHONS_BASE_SEED = 19650218


def seed_of(words: Sequence[int]) -> str | None:
    """A name for the seed, which is not the seed itself."""
    for sample in (list(words[_FIRST : _FIRST + _COUNT]), _before_the_twist(words)):
        if name := _numpy_seed(sample) or _python_seed(sample):
            return name
    return None


def is_untwisted(words: Sequence[int]) -> bool:
    """Whether it has been seeded, and nothing has been drawn since."""
    sample = list(words[_FIRST : _FIRST + _COUNT])
    return bool(_numpy_seed(sample) or _python_seed(sample))


def _before_the_twist(words: Sequence[int]) -> list[int]:
    def joined(index: int) -> int:
        """The top bit of the earlier word at this index, with the other bits of the next."""
        mixed = words[index] ^ words[index - _TWIST_LAG]
        return ((mixed ^ _TWIST_MATRIX) << 1 | 1 if mixed & _TOP_BIT else mixed << 1) & _WORD

    return [joined(i) & _TOP_BIT | joined(i - 1) & ~_TOP_BIT for i in range(_FIRST, _FIRST + _COUNT)]


def _spread(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _WORD


def _following(word: int, index: int) -> int:
    return _spread(word, 1812433253) + index & _WORD


def _numpy_seed(sample: list[int]) -> str | None:
    follows = all(sample[i] == _following(sample[i - 1], _FIRST + i) for i in range(1, _COUNT))
    return f"{sample[0]:x}" if follows else None


@functools.cache
def _pythons_base() -> list[int]:
    words = [_PYTHONS_BASE_SEED]
    for index in range(1, _FIRST + _COUNT):
        words.append(_following(words[-1], index))
    return words[_FIRST:]


def _python_seed(sample: list[int]) -> str | None:
    """Python mixes the seed's words, over and over, into a fixed state, and then stirs it. Both steps are undone."""
    base = _pythons_base()
    mixed = {i: (sample[i] + _FIRST + i & _WORD) ^ _spread(sample[i - 1], 1566083941) for i in range(1, _COUNT)}
    key = [mixed[i] - (base[i] ^ _spread(mixed[i - 1], 1664525)) & _WORD for i in range(2, _COUNT)]
    return f"{key[0]:x}.{key[1]:x}" if key[:2] == key[2:] else None  # A seed of up to 64 bits repeats like this.
