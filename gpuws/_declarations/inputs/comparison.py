"""The record of one thing that a declaration read, and comparing that with the thing as it is now."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

_UNKNOWN = "unknown"  # In place of a value from the other backend, which sums arrays in its own way.


class Fingerprint(NamedTuple):
    """Digests of one input. A part that it does not have is empty."""

    label: str
    value: str  # Plain data, and the shapes and dtypes of arrays.
    contents: str  # The elements of those arrays.
    objects: str  # Set if it holds an object that cannot be taken apart.
    code: str  # The bytecode of the user's functions, and the data that those hold.
    state: str | None = None  # The contents of the other objects. None in a record that cannot be compared.
    identities: str = ""  # Which object the variable held, if that can change in place.
    is_partial: bool = False  # Hooks that cannot be pickled were left out.
    logic: str | None = None  # Like `code`, but without docstrings and layout.

    @property
    def is_comparable(self) -> bool:
        return self.state is not None and self.value != _UNKNOWN and not (self.objects and self.logic is None)

    def has_code_of(self, other: "Fingerprint") -> bool:
        return self.code == other.code or self.logic == other.logic


class Input(Protocol):
    @property
    def has_arrays_or_objects(self) -> bool: ...

    def fingerprint(self, with_contents: bool) -> Fingerprint:
        """Without contents, no array is read, and `contents` and `state` are empty."""


@dataclass
class Differences:
    changed: list[str] = field(default_factory=list)  # Labels.
    unchecked: list[str] = field(default_factory=list)  # These may have changed, unseen.
    other_data: dict[str, bool] = field(default_factory=dict)  # By an input's key: whether it changed in place.


def compare_inputs(
    old: Mapping[str, Fingerprint], inputs: Mapping[str, Input], is_same_process: bool, with_contents: bool
) -> Differences:
    """An input that is no longer defined is ignored."""
    found, has_edits = Differences(), False
    for key, source in inputs.items():
        if (before := old.get(key)) is None:
            continue
        if not before.is_comparable:
            found.unchecked += [] if before.value == _UNKNOWN and _is_xp(key) else [before.label]
            continue
        now = source.fingerprint(with_contents)
        now = now if with_contents else now._replace(contents=before.contents, state=before.state)
        if (now.value, now.contents, now.state) != (before.value, before.contents, before.state):
            found.changed.append(now.label)
            # After a restart there is no telling how an array or an object came to differ.
            is_same = now.identities == before.identities if is_same_process else source.has_arrays_or_objects
            found.other_data[key] = bool(now.identities) and is_same
        elif not now.has_code_of(before):
            found.changed.append(now.label)
            has_edits = True
        elif now.objects or now.is_partial or before.is_partial:
            found.unchecked.append(now.label)
    new_labels = [source.fingerprint(False).label for key, source in inputs.items() if key not in old]
    if any(before.state is None for before in old.values()):
        found.unchecked += new_labels
    elif not has_edits:  # An edit may bring new reads, which are part of it.
        found.changed += new_labels
    return found


def _is_xp(key: str) -> bool:
    return key.partition(".")[0] == "xp"


def for_other_backend(key: str, before: Fingerprint) -> Fingerprint:
    """Each backend sums arrays in its own way, and has its own `xp`."""
    return before._replace(value=_UNKNOWN) if before.contents or before.state or _is_xp(key) else before


def renewed(before: Fingerprint, source: Input | None, is_same_process: bool) -> Fingerprint:
    """The record from now on, of an input that has passed as unchanged."""
    if source is None:
        return before if is_same_process else before._replace(identities="")
    if not before.is_comparable:
        return source.fingerprint(True)
    now = source.fingerprint(False)
    return before._replace(identities=now.identities, code=now.code, logic=now.logic)
