"""Deciding whether an entry is still what its declaration would give."""

from collections.abc import Callable
from typing import NamedTuple

from .._entries.cluster import CAME_OUT_DIFFERENTLY
from .._entries.contents import Contents
from .._entries.entry import Entry, Namespace, OutOfDate
from .._entries.stored_objects import held_by
from .._memory.backend import Array
from .._memory.ranges import Ranges
from .._process import identity
from .._units import format_list
from .._values import conversion, generators
from . import object_rules
from .declaration import Declaration
from .inputs import file_stamps, signature
from .inputs.comparison import Differences
from .inputs.declared_inputs import Survey, root_of
from .inputs.signature import Signature
from .recipe import DISCARDED, is_same_text


class Standing(NamedTuple):
    """An entry that a declaration might reuse, and its arrays or object, held so that they cannot vanish meanwhile."""

    entry: Entry
    arrays: list[Array]


class Verdict(NamedTuple):
    reason: str | None = None  # Why it must be evaluated. None if nothing has changed; empty if there is no entry.
    doubt: str | None = None  # Why it may have changed, unseen.
    other_draw: str | None = None  # Why a clean run would draw other random numbers, although no seed was changed.
    notes: tuple[str, ...] = ()  # What the user should know if it is reused.
    reads_itself: frozenset[str] = frozenset()  # The names that it steps on from, which loses nothing.
    changed: frozenset[str] = frozenset()  # The variables that hold other data.
    changed_in_place: frozenset[str] = frozenset()  # Those of them that may be the same objects as before.
    broken_link: str | None = None  # The input that no longer has the parts that the entry shares with it.


class Context(NamedTuple):
    """What the workspace knows that bears on the decision."""

    declared: list[str]  # The names of all its entries.
    contents: Contents
    broken_link: Callable[[Entry, Survey], object_rules.BrokenLink | None]


def signature_for(entry: Entry, declaration: Declaration) -> Signature | None:
    """The entry's record of this declaration, if it is one that wrapped the entry, or else that of its first."""
    number = object_rules.wrapping_number(entry, declaration.text)
    return entry.origin.signature if number is None else held_by(entry).lineage.wrappings[number]


def has_text(entry: Entry, declaration: Declaration) -> bool:
    recorded = signature_for(entry, declaration)
    return recorded is not None and is_same_text(recorded.text, declaration.text)


def leave_out_unread(declaration: Declaration, standing: dict[str, Standing], survey: Survey) -> frozenset[str]:
    """Take out of the survey the inputs that are known not to be needed, and return their keys."""
    # A function may mention the name being declared without reading it, as in a branch that is not taken.
    # That is known to be so if this same declaration was once evaluated while the name had no value.
    same = [s.entry.origin.signature for s in standing.values() if s.entry.origin.signature]
    known = [set(old.inputs) for old in same if is_same_text(old.text, declaration.text)]
    left_out = frozenset(survey.own_in_functions.difference(*known) if known else ())
    survey.leave_out(left_out)
    return left_out


def stands_once(declaration: Declaration, standing: dict[str, Standing], context: Context) -> bool:
    """Whether `--once` settles it, with no look at the inputs."""
    if not declaration.once or declaration.fresh or not all(has_text(s.entry, declaration) for s in standing.values()):
        return False
    return not any(_unusable(name, standing.get(name), declaration, context) for name in declaration.names)


def judge(declaration: Declaration, standing: dict[str, Standing], survey: Survey, context: Context) -> Verdict:
    """First what rebuilds whatever the inputs are, then what has changed among the inputs."""
    if not standing:
        return Verdict("")
    if declaration.fresh and not declaration.is_refresh:
        return Verdict("--fresh")
    entries = [s.entry for s in standing.values()]
    if declaration.namespace is not None and (names := _reads_itself(standing, survey)):
        if object_rules.wrapping_redone(entries[0], declaration) is None:
            return Verdict("it reads itself", reads_itself=names)
        object_rules.leave_out_own(survey, entries[0].name)
        is_same = object_rules.wrapping_number(entries[0], declaration.text) is not None
        return _judge_inputs(declaration, entries[0], survey) if is_same else Verdict("expression changed")
    if not all(has_text(entry, declaration) for entry in entries):
        old = entries[0].origin.signature if entries[0].kept else None
        found = signature.compare(old, survey.readings, in_full=True) if old else Differences()
        return _rebuilding("expression changed", found)
    if declaration.in_loop:
        return Verdict("in a loop")
    for name in declaration.names:
        if reason := _unusable(name, standing.get(name), declaration, context):
            return Verdict(reason)
    for entry in entries:
        if link := context.broken_link(entry, survey):
            return Verdict(f"{link.label} changed", broken_link=None if link.has_same_parts else link.label)
    verdict = Verdict()
    for entry in {identity(entry.origin.signature): entry for entry in entries}.values():
        if (verdict := _judge_inputs(declaration, entry, survey)).reason is not None:
            break
    return verdict


def _judge_inputs(declaration: Declaration, entry: Entry, survey: Survey) -> Verdict:
    old = signature_for(entry, declaration)
    assert old is not None
    # Nothing is known of what happened to such a path before it was watched.
    if newly_watched := [path for path in declaration.watch if path not in file_stamps.paths_of(old.watched or {})]:
        return Verdict(f"now watching {_listed(newly_watched)}")
    found = signature.compare(with_watch(old, declaration.watch), survey.readings, in_full=entry.kept)
    if found.changed:
        return _rebuilding(changes(found.changed), found)
    draws = generators.judge(old.draws or {}, survey.generators)
    if draws.reseeded:
        return Verdict(f"the seed of {_listed(draws.reseeded)} changed")
    # The reason for a mark may still hold, unseen, where something that was read is not defined now.
    if entry.out_of_date is not None and not old.inputs.keys() <= survey.readings.keys():
        return Verdict(entry.out_of_date.reason)
    doubt = f"{_listed(found.unchecked)} cannot be compared" if found.unchecked else None
    other_draw = f"{_listed(draws.out_of_step)} would draw other numbers" if draws.out_of_step else None
    other_draw = f"{_listed(draws.newly_seeded)} now has a seed" if draws.newly_seeded else other_draw
    notes = ["earlier random draw; --fresh draws again"] if other_draw or draws.elsewhere else []
    notes += [f"{_listed(found.unchecked)} not checked"] if found.unchecked else []
    return Verdict(None, doubt, other_draw, tuple(notes))


def _rebuilding(reason: str, found: Differences) -> Verdict:
    in_place = frozenset(root_of(key) for key, is_in_place in found.other_data.items() if is_in_place)
    return Verdict(reason, changed=frozenset(map(root_of, found.other_data)), changed_in_place=in_place)


def with_watch(old: Signature, watch: tuple[str, ...]) -> Signature:
    """Without the paths that are no longer watched."""
    if old.watched is None:
        return old
    pairs = zip(old.watched.items(), file_stamps.paths_of(old.watched), strict=True)
    return old._replace(watched=dict(item for item, path in pairs if path in watch) or None)


def changes(labels: list[str]) -> str:
    return f"{_listed(labels)} changed"


def _listed(labels: list[str]) -> str:
    return format_list(list(dict.fromkeys(labels)), 3)


def _reads_itself(standing: dict[str, Standing], survey: Survey) -> frozenset[str]:
    """A container that happens to hold the array does not count: it is compared like any other input."""
    names = {name for name, s in standing.items() if s.entry.is_bound() and name in survey.own_roots()}
    if arrays := [reading.array for reading in survey.readings.values() if reading.array is not None]:
        spans = ((m.span, name) for name, s in standing.items() if not s.entry.object for m in s.entry.live_members())
        names.update(filter(None, map(Ranges((span.address, span.nbytes, name) for span, name in spans).match, arrays)))
    return frozenset(names)


def _unusable(name: str, standing: Standing | None, declaration: Declaration, context: Context) -> str | None:
    if standing is None:
        return None if name == DISCARDED else f"{name} was dropped"
    entry = standing.entry
    if declaration.on_cluster != (entry.spread is not None):
        return f"--cluster was {'added' if declaration.on_cluster else 'taken away'}"
    if entry.out_of_date == OutOfDate(CAME_OUT_DIFFERENTLY):
        return CAME_OUT_DIFFERENTLY
    if entry.object is not None:
        was_taken_away = entry.object.lineage.was_asked_for and not declaration.as_object
        return "--object was taken away" if was_taken_away and _needs_flag(entry, declaration, context) else None
    if declaration.as_object:
        return "--object was added"
    if entry.incomplete:
        return f"a member of {name} was dropped"
    if declaration.namespace is None or not (other := _other_name(standing, declaration.namespace, context.declared)):
        return None
    return f"its array is now {other}"


def _needs_flag(entry: Entry, declaration: Declaration, context: Context) -> bool:
    """Whether the declaration gives this object only with `--object`, or for a file with `--torch`."""
    if declaration.namespace is not None and declaration.source is None:
        return True
    context.contents.put_together(entry)
    return conversion.becomes_arrays(held_by(entry).value())


def _other_name(standing: Standing, namespace: Namespace, declared: list[str]) -> str | None:
    """Another declared name that is bound to this entry's array. Reusing it would alias the two."""
    entry = standing.entry
    names = list(declared)
    if entry.is_dict:
        return next((n for n in names if n != entry.name and entry.is_value(namespace.get(n))), None)
    names.remove(entry.name)
    bound = list(map(identity, map(namespace.get, names)))
    return names[bound.index(identity(standing.arrays[0]))] if identity(standing.arrays[0]) in bound else None
