"""Whose arrays are these? Each notebook finds its own, in each front end, and nobody else's."""

import contextlib
import json
import os
import re
import shutil
import signal
import socketserver
import threading

import nbformat
import pytest
from front_ends import LOAD, Server, install_kernel, start_in_vs_code, stop_in_vs_code, write_notebook
from harness import ROOT, eventually, is_running, kill, require
from releases import FIRST, released  # noqa: F401

from gpuws._entries import notebook_file, ownership
from gpuws._entries.notebook_file import NotebookFile
from gpuws._keeper import client
from gpuws._keeper.client import HeldWorkspace
from gpuws._notebook import jupyter_server

WORK = "%gpu --keep work = gpuws.xp.zeros(1, int)\nwork += 7"
WAITING = "work: 8 B waiting"
OFFERED = "work: 8 B is waiting in another workspace"


def held(lab):
    return {w.name: [array["name"] for array in w.arrays] for w in client.survey(str(lab.runtime_dir))[1]}


def loaded(kernel):
    assert kernel.run(LOAD) == "" and kernel.value("list(ws)") == []
    return kernel


def assert_has_the_work(kernel):
    assert WAITING in kernel.run(LOAD) and kernel.value("ws['work'].tolist()") == [7]


def assert_is_offered_the_work(kernel):
    said = kernel.run(LOAD)
    assert OFFERED in said and kernel.value("list(ws)") == []
    return said[said.index("%config") :]


@pytest.fixture
def serve(lab):
    with contextlib.ExitStack() as servers:
        yield lambda app: servers.enter_context(contextlib.closing(Server(lab, app)))


@pytest.mark.slow
def test_work_follows_a_notebook_through_renames_and_servers_and_goes_to_no_other(lab, serve):
    server = serve("jupyterlab")
    first = server.open(untitled := server.new_notebook())
    server.rename(untitled, "early.ipynb")  # Before it has run, so its kernel was told the old name.
    assert server.new_notebook() == untitled
    loaded(first).run(WORK)
    assert held(lab) == {str(server.root / "early.ipynb"): ["work"]}

    server.api("contents/folder", "PUT", type="directory")
    server.rename("early.ipynb", "folder/late.ipynb")
    server.save("folder/late.ipynb")
    eventually(lambda: list(held(lab)) == [str(server.root / "folder/late.ipynb")])  # With no cell run.
    first.restart()
    server.rename(untitled, "early.ipynb")
    loaded(server.open("early.ipynb"))  # It has the old name, and opens while the workspace is closed.
    assert_has_the_work(first)
    first.stop()
    server.close()

    server = serve("notebook")
    server.rename("folder/late.ipynb", "final.ipynb")  # While no kernel runs.
    loaded(server.open(server.copy("final.ipynb")))
    assert_has_the_work(last := server.open("final.ipynb"))
    last.restart()
    assert_has_the_work(last)
    assert held(lab) == {str(server.root / "final.ipynb"): ["work"]}


@pytest.mark.slow
def test_a_silent_server_is_not_waited_for_and_a_notebook_in_drive_is_known_by_its_id(lab, serve):
    server = serve("notebook")
    colab = loaded(server.open("fileId=1aB", name="Untitled0.ipynb"))
    colab.run(WORK)
    colab.stop()
    assert_has_the_work(server.open("fileId=1aB", name="Renamed.ipynb"))

    kernel = server.open(untitled := server.new_notebook())
    server.rename(untitled, "renamed.ipynb")
    server.new_notebook()
    server.process.send_signal(signal.SIGSTOP)
    loaded(kernel).run(WORK)
    server.process.send_signal(signal.SIGCONT)
    kernel.stop()
    # Its kernel could not learn which notebook it ran, so neither gets the work.
    assert_is_offered_the_work(server.open(untitled))
    assert_is_offered_the_work(server.open("renamed.ipynb"))


def test_a_new_file_with_the_old_name_is_offered_the_work_and_can_take_it(lab, tmp_path):
    path = write_notebook(tmp_path / "a.ipynb")
    kernel = loaded(lab.kernel(load=False, JPY_SESSION_NAME=path))
    kernel.run(WORK)
    kernel.stop(now=False)
    path.unlink()
    kernel = lab.kernel(load=False, JPY_SESSION_NAME=write_notebook(path))
    line = assert_is_offered_the_work(kernel)
    kernel.run("%gpu free --all", "%gpu --keep own = gpuws.xp.array([2])")
    assert held(lab) == {str(path): ["work"], f"{path} (2)": ["own"]}
    kernel.run(line)
    kernel.stop(now=False)
    kernel = lab.kernel(load=False, JPY_SESSION_NAME=path.rename(tmp_path / "b.ipynb"))
    assert "work, own: 16 B waiting" in kernel.run(LOAD)
    kernel.run(line)  # It may have been left in the notebook.
    assert kernel.value("list(ws)") == ["work", "own"]
    kernel.stop(now=False)
    assert lab.script("import gpuws; print(*gpuws.workspace())", GPUWS_WORKSPACE=path) == "work own"
    loaded(lab.kernel(load=False, JPY_SESSION_NAME=write_notebook(path)))


def test_a_file_that_is_replaced_under_its_kernel_is_still_the_notebook(lab, tmp_path):
    path = write_notebook(tmp_path / "a.ipynb")
    kernel = loaded(lab.kernel(load=False, JPY_SESSION_NAME=path))
    kernel.run(WORK)
    write_notebook(tmp_path / "checked-out").replace(path)
    kernel.stop(now=False)
    path = path.rename(tmp_path / "b.ipynb")
    assert lab.python("-m", "gpuws", "free", "b.ipynb").stdout.startswith("Freed work")


def test_a_kernel_whose_notebook_is_elsewhere_finds_its_work_after_a_restart_only(lab):
    kernel = loaded(lab.kernel(load=False, JPY_SESSION_NAME="/notes/a.ipynb"))
    kernel.run(WORK)
    kernel.env["JPY_SESSION_NAME"] = "/notes/renamed.ipynb"
    kernel.restart()
    assert_has_the_work(kernel)
    kernel.stop(now=False)
    assert "'/notes/renamed.ipynb'" in assert_is_offered_the_work(
        lab.kernel(load=False, JPY_SESSION_NAME="/notes/renamed.ipynb")
    )


def test_vs_code_restarts_as_jupyterlab_does(lab, tmp_path):
    path = write_notebook(tmp_path / "a.ipynb")
    kernel = loaded(start_in_vs_code(lab, path))
    kernel.run(WORK, "%gpu plain = gpuws.xp.array([1])")
    stuck = "import ctypes; print('stuck', flush=True); import time; time.sleep(0.1); ctypes.PyDLL(None).sleep(999)"
    kernel.finish(kernel.start(stuck), until="stuck")
    stop_in_vs_code(kernel)
    assert_has_the_work(kernel := start_in_vs_code(lab, path))
    assert held(lab) == {str(path): ["work"]}

    kernel.run(
        "%gpu plain = gpuws.xp.array([1])",
        "import multiprocessing\nwith multiprocessing.Pool(1) as pool: pool.apply(int)",
    )
    kill(kernel.pid)
    kernel = lab.kernel(load=False)
    loaded(kernel)  # As a profile does, before VS Code has named the notebook.
    kernel.value(f"exec({f'__vsc_ipynb_file__ = {str(path)!r}'!r})")
    assert "work, plain (rescued): 16 B waiting" in kernel.run("pass")


def test_vs_codes_restart_rescues_everything_after_a_fatal_cuda_error(lab, tmp_path):
    path = write_notebook(tmp_path / "a.ipynb")
    kernel = loaded(start_in_vs_code(lab, path))
    kernel.run("%gpu plain = gpuws.xp.array([1])")
    assert "Restart the kernel" in kernel.run("import internals; internals.backend().fatal_error = lambda: 'a trap'")
    stop_in_vs_code(kernel)
    assert "plain (rescued)" in start_in_vs_code(lab, path).run(LOAD)


def test_the_first_releases_work_is_found_through_its_own_keeper(lab, tmp_path, released):  # noqa: F811
    path = write_notebook(tmp_path / "a.ipynb")
    old = lab.kernel(JPY_SESSION_NAME=path, **released(FIRST))
    old.run(WORK)
    old.stop(now=False)
    keeper = lab.keeper()
    kernel = lab.kernel(load=False, JPY_SESSION_NAME=path)
    assert WAITING in kernel.run(LOAD)  # It stays waiting.
    kernel.stop(now=False)
    kernel = start_in_vs_code(lab, path)
    assert WAITING in kernel.run(LOAD) and "reattached (modified" in kernel.run(WORK)
    assert kernel.value("work.tolist()") == [14] and lab.keeper() == keeper


def test_work_on_disk_is_found_by_its_notebook_under_any_name(lab, tmp_path):
    path = write_notebook(tmp_path / "a.ipynb")
    kernel = loaded(lab.kernel(load=False, JPY_SESSION_NAME=path, GPUWS_LINGER=0.05, GPUWS_DUMP_DAYS=1))
    kernel.run(WORK)
    keeper = lab.keeper()
    kernel.stop(now=False)
    eventually(lambda: not is_running(keeper), 60)
    renamed = path.rename(tmp_path / "b.ipynb")
    assert "may or may not be" in lab.kernel(load=False, JPY_SESSION_NAME=write_notebook(path)).run(LOAD)
    kernel = lab.kernel(load=False, JPY_SESSION_NAME=renamed)
    assert "waiting on disk" in kernel.run(LOAD) and "reattached (modified" in kernel.run(WORK)
    assert kernel.value("work.tolist()") == [14]


def run_in_batch(lab, runner, path, **env):
    """Return what the notebook's cells printed."""
    arguments = {
        "nbconvert": ["-m", "nbconvert", "--execute", "--to=notebook", "--output=out.ipynb", path],
        "nbclient": ["-c", "from nbclient.cli import main; main()", "--output=out.ipynb", path],  # jupyter execute
        "papermill": ["-m", "papermill", path, "out.ipynb"],
    }
    require(runner)
    install_kernel(lab)
    finished = lab.python(*arguments[runner], **env)
    assert finished.returncode == 0, finished.stderr
    cells = nbformat.read(lab.directory / "out.ipynb", as_version=4).cells
    return "".join(output.get("text", "") for cell in cells for output in cell.outputs)


@pytest.mark.slow
def test_nbconvert_starts_clean_and_leaves_the_notebooks_work_alone_unless_it_is_named(lab, tmp_path):
    path = write_notebook(tmp_path / "a.ipynb", LOAD, WORK, "print('total', int(work[0]))")
    kernel = loaded(lab.kernel(load=False, JPY_SESSION_NAME=path))
    kernel.run(WORK)
    kernel.stop(now=False)
    runs = [run_in_batch(lab, "nbconvert", path, **env) for env in ({}, {}, {"GPUWS_WORKSPACE": path})]
    assert [run.split()[-1] for run in runs] == ["7", "7", "14"]
    assert runs[0] == runs[1] and WAITING not in runs[0] and held(lab) == {str(path): ["work"]}


@pytest.mark.parametrize("runner", ["nbclient", "papermill"])
def test_a_runner_that_names_no_notebook_strands_nothing_unless_it_is_given_a_name(lab, tmp_path, runner):
    path = write_notebook(tmp_path / "a.ipynb", LOAD, WORK)
    # It was started from a cell of another notebook, whose variable it inherits.
    assert "created" in run_in_batch(lab, runner, path, JPY_SESSION_NAME=write_notebook(tmp_path / "b.ipynb"))
    assert held(lab) == {}
    run_in_batch(lab, runner, path, GPUWS_WORKSPACE="job")
    assert held(lab) == {"job": ["work"]}


def workspace(name, pid=None, **label):
    arrays = [{"name": "work", "nbytes": 8}]
    return HeldWorkspace(name, pid, arrays=arrays, label={"version": 1, "kernel": "other", **label} if label else None)


@pytest.mark.parametrize(
    ("there", "opened", "said"),
    [
        (workspace("/n/a.ipynb", 1, path="/n/a.ipynb", file="1"), "/n/a.ipynb (2)", "another process has"),
        (workspace("/n/a.ipynb", 1, path="/n/a.ipynb", file="2"), "/n/a.ipynb (2)", ""),
        (workspace("/disk/a.ipynb", path="/disk/a.ipynb", file="2"), "/n/a.ipynb", OFFERED),
        (workspace("/n/b.ipynb", path="/n/b.ipynb", file="2"), "/n/a.ipynb", ""),
        (workspace("/n/a.ipynb", path="/n/a.ipynb", file="1", version=2), "/n/a.ipynb (2)", ""),
        (workspace("/n/a.ipynb#2"), "/n/a.ipynb", OFFERED),
        (workspace("kernel-v3b"), "/n/a.ipynb", OFFERED),
    ],
    ids=["open", "namesake", "another disk", "neighbour", "later label", "release's second", "release's VS Code"],
)
def test_what_is_opened_and_what_is_offered(there, opened, said):
    mine = ownership.Label("/run/kernel-v3a.json", "/n/a.ipynb", "1")
    assert ownership.name_to_open([there], mine) == opened
    notice = "".join(text for _, text in ownership.notices([there], mine, opened))
    assert said in notice and bool(notice) == bool(said)


def test_a_copy_or_a_successor_on_the_same_inode_has_another_identity(tmp_path):
    path, seen = write_notebook(tmp_path / "a.ipynb"), set()
    seen.add(NotebookFile(str(path)).identity)
    born = os.stat(path).st_ctime_ns
    eventually(lambda: path.touch() or os.stat(path).st_ctime_ns > born)  # The file system's clock is coarse.
    assert NotebookFile(str(path)).identity in seen
    seen.add(NotebookFile(str(shutil.copy2(path, tmp_path / "b.ipynb"))).identity)
    path.unlink()
    seen.add(NotebookFile(str(write_notebook(path))).identity)
    assert len(seen) == 3


def test_a_file_that_comes_long_after_a_deletion_is_another_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr(notebook_file, "_REPLACING_SECONDS", 0)
    notebook = NotebookFile(str(path := write_notebook(tmp_path / "a.ipynb")))
    identity = notebook.identity
    path.unlink()
    notebook.follow()
    write_notebook(path)
    notebook.follow()
    assert notebook.identity == identity


SESSION = {"type": "notebook", "path": "a.ipynb", "kernel": {"id": "1"}}


@pytest.mark.parametrize(
    ("answer", "paths"),
    [
        (json.dumps([SESSION | {"type": "console", "path": "c"}, SESSION | {"kernel": None}, SESSION]), ["a.ipynb"]),
        ('{"message": "Forbidden"}', []),
        ("<html>Log in</html>", []),
        (json.dumps([SESSION | {"path": None}]), []),
    ],
    ids=["sessions", "refusal", "password", "nonsense"],
)
def test_a_server_on_a_unix_socket_is_asked_and_may_answer_anything(tmp_path, monkeypatch, answer, paths):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{answer}".encode())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JPY_PARENT_PID", "7")
    monkeypatch.setattr(jupyter_server, "_PATIENCE_SECONDS", 60)
    (tmp_path / "jpserver-7.json").write_text(json.dumps({"sock": "socket", "base_url": "/", "root_dir": "/n"}))
    with socketserver.UnixStreamServer("socket", Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert [session.path for session in jupyter_server.sessions_of(tmp_path / "kernel-1.json")] == paths


def manual_example(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/front-ends.md").read_text(), re.DOTALL)[1]


def test_the_manuals_setting_and_form_survive_ruff_and_jupytext(lab, sh, tmp_path):
    require("ruff")
    require("jupytext")
    cells = ["import math", "%gpu x = [math.pi]", manual_example("python").strip()]
    path = write_notebook(tmp_path / "a.ipynb", *cells)
    (tmp_path / "pyproject.toml").write_text(manual_example("toml"))
    for arguments in (
        ["ruff", "check", "--no-cache", "--select=F401", "--fix", path],
        ["ruff", "format", "--no-cache", path],
        ["jupytext", "--to=py:percent", path],
        ["py_compile", "a.py"],
        ["jupytext", "--to=ipynb", "--output=back.ipynb", "a.py"],
    ):
        finished = lab.python("-m", *arguments)
        assert finished.returncode == 0, finished.stdout + finished.stderr
    assert ["".join(cell["source"]) for cell in json.loads((tmp_path / "back.ipynb").read_text())["cells"]] == cells
    assert "created" in sh.run(*cells)


def test_loading_imports_nothing_that_can_wait(lab):
    kernel = loaded(lab.kernel(load=False))
    modules = kernel.value("list(__import__('sys').modules)")
    can_wait = ("gpuws._native", "gpuws._notebook.panel.live", "anywidget", "elftools", "tqdm")
    assert [name for name in modules if name.startswith(can_wait)] == []
    assert kernel.value("(gpuws.resolve.__name__, __import__('gc').get_threshold()[0] > 0)") == ("resolve", True)
