"""The kernel "Python (gpuws)" in a real server: a restart hands over to the spare, and that surprises nobody."""

import contextlib
import os
import re
import signal
import sys
import zipfile

import psutil
import pytest
from frameworks import DEVICE
from front_ends import write_notebook
from harness import DEADLINE, Lab, eventually, is_running, kill, require
from spares import install, ready_spare, serve, spare_of

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"), pytest.mark.xdist_group("spare")]

LOAD = "%load_ext gpuws"
KEEP = "%gpu --keep kept = xp.asarray([1])"
# Each library says whether it was imported in a cell, or ahead of the notebook.
AHEAD = "from IPython import get_ipython; AHEAD = not get_ipython().kernel.get_parent()\n"
READS = "import os; SAW = [os.environ.get(name) for name in ('HF_HOME', 'CUDA_VISIBLE_DEVICES', 'OMP_NUM_THREADS')]\n"
LIBRARIES = {
    "plain": AHEAD,
    "reads": AHEAD + READS + "DIRECTORY = os.getcwd(); os.environ.setdefault('READS_LEVEL', 'its own')",
    "builds_on_reads": "import reads",
    "lazy": {
        "__init__": """
            import os, sys
            def work():
                os.environ["LAZY_SEED"] = str(os.getpid())
                from . import part
                return part
            def look_around():
                if "reads" in sys.modules:
                    import reads
        """,
        "part": AHEAD + READS,
    },
    "uses_lazy_part": AHEAD + "import lazy.part",
    "uses_editable": AHEAD + "from editable import VALUE",
    "asks_for_editable": AHEAD + "import importlib.util; FOUND = importlib.util.find_spec('editable').origin",
    "has_settings": AHEAD + "SETTING = open('settings.txt').read()",
    "stalls": AHEAD + "import time\nif AHEAD: time.sleep(600)",
    "talks": AHEAD
    + """
import logging, sys, warnings
import ipywidgets, tqdm.auto
from IPython.display import HTML, display
log = logging.getLogger("talks")
log.addHandler(logging.StreamHandler())
log.propagate = False
logging.basicConfig(format="the library's: %(message)s")
print("printed at import")
warnings.warn("warned at import")
display(HTML("<b>shown at import</b>"))
slider = ipywidgets.IntSlider(3)
def work():
    log.warning("logged later")
    warnings.warn("warned later")
    return sum(tqdm.auto.tqdm(range(3)))
""",
    "makes_context": AHEAD + "import cupy; cupy.zeros(1)",
    "starts_driver": AHEAD + "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)",
}


@contextlib.contextmanager
def served(directory):
    require("jupyter_server")
    with contextlib.closing(Lab(directory)) as lab:
        for name, code in LIBRARIES.items():
            install(directory / "installed", name, code)
        (directory / "source").mkdir()  # An editable install is a folder of sources on the path.
        (directory / "source/editable.py").write_text("VALUE = 1")
        lab.env["PYTHONPATH"] += f"{os.pathsep}{directory / 'source'}"
        with contextlib.closing(serve(lab)) as server:
            yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(tmp_path_factory.mktemp("spare")) as server:
        yield server


def processes_of(server):
    """Its kernels and spares. The keeper is nobody's child."""
    return {child.pid for child in psutil.Process(server.process.pid).children() if is_running(child.pid)}


@pytest.fixture
def folder(server, tmp_path):
    (server.root / tmp_path.name).mkdir()
    return server.root / tmp_path.name


@pytest.fixture
def k(server, folder):
    """A notebook in a folder of its own. Shutting it down must leave no process."""
    write_notebook(folder / "a.ipynb")
    kernel = server.open(f"{folder.name}/a.ipynb", kernel_name="gpuws")
    yield kernel
    kernel.stop()
    eventually(lambda: not processes_of(server))


def hand_over(k):
    spare = ready_spare(k)
    k.crash()
    assert k.pid == spare


def restart_plainly(k, spare):
    k.restart()
    assert k.pid != spare and not is_running(spare)


def refusal(k, cell):
    result = k.attempt(cell)
    assert result.error == "RestartNeeded" and "Restart the kernel once more" in result.traceback, result
    return result.traceback


def test_a_restart_and_a_crash_go_to_a_spare_that_is_the_notebooks_kernel_in_every_way(server, folder, k):
    identity = """(
        sys.argv, os.getcwd(), sys.path, dict(os.environ), gpuws.workspace().name, ipykernel.get_connection_file(),
        os.nice(0), {os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()},
        open("/proc/self/oom_score_adj").read(), "IPKernelApp" in get_ipython().config, sorted(get_ipython().user_ns),
    )"""
    cells = [LOAD, "import gpuws, ipykernel, os, psutil, sys; import plain", KEEP, "kept += 1"]
    k.run(*cells)
    first = k.value(identity)
    assert first[0][0].endswith("ipykernel_launcher.py") and first[1] == str(folder) and not k.value("plain.AHEAD")
    for count, end in enumerate([k.restart, k.crash], 3):
        spare = ready_spare(k)
        end()
        k.run(*cells)
        assert (k.pid, k.value("plain.AHEAD"), k.value("kept.tolist()")) == (spare, True, [count])
        assert k.value(identity) == first

    spare = ready_spare(k)
    assert re.search(rf"spare +ready; process {spare}, with [\d.]+ MiB of RAM", k.run("%gpu doctor"))
    assert str(folder / "a.ipynb") in k.run("%gpu doctor")
    k.finish(request := k.start("import time; print('begun', flush=True); time.sleep(600)"), until="begun")
    k.interrupt()
    assert k.finish(request).error == "KeyboardInterrupt" and processes_of(server) == {k.pid, spare}
    k.client.start_channels(shell=False, iopub=False, stdin=False, control=False)
    k.client.control_channel.send(
        k.client.session.msg("debug_request", {"type": "request", "command": "debugInfo", "seq": 1})
    )
    assert k.client.get_control_msg(DEADLINE)["content"]["success"]

    server.rename(f"{folder.name}/a.ipynb", f"{folder.name}/b.ipynb")
    k.restart()
    k.run(*cells)
    assert k.value("kept.tolist(), os.environ['JPY_SESSION_NAME']") == ([5], str(folder / "b.ipynb"))


def test_there_is_a_spare_only_while_the_workspace_holds_something_and_ram_is_not_short(server, k):
    def has_none(reason):
        eventually(lambda: spare_of(k) == (f"none, as {reason}", None) and processes_of(server) == {k.pid})

    has_none("the workspace is not in use")
    assert k.value("[name for name in ('gpuws', 'numpy') if name in __import__('sys').modules]") == []
    k.run(LOAD)
    has_none("the workspace holds nothing")
    k.run(KEEP)
    eventually(lambda: len(processes_of(server)) == 2)
    k.run("from gpuws._memory import system; real, system.available_ram = system.available_ram, lambda: 1 << 30")
    has_none("RAM is short")
    k.run("system.available_ram = real")
    eventually(lambda: len(processes_of(server)) == 2)
    k.run("%gpu free kept")
    has_none("the workspace holds nothing")
    assert "numpy" not in "".join(region.path for region in psutil.Process(server.process.pid).memory_maps())


def test_a_spare_that_is_dead_busy_or_absent_is_passed_over(server, k):
    k.run(LOAD, KEEP, "kept += 1")
    kill(dead := ready_spare(k))
    assert ready_spare(k) != dead
    k.restart()
    k.restart()  # At once, so no spare has been started.
    assert "reattached" in k.run(LOAD, KEEP)
    k.run("import stalls")
    eventually(lambda: spare_of(k)[0] == "importing stalls", DEADLINE)
    restart_plainly(k, spare_of(k)[1])
    k.run(LOAD, KEEP)
    assert k.value("kept.tolist()") == [2]
    for _ in range(3):
        kill(eventually(lambda: processes_of(server) - {k.pid}).pop())
    eventually(lambda: spare_of(k) == ("none, as 3 have died", None))


def test_a_spare_ends_with_its_server_even_in_the_middle_of_an_import(tmp_path):
    with served(tmp_path) as server:
        k = server.open(server.new_notebook(), kernel_name="gpuws")
        k.run(LOAD, KEEP, "import stalls")
        eventually(lambda: spare_of(k)[0] == "importing stalls", DEADLINE)
        processes = processes_of(server)
        server.process.send_signal(signal.SIGKILL)
        assert len(processes) == 2
        eventually(lambda: not any(map(is_running, processes)))


def wheel(folder, version):
    files = {"versioned/__init__.py": f"{AHEAD}VERSION = {version}"}
    files[f"versioned-{version}.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: versioned\nVersion: {version}\n"
    files[f"versioned-{version}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"versioned-{version}.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    with zipfile.ZipFile(path := folder / f"versioned-{version}-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def test_a_restart_gives_the_new_version_the_edited_library_and_its_edited_settings(server, folder, k):
    require("pip")
    installed = server.root.parent / "installed"
    install(installed, "versioned", "VERSION = 1")
    (folder / "settings.txt").write_text("old")

    def after(change):
        k.run(LOAD, KEEP, "import has_settings, versioned")
        spare = ready_spare(k)
        change()
        restart_plainly(k, spare)
        return k.value("__import__('versioned').VERSION, __import__('has_settings').SETTING")

    pip = f"%pip install --quiet --no-index --upgrade --target {installed} {wheel(folder, 2)}"
    assert after(lambda: k.attempt(pip)) == (2, "old")
    assert after(lambda: install(installed, "newcomer", "")) == (2, "old")  # A library may have looked for it.
    assert after(lambda: (installed / "versioned/__init__.py").write_text("VERSION = 3")) == (3, "old")
    assert after(lambda: (folder / "settings.txt").write_text("newer")) == (3, "newer")
    assert after(lambda: (installed.parent / "source/versioned.py").write_text("VERSION = 'mine'")) == ("mine", "newer")


def test_a_spare_runs_none_of_the_users_code_and_the_restart_gives_it_as_edited(server, folder, k):
    runs = "import os; open('runs', 'a').write(f'{os.getpid()} ')\n"
    files = [folder / "mine.py", server.root.parent / "source/editable.py"]
    for file in files:
        file.write_text(f"{runs}import plain; VALUE = 1")
    startup = server.root.parent / "ipython/profile_default/startup/start.py"
    startup.write_text(f"{runs}VALUE = 1")
    cells = [LOAD, KEEP, "import uses_editable, asks_for_editable, mine"]
    try:
        k.run(*cells)
        ready_spare(k)
        assert spare_of(k)[0] == "ready, without uses_editable"
        assert set((folder / "runs").read_text().split()) == {str(k.pid)}
        for file in [*files, startup]:
            file.write_text("VALUE = 22")
        hand_over(k)
    finally:
        startup.unlink()
    k.run(*cells)
    assert k.value("VALUE, mine.VALUE, uses_editable.VALUE") == (22, 22, 22)
    assert k.value("asks_for_editable.AHEAD, asks_for_editable.FOUND") == (True, str(files[1]))


def test_libraries_see_the_first_cells_variables_and_other_values_ask_for_one_more_restart(k):
    def first_cell(threads):
        return f"import os; os.environ['HF_HOME'] = 'hub'\n%env CUDA_VISIBLE_DEVICES=0\n%env OMP_NUM_THREADS={threads}"

    k.run(LOAD, first_cell(3), "import reads", "import builds_on_reads", KEEP, "kept += 1")
    hand_over(k)
    assert k.value("[__import__('os').environ.get(name) for name in ('OMP_NUM_THREADS', 'READS_LEVEL')]")[1] is None
    assert k.value("__import__('os').environ.get('OMP_NUM_THREADS')") != "3"
    k.run(LOAD, first_cell(3), "import reads", "import builds_on_reads", KEEP)
    assert k.value("reads.AHEAD, reads.SAW, os.environ['READS_LEVEL']") == (True, ["hub", "0", "3"], "its own")

    hand_over(k)
    k.run(LOAD, first_cell(5))
    for line in ["import reads", "from reads import SAW", "import importlib; importlib.import_module('reads')"]:
        assert "reads was imported before this restart, but with another value for OMP_NUM_THREADS." in refusal(k, line)
    k.restart()
    k.run(LOAD, first_cell(5), "import reads", KEEP)
    assert k.value("reads.AHEAD, reads.SAW, kept.tolist()") == (False, ["hub", "0", "5"], [2])


def test_a_variable_a_directory_or_a_path_that_is_newly_set_before_an_import_is_noticed(folder, k):
    (folder / "fork").mkdir()
    (folder / "fork/plain.py").write_text("")
    k.run("import os, sys, reads, plain, lazy", "%env HF_HOME=hub", "import builds_on_reads", LOAD, "lazy.work()", KEEP)
    hand_over(k)
    k.run("import os, sys, lazy; lazy.look_around()")  # That is no import of the notebook's.
    k.run("%cd -q fork")
    assert "the working directory" in refusal(k, "import reads")
    k.run("%cd -q ..", "sys.path.insert(0, 'fork')")
    assert "plain was imported before this restart, but from another place in sys.path" in refusal(k, "import plain")
    k.run("%env HF_HOME=hub")
    assert "reads was imported" in refusal(k, "import builds_on_reads")
    k.run("%env HF_HOME=another", "%env UNREAD=1")
    assert "gpuws was imported" in refusal(k, LOAD)
    assert "with another value for HF_HOME." in refusal(k, "lazy.work()")


def test_an_unchanged_notebook_is_not_stopped_by_work_that_it_passes_over(k):
    """`work` imports a module and sets a variable, and only the first kernel calls it."""
    cells = [LOAD, "import lazy; lazy.look_around()", "%gpu --keep --once x = xp.asarray([len(lazy.work().SAW)])"]
    cells += ["%env TOKENIZERS_PARALLELISM=false", "lazy.look_around()\nimport uses_lazy_part, reads"]
    k.run(*cells)
    hand_over(k)
    k.run(*cells)
    assert k.value("uses_lazy_part.AHEAD, reads.AHEAD, 'LAZY_SEED' in reads.os.environ") == (True, True, False)


def test_a_variable_that_differs_in_every_run_stops_asking_for_restarts(k):
    cells = [LOAD, KEEP, "import os, plain; os.environ['RUN'] = str(os.getpid())"]
    for _ in range(2):
        k.run(*cells, "import reads")
        hand_over(k)
        k.run(*cells)
        assert "RUN" in refusal(k, "import reads")
        k.restart()
    k.run(*cells, "import reads", "del os.environ['RUN']")
    hand_over(k)
    k.run(*cells, "import reads")
    assert k.value("plain.AHEAD, reads.AHEAD") == (True, False)


def kinds_of_output(result):
    return [sorted(bundle) for bundle in result.shown]


def test_a_library_imported_ahead_prints_logs_warns_and_shows_widgets_as_in_a_fresh_kernel(k):
    def outputs():
        k.run("import logging; logging.basicConfig(format='mine: %(message)s')")
        results = [k.attempt(cell) for cell in ("import talks", "talks.work()", "logging.error('x'); talks.slider")]
        opened = [sum(message["msg_type"] == "comm_open" for message in result.messages) for result in results]
        return [(r.error, r.stdout, r.stderr, kinds_of_output(r)) for r in results], opened

    fresh = outputs()
    k.run(LOAD, KEEP)
    hand_over(k)
    assert outputs() == fresh and k.value("talks.AHEAD")
    (at_import, later, root), opened = fresh
    assert at_import[1] == "printed at import\n" and "warned at import" in at_import[2] and opened[0] > 0
    assert "logged later" in later[2] and "warned later" in later[2] and "widget" in str(later[3]) and "mine" in root[2]
    change = {"method": "update", "state": {"value": 9}, "buffer_paths": []}
    k.client.shell_channel.send(
        k.client.session.msg("comm_msg", {"comm_id": k.value("talks.slider.model_id"), "data": change})
    )
    assert k.value("talks.slider.value") == 9

    k.run(LOAD, KEEP)
    hand_over(k)
    k.run("import warnings; warnings.simplefilter('ignore')", "import talks")


@pytest.mark.slow
def test_plots_are_inline_and_dataloader_workers_fork_with_the_real_libraries(k):
    require("torch")
    require("matplotlib")
    cells = [
        LOAD,
        "import matplotlib.pyplot as plt, torch",
        f"%gpu --keep model = torch.nn.Linear(4, 1).to({DEVICE!r})",
    ]
    workers = """
    def collate(numbers): print("in a worker", flush=True); return sum(numbers)
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    list(loader)
    """
    k.run(*cells)
    fresh = kinds_of_output(k.attempt("plt.plot([1, 2]);"))
    spare = ready_spare(k)
    assert spare_of(k)[0] == "ready"
    k.restart()
    assert k.pid == spare and k.value("{'torch', 'matplotlib.pyplot'} <= set(__import__('sys').modules)")
    assert "reattached" in k.run(*cells)
    k.run("%env WANDB_MODE=offline")  # Drawing imports more, but nothing that reads this.
    assert kinds_of_output(k.attempt("plt.plot([1, 2]);")) == fresh == [["image/png", "text/plain"]]
    result = k.attempt(workers)
    assert "in a worker" in result.stdout and result.text.endswith("[1, 5]")


@pytest.mark.gpu
def test_a_spare_has_no_cuda_context_and_leaves_out_a_library_that_makes_one(k):
    has_context = "__import__('gpuws_kernel.gate').gate.cuda_state()[1]"
    k.run("import starts_driver", LOAD, KEEP, "import makes_context, plain")
    assert k.value(has_context)
    ready_spare(k)
    assert spare_of(k)[0] == "ready, without makes_context"
    hand_over(k)
    assert not k.value(has_context) and k.value("'cupy' in __import__('sys').modules")
    assert "CUDA_VISIBLE_DEVICES" in refusal(k, "%env CUDA_VISIBLE_DEVICES=7")
    k.run("import starts_driver", LOAD, KEEP, "import makes_context, plain")
    assert k.value("makes_context.AHEAD, plain.AHEAD") == (False, True)
