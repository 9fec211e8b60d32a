"""What a declaration was, and what has changed since."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._process import once
from ..._values.generators import Draws
from . import file_stamps, library_defaults
from .comparison import Differences, Fingerprint, Input, compare_inputs, for_other_backend, renewed


def process_token() -> str:
    """Identities of objects mean something only under the token that recorded them."""
    return once("process token", lambda: os.urandom(8).hex())


class Signature(NamedTuple):
    text: str
    inputs: dict[str, Fingerprint]
    files: dict[str, str]
    process: str
    draws: Draws | None = None  # None if it drew nothing.
    defaults: dict[str, str] | None = None  # None if they cannot matter, or were not recorded.
    watched: dict[str, str] | None = None  # Stamps of what `--watch` named.
    as_given: dict[str, str] | None = None  # The earlier `state_of` each input that the result took in and changed.
    called: list[str] | None = None  # The user's methods that ran although no code of theirs names them.

    def as_json(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Signature":
        more = stored.get("more_of_inputs", {})
        inputs = {key: Fingerprint(*parts, *more.get(key, ())) for key, parts in stored["inputs"].items()}
        newer = {name: stored[name] for name in cls._field_defaults if name in stored}
        return cls(stored["text"], inputs, stored["files"], stored["process"], **newer)


def record(text: str, inputs: Mapping[str, Input]) -> Signature:
    fingerprints = tuple((key, source.fingerprint(True)) for key, source in inputs.items())
    return Signature(text, _shared_dict(fingerprints), _shared_dict(()), process_token())


def state_of(source: Input) -> str:
    now = source.fingerprint(True)
    return f"{now.value} {now.state}"


def _expected(old: Signature, inputs: Mapping[str, Input]) -> dict[str, Fingerprint]:
    """A model fills in the config that it is given. Run All makes that config anew, which is no change."""
    expected = dict(old.inputs) if old.as_given else old.inputs
    for key, given in (old.as_given or {}).items():
        if key in inputs and state_of(inputs[key]) == given:
            value, _, state = given.partition(" ")
            expected[key] = expected[key]._replace(value=value, state=state)
    return expected


@functools.lru_cache(maxsize=64)
def _shared_dict(items: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """Thousands of arrays made alike can share their records, which are never changed in place."""
    return dict(items)


def compare(old: Signature, inputs: Mapping[str, Input], in_full: bool = False) -> Differences:
    """Unless `in_full`, arrays are read only if all the cheap parts agree. Undefined inputs are ignored."""
    changed = file_stamps.changed(old.files | (old.watched or {}))
    changed += [] if old.defaults is None else library_defaults.changed(old.defaults)
    expected, is_same_process = _expected(old, inputs), old.process == process_token()
    found = compare_inputs(expected, inputs, is_same_process, in_full)
    if not (in_full or changed or found.changed):
        found = compare_inputs(expected, inputs, is_same_process, True)
    found.changed += changed
    return found


def edited(old: Signature, inputs: Mapping[str, Input]) -> list[str]:
    """The labels of the inputs whose code differs. Only arrays that are part of that code are read."""
    pairs = ((before, inputs[key].fingerprint(False)) for key, before in old.inputs.items() if key in inputs)
    return [now.label for before, now in pairs if before.is_comparable and not now.has_code_of(before)]


def with_present_objects(old: Signature, inputs: Mapping[str, Input]) -> Signature:
    """On reuse, take today's objects as the ones to compare with from now on."""
    is_same_process = old.process == process_token()
    now = {key: renewed(before, inputs.get(key), is_same_process) for key, before in old.inputs.items()}
    now |= {key: source.fingerprint(True) for key, source in inputs.items() if key not in now}
    # Objects are numbered from the start in each process, so equal fingerprints may still need this process's token.
    needs_token = not is_same_process and any(each.identities for each in now.values())
    return old if now == old.inputs and not needs_token else old._replace(inputs=now, process=process_token())


def accepting(old: Signature | None, text: str, inputs: Mapping[str, Input]) -> Signature:
    """A record by which all is unchanged now. What only an evaluation shows is taken over from the earlier one."""
    new, stamper = record(text, inputs), file_stamps.Stamper()
    if old is None:
        return new
    return new._replace(
        files={key: stamper.again(key, stamp) or file_stamps.ABSENT for key, stamp in old.files.items()},
        defaults=None if old.defaults is None else library_defaults.present_defaults(),
        called=old.called,
    )


def carried_over(old: Signature, is_other_backend: bool, is_other_machine: bool) -> Signature:
    """A signature from a dump, fit to be compared here."""
    if is_other_backend:
        old = old._replace(inputs={key: for_other_backend(key, before) for key, before in old.inputs.items()})
    if is_other_machine:
        watched = old.watched and file_stamps.for_other_machine(old.watched)
        old = old._replace(files=file_stamps.for_other_machine(old.files), watched=watched)
    return old
