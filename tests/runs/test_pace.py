"""Automatic checkpoints stay within their budget. The clock here is the test's own."""

import math
import types

import pytest

from gpuws._runs import pace

GB = 10**9


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def saves_in_a_loop(clock, seconds, stall, budget=0.02, nbytes=8 * GB, idle_first=0.0, queued=0.0):
    """When each ended. `queued` is how long the device needs to finish the loop's own work."""

    def take(seconds):
        clock.now += seconds
        return True

    backend = types.SimpleNamespace(name="cuda", wait_all_idle=lambda limit: take(queued))
    paced, ends = pace.Pace(backend, budget, nbytes, clock.now), []
    take(idle_first)
    while take(0.01) and clock.now < seconds:
        if clock.now >= paced.due and paced.attempt(lambda: take(stall)):
            ends.append(clock.now)
    return ends


@pytest.mark.parametrize("queued", [0, 1])
def test_at_no_moment_have_the_stalls_passed_the_budget_and_little_of_it_is_unused(clock, queued):
    ends = saves_in_a_loop(clock, 600, stall=0.2, queued=queued)
    assert all(0.2 * count <= 0.02 * end for count, end in enumerate(ends, 1)) and len(ends) >= 50


def test_a_short_cell_and_one_without_a_budget_take_none(clock):
    assert not saves_in_a_loop(clock, 1, stall=0.001, nbytes=0)
    assert not saves_in_a_loop(clock, 1000, stall=0.001, budget=0)
    assert pace.Pace(types.SimpleNamespace(name="host"), 0, 0, 0.0).due == math.inf


def test_time_before_the_loop_buys_no_burst(clock):
    assert len(saves_in_a_loop(clock, 3610, stall=0.2, idle_first=3600)) <= 3
