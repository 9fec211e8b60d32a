"""Work, which is never discarded unasked: telling which entries hold some, and asking what is to become of it."""

from collections.abc import Iterable

from .._entries import torn
from .._entries.contents import Contents
from .._entries.entry import Entry
from .._entries.store import Store
from .._errors import Error
from .._memory.selection import LazyBackend
from .._saved.recovery import Recovery
from .._units import as_word, format_list
from .declaration import Declaration
from .verdicts import Verdict

_IDLE_WAIT_SECONDS = 30.0


def line_for(verb: str, entries: Iterable[Entry], declaration: Declaration | None) -> str:
    """A magic, or for a declaration or a lookup in Python the call that does the same."""
    names = [entry.name for entry in entries]
    if declaration is None or declaration.namespace is None:
        return f"ws.{verb}({', '.join(map(repr, names))})"
    return f"%gpu {verb} {' '.join(map(as_word, names))}"


class Work:
    def __init__(self, store: Store, backend: LazyBackend, contents: Contents, recovery: Recovery) -> None:
        self._store = store
        self._backend = backend
        self._contents = contents
        self._recovery = recovery

    def is_in(self, entry: Entry) -> bool:
        return entry.kept and self._may_be_modified(entry)

    def _may_be_modified(self, entry: Entry) -> bool:
        """A write may still be queued on another stream, which a checksum would not wait for."""
        self._store.map(entry)
        is_idle = self._backend().wait_idle(entry.device() or 0, _IDLE_WAIT_SECONDS)
        return not is_idle or self._contents.is_modified(entry)

    def reason_to_rebuild(self, entries: list[Entry], verdict: Verdict) -> str | None:
        """What is only in doubt is rebuilt, unless that would take work along."""
        if verdict.reason is not None or not (verdict.doubt or verdict.other_draw):
            return verdict.reason
        dependants = self._declared_from(entries)
        holders = [other for other in dependants if other.lineage.links]
        if verdict.doubt and not any(map(self.is_in, [*entries, *holders])):
            return verdict.doubt
        is_built_on = any(map(self._may_be_modified, entries)) or any(map(self.is_in, dependants))
        return None if is_built_on else verdict.other_draw

    def _declared_from(self, entries: list[Entry]) -> list[Entry]:
        """However indirectly. An entry that is evaluated only once depends on nothing, unless it holds their parts."""
        readers: dict[str, list[Entry]] = {}
        for entry in self._store.current():
            if not entry.has_lost_name() and (not entry.origin.once or entry.lineage.links):
                for name, _ in entry.origin.reads:
                    readers.setdefault(name, []).append(entry)
        found = list(seen := dict.fromkeys(entries))
        for entry in found:  # The list grows as the loop runs.
            new = [reader for reader in readers.get(entry.name, ()) if reader not in seen]
            seen |= dict.fromkeys(new)
            found += new
        return found[len(entries) :]

    def to_free(self, entries: list[Entry]) -> list[Entry]:
        """With what was declared from them, and the inputs that they were built into, so that it is typed once."""
        names = {entry.name for entry in entries if entry.lineage.links}
        inputs = [e for e in self._store.object_entries() if not names.isdisjoint(e.lineage.changers)]
        first = [*(each for each in inputs if each not in entries), *entries]
        return [*first, *self._declared_from(first)]

    def line_to_free(self, entries: list[Entry], declaration: Declaration | None) -> str:
        return line_for("free", self.to_free(entries), declaration)

    def require_whole(self, entries: list[Entry], declaration: Declaration | None) -> None:
        """Refuse to hand out or to destroy what a crash may have left half written."""
        for entry in entries:
            if self._recovery.needs_answer(entry):
                raise self._torn_question(entry, declaration)
            is_rescued = entry.is_waiting and entry.rescued and not entry.kept
            if is_rescued and not entry.is_object and self._contents.is_modified(entry):  # Its use is not followed.
                problem = f"{entry.name} was rescued from a crash and had been modified, so it may be half-written."
                raise self._question(problem, [entry], declaration)

    def _torn_question(self, entry: Entry, declaration: Declaration | None) -> Error:
        group = self._recovery.half_written(entry)
        problem = f"{format_list([each.name for each in group])} may be half-written, as a crash cut a change short."
        question = self._question(problem, group, declaration)
        if (checkpoint := torn.last_checkpoint_of(self._store, entry)) is None:
            return question
        line = line_for("rollback", [], declaration).strip()
        return Error(f"{question}\n    {line}  # Go {torn.rollback_offer(checkpoint)}.")

    def require_answer(self, entries: list[Entry], declaration: Declaration, verdict: Verdict, is_whole: bool) -> None:
        """Ask about entries that hold work and would be rebuilt, unless the user has accepted them as they are.

        `is_whole` says that each of the declaration's names has an entry, so that it could pass.
        """
        if is_whole and all(entry.origin.question == "accepted" for entry in entries):
            return
        with self._store.transaction():
            for entry in entries:
                if entry.is_current and entry.origin.question is None:
                    self._store.set_origin(entry, entry.origin._replace(question="asked"))
            self._store.keeper.sync()
        first, names = entries[0], format_list([entry.name for entry in entries])
        why = "is kept and has no declaration" if first.origin.signature is None else "is kept and has been modified"
        problem = f"{first.name} {why}, so {'it was' if len(entries) == 1 else f'{names} were'} not rebuilt"
        problem += f" ({verdict.reason})."
        if not is_whole:
            free, restore = self.line_to_free(entries, declaration), line_for("restore", entries, declaration)
            raise Error(f"{problem} {free} discards the work. {restore} gives it as it is, without this line.")
        if verdict.broken_link:
            problem += (
                f" {verdict.broken_link} no longer has the parameters, requires_grad flags or memory that it was made "
                f"for. If {first.name} is an optimizer, editing {first.name}.param_groups to match also mends that."
            )
        raise self._question(problem, entries, declaration)

    def _question(self, problem: str, entries: list[Entry], declaration: Declaration | None) -> Error:
        return Error(
            f"{problem} Run one of these once, and then this again:\n"
            f"    {self.line_to_free(entries, declaration)}  # Discard the work.\n"
            f"    {line_for('restore', entries, declaration)}  # Accept it as it is."
        )
