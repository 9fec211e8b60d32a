"""IPython shells that are cheap to kill: each is forked from a process that has done the slow imports.

That process never starts CUDA, so each child makes a context of its own, as a new kernel would.
"""

import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener

from harness import BACKEND, DEADLINE, PRELUDE, CellRunner, kill
from shell import Shell

TORCH = ("torch", "torch._dynamo", "torch.utils.data")  # Making an optimizer imports the second.


class ForkedShells:
    """The parent process. `lab` ends it, and the shells end with their connections."""

    def __init__(self, lab, imports=TORCH):
        self._sockets = tempfile.TemporaryDirectory(prefix="gpuws-")  # Short enough for a socket's path.
        self._address = f"{self._sockets.name}/shells"
        # By default PyTorch starts the driver to answer whether there is a GPU, and no child could then use it.
        process = lab.spawn("-m", "forked", self._address, *imports, PYTORCH_NVML_BASED_CUDA_CHECK=1)
        assert process.stdout.readline() == "ready\n", process.stderr.read()

    def start(self, lab, workspace="forked", **env):
        """A shell that has run `PRELUDE`, with `lab`'s keeper and directory. Its cells also have `tell` and `die`."""
        env = lab.env | {"GPUWS_WORKSPACE": workspace} | {name: str(value) for name, value in env.items()}
        return ForkedShell(self._address, env, str(lab.directory))


class ForkedShell(CellRunner):
    def __init__(self, address, env, directory):
        self._connect = functools.partial(Client, address)
        self._place = env, directory
        self._begin()

    def _begin(self):
        self._connection = self._connect()
        self._connection.send(self._place)
        self.pid = self.hear()
        self.greeting = self.run(PRELUDE)

    def hear(self):
        """The next thing that the running cell passes to `tell`, or at its end its result."""
        assert self._connection.poll(DEADLINE), "the shell is stuck"
        return self._connection.recv()

    def start(self, code, cell_id=None):
        """Send a cell without waiting for it."""
        self._connection.send(("attempt", code, cell_id))

    def attempt(self, code, cell_id=None):
        self.start(code, cell_id)
        return self.hear()

    def value(self, expression):
        self._connection.send(("value", expression))
        is_value, answer = self.hear()
        assert is_value, answer
        return answer

    def crash_in(self, code, cell_id=None):
        """Run a cell that calls `die()`, and start again."""
        with contextlib.suppress(EOFError):
            raise AssertionError(f"the cell ended: {self.attempt(code, cell_id)}")
        self.restart(crash=True)

    def restart(self, crash=False):
        if not crash:
            self.value("internals.leave()")
        self.stop()
        self._begin()

    def kill(self):
        """Returns what it had told and nobody had heard."""
        unheard = []
        if not self._connection.closed:
            kill(self.pid)
            with self._connection, contextlib.suppress(EOFError, OSError):
                while self._connection.poll():
                    unheard.append(self._connection.recv())
        return unheard

    close = stop = kill


def _serve(connection, shell):
    env, directory = connection.recv()
    os.environ.clear()
    os.environ.update(env)
    with open(f"{directory}/kernel.log", "a") as log:  # Nobody reads the parent's pipes.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    connection.send(os.getpid())
    with shell.working_in(directory):
        vars(sys.modules["__main__"]).update(tell=connection.send, die=lambda: os.kill(os.getpid(), signal.SIGKILL))
        while True:
            try:
                verb, *arguments = connection.recv()
            except EOFError:
                os._exit(0)
            if verb == "attempt":
                connection.send(shell.attempt(*arguments))
                continue
            try:
                connection.send((True, shell.value(*arguments)))
            except Exception:
                connection.send((False, traceback.format_exc()))


def main(address, *imports):
    cuda = ["gpuws._memory.cuda"] if BACKEND == "cuda" else []
    for name in (*imports, *cuda, "gpuws._notebook.extension"):
        importlib.import_module(name)
    shell = Shell()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children are reaped as they die.
    with Listener(address, backlog=64) as listener:
        print("ready", flush=True)
        while True:
            with listener.accept() as connection:
                if not os.fork():
                    try:
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        _serve(connection, shell)
                    except BaseException:
                        traceback.print_exc()
                    os._exit(1)


if __name__ == "__main__":
    from forked import main  # In a child, `__main__` is the namespace of the shell.

    main(*sys.argv[1:])
