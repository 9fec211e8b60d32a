"""Has a resume cell save, and be cut short, at chosen steps.

Cells call the builtin `tick()`, which gpuws cannot see into.
"""

import builtins
import os
import signal

import internals


class _Ticks:
    def __init__(self):
        self.plan()

    def plan(self, saves=(), cut=None, how="interrupt"):
        """After the ticks in `saves`, the next boundary between two iterations is due for a save. True means all."""
        self.count, self._saves, self._cut, self._how = 0, saves, cut, how

    def __call__(self):
        self.count += 1
        if self.count == self._cut and self._how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.count == self._cut:
            raise KeyboardInterrupt
        if self._saves is True or self.count in self._saves:
            internals.make_save_due()


tick = builtins.tick = _Ticks()
plan = tick.plan
