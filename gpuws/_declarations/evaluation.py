"""Evaluating a declaration and making entries of its results. Until the commit, nothing the user has is touched."""

import functools
import os
from collections.abc import Callable, Container
from typing import NamedTuple

from .._entries import out_of_date
from .._entries.cluster import Cluster
from .._entries.entry import Entry, Origin
from .._entries.signature import Signature
from .._entries.store import Store
from .._errors import out_of_memory
from .._memory.selection import LazyBackend
from .._saved.checkpoints import Checkpoints
from .._units import as_word, format_list
from . import object_rules
from .declaration import Declaration, ids_of
from .input_changes import InputChanges, Watched, undo_of
from .inputs.survey import Survey
from .object_rules import ObjectRules
from .observation import Observation
from .placement import Placement
from .results import NewObject, Outcome, Result, Results
from .verdicts import Verdict
from .work import Work


class Plan(NamedTuple):
    """What was learnt before an evaluation. It holds none of the user's arrays, which may have to make room."""

    verdict: Verdict
    survey: Survey  # It has let go of the values.
    observation: Observation
    sources: list[Entry]
    watched: list[Watched]
    group_settings: dict[str, str]
    to_set_aside: list[Entry]


class Evaluator:
    def __init__(
        self,
        store: Store,
        backend: LazyBackend,
        results: Results,
        objects: ObjectRules,
        input_changes: InputChanges,
        work: Work,
        checkpoints: Checkpoints,
        cluster: Callable[[], Cluster],
    ) -> None:
        self._store = store
        self._backend = backend
        self._results = results
        self._objects = objects
        self._input_changes = input_changes
        self._work = work
        self._checkpoints = checkpoints
        self._cluster = cluster

    def plan(
        self, declaration: Declaration, entries: list[Entry], verdict: Verdict, survey: Survey, sources: list[Entry]
    ) -> Plan:
        return Plan(
            verdict,
            survey,
            Observation(survey, declaration.watch),
            sources,
            self._input_changes.watch(declaration, sources),
            object_rules.group_settings(survey.inputs),
            [entry for entry in entries if self._is_irreplaceable(entry, verdict)],
        )

    def _is_irreplaceable(self, entry: Entry, verdict: Verdict) -> bool:
        """Whether it is kept, and what it was made from has been overwritten. A source that was rebuilt was not."""
        present = {source.name for source in out_of_date.sources_of(entry, self._store)}
        rebuilt = {name for name, _ in entry.origin.reads if name not in present}
        changes = (change for change in verdict.changes if change.kind == "data" and change.variable not in rebuilt)
        is_overwritten = any(change.is_in_place or change.variable in present for change in changes)
        may_lose_work = verdict.may_not_read_itself and entry.name in verdict.reads_itself and self._work.is_in(entry)
        return entry.kept and not entry.spread and (is_overwritten or may_lose_work)

    def evaluate(self, placement: Placement, declaration: Declaration, plan: Plan) -> list[Outcome]:
        results = self._place(placement, declaration, plan)
        try:
            changes = self._input_changes.found(declaration, plan.watched)
            wrapped = self._objects.wrapped_entry(results[0]) if len(results) == 1 else None
            before = next((each for each in plan.watched if each.entry is wrapped), None)
            modified: Container[str] = plan.verdict.reads_itself
            if wrapped is not None:
                modified = () if before is not None and before.is_unmodified else declaration.names
            if any(isinstance(result.content, NewObject) for result in results):
                inputs = plan.survey.inputs_now()
                results[:] = self._objects.with_lineage(results, inputs, plan.group_settings, modified)
            said = [self._set_aside(entry, declaration) for entry in plan.to_set_aside if entry.is_current]
            if changed := [each.entry.name for each, _ in changes if each.entry in plan.sources]:
                said.append(f"it changed {format_list(changed)}")
            results[0] = results[0]._replace(warnings=(*results[0].warnings, *said))
            recorded = self._signature(declaration, results, plan, wrapped)
            if wrapped is not None:
                undos = () if before is None else undo_of(before, wrapped.name)
                outcomes = [self._objects.wrap(wrapped, results[0], recorded, undos, declaration)]
            else:
                status = f"rebuilt ({plan.verdict.reason})" if plan.verdict.reason else "created"
                origin = self._origin(declaration, recorded, plan)
                outcomes = self._results.commit(declaration, results, origin, modified, None, status)
            self._input_changes.note(declaration, changes, results)
            return outcomes
        finally:
            results.clear()

    def _place(self, placement: Placement, declaration: Declaration, plan: Plan) -> list[Result]:
        names, evaluate = declaration.entry_names, declaration.evaluate
        if declaration.on_cluster:
            evaluate = functools.partial(self._cluster().plan, declaration.names, evaluate)
        with plan.observation.watching():
            values = placement.evaluate(evaluate)
        values = [value for name, value in zip(declaration.names, values, strict=True) if name in names]
        if not declaration.on_cluster:
            return self._results.place(placement, declaration, names, values)
        # This is not watched, as a scheduler in this process draws random numbers of its own.
        arrays, spreads = zip(*map(self._cluster().spread, values), strict=True)
        results = self._results.place(placement, declaration, names, list(arrays))
        for position, (result, spread) in enumerate(zip(results, spreads, strict=True)):
            new = result.content
            assert isinstance(new, NewObject)
            results[position] = result._replace(content=new._replace(lineage=new.lineage._replace(spread=spread)))
        return results

    def _set_aside(self, entry: Entry, declaration: Declaration) -> str:
        """Returns what the status says of it."""
        if entry.variable is not None:  # A checkpoint would take whatever else the variable holds now.
            self._store.take(entry, declaration.namespace)
        try:
            label = self._checkpoints.set_aside(entry)
        except MemoryError as error:
            raise out_of_memory(
                f"{entry.name} could not be made again as it is, and there is no room to set it aside. So it was "
                f"not rebuilt. --once keeps it; --fresh discards it. {error}"
            ) from None
        return f"the earlier {entry.name} is set aside: %gpu rollback --label {as_word(label)}"

    def _signature(
        self, declaration: Declaration, results: list[Result], plan: Plan, wrapped: Entry | None
    ) -> Signature:
        """Reuse is as good as evaluating only if the inputs are as the evaluation left them, so they are read again."""
        objects = [new for _, new, _ in results if isinstance(new, NewObject)]
        lineages = [new.lineage for new in objects] if wrapped is None else object_rules.lineages_of([wrapped])
        with declaration.survey(self._backend(), lineages, plan.observation.called) as survey:
            survey.leave_out(plan.verdict.unread if wrapped is None else survey.own_keys)
            taken_in = set[int]().union(*(new.housed.parts.identities for new in objects))
            return plan.observation.record(declaration.text, survey, taken_in)

    def _origin(self, declaration: Declaration, recorded: Signature, plan: Plan) -> Origin:
        stepped_from = filter(None, map(self._store.entry, plan.verdict.reads_itself))
        evaluation = next((entry.origin.evaluation for entry in stepped_from), os.urandom(8).hex())
        reads = tuple(ids_of(plan.sources, declaration).items())
        return Origin(recorded, declaration.module, None, declaration.source, reads, declaration.once, evaluation)
