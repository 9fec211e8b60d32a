"""The keeper is found again after a cleaner or a login has changed its directory, and only by its own user."""

import os
import shutil
import socket
from pathlib import Path

import psutil
import pytest
from harness import kill

from gpuws._keeper import client, protocol, rendezvous

COUNT = """
import gpuws
counter = gpuws.workspace().declare("counter", lambda: gpuws.xp.array([0]), keep=True)
counter += 1
print(int(counter[0]))
"""


def names_held(runtime_dir):
    pid, workspaces = client.survey(str(runtime_dir))
    return pid, [array["name"] for workspace in workspaces for array in workspace.arrays]


def test_the_keeper_is_found_after_its_directory_or_socket_is_removed(lab):
    assert lab.script(COUNT, GPUWS_WORKSPACE="w") == "1"
    keeper, directory = lab.keeper(), Path(rendezvous.keeper_directory(str(lab.runtime_dir)))
    for remove in (
        (directory / protocol.SOCKET_NAME).unlink,
        lambda: directory.rename(directory.with_name("moved")),
        lambda: shutil.rmtree(lab.runtime_dir),
    ):
        remove()
        assert names_held(lab.runtime_dir) == (keeper, ["counter"])
        assert directory.stat().st_mode & 0o777 == 0o700
    shutil.rmtree(directory)
    assert lab.script(COUNT, GPUWS_WORKSPACE="w") == "2" and lab.keeper() == keeper


def test_the_keeper_is_found_as_the_logins_directory_comes_and_goes(lab, tmp_path):
    login, shared = tmp_path / "login", tmp_path / "tmp"
    shared.mkdir()
    places = f"""
from gpuws._keeper import rendezvous
rendezvous.standard_runtime_dirs = lambda: {[str(login), str(shared)]}
"""
    counts = []
    try:
        for change in (login.mkdir, lambda: shutil.rmtree(login), login.mkdir):
            change()
            counts.append(lab.script(places + COUNT, GPUWS_WORKSPACE="w", GPUWS_RUNTIME_DIR=""))
    finally:
        directory = rendezvous.keeper_directory(str(shared))
        keepers = [p.pid for p in psutil.process_iter(["cmdline"]) if directory in (p.info["cmdline"] or ())]
        for pid in keepers:
            kill(pid)
    assert counts == ["1", "2", "3"] and len(keepers) == 1


def test_a_recovery_socket_that_is_taken_and_silent_does_not_stop_a_keeper_from_starting(lab):
    with socket.socket(socket.AF_UNIX) as taken:
        taken.bind(rendezvous.recovery_address(rendezvous.keeper_directories(str(lab.runtime_dir))))
        taken.listen()
        lab.python("-c", COUNT, GPUWS_WORKSPACE="w")
        assert names_held(lab.runtime_dir)[1] == ["counter"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as a second user")
def test_another_user_gets_nothing_from_the_recovery_socket(lab):
    lab.script(COUNT, GPUWS_WORKSPACE="w")
    directory = rendezvous.keeper_directory(str(lab.runtime_dir))
    shutil.rmtree(directory)
    as_stranger = f"""
    import os, socket
    os.seteuid(12345)
    s = socket.socket(socket.AF_UNIX); s.settimeout(30); s.connect({rendezvous.recovery_address([directory])!r})
    print(s.recv(1))
    """
    heard, was_made = lab.script(as_stranger), os.path.exists(directory)
    assert names_held(lab.runtime_dir)[1] == ["counter"]
    assert (heard, was_made) == ("b''", False)
