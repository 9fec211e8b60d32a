"""The package's public face, and the keeper's independence. `lint-imports` checks the layers."""

import subprocess
import sys

from harness import ROOT

import gpuws


def test_the_keeper_needs_only_the_standard_library():
    modules = ", ".join(f"_keeper.{path.stem}" for path in (ROOT / "gpuws/_keeper").glob("[a-z]*.py"))
    # Without `site`, no installed package can be found, and from this folder neither can the rest of gpuws.
    command = [sys.executable, "-E", "-S", "-c", f"import {modules}"]
    finished = subprocess.run(command, cwd=ROOT / "gpuws", capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_only_the_supported_names_are_public():
    assert {name for name in dir(gpuws) if not name.startswith("_")} | {"xp"} == set(gpuws.__all__)
