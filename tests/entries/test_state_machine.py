"""Random sessions in a real kernel, held to a plain model for contents and to the system's count for memory.

GPUWS_STRESS_STEPS sets the length of the run, GPUWS_STRESS_SEED its first seed, and GPUWS_STRESS_KERNELS how many
kernels share the steps.
"""

import contextlib
import itertools
import os
import re
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import shared_memory
from harness import BACKEND, BIG, PRELUDE, Lab, MiB, eventually, memory_in_use, repeats
from hypothesis import HealthCheck, Phase, assume, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from state_model import Model

STEPS = int(os.environ.get("GPUWS_STRESS_STEPS", repeats(150, 500)))
FIRST_SEED = int(os.environ.get("GPUWS_STRESS_SEED", 0))
KERNELS = int(os.environ.get("GPUWS_STRESS_KERNELS", 1))
STEPS_EACH = -(-STEPS // KERNELS)
RESTART_ODDS = 2 if STEPS < 500 else 4 if STEPS < 5000 else 12  # One in so many is carried out, as they are slow.
STEPS_BETWEEN_CARD_COUNTS = 1 if KERNELS == 1 else 50
# Slabs and the driver's own use must round to nothing.
LARGE = BIG * -(-KERNELS // 8) if BACKEND == "cuda" else 32 * MiB
START = f"""{PRELUDE}
internals.record_patiently()
class Box:
    def __init__(self, array): self.array = array
def elements(value): return value.array if isinstance(value, Box) else value
def fail(value): head = elements(value)[:1]; raise ValueError
def parked():  # A dropped array counts until the device has passed its fence.
    if xp is not np: xp.cuda.Device().synchronize()
    return ws.snapshot().parked_bytes
def ends(value): return int(elements(value)[0]), int(elements(value)[-1])
%gpu warm = xp.full({LARGE}, 1, 'u1')
warm[...] = ends(warm)[0]; del warm
"""
RELOADS = (
    "%reload_ext gpuws",
    "import gpuws, importlib; importlib.reload(gpuws);",
    "[sys.modules.pop(m) for m in list(sys.modules) if m.startswith('gpuws')]\n%reload_ext gpuws",
)
NAMES, VALUES, PICKS, FLAGS = st.sampled_from("abc"), st.integers(0, 2), st.integers(0, 59), st.booleans()


def pick(options, number):
    return sorted(options)[number % len(options)]


class Enough(KeyboardInterrupt):
    """Ends a run between two steps. Hypothesis would take any other exception for a failure."""


class Card:
    """The driver counts for the whole card, so every kernel on it must stand still for the count."""

    def __init__(self):
        self._idle, self._claims = None, []
        self.meeting = threading.Barrier(KERNELS, self._count)

    def should_hold(self, nbytes):
        self._claims.append(nbytes)
        try:
            self.meeting.wait()
        except threading.BrokenBarrierError:  # Another kernel's run has failed, and will say why.
            raise Enough from None

    def _count(self):
        claimed, self._claims = sum(self._claims), []
        self._idle = self._idle or memory_in_use()
        with contextlib.suppress(AssertionError):  # Memory goes back once earlier device work has ended.
            eventually(lambda: abs(memory_in_use() - self._idle - claimed) < LARGE / 2, 2)
        assert (memory_in_use() - self._idle) / LARGE == pytest.approx(claimed / LARGE, abs=0.5)


class Bench:
    """One kernel, for one session after another."""

    def __init__(self, lab, card):
        self.lab, self.card, self.k, self.steps, self._keeper = lab, card, lab.kernel(load=False), 0, None
        self.cells = Counter()
        self.k.run(START, "parked();")
        if BACKEND == "cuda":
            card.should_hold(0)

    def memfd_bytes(self):
        if self._keeper is None or not os.path.exists(f"/proc/{self._keeper}/fd/0"):
            self._keeper = self.lab.keeper()
        return shared_memory.held_by(filter(None, [self.k.pid, self._keeper]))


has_variables = precondition(lambda self: self.model.variables)
has_entries = precondition(lambda self: self.model.entries)


class Session(RuleBasedStateMachine):
    def __init__(self, bench):
        super().__init__()
        self.bench, self.k, self.model, self.steps = bench, bench.k, Model(), 0

    def teardown(self):
        if isinstance(failure := sys.exception(), AssertionError):
            raise Enough from failure  # Hypothesis would replay it in a kernel that has moved on, and hide the cause.
        self.k.run("%gpu free --all", "%reset_selective -f ^(a|b|c|view.)$")
        held = self.k.value("parked() + ws.snapshot().device_bytes")
        assert not held, self.k.run("for left in ws.snapshot().arrays: print(left, ws.why(left.name))")

    @initialize(number=PICKS)
    def skip_the_simplest_session(self, number):
        assume(number)  # It would repeat one declaration.

    @rule(name=NAMES, is_large=FLAGS, value=VALUES, keep=FLAGS, fresh=st.sampled_from([0, 0, 0, 1]), in_object=FLAGS)
    def declare(self, name, is_large, value, keep, fresh, in_object):
        flags = "--keep " * keep + "--fresh " * fresh
        array = f"xp.full({LARGE if is_large else 9}, {value}, 'u1')"
        result = self.k.attempt(f"%gpu {flags}{name} = {f'Box({array})' if in_object else array}")
        expected = self.model.declare(name, is_large, value, keep, fresh, in_object)
        self.bench.cells["object"] += in_object
        self.bench.cells[expected] += 1
        assert expected in result.text + result.traceback

    @has_entries
    @rule(number=PICKS)
    def run_again(self, number):
        name = pick(self.model.entries, number)
        memory = self.model.entries[name].memory
        self.declare(name, memory.is_large, memory.declared, False, False, memory.in_object)

    @has_variables
    @rule(number=PICKS, value=VALUES)
    def write(self, number, value):
        name = pick(self.model.variables, number)
        self.k.run(f"elements({name})[...] = {value}; ends({name});")
        self.model.variables[name].value = value

    @precondition(lambda self: self.model.objects())
    @rule(number=PICKS, value=VALUES)
    def replace_buffer(self, number, value):
        name = pick(self.model.objects(), number)
        self.bench.cells["replace"] += 1
        self.k.run(f"{name}.array = xp.full({name}.array.size, {value}, 'u1'); ends({name});")
        self.model.replace_buffer(name, value)

    @has_variables
    @rule(number=PICKS, view=st.sampled_from(["view0", "view1"]))
    def view(self, number, view):
        name = pick(self.model.variables, number)
        self.k.run(f"{view} = elements({name})[:]")
        self.model.variables[view] = self.model.variables[name]

    @has_variables
    @rule(number=PICKS, form=st.sampled_from(["elements({})[:3]", "[{{'in': elements({})[:3]}}]", "{}"]))
    def show(self, number, form):
        assert re.search("array|Box", self.k.run(form.format(pick(self.model.variables, number))))

    @has_variables
    @rule(number=PICKS, form=st.sampled_from(["fail({})", "{}.shpe"]))
    def fail(self, number, form):
        assert self.k.attempt(form.format(pick(self.model.variables, number))).error in ("ValueError", "AttributeError")

    @has_variables
    @rule(number=PICKS)
    def delete(self, number):
        name = pick(self.model.variables, number)
        self.k.run(f"del {name}")
        self.model.delete(name)

    @has_entries
    @rule(number=PICKS, command=st.sampled_from(["keep", "unkeep", "free", "restore", "park", "unpark"]))
    def command(self, number, command):
        name = pick(self.model.entries, number)
        self.bench.cells[command] += 1
        self.k.run(f"%gpu {command} {name}")
        if command == "keep":
            self.model.entries[name].kept = True
        elif "park" not in command:
            getattr(self.model, command)(name)

    @has_entries
    @rule(number=PICKS)
    def checkpoint(self, number):
        name = pick(self.model.entries, number)
        self.bench.cells["checkpoint"] += 1
        self.k.run(f"%gpu checkpoint {name}")
        self.model.checkpoint(name)

    @precondition(lambda self: self.model.checkpoints)
    @rule()
    def roll_back(self):
        self.bench.cells["rollback"] += 1
        self.k.run("%gpu rollback --label latest")
        self.model.roll_back()

    @precondition(lambda self: self.steps % 10 == 5)
    @rule(cell=st.sampled_from(RELOADS))
    def reload(self, cell):
        self.bench.cells["reload"] += 1
        self.k.run(cell)

    @has_entries
    @rule(crash=FLAGS, number=PICKS)
    def restart(self, crash, number):
        if number % RESTART_ODDS != 1:  # Hypothesis replays its draws, so nothing else may decide what a step does.
            return self.declare("a", True, 1, crash, False, False)
        self.bench.cells["kill" if crash else "restart"] += 1
        self.k.restart(crash)
        self.k.run(START)
        self.model.restart(crash)

    @invariant()
    def agrees_with_the_model(self):
        bench, model = self.bench, self.model
        self.steps += 1
        bench.steps += 1
        in_use = BACKEND == "host" and bench.memfd_bytes()  # Before the snapshot, which would itself tidy up.
        contents, rows, parked = self.k.value(
            f"({{n: ends(globals()[n]) for n in {list(model.variables)}}}, "
            "{a.name: a.kept for a in ws.snapshot().arrays if not a.dropped}, parked())"
        )
        assert contents == {name: (memory.value,) * 2 for name, memory in model.variables.items()}
        assert rows == {name: entry.kept for name, entry in model.entries.items()}
        if BACKEND == "host":
            assert round((in_use + parked) / LARGE) == model.large_arrays()
        elif bench.steps % STEPS_BETWEEN_CARD_COUNTS == 0:
            bench.card.should_hold(model.large_arrays() * LARGE - parked // LARGE * LARGE)
        has_seen_all = (bench.cells["restart"] or bench.cells["kill"]) and bench.cells["rollback"]
        if bench.steps >= STEPS_EACH and (has_seen_all or KERNELS > 1):  # Kernels on one card must stop together.
            raise Enough


def run_sessions(lab, card, first_seed):
    options = settings(
        max_examples=9,  # With more, Hypothesis pads some sessions with its simplest step.
        stateful_step_count=50,  # Each session leaves out some of the rules, so many short ones see more.
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    try:
        bench = Bench(lab, card)
        try:
            for number in itertools.count(first_seed, KERNELS):
                run_state_machine_as_test(seed(number)(lambda: Session(bench)), settings=options)
        except Enough as end:
            if end.__cause__ is not None:
                raise end.__cause__ from None
    except BaseException:
        card.meeting.abort()
        raise
    return bench.cells + Counter(steps=bench.steps)


@pytest.mark.counts_memory
@pytest.mark.timeout(300 + STEPS)
def test_random_sessions(tmp_path_factory):
    card = Card()
    with ThreadPoolExecutor(KERNELS) as pool, contextlib.ExitStack() as stack:
        labs = [stack.enter_context(contextlib.closing(Lab(tmp_path_factory.mktemp("lab")))) for _ in range(KERNELS)]
        runs = [pool.submit(run_sessions, lab, card, number) for number, lab in enumerate(labs, FIRST_SEED)]
        if errors := [error for run in runs if (error := run.exception())]:
            raise BaseExceptionGroup("of the kernels' runs", errors)
        cells = sum((run.result() for run in runs), Counter())
    print(dict(cells))
    assert cells["restart"] + cells["kill"] and cells["object"] and cells["checkpoint"] and cells["steps"] >= STEPS
