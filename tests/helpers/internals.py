"""The only place where tests and benchmarks reach into the workspace's private state.

Kernels and scripts import this too. Each function acts on the workspace of the process that calls it.
"""

import contextlib
import gc
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gpuws


def _runtime():
    return gpuws.workspace()._runtime


def forget_timeline():
    gpuws._process.lasting_state().pop("timeline", None)


def backend():
    return _runtime().backend()


def has_started():
    """Whether the backend has been opened."""
    return _runtime().backend.started is not None


def frontend_is_busy():
    return _runtime().plugins.frontend.is_busy


def transaction():
    """A context manager that holds the workspace's lock."""
    return _runtime().store.transaction()


def lock_is_free():
    """Whether another thread could take the workspace's lock, given time for the housekeeping thread to finish."""
    lock = _runtime().store.lock.bare
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(lambda: lock.acquire(timeout=5) and not lock.release()).result()


def entry(name):
    return _runtime().store.entry(name)


def wait_patiently_for_keeper():
    """On a machine that is short of cores, a keeper that is only slow would be reported as hung."""
    gpuws._entries.keeper_link.PATIENCE_SECONDS = 60


def record_patiently(is_patient=True):
    """On a card that other tests are using, an idle device is slow to say so, and recordings would be put off."""
    from gpuws._memory.backend import IDLE_GRACE_SECONDS

    _runtime().recorder.grace = 20.0 if is_patient else IDLE_GRACE_SECONDS


def automatic_checkpoints():
    """For each one of a training cell, the names of its entries."""
    every = _runtime().checkpoints.all()
    return [[saved.name for saved in each.entries] for each in every if each.label.startswith("~auto")]


def stop_automatic_checkpoints():
    """For the rest of the running cell."""
    automatic = _runtime().training._cell.automatic
    automatic._has_given_up = True


def announce_automatic_checkpoints(tell):
    """Have `tell` called with "copying" as each begins, and with "copied" once the keeper has it."""
    from gpuws._saved.saver import Saver

    original = vars(announce_automatic_checkpoints).setdefault("original", Saver.save)

    def save(saver, label, *arguments, **options):
        if not label.startswith("~"):
            return original(saver, label, *arguments, **options)
        tell("copying")
        if checkpoint := original(saver, label, *arguments, **options):
            tell("copied")
        return checkpoint

    Saver.save = save


def after_next_copy(action):
    """It is called when a checkpoint's bytes are written, before the keeper hears of them."""
    from gpuws._saved.saver import copy_spans

    mock.patch("gpuws._saved.saver.copy_spans", lambda *arguments: (copy_spans(*arguments), action())).start()


def make_room_at_once():
    """Otherwise a large save that is due is put off while its room is made in the background."""
    mock.patch("gpuws._saved.saver._MOST_BYTES_MADE_AT_ONCE", 1 << 62).start()


def count_as_large(nbytes):
    """From this size on, an entry that the cell only reads is left out of its automatic checkpoints."""
    mock.patch("gpuws._runs.automatic._LARGE_BYTES", nbytes).start()


def pretend_available_ram(nbytes):
    mock.patch("gpuws._memory.system.available_ram", return_value=nbytes).start()


def retired_names():
    """Those of the entries that have left the workspace, but are not yet forgotten."""
    return [each.name for each in _runtime().store.entries() if not each.is_current]


def copied_buffers(name):
    """The paths of an object's buffers that lie outside the workspace, which has only copies of them."""
    return [member.key for member in entry(name).members if member.buffer.is_copy]


def recorded_bytes(name):
    """An object's buffers as a restart would find them, by path."""
    found = entry(name)
    return dict(zip((member.key for member in found.members), _runtime().store.arrays_of(found), strict=True))


def interrupt_move(after):
    """Send this process a Ctrl-C once so many more buffers have moved into the workspace."""
    from gpuws._values.buffers import Buffer

    move_to, counter = Buffer.move_to, itertools.count(1)

    def counting(buffer, memory):
        move_to(buffer, memory)
        if next(counter) == after:
            Buffer.move_to = move_to
            signal.raise_signal(signal.SIGINT)

    Buffer.move_to = counting


def routine_chores():
    """The list of what the housekeeping thread does in each round."""
    return _runtime().housekeeper.routine


def await_housekeeping():
    """Return once the housekeeping thread has done a whole round that began after this call."""
    for _ in range(2):
        begun = threading.Event()
        routine_chores().append(begun.set)
        _runtime().housekeeper.wake()
        assert begun.wait(20), "the housekeeping thread is stuck"
        routine_chores().remove(begun.set)


def own_locks():
    """Every lock that one of gpuws's objects has in an attribute, by a label."""
    parts = [part for part in gc.get_objects() if str(type(part).__module__).startswith("gpuws.")]
    parts = [part for part in parts if type(part).__name__ != "Flag"]  # A flag's lock is held until it is set.
    kinds = type(threading.Lock()), type(threading.RLock())
    attributes = ((part, *item) for part in parts for item in getattr(part, "__dict__", {}).items())
    return {f"{type(part).__name__}.{name}": value for part, name, value in attributes if isinstance(value, kinds)}


def watch_cupy():
    _runtime().watch_cupy()


def settle():
    """Do what the end of a cell does."""
    _runtime().settle()


def finish_chores():
    _runtime().housekeeper.finish_queued()


def finish_idle_work():
    """Wait for the driver calls that are put off until the device is idle."""
    _runtime().idle.finish(10)


def stop_kernels():
    _runtime().plugins.native.stop()


def forget_libraries():
    _runtime().plugins.native.libraries.clear()


def ring_turn(is_upload):
    """The lock that a transfer holds while it uses the staging ring."""
    return _runtime().transfers.copier.mover.rings[is_upload]._turn


def ring_is_stopping(is_upload):
    return _runtime().transfers.copier.mover.rings[is_upload]._threads.is_stopping


def locked_bytes():
    return _runtime().transfers.pinned.locks.nbytes


def surveyed_keeper_pid():
    from gpuws._keeper import client

    return client.survey(gpuws.workspace().runtime_dir)[0]


def settings_class():
    from gpuws._entries.settings import WorkspaceSettings

    return WorkspaceSettings


def leave():
    """Do what a kernel does when it is told to restart."""
    _runtime().leave()


def replace_inotify(replacement):
    """Returns the instance that was in use. None stands for a system that has no inotify."""
    from gpuws._declarations.file_reads import sees_native_reads
    from gpuws._process import lasting_state

    sees_native_reads()  # It opens the instance.
    earlier, lasting_state()["inotify"] = lasting_state()["inotify"], replacement
    return earlier


def inotify_left_unread():
    """A context manager within which events pile up, as they do while native code keeps the GIL."""
    from gpuws._process import lasting_state

    return lasting_state()["inotify"].lock


def recorded_files(name):
    return sorted(_runtime().store.entry(name).origin.signature.files)


@contextlib.contextmanager
def counting_searches():
    """Gives a list that gains the budget of each search for holders, or None if it has none."""
    why = type(_runtime().why)
    budgets, search = [], why.search

    def counted(self, members, budget, *arguments, **keywords):
        budgets.append(budget)
        return search(self, members, budget, *arguments, **keywords)

    with mock.patch.object(why, "search", counted):
        yield budgets


def interrupt_next_piece():
    """Have Ctrl-C arrive when a dump next writes or reads some data."""
    from gpuws._saved import manifest

    def interrupting(*arguments):
        if unfired and unfired.pop():
            manifest.digest_of_chunks = digest
            signal.raise_signal(signal.SIGINT)
        return digest(*arguments)

    unfired, digest = [True], manifest.digest_of_chunks
    manifest.digest_of_chunks = interrupting


def limit_night_dumps(seconds):
    from gpuws._entries import dump_plan

    dump_plan._TIME_LIMIT_SECONDS = seconds


def write_empty_dump(directory, share_left_free):
    from gpuws._saved.dump_writer import DumpWriter

    DumpWriter(str(directory), "host", print).write([], (), share_left_free=share_left_free)


def digest(value):
    return _runtime().runs._variables.digest(value)


def make_save_due():
    """Have the running resume cell save at its next chance, and note its headers however often they come round."""
    if running := _runtime().runs.runner.running:
        execution = running[1]
        execution._saves._pace.due = 0.0
        execution.dues[:] = execution._next_noting[:] = [0.0] * len(execution.dues)
