"""Watching a cell train kept parameters, to take its automatic checkpoints and to stop it from training them twice."""

import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass, field

import xxhash

from .._declarations.work import Work
from .._entries import reach
from .._entries.entry import Entry
from .._entries.recorder import Recorder
from .._entries.settings import WorkspaceSettings
from .._entries.store import Store
from .._errors import Error, show_message_alone
from .._memory.selection import LazyBackend
from .._process import identity, in_forked_child
from .._saved.checkpoints import Checkpoints
from .._saved.recovery import Recovery
from .._units import as_word, format_list, plural
from . import optimizers
from .automatic import AutomaticCheckpoints
from .optimizers import Optimizer, StepHooks
from .pace import Pace
from .rebinding import Rebinding

_RESUME_LINE = re.compile(r"\A\s*%%gpu[ \t]+resume\b.*")
_MOST_OPTIMIZERS = 16  # In one iteration. A loop may make a new one for every step.


@dataclass
class _Cell:
    keys: tuple[str, ...]  # It is known again by its text, with or without `%%gpu resume`, or by its id.
    is_resumable: bool  # Then its run saves it, and holds its work.
    thread: int = field(default_factory=threading.get_ident)
    started: float = field(default_factory=time.monotonic)
    trained: weakref.WeakKeyDictionary[Optimizer, list[Entry]] = field(default_factory=weakref.WeakKeyDictionary)
    parts: dict[Entry, Set[int]] = field(default_factory=dict)  # Of objects, where their recording would not do.
    steps: Counter[Entry] = field(default_factory=Counter)  # Those that the entries have not been told of.
    stepping: Optimizer = None  # The outermost, as one optimizer may step others.
    iteration: list[int] = field(default_factory=list)  # The optimizers that have stepped in this one.
    automatic: AutomaticCheckpoints | None = None


class Training:
    def __init__(
        self,
        settings: WorkspaceSettings,
        store: Store,
        backend: LazyBackend,
        recorder: Recorder,
        checkpoints: Checkpoints,
        recovery: Recovery,
        rebinding: Rebinding,
        work: Work,
        say_once: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._store = store
        self._backend = backend
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._recovery = recovery
        self._rebinding = rebinding
        self._work = work
        self._say_once = say_once
        self._hooks = StepHooks(self._before_step, self._after_step)
        self._cell: _Cell | None = None
        in_forked_child(self._forget_cell)

    def before_cell(self, source: str, cell_id: str | None) -> None:
        """Not for a cell within a cell."""
        text, is_resumable = _RESUME_LINE.subn("", source)
        keys = (xxhash.xxh3_64_hexdigest(key.encode(errors="replace")) for key in (text.strip(), cell_id) if key)
        self._cell = _Cell(tuple(keys), bool(is_resumable))
        self.follow()

    @property
    def is_in_resume_cell(self) -> bool:
        return self._cell is not None and self._cell.is_resumable

    def follow(self) -> None:
        """Call when the running cell may have kept something, or freed it."""
        if self._cell is not None:
            self._hooks.set_enabled(self._store.has_kept())

    def after_cell(self) -> None:
        self.follow()
        if (cell := self._cell) is None:
            return
        self._forget_cell()
        if cell.automatic is not None:
            cell.automatic.close()
        self._note_steps(cell)
        self._rebinding.look(is_wanted=not cell.is_resumable)

    def close(self) -> None:
        self.after_cell()
        self._hooks.set_enabled(False)

    def _forget_cell(self) -> None:
        self._cell = None

    # The hooks. They run at every step, so all that is slow happens at an optimizer's first.

    def _before_step(self, optimizer: Optimizer) -> None:
        cell = self._cell
        if cell is None or cell.stepping is not None or cell.thread != threading.get_ident():
            return
        if (trained := cell.trained.get(optimizer)) is None:
            trained = cell.trained[optimizer] = self._before_first_step(cell, optimizer)
        cell.stepping = optimizer
        if not trained:
            return
        # With several optimizers, a checkpoint should not come between the steps of one iteration.
        if identity(optimizer) in cell.iteration or len(cell.iteration) == _MOST_OPTIMIZERS:
            cell.iteration = []
            if cell.automatic is not None:
                cell.automatic.before_iteration()
        cell.iteration.append(identity(optimizer))

    def _after_step(self, optimizer: Optimizer) -> None:
        cell = self._cell
        if cell is None or cell.stepping is not optimizer:
            return
        cell.stepping = None
        if cell.is_resumable or not (trained := cell.trained[optimizer]):
            return
        for entry in trained:
            cell.steps[entry] += 1
        if cell.automatic is None and self._settings.checkpoint_budget:
            cell.automatic = self._start_checkpoints(cell, optimizer, trained)

    def _before_first_step(self, cell: _Cell, optimizer: Optimizer) -> list[Entry]:
        trained = self._holders(cell, optimizers.parameters_of(optimizer))
        twice = [entry for entry in trained if not entry.trained_before.isdisjoint(cell.keys)]
        if any(map(self._work.is_in, twice)):  # Otherwise the notebook has put the first weights back.
            optimizers.abandon_step(optimizer)
            raise self._question(twice, cell)
        if trained and not cell.is_resumable:
            with self._store.transaction():
                for entry in trained:
                    cells = tuple(dict.fromkeys((*entry.origin.trained_by, *cell.keys)))
                    self._store.set_origin(entry, entry.origin._replace(trained_by=cells))
                self._recorder.note_taken(trained, None)  # The cell may have got at them through a library.
            self._recovery.note_training(trained)
        return trained

    def _holders(self, cell: _Cell, parameters: list[object]) -> list[Entry]:
        """For each parameter that is kept, the oldest entry that has it: the model, rather than its optimizer."""
        kept = sorted((entry for entry in self._store.live_objects() if entry.kept), key=lambda entry: entry.born)
        unfound, holders = set(map(identity, parameters)), list[Entry]()
        for entry in kept:
            parts: Set[int] = entry.footprint.identities if entry.footprint else set()
            if unfound and entry.in_use and unfound.isdisjoint(parts):  # The cell may have added them, as LoRA does.
                if entry not in cell.parts:
                    cell.parts[entry] = reach.reach_from([entry.value()]).identities
                parts = cell.parts[entry]
            if found := {key for key in unfound if key in parts}:
                holders.append(entry)
                unfound -= found
        return holders

    def _start_checkpoints(self, cell: _Cell, optimizer: Optimizer, trained: list[Entry]) -> AutomaticCheckpoints:
        """It comes after the first step, which gives an optimizer its state."""
        is_kept = bool(self._holders(cell, [optimizer]))
        state = optimizers.state_bytes(optimizer) if is_kept else 0
        changing = optimizers.parameter_bytes(optimizer) + state
        whole = max(sum(entry.nbytes() for entry in trained), changing)
        pace = Pace(self._backend(), self._settings.checkpoint_budget, whole, cell.started)

        def prepare() -> None:
            self._note_steps(cell)
            self._rebinding.look()
            self._rebinding.set_aside(self._recorder.grace)

        automatic = AutomaticCheckpoints(
            self._store, self._backend(), self._recorder, self._checkpoints, pace, prepare, self._say_once
        )
        automatic.require_room(trained, whole + changing)  # The last copy stays whole while the next is made.
        return automatic

    def _note_steps(self, cell: _Cell) -> None:
        for entry, steps in cell.steps.items():
            self._store.set_origin(entry, entry.origin._replace(steps=entry.origin.steps + steps))
        cell.steps.clear()

    def _question(self, entries: list[Entry], cell: _Cell) -> Error:
        for entry in entries:
            self._store.note_training_stopped(entry)
        names, steps = [entry.name for entry in entries], max(entry.origin.steps for entry in entries)
        freed = self._work.to_free(entries)
        count = f" ({plural(steps, 'step')} so far)" if steps else ""
        text = (
            f"This cell has already trained {format_list(names)}{count}, so it was stopped before its first step. "
            "Run one of these once, and then this again:\n"
            f"    %gpu restore {' '.join(map(as_word, names))}  # Train further from there.\n"
            f"    %gpu free {' '.join(as_word(entry.name) for entry in freed)}  # Start clean, with Run All."
        )
        others = (e for e in self._store.current() if e.in_use and not e.is_waiting and e not in freed)
        if written := [entry.name for entry in others if self._work.is_in(entry)]:
            text += f"\nThe cell also uses {format_list(written)}, which would stay as modified unless freed too."
        if not cell.is_resumable:
            text += "\nWith %%gpu resume NAME as its first line, the cell would from then on do no finished work twice."
        return show_message_alone(Error(text))
