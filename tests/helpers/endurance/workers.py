"""A process that reports what it does, until it is killed."""

import contextlib
import json
import logging
import os
import select
import signal
import traceback

import internals
import numpy as np

_DEADLINE = 120


class Gate:
    """Workers stand still while it is shut, as busy ones would slow the making of a new one's CUDA context.

    It is a pipe that has a byte in it while it is open, so a killed worker leaves no lock held.
    """

    def __init__(self):
        self._readable, self._writable = os.pipe()

    @contextlib.contextmanager
    def opened(self):
        os.write(self._writable, b".")
        yield
        os.read(self._readable, 1)

    def leave_to_parent(self):
        os.close(self._writable)

    def wait(self):
        select.select([self._readable], [], [])


class Worker:
    """Runs `work(report)` in a forked child, once that has its context and the gate is open."""

    def __init__(self, work, workspace, gate):
        self._pipe, writable = os.pipe()
        self._received = b""
        self._pid = os.fork()
        if not self._pid:
            os.environ["GPUWS_WORKSPACE"] = workspace
            os.close(self._pipe)
            _run(work, writable, gate)
        os.close(writable)

    def _receive(self, seconds):
        if not select.select([self._pipe], [], [], seconds)[0]:
            return False
        data = os.read(self._pipe, 1 << 16)
        assert data, "the worker ended by itself"
        self._received += data
        return True

    def await_reports(self, count):
        """Wait until so many have arrived that have not been taken."""
        while self._received.count(b"\n") < count:
            assert self._receive(_DEADLINE), "the worker is stuck"

    def take_reports(self):
        while self._pipe is not None and self._receive(0):
            pass
        *lines, self._received = self._received.split(b"\n")
        return list(filter(None, map(json.loads, lines)))

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        with open(self._pipe, "rb") as rest:
            self._received += rest.read()
        self._pipe = None
        assert os.waitpid(self._pid, 0)[1] == signal.SIGKILL, "the worker ended by itself"


def _run(work, pipe, gate):
    def report(message):
        os.write(pipe, json.dumps(message).encode() + b"\n")
        gate.wait()

    try:
        gate.leave_to_parent()
        logging.getLogger("gpuws").addFilter(_is_unexpected)
        with internals.backend().using(0):  # Otherwise every kill would land in the making of a context.
            pass
        report(None)
        work(report)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _is_unexpected(record):
    """Whatever else gpuws says goes to stderr, and fails the test."""
    return not any(words in record.getMessage() for words in ("possibly torn", "out of date"))


def number_in(value):
    """The one number that fills an array, or all the parts of a dict or an object."""
    if isinstance(value, int):
        return value
    if hasattr(value, "dtype"):
        on_host = value if isinstance(value, np.ndarray) else value.get()
        numbers = {int(on_host.min()), int(on_host.max())}
    else:
        numbers = set(map(number_in, (value if isinstance(value, dict) else vars(value)).values()))
    assert len(numbers) == 1, numbers
    return numbers.pop()
