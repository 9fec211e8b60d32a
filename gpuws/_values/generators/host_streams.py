"""Python's and NumPy's generators."""

import json
import random
import struct
from typing import Any

import numpy as np
import xxhash

from . import mersenne
from .stream import Stream, packed, unpacked

_PYTHON_WORDS = struct.Struct("<625I")
_SMALLEST_SYSTEM_ENTROPY = 2**96  # NumPy takes 128 bits from the system when it is given no seed.


class PythonStream(Stream):
    has_marks = True

    def __init__(self, generator: random.Random) -> None:
        self.core = self._generator = generator

    def state(self) -> bytes:
        _, words, spare_normal = random.Random.getstate(self._generator)
        return _PYTHON_WORDS.pack(*words) + json.dumps(spare_normal).encode()

    def seed(self) -> str | None:
        return mersenne.seed_of(random.Random.getstate(self._generator)[1])

    def may_hide_seed(self) -> bool:
        return True

    def is_at_seed(self) -> bool:
        return mersenne.is_untwisted(random.Random.getstate(self._generator)[1])

    def ending(self) -> str:
        return packed(self.state())

    def move_to(self, ending: str) -> None:
        state = unpacked(ending)
        words, spare_normal = _PYTHON_WORDS.unpack_from(state), json.loads(state[_PYTHON_WORDS.size :])
        random.Random.setstate(self._generator, (random.Random.VERSION, words, spare_normal))

    def mark(self) -> tuple[bytes, float | None]:
        _, words, spare_normal = random.Random.getstate(self._generator)
        return _PYTHON_WORDS.pack(*words), spare_normal

    def go_to(self, mark: tuple[bytes, float | None]) -> None:
        random.Random.setstate(self._generator, (random.Random.VERSION, _PYTHON_WORDS.unpack(mark[0]), mark[1]))

    def reseed(self, seed: int) -> None:
        random.Random.seed(self._generator, str(seed))  # Text is hashed into a key too long to be recognised.


class NumpyStream(Stream):
    """A bit generator, with the spare normal deviate of the RandomState that uses it, if one does."""

    has_marks = True

    def __init__(self, generator: Any) -> None:
        self._legacy: Any = generator if isinstance(generator, np.random.RandomState) else None
        self._bits = generator._bit_generator if self._legacy else getattr(generator, "bit_generator", generator)
        self.core = self._bits

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = self._legacy.get_state(legacy=False) if self._legacy else self._bits.state
        return fields

    def _set(self, fields: dict[str, Any]) -> None:
        if self._legacy:
            self._legacy.set_state(fields)
        else:
            self._bits.state = fields

    def _children(self) -> int:
        return int(getattr(self._bits.seed_seq, "n_children_spawned", 0))

    def state(self) -> bytes:
        return json.dumps([self._fields(), self._children()], default=_digest_of_array).encode()

    def _words(self) -> list[int]:
        """Empty unless it is a Mersenne Twister that was seeded the old way, which leaves no record."""
        is_twister = self._bits.seed_seq is None and isinstance(self._bits, np.random.MT19937)
        return self._fields()["state"]["key"][: mersenne.WORDS_NEEDED].tolist() if is_twister else []

    def seed(self) -> str | None:
        return mersenne.seed_of(words) if (words := self._words()) else seed_in_sequence(self._bits.seed_seq)

    def may_hide_seed(self) -> bool:
        return bool(self._words())

    def is_at_seed(self) -> bool:
        return bool(words := self._words()) and mersenne.is_untwisted(words)

    def ending(self) -> str:
        return packed(json.dumps([self._fields(), self._children()], default=np.ndarray.tolist).encode())

    def move_to(self, ending: str) -> None:
        self._set(json.loads(unpacked(ending))[0])
        self.spawn_past(ending)

    def mark(self) -> Any:
        return _with_bytes(self._fields())

    def go_to(self, mark: dict[str, Any]) -> None:
        self._set(_with_arrays(mark))

    def spawn_past(self, ending: str) -> None:
        if self._bits.seed_seq is not None and (children := json.loads(unpacked(ending))[1]) > self._children():
            self._bits.seed_seq.spawn(children - self._children())

    def reseed(self, seed: int) -> None:
        if self._legacy and isinstance(self._bits, np.random.MT19937):
            # Much faster than making a generator. Four words are too many to be taken for a chosen seed.
            self._legacy.seed(np.frombuffer(xxhash.xxh3_128_digest(str(seed).encode()), "<u4"))
        else:
            self._set(type(self._bits)(seed).state)


def _with_bytes(field: Any) -> Any:
    """Unlike arrays, these can be compared with ==."""
    if isinstance(field, dict):
        return {name: _with_bytes(each) for name, each in field.items()}
    return (field.tobytes(), field.dtype.str) if isinstance(field, np.ndarray) else field


def _with_arrays(field: Any) -> Any:
    if isinstance(field, dict):
        return {name: _with_arrays(each) for name, each in field.items()}
    return np.frombuffer(*field) if isinstance(field, tuple) else field


def _digest_of_array(array: Any) -> str:
    return xxhash.xxh3_64_hexdigest(array.tobytes())


def seed_in_sequence(sequence: object) -> str | None:
    if not isinstance(sequence, np.random.SeedSequence):
        return None
    if isinstance(sequence.entropy, int) and sequence.entropy >= _SMALLEST_SYSTEM_ENTROPY:
        return None
    return xxhash.xxh3_64_hexdigest(sequence.generate_state(4).tobytes())
