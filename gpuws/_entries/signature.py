"""What an entry records of its declaration, so that a later change can be told."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from .._values.generators import Draws
from . import file_stamps

_VERSION = 1


class Fingerprint(NamedTuple):
    """Digests of one input. A part that it does not have is empty."""

    label: str
    outline: str  # Plain data, and the shapes and dtypes of arrays.
    contents: str  # The elements of those arrays, and the state of objects.
    code: str  # The user's functions, and the data that those hold.
    is_partial: bool = False  # Some of it cannot be compared.
    is_foreign: bool = False  # Another release or backend took it, so only a match means anything.
    variable_id: str = ""  # Which object the root variable held, if that can change in place.
    as_given: str = ""  # Its outline and contents before the result took it in and changed it.


class Signature(NamedTuple):
    text: str
    inputs: dict[str, Fingerprint]
    files: dict[str, str]  # See `file_stamps`.
    draws: Draws | None = None  # None if it drew nothing.
    defaults: dict[str, str] | None = None  # Those of libraries. None if they cannot matter.
    watched: dict[str, str] | None = None  # Stamps of what `--watch` named.
    called: list[str] | None = None  # The user's methods that ran although no code of theirs names them.
    written_by: list[str] | None = None  # The names whose declarations have since written to the entry.

    def as_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **self._asdict()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Signature":
        """Raises `msgspec.ValidationError` if it is malformed."""
        fields = dict(stored)
        if "version" not in stored:
            more, given = stored.get("more_of_inputs", {}), stored.get("as_given") or {}
            inputs = {key: _released(*parts, *more.get(key, ())) for key, parts in stored["inputs"].items()}
            fields["inputs"] = {key: each._replace(as_given=given.get(key, "")) for key, each in inputs.items()}
        signature: Signature = msgspec.convert([fields.get(name) for name in cls._fields], cls)
        return signature


def _released(
    label: str,
    outline: str,
    contents: str,
    objects: str,
    code: str,
    state: str | None = None,
    variable_id: str = "",
    is_partial: bool = False,
) -> Fingerprint:
    """What ff8cd85 stored of plain data and arrays can still be compared. b68c6e8 stored no `state`."""
    is_foreign = bool(state is None or state or objects or code)
    return Fingerprint(label, outline, contents + (state or ""), code, is_partial, is_foreign, variable_id)


def carried_over(old: Signature, is_other_backend: bool, is_other_machine: bool) -> Signature:
    """A signature from a dump, fit to be compared here. Each backend sums arrays in its own way, and has its own xp."""
    if is_other_backend:
        affected = (key for key, each in old.inputs.items() if each.contents or key.partition(".")[0] == "xp")
        old = old._replace(inputs=old.inputs | {key: old.inputs[key]._replace(is_foreign=True) for key in affected})
    if is_other_machine:
        watched = old.watched and file_stamps.for_other_machine(old.watched)
        old = old._replace(files=file_stamps.for_other_machine(old.files), watched=watched)
    return old
