"""What gpuws needs of a random number generator, whichever library it is from."""

import abc
import base64
import zlib
from typing import Any

import xxhash

# Libraries seed themselves with 53 random bits or more, while people choose small numbers.
_LARGEST_CHOSEN_SEED = 2**32 - 1
UNREACHABLE = "unreachable"  # In place of a position that cannot be put back.


class Stream(abc.ABC):
    """A passing view of one generator."""

    core: object  # The object that holds the state. Two generators may share it.
    has_marks = False  # A `mark` takes only microseconds.

    @abc.abstractmethod
    def state(self) -> bytes:
        """Equal for equal positions in the stream, in any process."""

    @abc.abstractmethod
    def seed(self) -> str | None:
        """Names the seed that the user chose, if the generator still shows it."""

    def may_hide_seed(self) -> bool:
        """Whether it may have been given a seed, although it shows none."""
        return False

    @abc.abstractmethod
    def ending(self) -> Any:
        """After an evaluation, a small JSON value with which `move_to` comes here again, or `UNREACHABLE`."""

    def position(self) -> Any:
        """Like `ending`, but for coming back from anywhere."""
        return self.ending()

    @abc.abstractmethod
    def move_to(self, ending: Any) -> None: ...

    def mark(self) -> Any:
        """Like `position`, but it need not be JSON or small. Equal positions have equal marks."""
        return self.position()

    def go_to(self, mark: Any) -> None:
        self.move_to(mark)

    @abc.abstractmethod
    def reseed(self, seed: int) -> None:
        """Take a seed from `derived_seed`, which `seed` must not mistake for the user's."""

    def spawn_past(self, ending: Any) -> None:  # noqa: B027
        """Pass over the child generators that had been spawned by then, which reseeding does not affect."""

    def begin(self) -> None:  # noqa: B027
        """An evaluation starts."""

    def has_position(self) -> bool:
        """False while it is yet to be seeded by the system."""
        return True

    def is_unused(self) -> bool:
        """Whether nothing has been drawn since it was seeded. Asked of one that an evaluation has made."""
        return False

    def is_at_seed(self) -> bool:
        """Whether its state shows that it has only just been seeded. Asked only of one that shows a seed."""
        return False

    def state_when_seeded(self) -> bytes | None:
        """The state that was given up if it has been seeded since `begin`, for a generator that can tell."""
        return None


def chosen(seed: int) -> str | None:
    return str(seed) if 0 <= seed <= _LARGEST_CHOSEN_SEED else None


def derived_seed(source: bytes) -> int:
    """It fits a signed 64-bit number, and is too large to pass for a chosen seed."""
    return xxhash.xxh3_64_intdigest(source) >> 1 | 1 << 62


def packed(state: bytes) -> str:
    return base64.b64encode(zlib.compress(state)).decode()


def unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))
