"""The lines that gpuws says by itself, outside a command's output."""

import logging
from collections.abc import Callable

from .._units import without_controls


def log(text: str) -> None:
    logging.getLogger("gpuws").warning("gpuws: %s", text)


class Notices:
    """Any thread may call these."""

    def __init__(self) -> None:
        self.sink: Callable[[str], None] = log  # A notebook prints them instead.
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        self.sink(without_controls(text))

    def say_once(self, text: str, about: str | None = None) -> None:
        """Say nothing if this text, or anything `about` the same thing, has been said."""
        if (about or text) not in self._said:
            self._said.add(about or text)
            self.say(text)
