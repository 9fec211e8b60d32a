"""Owners and readers are killed at random moments, and nothing is lost or leaked. GPUWS_STRESS_KILLS says how often."""

import collections
import itertools
import json
import os

import psutil
import pytest
from harness import Meter, eventually, repeats

KILLS = int(os.environ.get("GPUWS_STRESS_KILLS", repeats(48, 400)))
FIRST_SEED = int(os.environ.get("GPUWS_STRESS_SEED", 0))
KINDS = list(itertools.product(["entries", "checkpoints"], ["alone", "read"]))
LANES = KINDS * (2 if os.cpu_count() >= 8 else 1)  # Most of a round on a GPU is the making of a context.


@pytest.mark.slow
@pytest.mark.counts_memory
@pytest.mark.timeout(300 + KILLS)
def test_kills_at_random_moments_lose_nothing_and_leak_nothing(lab):
    meter = Meter()
    lab.script("import gpuws; gpuws.workspace().declare('a', lambda: 1, keep=True)", GPUWS_WORKSPACE="anchor")
    keeper, runs = psutil.Process(lab.keeper()), {}
    for lane, kind in enumerate(LANES):
        share, name = len(range(lane, KILLS, len(LANES))), f"lane{lane}"
        runs[name] = lab.spawn("-m", "endurance", *kind, FIRST_SEED + lane, share, GPUWS_WORKSPACE=name)
    outputs = [run.communicate() for run in runs.values()]
    assert not (errors := "".join(stderr for _, stderr in outputs)), errors
    counts = sum((collections.Counter(json.loads(stdout)) for stdout, _ in outputs), collections.Counter())
    print(f"\n{dict(sorted(counts.items()))}")
    assert counts["owners killed"] + counts["readers killed"] == KILLS
    assert min(counts["in mid-step"], counts["steps by owners"]) > KILLS / 2 and counts["attachments"]

    for name in runs:
        lab.python("-m", "gpuws", "free", name)  # An owner may have left nothing.
    # Its standard streams, directory, lock, sockets and selector, and the anchor. A client's go a moment later.
    eventually(lambda: keeper.num_fds() <= 10)
    eventually(lambda: meter.growth() < 8 << 20)
    assert lab.python("-m", "gpuws", "free", "--all").returncode == 0
    eventually(lambda: lab.keeper() is None)
