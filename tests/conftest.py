import contextlib
import fcntl
import gc
import os
import shutil
import signal
import tempfile

import environment
import harness
import hub
import internals
import pytest
from harness import BACKEND, PRELUDE, Lab, Meter, pinned_bytes

import gpuws

pytest_plugins = ["releases", "scheduling"]

_RESET = """
import gpuws, internals, sys
internals.stop_kernels()
%gpu free --all
for _name, _trait in gpuws.workspace().traits(config=True).items():
    setattr(gpuws.workspace(), _name, _trait.default())
sys.last_traceback = sys.last_value = sys.last_exc = get_ipython().InteractiveTB.tb = None
%reset -f
"""


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="full counts for long runs, real kernels only, and machine-wide memory"
    )


def pytest_configure(config):
    # A shell script's background job inherits an ignored Ctrl-C, and would pass it on to the processes under test.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    directory = tempfile.TemporaryDirectory(prefix="gpuws-")
    config.add_cleanup(directory.cleanup)
    environment.prepare(directory.name)
    harness.choose_run(config.option.full)


def pytest_report_header():
    return f"gpuws backend: {BACKEND}"


def pytest_runtest_setup(item):
    # gpuws collects garbage often, and frozen objects, such as pytest's and PyTorch's, cost a collection nothing.
    if not item.session.testsfailed:  # A failure leaves its frames behind, and frozen they would hold arrays for good.
        gc.collect()
        gc.freeze()


@pytest.fixture
def lab(tmp_path):
    with contextlib.closing(Lab(tmp_path)) as lab:
        yield lab


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("shared"))) as lab:
        yield lab


@pytest.fixture(scope="session")
def shared_kernel(shared_lab):
    kernel = shared_lab.kernel()
    kernel.run("%gpu warm = xp.ones(4 << 20, 'u1') + 1", "del warm")
    return kernel


@pytest.fixture(scope="session")
def shared_shell():
    from shell import Shell

    return Shell()


def _reset(runner):
    runner.run(_RESET, "import gpuws; gpuws.workspace().trim();")
    assert runner.value("gpuws.workspace().snapshot().device_bytes") == 0


def _take_turn(kernel, directory):
    kernel.run(f"{PRELUDE.replace('%load_ext gpuws', '')}\nos.chdir({str(directory)!r}); gc.collect(); gc.freeze()")
    yield kernel
    _reset(kernel)


@pytest.fixture
def k(shared_kernel, tmp_path):
    """A kernel with gpuws loaded and nothing declared, working in `tmp_path`. Tests take turns on it."""
    yield from _take_turn(shared_kernel, tmp_path)


@pytest.fixture(scope="session")
def shared_framework_kernel(shared_lab):
    return shared_lab.kernel()


@pytest.fixture
def framework_kernel(shared_framework_kernel, tmp_path):
    """Like `k`, for tests that import PyTorch, JAX or the like, which must never be imported in `k`."""
    yield from _take_turn(shared_framework_kernel, tmp_path)


@pytest.fixture
def sh(request, tmp_path):
    """Like `k`, but a shell in this process. Speak to it only through cells, as `--full` makes it a real kernel."""
    if harness.is_full_run:
        yield request.getfixturevalue("framework_kernel")
        return
    with request.getfixturevalue("shared_shell").working_in(tmp_path) as shell:
        shell.run(PRELUDE)
        yield shell
        _reset(shell)


@pytest.fixture(scope="session")
def forked_shells(shared_lab):
    from forked import ForkedShells

    harness.require("torch")
    return ForkedShells(shared_lab)


@pytest.fixture
def forked(forked_shells, lab):
    """A shell with PyTorch imported and a keeper of its own, which can be killed and started again in a moment."""
    shell = forked_shells.start(lab)
    yield shell
    shell.stop()


@pytest.fixture
def ws():
    """This process's own workspace, for what needs no kernel. It must be left with nothing pinned."""
    workspace = gpuws.workspace()
    internals.watch_cupy()  # The shell of an earlier test stopped that when it unloaded the extension.
    yield workspace
    workspace.pinned_limit = workspace.traits()["pinned_limit"].default()
    workspace.trim()
    assert pinned_bytes() == 0


@pytest.fixture
def xp(ws):
    return gpuws.xp


@pytest.fixture
def meter(k):
    return Meter()


@pytest.fixture(scope="session")
def hub_cache():
    """`hub_cache("distilbert/distilgpt2")` downloads that model, once for the checkout, and returns its folder."""
    return hub.download


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """`made_once(name, make)` returns a folder that `make(folder)` has filled, once for all the workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder_of(name, make):
        with open(base / f"{name}.lock", "a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.getsize(lock.name):
                shutil.rmtree(base / name, ignore_errors=True)  # Another worker's attempt may have failed.
                (base / name).mkdir()
                make(base / name)
                lock.write("made")
        return base / name

    return folder_of
