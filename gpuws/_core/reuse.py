"""Deciding whether a declaration can reuse its arrays: never silently stale, never destroying work."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import Error
from .._memory import foreign
from .._memory.backend import Array, Backend
from .._process import identity
from .._units import format_list
from . import signature
from .holders import Ranges
from .inputs import Survey
from .ledger import Entry, Ledger
from .recipe import DISCARDED


class Declaration(NamedTuple):
    names: tuple[str, ...]
    text: str
    module: str
    survey: Callable[[Survey], None] = lambda survey: None  # Adds what the declaration reads.
    evaluate: Callable[[], list[Any]] = list  # One value for each name.
    keep: bool = False
    fresh: bool = False
    device: int | None = None
    namespace: dict[str, Any] | None = None  # Where to bind the names; None for the Python API.
    in_loop: bool = False


class Standing(NamedTuple):
    """An entry that a declaration might reuse, and its arrays, held so that they cannot vanish meanwhile."""

    entry: Entry
    arrays: list[Array]

    def is_modified(self, backend: Backend) -> bool:
        pairs = zip(self.entry.live_members(), self.arrays, strict=True)
        return self.entry.incomplete or any(m.checksum is None or m.checksum != backend.checksum(a) for m, a in pairs)


class Verdict(NamedTuple):
    reason: str | None  # Why it must be evaluated. None to reuse; empty if there is nothing to reuse.
    notes: tuple[str, ...] = ()  # What the user should know about a reused array.
    reads_itself: bool = False


def judge(declaration: Declaration, standing: dict[str, Standing], survey: Survey, ledger: Ledger) -> Verdict:
    if not standing:
        return Verdict("")
    if declaration.fresh:
        return Verdict("--fresh")
    declaration.survey(survey)
    if declaration.namespace is not None and _reads_itself(standing, survey):
        return Verdict("it reads itself", reads_itself=True)
    signatures = [s.entry.signature for s in standing.values()]
    if any(s is None or s.text != declaration.text for s in signatures):
        return Verdict("expression changed")
    if declaration.in_loop:
        return Verdict("in a loop")
    for name in declaration.names:
        if reason := _unusable(name, standing.get(name), declaration, ledger):
            return Verdict(reason)
    found = signature.Differences()
    for old in {identity(s): s for s in signatures if s is not None}.values():
        found = signature.compare(old, survey.readings)
        if found.changed or (found.edited and declaration.namespace is None):
            return Verdict(f"{_listed(found.changed or found.edited)} changed")
    notes = [f"{_listed(found.edited)} changed; --fresh rebuilds"] if found.edited else []
    notes += [f"{_listed(found.unchecked)} not checked"] if found.unchecked else []
    notes += [f"{_listed(found.missing)} is missing"] if found.missing else []
    return Verdict(None, tuple(notes))


def _listed(labels: list[str]) -> str:
    return format_list(list(dict.fromkeys(labels)), 3)


def _reads_itself(standing: dict[str, Standing], survey: Survey) -> bool:
    if not survey.arrays:
        return False
    spans = (member.span for s in standing.values() for member in s.entry.live_members())
    own = Ranges((span.address, span.nbytes, True) for span in spans)
    return any(own.at(a.address) for a in map(foreign.allocation_of, survey.arrays) if a is not None)


def _unusable(name: str, standing: Standing | None, declaration: Declaration, ledger: Ledger) -> str | None:
    if standing is None:
        return None if name == DISCARDED else f"{name} was dropped"
    if standing.entry.incomplete:
        return f"a member of {name} was dropped"
    if declaration.namespace is None or (other := _other_name(standing, declaration.namespace, ledger)) is None:
        return None
    return f"its array is now {other}"


def _other_name(standing: Standing, namespace: dict[str, Any], ledger: Ledger) -> str | None:
    """Another declared name that is bound to this entry's array. Reusing it would alias the two."""
    entry = standing.entry
    names = list(ledger.current)
    if entry.is_dict:
        return next((n for n in names if n != entry.name and entry.is_value(namespace.get(n))), None)
    names.remove(entry.name)
    bound = list(map(identity, map(namespace.get, names)))
    return names[bound.index(identity(standing.arrays[0]))] if identity(standing.arrays[0]) in bound else None


def protect_work(declaration: Declaration, standing: dict[str, Standing], verdict: Verdict, backend: Backend) -> None:
    """Refuse to destroy contents that no declaration could make again, or to trust half-written ones."""
    if declaration.fresh or verdict.reads_itself:
        return
    by_magic = declaration.namespace is not None
    fresh = "--fresh" if by_magic else "fresh=True"
    for name, (entry, _) in standing.items():
        restore = f"%gpu restore {name}" if by_magic else f"ws[{name!r}]"
        if entry.waiting and not entry.kept and standing[name].is_modified(backend):
            raise Error(
                f"{name} was rescued from a crash and had been modified, so it may be half-written. "
                f"{restore} takes it as it is; {fresh} builds it again."
            )
        if entry.kept and verdict.reason is not None and standing[name].is_modified(backend):
            take = "" if entry.is_bound() else f" {restore} takes it as it is."
            raise Error(
                f"{name} is kept and has been modified, so it was not rebuilt ({verdict.reason}). "
                f"{fresh} rebuilds it and discards the changes.{take}"
            )
