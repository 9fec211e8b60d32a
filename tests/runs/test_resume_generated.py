"""In random notebooks that are cut short and edited, every variable is as in a plain run after every cell."""

import json

import pytest
from harness import ROOT, repeats


@pytest.mark.slow
def test_run_all_gives_the_numbers_of_a_clean_run(lab):
    count = repeats(16, 400)
    process = lab.spawn(ROOT / "tests/helpers/resume_trials.py", "--count", count, "--jobs", 1)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    found = json.loads(stdout)
    assert (found["problems"], found["notebooks"]) == ([], count)
    assert all(found[outcome] for outcome in ("goes on", "starts over", "finished", "interrupted", "killed"))
