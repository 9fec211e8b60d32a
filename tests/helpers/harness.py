"""Real kernels and scripts for the tests, and the system's own count of memory."""

import contextlib
import functools
import importlib.util
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass, field
from pathlib import Path

import internals
import psutil
import pynvml
import pytest
import shared_memory
import zmq
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

import gpuws
from gpuws._keeper import rendezvous
from gpuws._memory import selection

ROOT = Path(__file__).parents[2]
HELPERS = ROOT / "tests/helpers"
MiB = 1 << 20
BIG = 128 * MiB  # Stands well clear of the noise in the machine-wide count.
DEADLINE = 120
# Everything that this process starts inherits this, by which `memory_in_use` knows it.
os.environ["STARTED_BY_TESTS"] = _OWN_MARK = os.urandom(8).hex()

is_full_run = False


def choose_run(full):
    """pytest calls this before it imports any test. The benchmarks do not, and so get stock kernels."""
    global BIG, is_full_run
    is_full_run = full
    if not counts_whole_machine():
        BIG = 32 * MiB  # A count of our own processes has no noise.
    if not full:
        Kernel.launcher = "quick_kernel"


def repeats(everyday, full):
    """How often a long counted run repeats."""
    return full if is_full_run else everyday


def _has_gpu():
    """Asked in a child, so that this process can still fork."""
    probe = "from gpuws._memory.selection import why_no_cuda; raise SystemExit(why_no_cuda() is not None)"
    return selection.driver_version() is not None and not subprocess.call([sys.executable, "-c", probe], cwd=ROOT)


BACKEND = os.environ.get("GPUWS_BACKEND", "auto")
BACKEND = BACKEND if BACKEND != "auto" else "cuda" if _has_gpu() else "host"


@functools.cache
def card():
    """NVML's handle for the card that CUDA calls device 0."""
    probe = "import cupy; print(cupy.cuda.Device(0).pci_bus_id)"
    pynvml.nvmlInit()
    if pynvml.nvmlDeviceGetCount() == 1:
        return pynvml.nvmlDeviceGetHandleByIndex(0)
    return pynvml.nvmlDeviceGetHandleByPciBusId(subprocess.check_output([sys.executable, "-c", probe]).strip())


def counts_whole_machine():
    """Whether other processes can disturb `memory_in_use`. The driver only counts for the whole card."""
    return BACKEND == "cuda" or is_full_run


def memory_in_use(backend=BACKEND):
    """What the driver says of the card, or Linux of shared memory. gpuws has no say in either."""
    if backend == "cuda":
        return pynvml.nvmlDeviceGetMemoryInfo(card()).used
    if not counts_whole_machine():
        return shared_memory.held_by([os.getpid(), *shared_memory.processes_naming(_OWN_MARK)])
    return int(re.search(r"^Shmem: +(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)[1]) << 10


class Meter:
    """Growth in memory since it was made, in whole `BIG` arrays."""

    def __init__(self):
        self.start = memory_in_use()

    def growth(self):
        return memory_in_use() - self.start

    def arrays(self):
        return round(self.growth() / BIG)


def pinned_bytes():
    """Of this process. On a card that other tests are using, even an idle context is slow to say so."""
    internals.finish_idle_work()
    return gpuws.workspace().snapshot().pinned_bytes


def lacking(what):
    """Skip for want of something, unless GPUWS_REQUIRE_ALL says that nothing may be missing."""
    (pytest.fail if os.environ.get("GPUWS_REQUIRE_ALL") else pytest.skip)(f"needs {what}")


def require(module):
    """A folder of tests with the same name, such as `notebook`, is not that module."""
    spec = importlib.util.find_spec(module)
    if spec is None or list(spec.submodule_search_locations or ()) == [str(Path(__file__).parents[1] / module)]:
        lacking(module)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        process = psutil.Process(pid)
        # A process whose first thread has ended shows as a zombie while the others still hold its files.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def kill(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def keeper_pid(runtime_dir):
    """The keeper that listens in this directory, even if it is stopped."""
    try:
        connection = rendezvous.connect(str(runtime_dir))
    except rendezvous.Unavailable:
        return None
    if connection is None:
        return None
    connection.close()
    directory = rendezvous.keeper_directory(str(runtime_dir))
    keepers = [p.pid for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [""])[-1] == directory]
    return keepers[-1] if keepers else None


@dataclass
class Result:
    stdout: str = ""
    stderr: str = ""
    error: str | None = None  # The exception's name.
    traceback: str = ""
    shown: list = field(default_factory=list)  # MIME bundles.
    messages: list = field(default_factory=list)

    @property
    def text(self):
        return self.stdout + "".join(bundle.get("text/plain", "") for bundle in self.shown)


def without_colours(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


class CellRunner:
    """What a real kernel and the in-process shell share. Each has its own `attempt`, `value` and `complete`."""

    def run(self, *cells):
        """Run cells that must succeed quietly, and return what the last one printed or showed."""
        for code in cells:
            result = self.attempt(code)
            assert result.error is None, result.traceback
            assert not result.stderr, result.stderr
            assert "Please report this" not in result.stdout, result.stdout
        return result.text.strip()

    def refusal(self, code):
        """Run a cell that gpuws must refuse in a few lines with no frames, and return them."""
        result = self.attempt(code)
        assert result.error in ("Error", "OutOfMemory", "UnknownName", "MissingFile", "Unstorable"), result
        assert ".py" not in result.traceback and "Traceback" not in result.traceback, result.traceback
        return result.traceback


class Kernel(CellRunner):
    launcher = "ipykernel_launcher"

    def __init__(self, env, cwd, prefix=(), python=sys.executable):
        self._sockets = tempfile.TemporaryDirectory(prefix="gpuws-")  # Short enough for a socket's path.
        connection_file = f"{self._sockets.name}/kernel-{os.urandom(4).hex()}.json"
        self.manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/k", connection_file=connection_file)
        argv = [*prefix, str(python), "-m", self.launcher, "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=[*argv, "--HistoryManager.hist_file=:memory:"], language="python")
        self.env = env
        self._cwd = cwd
        with open(Path(cwd) / "kernel.log", "a") as log:
            self._log = os.dup(log.fileno())
        self.manager.start_kernel(env=env, cwd=cwd, stdout=self._log, stderr=self._log)
        self._connect()

    def _new_client(self):
        return self.manager.client()

    def _is_alive(self):
        return self.manager.is_alive()

    def _connect(self):
        self.client = self._new_client()
        self.client.context.setsockopt(zmq.RECONNECT_IVL, 10)  # By default a starting kernel is tried every 100 ms.
        self.client.start_channels(hb=False)
        self._wait_until_ready()

    def _wait_until_ready(self):
        """Output is lost until the client has subscribed, so ask until an answer's status arrives."""
        deadline = time.monotonic() + DEADLINE
        while True:
            request = self.client.kernel_info()
            while not self.client.shell_channel.socket.poll(100):
                assert self._is_alive(), "the kernel ended as it started: see kernel.log"
                assert time.monotonic() < deadline, "the kernel did not start in time"
            self._reply(request)
            with contextlib.suppress(queue.Empty):
                while self.client.get_iopub_msg(0.05)["parent_header"].get("msg_id") != request:
                    pass
                return

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def start(self, code):
        """Send a cell without waiting for it."""
        return self.client.execute(textwrap.dedent(code).strip("\n"), stop_on_error=False)

    def finish(self, request, until=None):
        """Collect a cell's output until it ends, or until it has printed `until`."""
        result = Result()
        while until is None or until not in result.stdout:
            message = self.client.get_iopub_msg(DEADLINE)
            kind, content = message["msg_type"], message["content"]
            result.messages.append(message)
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                setattr(result, content["name"], getattr(result, content["name"]) + content["text"])
            elif kind in ("display_data", "execute_result"):
                result.shown.append(content["data"])
            elif kind == "error":
                result.error = content["ename"]
                result.traceback = without_colours("\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                assert until is None, f"the cell ended without printing {until!r}: {result}"
                self._reply(request)
                break
        return result

    def _reply(self, request):
        while (reply := self.client.get_shell_msg(DEADLINE))["parent_header"].get("msg_id") != request:
            pass
        return reply["content"]

    def attempt(self, code):
        return self.finish(self.start(code))

    def value(self, expression):
        """Evaluate to a literal, leaving no trace in the history and running no cell hook."""
        request = self.client.execute("", silent=True, user_expressions={"value": f"repr(({expression}))"})
        answer = self._reply(request)["user_expressions"]["value"]
        assert answer["status"] == "ok", f"{answer['ename']}: {answer['evalue']}"
        return eval(eval(answer["data"]["text/plain"], {}), {})  # `ast` is not safe among threads in Python 3.11.7.

    def complete(self, code):
        reply = self._reply(self.client.complete(code))
        return sorted(code[: reply["cursor_start"]] + match for match in reply["matches"])

    def restart(self, crash=False):
        self.client.stop_channels()
        if crash:
            kill(self.pid)
        self.manager.restart_kernel(now=crash, env=self.env)
        self._connect()

    def _kill_group(self):
        """As the manager would, but it then looks only every 100 ms whether the kernel has gone."""
        self.manager.signal_kernel(signal.SIGKILL)
        self.manager.provisioner.process.wait()

    def stop(self, now=True):
        if self._log is not None:
            self.client.stop_channels()
            if now and self.manager.is_alive():
                self._kill_group()
            self.manager.shutdown_kernel(now=now)
            os.close(self._log)
            self._log = None
            self._sockets.cleanup()


PRELUDE = """
%load_ext gpuws
import gc, os, sys, time
import gpuws, internals, numpy as np
ws, xp = gpuws.workspace(), gpuws.xp
def address(a): return a.ctypes.data if isinstance(a, np.ndarray) else a.data.ptr
def row(name): return next(a for a in ws.snapshot().arrays if a.name == name)
def settled():  # A snapshot. On a card that other tests are using, dropped memory can be pending for a moment.
    deadline = time.monotonic() + 20
    while (now := ws.snapshot()).backend == "cuda" and now.pending_bytes and time.monotonic() < deadline:
        time.sleep(0.005)
    return now
"""


NATIVE_REFERENCE = """
import ctypes
class native_reference:  # Holds an object as C code would, where no search can see it.
    def __init__(self, value): self.address = id(value); ctypes.pythonapi.Py_IncRef(ctypes.c_void_p(self.address))
    def __del__(self, release=ctypes.pythonapi.Py_DecRef, pointer=ctypes.c_void_p): release(pointer(self.address))
"""


class Lab:
    """A private runtime directory, and everything started in it. `close` leaves no process behind."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.runtime_dir = self.directory / "run"
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("GPUWS_", "JPY_", "PYTEST"))}
        self.env |= {
            "GPUWS_BACKEND": BACKEND,
            "GPUWS_RUNTIME_DIR": str(self.runtime_dir),
            "GPUWS_PARK_DIR": str(self.directory / "parked"),
            "GPUWS_DUMP_DIR": str(self.directory / "dumps"),
            "IPYTHONDIR": str(self.directory / "ipython"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(HELPERS), os.environ.get("PYTHONPATH")])),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self._kernels = []
        self._processes = []
        self._runtime_dirs = {str(self.runtime_dir)}

    def _environment(self, overrides):
        env = self.env | {key: str(value) for key, value in overrides.items()}
        self._runtime_dirs.add(env["GPUWS_RUNTIME_DIR"] or str(self.runtime_dir))
        return env

    def kernel(self, load=True, prefix=(), python=sys.executable, **env):
        self._kernels.append(Kernel(self._environment(env), self.directory, prefix, python))
        if load:
            self._kernels[-1].run(PRELUDE)
        return self._kernels[-1]

    def spawn(self, *arguments, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, env=self._environment(env), cwd=self.directory, text=True, **pipes)
        self._processes.append(process)
        return process

    def python(self, *arguments, **env):
        process = self.spawn(*arguments, **env)
        stdout, stderr = process.communicate(timeout=DEADLINE)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def script(self, code, **env):
        """Run a script that must end cleanly, and return what it printed."""
        finished = self.python("-c", textwrap.dedent(code), **env)
        assert (finished.returncode, finished.stderr) == (0, ""), finished.stderr
        return finished.stdout.strip()

    def keeper(self):
        return keeper_pid(self.runtime_dir)

    def close(self):
        for kernel in self._kernels:
            kernel.stop()
        for process in self._processes:
            with process:
                process.kill()
        for directory in self._runtime_dirs:
            if pid := keeper_pid(directory):
                kill(pid)
