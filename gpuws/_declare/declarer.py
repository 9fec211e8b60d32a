"""Carrying out a declaration. Until its one commit, nothing that the user has is touched."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._errors import Error
from .._inputs import generators, signature
from .._inputs.declared_inputs import Survey
from .._inputs.signature import Signature
from .._memory.selection import LazyBackend
from .._objects.contents import Contents
from .._objects.recorder import Recorder
from .._reclaim.parking import Parking
from .._report import torn
from .._store.cluster import Cluster
from .._store.entry import Entry, Origin, OutOfDate
from .._store.held_object import Lineage
from .._store.settings import WorkspaceSettings
from .._store.store import Store
from .._units import format_list, plural
from . import object_rules, on_cluster, out_of_date, reuse
from .declaration import Declaration, require_same_module
from .object_rules import Before, ObjectRules
from .observation import Observation
from .placement import Placement, Placer
from .recipe import DISCARDED
from .results import NewObject, Outcome, Result, Results, with_notes
from .reuse import Context, Standing, Verdict
from .turns import Turns


class _Plan(NamedTuple):
    """What was learnt before an evaluation."""

    verdict: Verdict
    observation: Observation
    left_out: frozenset[str]  # Keys of inputs that are known not to be needed.
    sources: list[Entry]
    before: Before


class Declarer:
    """`prepare` is called before each declaration, once the backend has started."""

    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        placer: Placer,
        parking: Parking,
        results: Results,
        contents: Contents,
        recorder: Recorder,
        turns: Turns,
        prepare: Callable[[], None],
        cluster: Callable[[], Cluster],
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._placer = placer
        self._parking = parking
        self._results = results
        self._contents = contents
        self._recorder = recorder
        self._turns = turns
        self._prepare = prepare
        self._cluster = cluster
        self._objects = ObjectRules(store, backend, contents)

    def declare(self, declaration: Declaration) -> list[Outcome]:
        if not declaration.on_cluster:
            return self._declare(declaration)
        declaration = on_cluster.checked(declaration)
        with self._cluster().declaring():
            return self._declare(declaration)

    def _declare(self, declaration: Declaration) -> list[Outcome]:
        self._require_usable(declaration.device)
        self._prepare()
        names = [name for name in declaration.names if name != DISCARDED or declaration.namespace is None]
        with (turn := threading.Lock()):
            self._turns.take(names, turn)
            self._store.refresh()
            while (outcomes := self._attempt(declaration, names)) is None:
                pass
            return outcomes

    def _attempt(self, declaration: Declaration, names: list[str]) -> list[Outcome] | None:
        """None if an entry that was to be reused has expired or been freed while its inputs were compared."""
        standing = self._standing(declaration, names)
        try:
            with contextlib.closing(Survey(self._backend(), declaration.namespace)) as survey:
                object_rules.prepare_survey(survey, _lineages(s.entry for s in standing.values()))
                declaration.survey(survey)
                left_out = reuse.leave_out_unread(declaration, standing, survey)
                sources = out_of_date.entries_read(survey, self._store)
                declared = self._store.names() if standing else []
                rebuilds_on_edit = True
                context = Context(declared, sources, rebuilds_on_edit, self._objects.broken_link)
                verdict = reuse.judge(declaration, standing, survey, context)
                self._protect_work(declaration, standing, verdict)
                if verdict.reason is None:
                    return self._reuse_all(declaration, [standing[name] for name in names], verdict, survey, sources)
                before = self._objects.before(declaration, survey, sources)
                plan = _Plan(verdict, Observation(declaration, survey), left_out, sources, before)
            old_device = next((s.entry.device() for s in standing.values()), None)
        finally:
            standing.clear()  # A traceback, or the wait for room, must not keep the old arrays.
        device = self._device(declaration, old_device)
        return self._placer.run(device, lambda placement: self._build(placement, declaration, names, plan))

    def _protect_work(self, declaration: Declaration, standing: dict[str, Standing], verdict: Verdict) -> None:
        try:
            reuse.protect_work(declaration, standing, verdict, self._backend(), self._contents)
        except Error:
            with self._store.transaction():
                for entry in (each.entry for each in standing.values() if verdict.broken_link):
                    out_of_date.mark(self._store, entry, OutOfDate(verdict.reason or ""))
            raise

    def _require_usable(self, device: int | None) -> None:
        backend = self._backend()
        backend.require_no_fatal_error()
        if device is not None and (type(device) is not int or not 0 <= device < len(backend.cards)):
            present = f"{plural(len(backend.cards), 'device')}, numbered from 0"
            remedy = "check CUDA_VISIBLE_DEVICES" if backend.name == "cuda" else "leave the device out"
            raise Error(
                f"There is no device {device!r}: the {backend.name} backend has {present}. Pick one, or {remedy}."
            )

    def _standing(self, declaration: Declaration, names: list[str]) -> dict[str, Standing]:
        standing = {}
        with self._store.transaction():
            for entry in filter(None, map(self._store.entry, names)):
                if entry.has_lost_name():
                    continue
                require_same_module(entry, declaration.module)
                if declaration.fresh and not declaration.is_refresh and entry.is_waiting:
                    continue  # Its card may be out of reach, and is not needed.
                if entry.object:
                    standing[entry.name] = Standing(entry, [entry.object.value()])
                elif arrays := self._store.values.arrays_of(entry):
                    standing[entry.name] = Standing(entry, arrays)
        return standing

    def _reuse_all(
        self, declaration: Declaration, standing: list[Standing], verdict: Verdict, survey: Survey, sources: list[Entry]
    ) -> list[Outcome] | None:
        for each in standing:  # If one cannot be loaded, all go on waiting.
            self._contents.put_together(each.entry)
        reused = [self._reuse(declaration, each, verdict, survey, sources) for each in standing]
        if None in reused:
            return None
        first = standing[0].entry
        if (recorded := reuse.signature_for(first, declaration)) is not None and recorded.draws:
            generators.advance(recorded.draws, survey.generators, first.id)
        return list(filter(None, reused))

    def _reuse(
        self, declaration: Declaration, standing: Standing, verdict: Verdict, survey: Survey, sources: list[Entry]
    ) -> Outcome | None:
        store, entry = self._store, standing.entry
        status, notes = "reattached" if entry.is_waiting else "reused", list(verdict.notes)
        moves = declaration.device is not None and entry.device() not in (None, declaration.device)
        if moves and entry.object:
            raise Error(f"{entry.name} is an object, which --device cannot move. Use its own means, such as .to().")
        if declaration.namespace is not None:  # Only now is it known that this array is not being replaced.
            self._parking.unpark_if_easy([entry])
        # The API prints no status, and a rescued array that gets this far has been checked.
        was_checked = entry.is_waiting and entry.rescued and not entry.kept and not entry.object
        may_be_modified = moves or entry.torn or (declaration.namespace is not None and not was_checked)
        modified = may_be_modified and standing.is_modified(self._backend(), self._contents)
        notes = ["modified; --fresh resets", *notes] if modified else notes
        notes += self._cluster().mend(entry.name, entry.spread) if entry.spread else []
        notes += self._objects.pass_declaration(entry, declaration.text)
        warnings = (torn.notice(store, entry),) if entry.torn and modified and entry.is_waiting else ()
        is_first = object_rules.wrapping_number(entry, declaration.text) is None
        origin = _renewed(entry.origin, declaration, survey, sources) if is_first else entry.origin
        if moves:
            status = with_notes(f"{status} (moved to device {declaration.device})", notes)
            values = [store.values.value_of(entry)]
            results = self._placer.run(
                self._device(declaration, None), lambda p: self._results.place(p, declaration, [entry.name], values)
            )
            changed = [entry.name] if modified else []
            return self._results.commit(declaration, results, origin, changed, verdict.out_of_date, status)[0]
        with store.transaction():
            if not entry.is_current:
                return None
            version = store.version
            store.set_origin(entry, origin)
            out_of_date.mark(store, entry, verdict.out_of_date if is_first else entry.out_of_date)
            if not modified:
                store.accept_torn(entry)
            value = store.take(entry, declaration.namespace)
            if declaration.keep and not entry.kept:
                store.set_kept(entry, True)
            self._recorder.note_taken([entry], declaration.namespace)
            if store.version != version:
                store.keeper.sync()
            return Outcome(entry, value, with_notes(status, notes), warnings)

    def _build(self, placement: Placement, declaration: Declaration, names: list[str], plan: _Plan) -> list[Outcome]:
        verdict = plan.verdict
        evaluate = on_cluster.planning(declaration, self._cluster) if declaration.on_cluster else declaration.evaluate
        values = plan.observation.run(lambda: placement.evaluate(evaluate))
        values = [value for name, value in zip(declaration.names, values, strict=True) if name in names]
        changed = self._objects.changed_inputs(plan.before)
        spreads = on_cluster.spread(values, self._cluster()) if declaration.on_cluster else []
        results = on_cluster.marked(self._results.place(placement, declaration, names, values), spreads)
        try:
            wrapped = self._objects.wrapped_entry(results[0]) if len(results) == 1 else None
            if any(isinstance(result.content, NewObject) for result in results):
                results[:] = self._with_lineage(declaration, results, plan, wrapped)
            if changed:
                self._objects.note_changed_by(changed, results)
                said = (*results[0].warnings, f"it changed {format_list([entry.name for entry in changed])}")
                results[0] = results[0]._replace(warnings=said)
            recorded = self._signature(declaration, results, plan, wrapped)
            if wrapped is not None:
                return [self._commit_wrapping(declaration, wrapped, results[0], recorded)]
            origin = Origin(recorded, declaration.module, None, declaration.source, _ids(plan.sources, declaration))
            state = out_of_date.inherited(plan.sources, names)
            status = f"rebuilt ({verdict.reason})" if verdict.reason else "created"
            return self._results.commit(declaration, results, origin, verdict.reads_itself, state, status)
        finally:
            results.clear()

    def _with_lineage(
        self, declaration: Declaration, results: list[Result], plan: _Plan, wrapped: Entry | None
    ) -> list[Result]:
        def is_pristine(name: str) -> bool:
            return name not in plan.verdict.reads_itself if wrapped is None else wrapped in plan.before.unmodified

        with contextlib.closing(Survey(self._backend(), declaration.namespace)) as survey:
            declaration.survey(survey)
            for name in declaration.names:
                object_rules.leave_out_own(survey, name)
            return self._objects.with_lineage(results, survey, plan.before, is_pristine)

    def _signature(
        self, declaration: Declaration, results: list[Result], plan: _Plan, wrapped: Entry | None
    ) -> Signature:
        """Its inputs are surveyed as they will be when the declaration next runs."""
        objects = [new for _, new, _ in results if isinstance(new, NewObject)]
        lineages = [new.lineage for new in objects]
        with contextlib.closing(Survey(self._backend(), declaration.namespace)) as survey:
            object_rules.prepare_survey(survey, lineages if wrapped is None else _lineages([wrapped]))
            declaration.survey(survey)
            survey.leave_out(plan.left_out)
            if wrapped is not None:
                object_rules.leave_out_own(survey, wrapped.name)
            return plan.observation.record(survey, set().union(*(new.housed.parts.identities for new in objects)))

    def _commit_wrapping(self, declaration: Declaration, entry: Entry, result: Result, recorded: Signature) -> Outcome:
        assert isinstance(result.content, NewObject)
        self._objects.wrap(entry, result.content, recorded, declaration)
        self._recorder.note_taken([entry], declaration.namespace)
        return Outcome(entry, result.content.value, "wrapped", result.warnings)

    def _device(self, declaration: Declaration, earlier: int | None) -> int:
        chosen = earlier if declaration.device is None else declaration.device
        return self._backend().current_device() if chosen is None else chosen


def _lineages(entries: Iterable[Entry]) -> list[Lineage]:
    return [entry.object.lineage for entry in entries if entry.object]


def _renewed(origin: Origin, declaration: Declaration, survey: Survey, sources: list[Entry]) -> Origin:
    assert origin.signature is not None
    renewed = signature.with_present_objects(origin.signature, survey.readings)
    return origin._replace(
        signature=reuse.with_watch(renewed, declaration.watch),
        module=declaration.module,
        source=declaration.source,
        reads=tuple((dict(origin.reads) | dict(_ids(sources, declaration))).items()),
    )


def _ids(sources: list[Entry], declaration: Declaration) -> tuple[tuple[str, str], ...]:
    return tuple((entry.name, entry.id) for entry in sources if entry.name not in declaration.names)
