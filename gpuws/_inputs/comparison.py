"""The record of one thing that a declaration read, and the kinds of change that it can show."""

import enum
from collections.abc import Mapping
from typing import NamedTuple, Protocol

# In place of the identities of objects not seen since the restart, or of a value from the other backend.
_UNKNOWN = "unknown"


class Fingerprint(NamedTuple):
    """Digests of one input. A part that it does not have is empty."""

    label: str
    value: str  # Plain data, and the shapes and dtypes of arrays.
    contents: str  # The elements of those arrays.
    objects: str  # Which objects that cannot be taken apart.
    code: str
    state: str | None = None  # The contents of the other objects. The first release recorded nothing from here on.
    identities: str = ""  # Which objects, of either sort.
    is_partial: bool = False  # Hooks that cannot be pickled were left out.


class Input(Protocol):
    def fingerprint(self, with_contents: bool) -> Fingerprint:
        """Without contents, no array is read, and `contents` and `state` are empty."""

    def old_fingerprint(self, before: Fingerprint) -> Fingerprint:
        """As the first release would have made it. What cannot be worked out comes from `before`, marked partial."""


class Change(enum.Enum):
    DATA = "plain data or an array has changed"
    REBOUND = "the variable is bound to another, unequal object in the same kernel"
    CONTENTS = "an object has changed in place, or is not as it was before the restart"
    CODE = "code that the declaration calls was edited"
    UNCHECKED = "some of it cannot be compared"


Changes = dict[Change, list[str]]  # The labels of the inputs. Every kind is present.


def compare_inputs(
    old: Mapping[str, Fingerprint], inputs: Mapping[str, Input], is_same_process: bool, with_contents: bool = True
) -> Changes:
    """Arrays are read only if the plain data agrees. An input that is no longer defined is ignored."""
    found = _compare(old, inputs, is_same_process, False)
    if with_contents and not (found[Change.DATA] or found[Change.REBOUND]):
        found = _compare(old, inputs, is_same_process, True)
    new_inputs = [source.fingerprint(False) for key, source in inputs.items() if key not in old]
    if any(before.state is None for before in old.values()):  # The first release saw fewer or other reads.
        found[Change.UNCHECKED] += [new.label for new in new_inputs]
    elif not (found[Change.CODE] or found[Change.CONTENTS]):  # An edit may bring new reads, which are part of it.
        with_code = [new.label for new in new_inputs if new.code]
        found[Change.CODE if with_code else Change.DATA] += with_code or [new.label for new in new_inputs]
    return found


def _compare(
    old: Mapping[str, Fingerprint], inputs: Mapping[str, Input], is_same_process: bool, with_contents: bool
) -> Changes:
    found: Changes = {change: [] for change in Change}
    for key, source in inputs.items():
        if (before := old.get(key)) is None:
            continue
        if before.value == _UNKNOWN:
            found[Change.UNCHECKED].append(before.label)
            continue
        if before.state is None:
            now, changes = source.old_fingerprint(before), _changes_since_old_version
        else:
            now, changes = source.fingerprint(with_contents), _changes
            now = now if with_contents else now._replace(contents=before.contents, state=before.state)
        for change in changes(before, now, is_same_process):
            found[change].append(now.label)
    return found


def _changes(before: Fingerprint, now: Fingerprint, is_same_process: bool) -> list[Change]:
    if (now.value, now.contents) != (before.value, before.contents):
        return [Change.DATA]
    is_rebound = is_same_process and before.identities not in (now.identities, _UNKNOWN)
    if is_rebound and now.objects != before.objects:
        return [Change.REBOUND]
    changes = [Change.UNCHECKED] if before.objects or now.objects or before.is_partial or now.is_partial else []
    if before.objects and not now.objects:  # It has no earlier contents to be compared with, nor code.
        return changes
    if now.state != before.state:
        return [Change.REBOUND if is_rebound else Change.CONTENTS]
    return [*changes, Change.CODE] if now.code != before.code else changes


def _changes_since_old_version(before: Fingerprint, now: Fingerprint, is_same_process: bool) -> list[Change]:
    if (now.value, now.contents) != (before.value, before.contents):
        return [Change.DATA]
    if is_same_process and before.objects not in (now.objects, _UNKNOWN):
        return [Change.REBOUND]
    changes = [Change.UNCHECKED] if now.objects or now.is_partial else []
    return [*changes, Change.CODE] if now.code != before.code else changes


def for_other_backend(key: str, before: Fingerprint) -> Fingerprint:
    """Each backend sums arrays in its own way, and has its own `xp`. Such an input is taken as it is next found."""
    is_portable = not (before.contents or before.state) and key.partition(".")[0] != "xp"
    return before if is_portable else before._replace(value=_UNKNOWN)


def with_present_identities(before: Fingerprint, source: Input | None, is_same_process: bool) -> Fingerprint:
    """Take today's objects for those that were read, so that a later edit to one is not mistaken for a rebinding."""
    if before.value == _UNKNOWN and source is not None:
        return source.fingerprint(True)
    if not (before.objects or before.identities) or (source is None and is_same_process):
        return before
    if before.state is None:
        return before._replace(objects=(source and source.old_fingerprint(before).objects) or _UNKNOWN)
    if source is None:
        return before._replace(identities=_UNKNOWN)
    now = source.fingerprint(False)
    objects = now.objects if before.objects and now.objects else before.objects
    return before._replace(identities=now.identities, objects=objects)
