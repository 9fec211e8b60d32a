"""Earlier releases, unpacked so that a test can have them store things."""

import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from harness import ROOT, lacking

FIRST, LAST = "b68c6e8", "ff8cd85"


def unpacked(commit, folder):
    """The release's folder: the one given, unless GPUWS_RELEASED_DIR has it already."""
    if given := os.environ.get("GPUWS_RELEASED_DIR"):
        return Path(given, commit).resolve()
    archive = subprocess.run(["git", "archive", commit, "gpuws", "nbextension"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        lacking(f"git history that has {commit}, or a copy of that commit in GPUWS_RELEASED_DIR/{commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(lab, made_once):
    """`released(commit)` is the environment in which a kernel or a script has that release and its keeper."""

    def environment(commit):
        is_given = "GPUWS_RELEASED_DIR" in os.environ
        folder = unpacked(commit, None) if is_given else made_once(commit, lambda folder: unpacked(commit, folder))
        return {"PYTHONPATH": f"{folder}{os.pathsep}{lab.env['PYTHONPATH']}"}

    return environment
