"""Carrying out a declaration: deciding whether to reuse its entries, to evaluate it, or to ask."""

import threading
from collections.abc import Callable

from .._entries.cluster import Cluster
from .._entries.contents import Contents
from .._entries.entry import Entry
from .._entries.intake import Intake
from .._entries.parking import Parking
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._errors import Error
from .._memory.ranges import Ranges
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._saved.recovery import Recovery
from .._units import plural
from . import object_rules, verdicts
from .declaration import Declaration, require_same_module
from .evaluation import Evaluator, Plan
from .input_changes import InputChanges
from .inputs import signatures
from .inputs.survey import Survey, root_of
from .object_rules import ObjectRules
from .placement import Placer
from .results import Outcome, Results
from .reuse import Reuser
from .turns import Turns
from .verdicts import Judge, Standing, Verdict
from .work import Work


class Declarer:
    """`prepare` is called before each declaration, once the backend has started."""

    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        placer: Placer,
        parking: Parking,
        results: Results,
        contents: Contents,
        recorder: Recorder,
        intake: Intake,
        checkpoints: Checkpoints,
        recovery: Recovery,
        turns: Turns,
        prepare: Callable[[], None],
        cluster: Callable[[], Cluster],
    ) -> None:
        self._store = store
        self._backend = backend
        self._placer = placer
        self._recovery = recovery
        self._turns = turns
        self._prepare = prepare
        self._cluster = cluster
        self.objects = objects = ObjectRules(store, backend, contents, recorder, intake)
        self.work = Work(store, backend, contents, recovery)
        self._judge = Judge(store, contents, objects)
        self._input_changes = changes = InputChanges(store, contents, recorder, checkpoints, self.work)
        self._reuser = Reuser(
            store, backend, contents, recorder, recovery, parking, placer, results, objects, changes, cluster
        )
        self._evaluator = Evaluator(store, backend, results, objects, changes, self.work, checkpoints, cluster)

    def declare(self, declaration: Declaration) -> list[Outcome]:
        if declaration.once and declaration.watch:
            raise Error("A declaration that is evaluated once looks at no file. Leave out either once or watch.")
        if not declaration.on_cluster:
            return self._declare(declaration)
        if declaration.device is not None:
            raise Error("On a cluster each worker uses its own device. Leave the device out.")
        with self._cluster().declaring():  # The entry holds the Dask array as an object, and so has the same rules.
            return self._declare(declaration._replace(as_object=True))

    def _declare(self, declaration: Declaration) -> list[Outcome]:
        self._require_usable(declaration.device)
        self._prepare()
        with (turn := threading.Lock()):
            self._turns.take(declaration.entry_names, turn)
            self._store.refresh()
            self._recovery.settle(() if declaration.fresh and not declaration.is_refresh else declaration.entry_names)
            while (outcomes := self._attempt(declaration)) is None:
                pass
            return outcomes

    def _attempt(self, declaration: Declaration) -> list[Outcome] | None:
        """None if an entry has changed or gone meanwhile, so that the decision must be made anew."""
        standing = self._standing(declaration)
        entries = [each.entry for each in standing.values()]
        try:
            if standing and self._judge.stands_once(declaration, standing):
                self.work.require_whole(entries, declaration)
                return self._reuser.reuse_once(declaration, entries)
            with self._survey(declaration, entries) as survey:
                sources = _entries_read(survey, self._store)
                verdict = self._judge.verdict(declaration, standing, survey)
                if (decided := self._weigh_work(declaration, entries, verdict)) is None:
                    return self._reuser.accept(declaration, entries, survey, sources)
                if decided.reason is None:
                    return self._reuser.reuse(declaration, entries, decided.notes, survey, sources)
                if self._input_changes.undo_earlier(declaration, sources):
                    return None
                plan = self._evaluator.plan(declaration, entries, decided, survey, sources)
            device = next((entry.device() for entry in entries), None)
        finally:
            standing.clear()  # A traceback, or the wait for room, must not keep the old arrays.
        return self._evaluate(declaration, plan, device if declaration.device is None else declaration.device)

    def _survey(self, declaration: Declaration, entries: list[Entry]) -> Survey:
        recorded = list(filter(None, (verdicts.signature_for(entry, declaration) for entry in entries)))
        if recorded and not declaration.fresh:
            signatures.import_modules(recorded[0])
        called = {name for each in recorded for name in each.called or ()}
        return declaration.survey(self._backend(), object_rules.lineages_of(entries), called)

    def _weigh_work(self, declaration: Declaration, entries: list[Entry], verdict: Verdict) -> Verdict | None:
        """Raises where work would be lost. None if the user has accepted that work as it is."""
        if declaration.fresh:
            return verdict._replace(reason=verdict.doubt) if verdict.reason is None else verdict
        at_stake = [entry for entry in entries if entry.name not in verdict.reads_itself]
        self.work.require_whole(at_stake, declaration)
        if verdict.reason is not None and (working := list(filter(self.work.is_in, at_stake))):
            self.work.require_answer(working, declaration, verdict, len(entries) == len(declaration.entry_names))
            return None
        return verdict._replace(reason=self.work.reason_to_rebuild(at_stake, verdict))

    def _evaluate(self, declaration: Declaration, plan: Plan, device: int | None) -> list[Outcome]:
        device = self._backend().current_device() if device is None else device
        return self._placer.run(device, lambda placement: self._evaluator.evaluate(placement, declaration, plan))

    def _require_usable(self, device: int | None) -> None:
        backend = self._backend()
        backend.require_no_fatal_error()
        if device is not None and (type(device) is not int or not 0 <= device < len(backend.cards)):
            present = f"{plural(len(backend.cards), 'device')}, numbered from 0"
            remedy = "check CUDA_VISIBLE_DEVICES" if backend.name == "cuda" else "leave the device out"
            raise Error(
                f"There is no device {device!r}: the {backend.name} backend has {present}. Pick one, or {remedy}."
            )

    def _standing(self, declaration: Declaration) -> dict[str, Standing]:
        standing, names = {}, declaration.entry_names
        if not declaration.fresh or declaration.is_refresh:
            self._store.load(map(self._store.entry, names))
        with self._store.transaction():
            for entry in filter(None, map(self._store.entry, names)):
                if entry.has_lost_name():
                    continue
                require_same_module(entry, declaration.module)
                if declaration.fresh and not declaration.is_refresh and entry.is_waiting:
                    continue  # Its card may be out of reach, and is not needed.
                if entry.is_object:
                    standing[entry.name] = Standing(entry, [entry.value()])
                elif arrays := self._store.arrays_of(entry):
                    standing[entry.name] = Standing(entry, arrays)
        return standing


def _entries_read(survey: Survey, store: Store) -> list[Entry]:
    """Those that it names, and those whose memory it reaches by a view or through a container."""
    if (namespace := survey.namespace) is None:
        return []
    found: dict[Entry, None] = {}
    arrays: list[object] = []
    for key in survey.inputs:
        name = root_of(key)
        if (entry := store.entry(name)) is not None and entry.is_value(namespace.get(name)):
            found[entry] = None
        elif key in survey.readings:
            arrays += survey.readings[key].arrays
    if arrays:
        blocks = Ranges((block.address, block.size, block) for block in (*store.blocks.all(), *store.blocks.attached()))
        near = store.entries_on(set(filter(None, map(blocks.match, arrays))))
        spans = Ranges((m.span.address, m.span.nbytes, e) for e in near if e.is_current for m in e.live_members())
        found |= dict.fromkeys(filter(None, map(spans.match, arrays)) if near else ())
    return list(found)
