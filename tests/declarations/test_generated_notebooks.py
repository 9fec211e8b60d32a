"""In random notebooks, each declaration gives what plain Python gives, or fails with the question."""

import json

import pytest
from harness import ROOT, repeats

pytestmark = pytest.mark.slow


def trials(lab, *options):
    process = lab.spawn(ROOT / "tests/helpers/notebook_trials.py", *options)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return json.loads(stdout), stderr


def test_nothing_is_stale_or_rebuilt_for_nothing(lab):
    count = repeats(40, 400)
    found, stderr = trials(lab, "--count", count, "--jobs", 2)
    assert (found["stale"], found["notebooks"]) == (0, count), (found["problems"], stderr)
    assert found["needless"] <= 0.02 * found["rebuilt"], found["problems"]  # Two changes may cancel by chance.
    outcomes = ("rebuilt", "reused", "reattached", "asked", "set aside", "modified", "earlier random numbers")
    assert all(found[outcome] for outcome in outcomes)
    assert found["equal"] > 0.7 * found["compared"]  # Otherwise excuses would hide most of what could go wrong.
