"""`gpuws ls`, `free` and `doctor` in a terminal."""

import json

import pytest
from harness import BACKEND, PRELUDE, eventually

from gpuws.__main__ import main

LEAVE = """
import gpuws
for name in "ab": gpuws.workspace().declare(name, lambda: gpuws.xp.ones((2, 3), "f4"), keep=True)
"""


def gpuws(lab, *arguments, code=0):
    finished = lab.python("-m", "gpuws", *arguments)
    assert finished.returncode == code and "Traceback" not in finished.stderr, finished.stderr
    return (finished.stdout + finished.stderr).strip()


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("--help", 0, "gpuws dump WORKSPACE --to DIR"),
        ("free -h", 0, "gpuws free --all"),
        ("lss", 2, "Unknown command lss. Did you mean ls?"),
        ("ls --jsn", 2, "Did you mean --json?\nWrite: gpuws ls [--json]"),
        ("free", 2, "Write: gpuws free WORKSPACE [NAME ...], or gpuws free --all"),
        ("free job --all", 2, "Unexpected argument job"),
        ("dump job", 2, "required: --to.\nWrite: gpuws dump WORKSPACE --to DIR"),
        ("free -- --all", 1, "--all"),
    ],
)
def test_help_and_mistakes(line, status, expected, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUWS_RUNTIME_DIR", str(tmp_path))
    assert main(line.split()) == status
    said = "".join(capsys.readouterr())
    assert expected in said and "overnight" not in said and "\0" not in said


def test_the_listing_calls_the_host_backends_memory_ram(sh):
    listing = sh.run("%gpu --keep x = xp.ones(3)", "%gpu checkpoint", "%gpu ls")
    location, place = ("RAM", "in RAM") if BACKEND == "host" else ("device", "on the device")
    assert listing.splitlines()[1].split()[-2:] == [location, "kept"] and f"24 B {place}" in listing


def test_with_no_keeper(lab):
    assert gpuws(lab) == gpuws(lab, "ls") == "No workspace holds anything."
    assert json.loads(gpuws(lab, "ls", "--json")) == {"workspaces": []}
    assert gpuws(lab, "free", "--all") == "Nothing is waiting."
    assert "not running" in gpuws(lab, "doctor") and lab.keeper() is None


def test_waiting_arrays_are_shown_and_freed(lab):
    lab.script(LEAVE, GPUWS_WORKSPACE="job")
    assert "job: 2.0 MiB, no process has it open\n  a  (2, 3)  float32  24 B  waiting, kept, until" in gpuws(lab, "ls")
    (workspace,) = json.loads(gpuws(lab, "ls", "--json"))["workspaces"]
    assert (workspace["name"], workspace["pid"], workspace["device_bytes"]) == ("job", None, 2 << 20)
    array = workspace["arrays"][0]
    assert (array["name"], array["shape"], array["dtype"], array["nbytes"]) == ("a", [2, 3], "float32", 24)
    assert array["cards"][0].startswith("GPU-" if BACKEND == "cuda" else "host")
    assert "holding 2 entries" in gpuws(lab, "doctor")
    assert "Did you mean job?" in gpuws(lab, "free", "jbo", code=1)
    assert "nothing called c" in gpuws(lab, "free", "job", "a", "c", code=1)
    assert gpuws(lab, "free", "--", "job", "a") == "Freed a in job."
    assert gpuws(lab, "free", "job") == "Freed b in job."
    assert gpuws(lab, "ls") == "No workspace holds anything."


def test_an_object_is_listed_without_a_shape(lab):
    lab.script(
        "import gpuws; gpuws.workspace().declare('notes', lambda: [gpuws.xp.ones(3)], keep=True, as_object=True)",
        GPUWS_WORKSPACE="job",
    )
    assert gpuws(lab, "ls").splitlines()[1].split()[:2] == ["notes", "list"]


def test_an_open_workspace_gives_up_waiting_arrays_only(lab):
    lab.script(LEAVE, GPUWS_WORKSPACE="job")
    k = lab.kernel(load=False, GPUWS_WORKSPACE="job")
    k.run(PRELUDE, "%gpu restore a")
    assert "Use %gpu free there" in gpuws(lab, "free", "job", "a", code=1)
    assert gpuws(lab, "free", "--all") == "Freed b in job."
    eventually(lambda: k.value("[a.name for a in ws.snapshot().arrays]") == ["a"])
    assert k.value("float(a.sum())") == 6
