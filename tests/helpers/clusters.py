"""A real Dask cluster on loopback. Each machine is one `dask worker` command, with a keeper of its own."""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
from harness import eventually, keeper_pid, kill

from gpuws._keeper import client as keeper_client

ROWS, COLUMNS = 4, 3
_PATIENCE = "DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT"
_SETTINGS = {
    _PATIENCE: "120s",  # A LocalCluster gives up a worker that takes longer to come back.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "1h",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_LOGGING__DISTRIBUTED": "error",
}


def counted(label):
    """Note one evaluation. The folder is not in any graph, where it would count as an input."""
    with open(Path(os.environ["EVALUATIONS"]) / "log", "a") as log:
        log.write(f"{label}\n")


def make_chunk(number, fail_at=None, gate=None):
    counted(number)
    if gate is not None and number == 7:
        eventually(lambda: (Path(os.environ["EVALUATIONS"]) / gate).exists(), 60)
    if number == fail_at:
        raise ZeroDivisionError("a bad chunk")
    return expected(number + 1)[number * ROWS :]


def expected(chunks):
    return np.arange(chunks * ROWS * COLUMNS, dtype="f8").reshape(-1, COLUMNS)


def source(chunks=8, **options):
    import dask
    import dask.array as da

    delayed = [dask.delayed(make_chunk)(number, **options) for number in range(chunks)]
    return da.concatenate([da.from_delayed(each, (ROWS, COLUMNS), "f8") for each in delayed])


def on_host(array):
    array = array.compute()
    return array.get() if hasattr(array, "get") else array


def equals(array, wanted):
    return bool(np.array_equal(on_host(array), wanted))


def environment(directory):
    (directory / "evaluations").mkdir(exist_ok=True)
    (directory / "evaluations" / "log").touch()
    scratch = {"DASK_TEMPORARY_DIRECTORY": str(directory / "dask"), "EVALUATIONS": str(directory / "evaluations")}
    return _SETTINGS | scratch | {"DASK_CONFIG": str(directory / "no-config")}


def take_evaluations(directory):
    """Those since the last call, sorted."""
    log = directory / "evaluations" / "log"
    labels = log.read_text().split()
    log.write_text("")
    return [int(label) if label.isdigit() else label for label in sorted(labels)]


def chunks_with(runtime_dir):
    """By the keeper's own list: for each array's name, the numbers of the chunks that it holds."""
    found = collections.defaultdict(list)
    for workspace in keeper_client.survey(str(runtime_dir))[1]:
        for words in (array["name"].split() for array in workspace.arrays):
            if words[0] == "chunk":
                found[words[3].rpartition("-")[0]].append(int(words[1]))
    return {name: sorted(numbers) for name, numbers in found.items()}


class Cluster:
    def __init__(self, lab):
        self.directory = lab.directory
        lab.env |= environment(self.directory) | {_PATIENCE: "200ms"}
        self._env = lab.env
        self._processes = {}
        self._machines = set()
        file = self.directory / "scheduler.json"
        self._start(
            "scheduler", "scheduler", "--port", "0", "--scheduler-file", file, "--dashboard-address", "127.0.0.1:0"
        )
        eventually(lambda: file.exists() and file.read_text().strip().endswith("}"), 60)
        self.address = json.loads(file.read_text())["address"]

    def _start(self, label, *arguments, **env):
        command = [sys.executable, "-m", "dask", *map(str, arguments), "--host", "127.0.0.1", "--no-dashboard"]
        with open(self.directory / f"{label}.log", "a") as log:
            self._processes[label] = subprocess.Popen(
                command, env=self._env | env, cwd=self.directory, stdout=log, stderr=log, start_new_session=True
            )

    def runtime_dir(self, machine):
        return self.directory / machine

    def start_machine(self, machine, *options):
        self._machines.add(machine)
        options = ("--name", machine, "--nthreads", "2", "--memory-limit", "0", *options)
        self._start(machine, "worker", self.address, *options, GPUWS_RUNTIME_DIR=str(self.runtime_dir(machine)))

    def _end(self, label):
        process = self._processes.pop(label)
        group = [process.pid]
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            group += [child.pid for child in psutil.Process(process.pid).children()]
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for pid in group[1:]:
            kill(pid)

    def lose_machine(self, machine):
        self._end(machine)
        if pid := keeper_pid(self.runtime_dir(machine)):
            kill(pid)
        self._machines.remove(machine)

    def chunks(self):
        return {machine: held for machine in sorted(self._machines) if (held := chunks_with(self.runtime_dir(machine)))}

    def evaluations(self):
        return take_evaluations(self.directory)

    def close(self):
        for machine in list(self._machines):
            self.lose_machine(machine)
        self._end("scheduler")
