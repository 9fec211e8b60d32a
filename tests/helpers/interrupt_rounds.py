"""Presses Ctrl-C at each place in some `%gpu` lines where Python could hear it, and prints how many there were.

Python runs a signal handler on entering a function and on returning from C, and a profile hook sees both.
The first argument is how many callers tell one place from another.
With `twice` after it, each Ctrl-C is the second of two, and lands in the clean-up after the first.
"""

import contextlib
import gc
import io
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import internals
import numpy as np
from IPython import InteractiveShell

import gpuws
from gpuws._memory.backend import Block, wait_until

SIZE, RING_SIZE = 2 << 20, 17 << 20
ONES = f"xp.ones({SIZE}, 'u1')"
# What comes before each attempt, and the attempt.
ROUNDS = (
    ([f"--fresh a = {ONES}"], f"a = {ONES} * {ONES} + 1"),
    ([f"--fresh a = {ONES}"], f"a = {ONES}"),
    ([], "a = [2] * 9"),
    ([], "load a small.npy"),
    ([], "load a large.npy"),
    ([f"a = {ONES}", "unpark a"], "park a"),
    ([f"a = {ONES}", "park a"], "unpark a"),
    ([f"a = {ONES}"], "keep a"),
    ([f"--keep a = {ONES}"], "free a"),
)
# The first Ctrl-C comes while large temporaries exist, or when the result has its memory but no entry.
SECOND_ROUNDS = (
    ([f"a = {ONES}"], f"a = ({ONES} * {ONES}, {ONES}, interrupt_first())[0]"),
    ([f"a = {ONES}"], f"a = interrupt_checksum({ONES} * {ONES} + 1)"),
    ([], f"a = interrupt_checksum({{'large': {ONES}, 'small': [1]}})"),
)
IS_TWICE = "twice" in sys.argv
CALLERS = int(sys.argv[1])  # Two calls that differ only further up count as one place.

shell, ws = InteractiveShell.instance(), gpuws.workspace()
shell.extension_manager.load_extension("gpuws")
shell.user_ns["xp"] = gpuws.xp
visited, lost = {}, []
Block.__del__ = lambda block: block.address and lost.append(block.size)


def gpu(line):
    with contextlib.redirect_stdout(io.StringIO()):
        shell.run_line_magic("gpu", line)


def interrupt_at_a_new_place(frame, event, function):
    if event not in ("call", "c_return") or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    if event == "c_return" and function.__name__ == "__enter__":  # Python hears none there, but for a bug in 3.14.
        return
    place, is_near = [event], False
    while frame and len(place) <= CALLERS:
        place.append((frame.f_code, frame.f_lasti))
        is_near |= frame.f_globals.get("__name__", "").startswith("gpuws.")
        frame = frame.f_back
    if is_near and tuple(place) not in visited:
        visited[tuple(place)] = None
        raise KeyboardInterrupt


def interrupt_first(*_):
    vars(internals.backend()).pop("checksum", None)
    sys.setprofile(interrupt_at_a_new_place)
    raise KeyboardInterrupt


def interrupt_checksum(result):
    internals.backend().checksum = interrupt_first
    return result


def attempt(line):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(None if IS_TWICE else interrupt_at_a_new_place)
        try:
            shell.run_line_magic("gpu", line)
        finally:
            sys.setprofile(None)


def is_free(lock):
    return lock.acquire(timeout=20) and not lock.release()


def check(locks):
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert ("a" in ws) == ("a" in shell.user_ns)
    if "a" in ws:
        assert ws["a"] is shell.user_ns["a"] and set(gpuws.to_host(ws["a"])[::4096]) in ({1}, {2})
    with ThreadPoolExecutor(1) as other_thread:
        for name, lock in locks.items():
            assert other_thread.submit(is_free, lock).result(), f"{name} is held after {next(reversed(visited))}"


def is_all_given_back():
    state = ws.snapshot()
    return not (state.arrays or state.device_bytes or state.parked_bytes or state.pinned_bytes)


def main():
    np.save("small.npy", np.full(SIZE, 2, "u1"))
    np.save("large.npy", np.full(RING_SIZE, 2, "u1"))
    sys.unraisablehook = lambda details: None  # Python reports an interrupt that lands in a finalizer.
    shell.user_ns.update(interrupt_first=interrupt_first, interrupt_checksum=interrupt_checksum)
    for preparation, line in SECOND_ROUNDS if IS_TWICE else ROUNDS:
        # What happens once, such as an import, is not gpuws's to guard.
        for step in (*preparation, f"a = {ONES}" if IS_TWICE else line):
            gpu(step)
        locks, count = internals.own_locks(), -1
        while count < len(visited):
            count = len(visited)
            for step in preparation or ["free --all"]:
                gpu(step)
            attempt(line)
            check(locks)
        gpu("free --all")
    other = threading.Thread(target=ws.declare, args=("a", lambda: np.array([1])), daemon=True)
    other.start()
    other.join(20)
    assert not other.is_alive(), "the name's turn never ended"
    ws.trim()
    assert wait_until(is_all_given_back, 20), ws.snapshot()
    assert not lost and not [block for block in gc.get_objects() if type(block) is Block and block.address], lost
    print(count)


if __name__ == "__main__":
    main()
