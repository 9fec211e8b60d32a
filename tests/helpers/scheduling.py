"""A pytest plugin: how many workers there are, which tests run alone, and naming a failure at once."""

import fcntl
import os
import tempfile

import psutil
import pytest
from harness import BACKEND, counts_whole_machine

MOST_WORKERS = 14  # Each has two CUDA contexts or more, and more workers only lengthen the queue for the driver.
FEW_CORES = 4
# With few cores, the tests that use one of these fixtures go to one worker, so that it is started only once.
SHARED_BY_ONE_WORKER = {
    "owner_and_reader": "sharing",
    "browser": "browser",
    "framework_kernel": "frameworks",
    "forked_shells": "forked",
}


def _cores():
    return len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else os.cpu_count()


def pytest_xdist_auto_num_workers(config):
    if (
        config.option.capture == "no"
        or len({argument.split("::")[0] for argument in config.args if ".py" in argument}) == 1
    ):
        return 0  # Workers cannot print, and for one file they cost more than they save.
    return min(_cores() + 1, MOST_WORKERS)  # The extra one runs while another waits.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "meter" in item.fixturenames:
            item.add_marker(pytest.mark.counts_memory)
        if item.get_closest_marker("gpu") and BACKEND != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if _runs_alone(item):
            item.add_marker(pytest.mark.xdist_group("alone"))
        elif _cores() <= FEW_CORES:
            for fixture in SHARED_BY_ONE_WORKER.keys() & item.fixturenames:
                item.add_marker(pytest.mark.xdist_group(SHARED_BY_ONE_WORKER[fixture]))
    # Those that run alone go first, while no worker is exiting and giving memory back. Slow ones must not come last.
    items.sort(key=lambda item: (not _runs_alone(item), not item.get_closest_marker("slow")))


def _runs_alone(item):
    if item.get_closest_marker("occupies_card") and BACKEND == "cuda":
        return True
    return bool(item.get_closest_marker("counts_memory")) and counts_whole_machine()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """One worker runs all the tests that need the machine to themselves, while the rest wait."""
    if "PYTEST_XDIST_WORKER" not in os.environ or not counts_whole_machine():
        return (yield)
    if _HELD_LOCK.is_free:
        _HELD_LOCK.take(alone=_runs_alone(item))
    try:
        return (yield)
    finally:
        if not (_runs_alone(item) and nextitem and _runs_alone(nextitem)):
            _HELD_LOCK.release()


class _MachineLock:
    def __init__(self):
        self._path = os.path.join(tempfile.gettempdir(), f"gpuws-tests-{os.getuid()}")
        self._descriptor = None

    @property
    def is_free(self):
        return self._descriptor is None

    def take(self, alone):
        with open(f"{self._path}.turn", "w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)  # A stream of sharers must not starve one that waits to be alone.
            self._descriptor = os.open(f"{self._path}.lock", os.O_CREAT | os.O_RDWR)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)

    def release(self):
        os.close(self._descriptor)
        self._descriptor = None


_HELD_LOCK = _MachineLock()


class _FailureAnnouncer:
    """pytest names failures only at the end, which a run that is killed at a time limit never reaches."""

    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if report.failed and terminal:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = f"{os.path.basename(crash.path)}:{crash.lineno}: {crash.message}" if crash else report.longreprtext
            lines = [line[:200] for line in reason.splitlines() if line.strip()]
            lines[3:-3] = ["..."] * bool(lines[3:-3])  # A cell's traceback has its cause at the end.
            terminal.write(f"\nFAILED {report.nodeid} ({report.when})\n", red=True)
            terminal.write("".join(f"    {line}\n" for line in lines), flush=True)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Workers send their reports to the process that prints.
        config.pluginmanager.register(_FailureAnnouncer(config))
