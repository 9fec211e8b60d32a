"""Recording a signature from a survey, and naming what has changed since."""

import builtins
import contextlib
import functools
import importlib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ..._entries import file_stamps
from ..._entries.signature import Fingerprint, Signature
from ..._units import format_list
from ..._values import generators
from . import library_defaults
from .readings import Reading, is_of_this_process
from .survey import Survey, root_of


class Change(NamedTuple):
    """With a "draw", a clean run would draw other numbers under the same seed. The "unchecked" may be no change."""

    label: str
    kind: Literal["text", "code", "data", "file", "output", "default", "seed", "draw", "unchecked"]
    variable: str = ""  # The one that it is read from.
    is_in_place: bool = False  # That may hold the same object as before.


def listed(labels: Iterable[str]) -> str:
    return format_list(list(dict.fromkeys(labels)), 3)


def describe(changes: Iterable[Change]) -> str:
    return f"{listed(change.label for change in changes)} changed"


def record(text: str, survey: Survey) -> Signature:
    fingerprints = tuple((key, reading.fingerprint()) for key, reading in survey.readings.items())
    return Signature(text, _shared_dict(fingerprints), _shared_dict(()))


@functools.lru_cache(maxsize=64)
def _shared_dict(items: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """Thousands of arrays made alike can share their records, which are never changed in place."""
    return dict(items)


def import_modules(old: Signature) -> None:
    """Call before the survey. The user's modules that the code imports may have been edited over a restart."""
    for key in old.inputs:
        if key.startswith("import "):
            with contextlib.suppress(Exception):  # It is then left unchecked, and evaluating shows the error.
                importlib.import_module(key.removeprefix("import "))


def changes(old: Signature, survey: Survey, in_full: bool = True) -> list[Change]:
    """In the inputs, files and defaults. Unless `in_full`, arrays are read only if all the cheap parts agree."""
    outside = [Change(label, "file") for label in file_stamps.changed(old.files | (old.watched or {}))]
    if old.defaults is not None:
        outside += [Change(label, "default") for label in library_defaults.changed(old.defaults)]
    if not in_full:
        found = input_changes(old, survey, with_contents=False) + outside
        if any(change.kind != "unchecked" for change in found):
            return found
    return input_changes(old, survey, with_contents=True) + outside


def input_changes(old: Signature, survey: Survey, with_contents: bool) -> list[Change]:
    """An input that is no longer defined is no change: after a restart, the cell that made it need not be run."""
    found: list[Change] = []
    for key, before in old.inputs.items():
        if key in survey.readings:
            found += filter(None, [_change(root_of(key), before, survey.readings[key], with_contents)])
        elif key.startswith("import "):
            found.append(Change(before.label, "unchecked"))
        elif key in vars(builtins) and key not in (survey.namespace or {}):  # The name now means the builtin.
            found.append(Change(key, "code", key))
    if not any(change.kind == "code" for change in found):  # An edit may bring new reads, which are part of it.
        is_foreign = any(before.is_foreign for before in old.inputs.values())
        # A library may load an attribute on first use, as transformers does.
        new = ((k, each) for k, each in survey.readings.items() if k not in old.inputs and not each.is_librarys)
        found += [Change(each.label, "unchecked" if is_foreign else "data", root_of(key)) for key, each in new]
    return list(dict.fromkeys(found))


def _change(variable: str, before: Fingerprint, reading: Reading, with_contents: bool) -> Change | None:
    now = reading.fingerprint(with_contents)
    has_same_data = now.outline == before.outline and (now.contents == before.contents or not with_contents)
    # A model fills in the config that it is given. Run All makes that config anew, which is no change.
    has_same_data = has_same_data or (bool(before.as_given) and reading.data_digest() == before.as_given)
    has_same_code = now.code == before.code or (before.is_foreign and reading.code_as_released() == before.code)
    if has_same_data and has_same_code:
        return Change(now.label, "unchecked", variable) if now.is_partial or before.is_partial else None
    if before.is_foreign:
        return None if variable == "xp" else Change(now.label, "unchecked", variable)
    if has_same_data:
        return Change(now.label, "code", variable)
    if is_of_this_process(before.variable_id):
        return Change(now.label, "data", variable, now.variable_id == before.variable_id)
    # After a restart there is no telling how an array or an object came to differ.
    return Change(now.label, "data", variable, bool(now.variable_id and (reading.arrays or reading.objects)))


def edits(old: Signature, survey: Survey) -> list[Change]:
    """In code alone. It reads only arrays that are part of that code."""
    pairs = ((before, survey.readings[key]) for key, before in old.inputs.items() if key in survey.readings)
    edited = (now for before, now in pairs if not before.is_foreign and now.fingerprint(False).code != before.code)
    return [Change(now.label, "code") for now in edited]


def renewed(old: Signature, survey: Survey) -> Signature:
    """The record from now on, of inputs that have passed as unchanged: today's objects are the ones to compare with."""
    inputs = dict(old.inputs)
    for key, reading in survey.readings.items():
        if key not in inputs or inputs[key].is_foreign:
            inputs[key] = reading.fingerprint()
        else:
            inputs[key] = inputs[key]._replace(variable_id=reading.variable_id)
    draws = old.draws and generators.renewed(old.draws, survey.generators)
    return old._replace(inputs=old.inputs if inputs == old.inputs else inputs, draws=draws)


def as_it_is_now(old: Signature | None, text: str, survey: Survey, takes_seeds: bool) -> Signature:
    """A record by which all is unchanged now. What only an evaluation shows is taken over from the earlier one."""
    new, stamper = record(text, survey), file_stamps.Stamper()
    if old is None:
        return new
    return new._replace(
        files={key: stamper.again(key, stamp) for key, stamp in old.files.items()},
        draws=old.draws and generators.renewed(old.draws, survey.generators, takes_seeds),
        defaults=None if old.defaults is None else library_defaults.present_defaults(),
        called=old.called,
    )
