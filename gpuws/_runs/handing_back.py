"""Making entries as they were before a run changed them.

An entry is *hidden* if the run reaches it, but not through a variable of its name, as after
`model = torch.compile(model)`. The run saves and puts back the variable. For as long as the entry may hold its changes,
it has a checkpoint of the entry too.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

from .._entries.entry import Entry
from .._entries.store import Store
from .._saved.checkpoints import Checkpoints
from .._saved.saved import with_sharers_among
from .._units import as_word, format_list
from .._values.skeleton import Unstorable
from .attempts import Attempt, Left, hidden_part
from .saves import save_once
from .variables import Chosen, Variables


class HandingBack:
    def __init__(
        self, store: Store, checkpoints: Checkpoints, variables: Variables, say: Callable[[str], None]
    ) -> None:
        self._store = store
        self._checkpoints = checkpoints
        self._variables = variables
        self._say = say

    def entries(self, attempt: Attempt) -> dict[str, str]:
        """Those that may hold the run's changes, each with the part of the run that has it as it was found."""
        named = {
            name: "start"
            for name in set(attempt.start.applied) - attempt.ordinary
            if (entry := self._present(name)) and attempt.began_with(entry)
        }
        return named | {name: hidden_part(name) for name in self._hidden(attempt) if self._present(name)}

    def _hidden(self, attempt: Attempt) -> list[str]:
        """One that is not kept is evaluated anew once it has lost its name, but a crash may bring it back."""
        pairs = ((saved, self._store.entry(name)) for name, saved in attempt.saved("hidden").items())
        return [now.name for saved, now in pairs if now and now.origin.evaluation == saved.origin.evaluation]

    def _present(self, name: str) -> Entry | None:
        entry = self._store.entry(name)
        return entry if entry and not entry.has_lost_name() else None

    def waiting(self, attempt: Attempt) -> set[str]:
        return {entry.name for entry in self._store.require(self.entries(attempt)) if entry.is_waiting}

    def save_hidden(self, attempt: Attempt) -> None:
        """Call before the run makes its changes, or puts them back."""
        known = {*self.entries(attempt), *self._hidden(attempt)}
        hidden = self._variables.hidden_entries(attempt.start.fingerprints, attempt.ordinary)
        for entry in (entry for entry in hidden if entry.name not in known):
            save_once(self._checkpoints, attempt, hidden_part(entry.name), Chosen([entry], {}))

    def digests(self, attempt: Attempt, applied: list[str]) -> dict[str, str]:
        """Of the entries as the run leaves them. A hidden one that it has not changed is forgotten."""
        hidden = {name: part for name, part in self.entries(attempt).items() if part != "start"}
        entries = [entry for entry in map(self._store.entry, {*applied, *hidden}) if entry and not entry.attached]
        now = self._digests_of(entries)
        for name, part in hidden.items():
            if name in now and now[name] == self._checkpoints.digests_in(attempt.label(part)).get(name):
                attempt.drop(part)
        return now

    def forget_unchanged(self, attempt: Attempt) -> None:
        """Of the hidden entries."""
        self.digests(attempt, [])

    def _digests_of(self, entries: list[Entry]) -> dict[str, str]:
        """Without those that cannot be read any more, as a JAX array cannot once it has been donated."""
        try:
            return self._checkpoints.survey(entries).digests
        except Unstorable:
            singly = entries if len(entries) > 1 else ()
            return {name: digest for entry in singly for name, digest in self._digests_of([entry]).items()}

    def set_aside(self, names: list[str], entries: list[Entry], values: Mapping[str, Any]) -> None:
        label = self._checkpoints.set_aside_all(names[0], entries, values)
        self._say(
            f"what has been done to {format_list(names)} since the run is set aside: "
            f"%gpu rollback --label {as_word(label)}"
        )

    def hand_back(self, attempts: list[Attempt], name: str) -> dict[str, str]:
        """Make an entry, and those that share with it, as they were before the first of the runs that changed it.

        `attempts` are in the order in which they ran. Returns that run's name by entry.
        """
        if not (attempts := [each for each in attempts if name in self.entries(each)]):
            return {}
        first = attempts[0]
        parts = self.entries(first)
        sharers = self._sharers(first, name)
        group = {each: parts[each] for each in sharers if each in parts}
        holding = {attempt: self._ordinary_holders(attempt, name) for attempt in attempts}
        different = self._put_back(first, group, attempts[-1].start.left)
        for attempt, others in holding.items():
            start, ordinary = attempt.start, attempt.ordinary
            if start.left is not None:  # An optimizer that is no entry has just seen its parameters change.
                start.left.fingerprints |= self._variables.fingerprints(others)
            attempt.update(applied=[n for n in start.applied if n not in group or n in ordinary], left=start.left)
            for each in group:
                attempt.drop(hidden_part(each))
        return dict.fromkeys(different, first.name)

    def undo_unbound(self, attempt: Attempt, put_back: Container[str], altered: Container[str]) -> None:
        """Hand back the entries that the variables which are about to be `put_back` may not lead to."""
        waiting, parts = self.waiting(attempt), {}
        for name, part in self.entries(attempt).items():
            is_seen_to = name in put_back or self._variables.entry_of(name) if part == "start" else name in altered
            if not is_seen_to and name not in waiting:
                parts[name] = part
        self._put_back(attempt, parts, attempt.start.left)
        attempt.drop("hidden", but=tuple(attempt.label(hidden_part(name)) for name in waiting))

    def _put_back(self, attempt: Attempt, parts: dict[str, str], left: Left | None) -> list[str]:
        """Returns those that were different."""
        if not parts:
            return []
        labels = {part: attempt.label(part) for part in parts.values()}
        found = {part: self._checkpoints.digests_in(label) for part, label in labels.items()}
        now, as_left = self._digests_of(self._store.require(parts)), left.digests if left else {}
        different = [name for name, part in parts.items() if now.get(name, "") != found[part].get(name)]
        if altered := [name for name in different if name in now and as_left.get(name, now[name]) != now[name]]:
            self.set_aside(altered, self._store.require(altered), {})
        unbound = [name for name in parts if not self._variables.entry_of(name)]
        others = self._variables.values(unbound)
        for part, label in labels.items():
            names = [name for name in parts if parts[name] == part]
            self._checkpoints.put_back(label, names, keep_waiting=True, random_state=False, alone=True)
        self._variables.unbind(unbound)  # Putting an entry back binds its name.
        self._variables.bind(others)
        return different

    def _sharers(self, attempt: Attempt, name: str) -> list[str]:
        """The entries and variables that shared with an entry when the run found them, and the entry itself."""
        for copy in [*attempt.copies("start"), *attempt.copies("hidden")]:
            self._checkpoints.load(copy.label)
        saved = [*attempt.saved("start").values(), *attempt.saved("hidden").values()]
        own = attempt.saved(self.entries(attempt)[name])[name]
        return [each.name for each in with_sharers_among([own], saved)]

    def _ordinary_holders(self, attempt: Attempt, name: str) -> list[str]:
        """The ordinary variables that share with an entry, and are as the run left them."""
        start, ordinary = attempt.start, attempt.ordinary
        now = self._variables.fingerprints(ordinary.intersection(start.applied, self._sharers(attempt, name)))
        return [each for each in now if start.left and now[each] == start.left.fingerprints.get(each)]
