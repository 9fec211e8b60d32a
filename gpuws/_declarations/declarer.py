"""Carrying out a declaration. Until its one commit, nothing that the user has is touched."""

import contextlib
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from .._entries import torn
from .._entries.cluster import CAME_OUT_DIFFERENTLY, Cluster
from .._entries.contents import Contents
from .._entries.entry import Entry, Origin, OutOfDate
from .._entries.held_object import Lineage
from .._entries.intake import Housed, Intake
from .._entries.parking import Parking
from .._entries.recorder import Recorder
from .._entries.store import Store
from .._entries.stored_objects import held_by
from .._errors import Error, out_of_memory
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._units import as_word, format_list, plural
from .._values import generators
from . import file_reads, input_changes, object_rules, on_cluster, out_of_date, reuse
from .declaration import Declaration, require_same_module
from .input_changes import InputChanges, Watched
from .inputs import signature
from .inputs.declared_inputs import Survey
from .inputs.signature import Signature
from .object_rules import ObjectRules
from .observation import Observation
from .placement import Placement, Placer
from .recipe import DISCARDED
from .results import NewObject, Outcome, Result, Results, with_notes
from .reuse import Context, Standing, Verdict
from .turns import Turns
from .work import Work


class _Plan(NamedTuple):
    """What was learnt before an evaluation."""

    verdict: Verdict
    observation: Observation
    left_out: frozenset[str]  # Keys of inputs that are known not to be needed.
    sources: list[Entry]
    watched: list[Watched]
    group_settings: dict[str, str]
    irreplaceable: list[Entry]  # To be set aside.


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
        turns: Turns,
        prepare: Callable[[], None],
        cluster: Callable[[], Cluster],
    ) -> None:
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
        self.objects = ObjectRules(store, backend, contents, intake)
        self._intake = intake
        self._checkpoints = checkpoints
        self._work = Work(store, backend, contents)
        self._input_changes = InputChanges(store, contents, recorder, checkpoints, self._work)

    def declare(self, declaration: Declaration) -> list[Outcome]:
        if declaration.once and declaration.watch:
            raise Error("A declaration that is evaluated once looks at no file. Leave out either once or watch.")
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

    @contextlib.contextmanager
    def _survey(self, declaration: Declaration, lineages: list[Lineage], called: Iterable[str]) -> Iterator[Survey]:
        with contextlib.closing(Survey(self._backend(), declaration.namespace)) as survey:
            object_rules.prepare_survey(survey, lineages, called)
            declaration.survey(survey)
            yield survey

    def _attempt(self, declaration: Declaration, names: list[str]) -> list[Outcome] | None:
        """None if an entry has changed or gone meanwhile, so that the decision must be made anew."""
        standing = self._standing(declaration, names)
        entries = [each.entry for each in standing.values()]
        try:
            context = Context(self._store.names() if standing else [], self._contents, self.objects.broken_link)
            if standing and reuse.stands_once(declaration, standing, context):
                return self._reuse_once(declaration, entries)
            with self._survey(declaration, _lineages(entries), _called(entries, declaration)) as survey:
                left_out = reuse.leave_out_unread(declaration, standing, survey)
                sources = out_of_date.entries_read(survey, self._store)
                verdict = self._decide(declaration, standing, survey, context, len(entries) == len(names))
                if verdict is None:
                    return self._accept(declaration, entries, left_out, survey, sources)
                if verdict.reason is None:
                    return self._reuse_all(declaration, entries, verdict.notes, survey, sources)
                if self._input_changes.undo_earlier(declaration, sources):
                    return None
                plan = _Plan(
                    verdict,
                    Observation(declaration, survey),
                    left_out,
                    sources,
                    self._input_changes.watch(declaration, sources),
                    object_rules.group_settings(survey),
                    [entry for entry in entries if self._is_irreplaceable(entry, verdict)],
                )
            old_device = next((entry.device() for entry in entries), None)
        finally:
            standing.clear()  # A traceback, or the wait for room, must not keep the old arrays.
        device = self._device(declaration, old_device)
        return self._placer.run(device, lambda placement: self._build(placement, declaration, names, plan))

    def _decide(
        self, declaration: Declaration, standing: dict[str, Standing], survey: Survey, context: Context, is_whole: bool
    ) -> Verdict | None:
        """Raises where work would be lost. None if the user has accepted that work as it is."""
        verdict = reuse.judge(declaration, standing, survey, context)
        if declaration.fresh:
            return verdict._replace(reason=verdict.doubt) if verdict.reason is None else verdict
        at_stake = [each.entry for name, each in standing.items() if name not in verdict.reads_itself]
        self._work.require_whole(at_stake, declaration)
        if verdict.reason is not None and (working := list(filter(self._work.is_in, at_stake))):
            self._work.require_answer(working, declaration, verdict, is_whole)
            return None
        return verdict._replace(reason=self._work.reason_to_rebuild(at_stake, verdict))

    def _is_irreplaceable(self, entry: Entry, verdict: Verdict) -> bool:
        """Whether it is kept, and what it was made from has been overwritten. A source that was rebuilt was not."""
        present = {source.name for source in out_of_date.sources_of(entry, self._store)}
        rebuilt = {name for name, _ in entry.origin.reads if name not in present}
        is_overwritten = (verdict.changed_in_place - rebuilt) or (verdict.changed & present)
        return entry.kept and not entry.spread and bool(is_overwritten)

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
        if not declaration.fresh or declaration.is_refresh:
            self._store.values.load(map(self._store.entry, names))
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

    def _reuse_once(self, declaration: Declaration, entries: list[Entry]) -> list[Outcome] | None:
        self._work.require_whole(entries, declaration)
        recorded = reuse.signature_for(entries[0], declaration)
        outcomes = self._hand_back(declaration, {entry: entry.origin for entry in entries}, ())
        if outcomes and recorded and recorded.draws:
            with self._survey(declaration, _lineages(entries), ()) as survey:  # Only to find the generators.
                generators.advance(recorded.draws, survey.generators, entries[0].id)
        return outcomes

    def _reuse_all(
        self, declaration: Declaration, entries: list[Entry], notes: Iterable[str], survey: Survey, sources: list[Entry]
    ) -> list[Outcome] | None:
        origins = {entry: _renewed(entry, declaration, survey, sources) for entry in entries}
        outcomes = self._hand_back(declaration, origins, notes)
        if outcomes and (recorded := reuse.signature_for(entries[0], declaration)) and recorded.draws:
            generators.advance(recorded.draws, survey.generators, entries[0].id)
        return outcomes

    def _accept(
        self,
        declaration: Declaration,
        entries: list[Entry],
        left_out: frozenset[str],
        survey: Survey,
        sources: list[Entry],
    ) -> list[Outcome] | None:
        """Have the entries stand for the declaration as it is now, so that it passes from here on."""
        first = entries[0]
        wrapping = object_rules.wrapping_redone(first, declaration) if first.name in survey.own_names_read else None
        for entry in entries:
            self._contents.put_together(entry)
        for entry in entries:
            if (held := entry.object) is not None and wrapping is None:
                housed = Housed(self._intake.take_apart(entry.name, held.value()), entry.members, {})
                new = NewObject(held.value(), housed, held.lineage._replace(links={}))
                lineage = self.objects.linked(entry.name, new, survey, object_rules.group_settings(survey))
                computed = held.lineage.has_computed_data  # What it holds now says nothing of what it was made from.
                self._store.objects.set_lineage(entry, lineage._replace(has_computed_data=computed))
            self._contents.take_as_modified(entry)
        old = first.origin.signature if wrapping is None else held_by(first).lineage.wrappings[wrapping]
        with self._survey(declaration, _lineages(entries), (old and old.called) or ()) as survey:
            survey.leave_out(left_out)
            for entry in entries:
                object_rules.leave_out_own(survey, entry.name)
            new_record = signature.accepting(old, declaration.text, survey.readings)._replace(
                watched=file_reads.watched_stamps(declaration.watch) or None,
                draws=old and old.draws and generators.renewed(old.draws, survey.generators, takes_seeds=True),
            )
            for entry in entries:
                self._store.set_origin(entry, entry.origin._replace(question=None))
                if wrapping is None:
                    self._store.set_origin(entry, entry.origin._replace(signature=new_record))
                else:
                    self.objects.replace_wrapping(entry, wrapping, new_record)
            return self._reuse_all(declaration, entries, ["accepted as it is"], survey, sources)

    def _hand_back(
        self, declaration: Declaration, origins: dict[Entry, Origin], notes: Iterable[str]
    ) -> list[Outcome] | None:
        for entry in origins:  # If one cannot be loaded, all go on waiting.
            self._contents.put_together(entry)
        reused = [self._reuse(declaration, entry, origin, list(notes)) for entry, origin in origins.items()]
        if None in reused:
            return None
        for entry in origins:
            self._input_changes.undo_orphaned(entry)
        return list(filter(None, reused))

    def _reuse(self, declaration: Declaration, entry: Entry, origin: Origin, notes: list[str]) -> Outcome | None:
        store, status = self._store, "reattached" if entry.is_waiting else "reused"
        moves = declaration.device is not None and entry.device() not in (None, declaration.device)
        if moves and entry.object:
            raise Error(f"{entry.name} is an object, which --device cannot move. Use its own means, such as .to().")
        if declaration.namespace is not None:  # Only now is it known that this array is not being replaced.
            self._parking.unpark_if_easy([entry])
        # The API prints no status, and a rescued array that gets this far has been checked.
        was_checked = entry.is_waiting and entry.rescued and not entry.kept and not entry.object
        may_be_modified = moves or entry.torn or (declaration.namespace is not None and not was_checked)
        modified = may_be_modified and self._contents.is_modified(entry)
        notes = ["modified; --fresh resets", *notes] if modified else notes
        if entry.spread:
            notes += self._cluster().mend(entry.name, entry.spread)
            if entry.out_of_date == OutOfDate(CAME_OUT_DIFFERENTLY):
                return None
        notes += self.objects.pass_declaration(entry, declaration.text)
        warnings = (torn.notice(store, entry),) if entry.torn and modified and entry.is_waiting else ()
        is_first = object_rules.wrapping_number(entry, declaration.text) is None
        question = entry.origin.question if entry.object and entry.object.wrappings_ahead else None  # It may be theirs.
        origin = origin._replace(once=declaration.once if is_first else origin.once, question=question)
        if moves:
            status = with_notes(f"{status} (moved to device {declaration.device})", notes)
            values = [store.values.value_of(entry)]
            results = self._placer.run(
                self._device(declaration, None), lambda p: self._results.place(p, declaration, [entry.name], values)
            )
            changed = [entry.name] if modified else []
            return self._results.commit(declaration, results, origin, changed, None, status)[0]
        with store.transaction():
            if not entry.is_current:
                return None
            version = store.version
            store.set_origin(entry, origin)
            out_of_date.mark(store, entry, None)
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
        changes = self._input_changes.found(declaration, plan.watched)
        spreads = on_cluster.spread(values, self._cluster()) if declaration.on_cluster else []
        results = on_cluster.marked(self._results.place(placement, declaration, names, values), spreads)
        try:
            wrapped = self.objects.wrapped_entry(results[0]) if len(results) == 1 else None
            before = next((each for each in plan.watched if each.entry is wrapped), None)
            if any(isinstance(result.content, NewObject) for result in results):
                is_new = wrapped is None or (before is not None and before.is_unmodified)
                stepped = verdict.reads_itself if wrapped is None else () if is_new else names
                results[:] = self._with_lineage(declaration, results, plan, stepped)
            said = [self._set_aside(entry, declaration) for entry in plan.irreplaceable if entry.is_current]
            if changed := [each.entry.name for each, _ in changes if each.entry in plan.sources]:
                said.append(f"it changed {format_list(changed)}")
            results[0] = results[0]._replace(warnings=(*results[0].warnings, *said))
            recorded = self._signature(declaration, results, plan, wrapped)
            if wrapped is not None:
                outcomes = [self._commit_wrapping(declaration, wrapped, results[0], recorded, before)]
            else:
                status = f"rebuilt ({verdict.reason})" if verdict.reason else "created"
                origin = self._origin(declaration, recorded, plan)
                outcomes = self._results.commit(declaration, results, origin, verdict.reads_itself, None, status)
            self._input_changes.note(changes, results)
            return outcomes
        finally:
            results.clear()

    def _set_aside(self, entry: Entry, declaration: Declaration) -> str:
        """Returns what the status says of it."""
        if entry.variable is not None:  # A checkpoint would take whatever else the variable holds now.
            self._store.take(entry, declaration.namespace)
        try:
            label = self._checkpoints.set_aside(entry)
        except MemoryError as error:
            raise out_of_memory(
                f"{entry.name} could not be made again, as an input has changed in place, and there is no room to set "
                f"it aside. So it was not rebuilt. --once keeps it as it is; --fresh gives it up. {error}"
            ) from None
        return f"the earlier {entry.name} is set aside: %gpu rollback --label {as_word(label)}"

    def _origin(self, declaration: Declaration, recorded: Signature, plan: _Plan) -> Origin:
        stepped_from = filter(None, map(self._store.entry, plan.verdict.reads_itself))
        evaluation = next((entry.origin.evaluation for entry in stepped_from), os.urandom(8).hex())
        reads = _ids(plan.sources, declaration)
        return Origin(recorded, declaration.module, None, declaration.source, reads, declaration.once, evaluation)

    def _with_lineage(
        self, declaration: Declaration, results: list[Result], plan: _Plan, modified: Container[str]
    ) -> list[Result]:
        with self._survey(declaration, [], ()) as survey:
            for name in declaration.names:
                object_rules.leave_out_own(survey, name)
            return self.objects.with_lineage(results, survey, plan.group_settings, lambda name: name not in modified)

    def _signature(
        self, declaration: Declaration, results: list[Result], plan: _Plan, wrapped: Entry | None
    ) -> Signature:
        """Its inputs are surveyed as they will be when the declaration next runs."""
        objects = [new for _, new, _ in results if isinstance(new, NewObject)]
        lineages = [new.lineage for new in objects] if wrapped is None else _lineages([wrapped])
        with self._survey(declaration, lineages, plan.observation.called) as survey:
            survey.leave_out(plan.left_out)
            if wrapped is not None:
                object_rules.leave_out_own(survey, wrapped.name)
            return plan.observation.record(survey, set().union(*(new.housed.parts.identities for new in objects)))

    def _commit_wrapping(
        self, declaration: Declaration, entry: Entry, result: Result, recorded: Signature, before: Watched | None
    ) -> Outcome:
        assert isinstance(result.content, NewObject)
        undos = () if before is None else input_changes.undo_of(before, entry.name)
        self.objects.wrap(entry, result.content, recorded, undos, declaration)
        self._recorder.note_taken([entry], declaration.namespace)
        return Outcome(entry, result.content.value, "wrapped", result.warnings)

    def _device(self, declaration: Declaration, earlier: int | None) -> int:
        chosen = earlier if declaration.device is None else declaration.device
        return self._backend().current_device() if chosen is None else chosen


def _lineages(entries: Iterable[Entry]) -> list[Lineage]:
    return [entry.object.lineage for entry in entries if entry.object]


def _called(entries: list[Entry], declaration: Declaration) -> set[str]:
    recorded = filter(None, (reuse.signature_for(entry, declaration) for entry in entries))
    return {name for each in recorded for name in each.called or ()}


def _renewed(entry: Entry, declaration: Declaration, survey: Survey, sources: list[Entry]) -> Origin:
    """How a reused entry counts as made from now on."""
    origin = entry.origin
    if origin.signature is None or object_rules.wrapping_number(entry, declaration.text) is not None:
        return origin
    renewed = signature.with_present_objects(origin.signature, survey.readings)
    if renewed.draws:
        renewed = renewed._replace(draws=generators.renewed(renewed.draws, survey.generators))
    return origin._replace(
        signature=reuse.with_watch(renewed, declaration.watch),
        module=declaration.module,
        source=declaration.source,
        reads=tuple((dict(origin.reads) | dict(_ids(sources, declaration))).items()),
    )


def _ids(sources: list[Entry], declaration: Declaration) -> tuple[tuple[str, str], ...]:
    return tuple((entry.name, entry.id) for entry in sources if entry.name not in declaration.names)
