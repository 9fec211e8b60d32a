"""The part that runs in the Jupyter server. It starts the spare, feeds it, and makes it the kernel at a restart."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.launcher import launch_kernel
from jupyter_client.provisioning.local_provisioner import LocalProvisioner
from traitlets.config import Config

from . import link
from .import_log import Step

_POLL_SECONDS = 0.05  # By default Jupyter looks only every 3 s whether a kernel has crashed.
_IDLE_SECONDS, _BUSY_SECONDS = 10.0, 0.5  # For a spare to take over, if it is idle and if it is importing.
_ORPHAN_SECONDS = 30.0  # For Jupyter to restart a kernel that has ended.
_MOST_LOSSES = 3


class _Process:
    """A kernel or a spare, whose messages go to `hear`."""

    def __init__(self, role: str, command: list[str], options: dict[str, Any], hear: Callable[..., None]) -> None:
        self.hear = hear
        self._link, theirs = link.pair()
        with theirs:
            env = options["env"] | {link.VARIABLE: f"{role} {theirs.fileno()}"}
            options = options | {"env": env, "pass_fds": [theirs.fileno()]}
            self.popen = launch_kernel(command, **options)
        self._link.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._link, self.listen)

    def send(self, *message: object) -> None:
        link.send(self._link, *message)

    def listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._link.fileno() >= 0:
                message = link.receive(self._link)
                if message == ["ended"]:
                    self.hang_up()
                self.hear(*message)

    def hang_up(self) -> None:
        if self._link.fileno() >= 0:
            self._loop.remove_reader(self._link)
            self._link.close()

    def kill(self) -> None:
        self.hang_up()
        if self.popen.returncode is None:  # Until it is waited for, its number is nobody else's.
            os.killpg(self.popen.pid, signal.SIGKILL)
        threading.Thread(target=self.popen.wait, daemon=True).start()


class SpareProvisioner(LocalProvisioner):
    process: Any
    pid: Any
    pgid: Any
    cwd: Any

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._launch: tuple[Any, ...] = ()  # The command, its options and the ports. A spare has the kernel's.
        self._kernel: _Process | None = None
        self._is_running = self._was_spare = False
        self._left_out: list[str] = []  # Modules that no spare can import.
        self._last_refused: set[str] = set()
        self._unsteady: set[str] = set()  # Variables that differ in every run. No import under them can be foreseen.
        self._forget_reports()
        self._spare: _Process | None = None
        self._steps_given = 0
        self._task: str | None = None  # The module that the spare is importing, "" as it starts, None if it is idle.
        self._has_answered = asyncio.Event()

    def _forget_reports(self) -> None:
        self._steps: list[Step] = []
        self._obstacle: str | None = "the kernel is starting"
        self._refused: set[str] = set()
        self._losses = 0
        self._told: tuple[str, int | None] | None = None

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        if sys.platform != "linux" or "ipykernel_launcher" not in cmd:
            return await super().launch_kernel(cmd, **kwargs)
        command = ["gpuws_kernel" if word == "ipykernel_launcher" else word for word in cmd]
        options = {name: value for name, value in kwargs.items() if name not in ("extra_arguments", "kernel_id")}
        launch = command, options, dict(self.connection_info)
        if launch != self._launch or self._refused:
            self._end_spare()
        if self._was_spare:
            self._unsteady |= self._refused & self._last_refused
            self._last_refused = self._refused
        self._forget_reports()
        self._launch = launch
        spare = await self._hand_over()
        self._kernel = spare or _Process("kernel", command, options, self._hear_kernel)
        self._is_running, self._was_spare = True, spare is not None
        self.process, self.cwd = self._kernel.popen, options.get("cwd") or os.getcwd()
        self.pid = self.pgid = self.process.pid
        if self.parent is not None and "time_to_dead" not in self.parent.config.get("KernelRestarter", {}):
            self.parent.update_config(Config(KernelRestarter={"time_to_dead": _POLL_SECONDS}))
        self._tend()
        return self.connection_info

    async def _hand_over(self) -> _Process | None:
        if self._spare is not None:
            self._has_answered = asyncio.Event()
            self._spare.send("take over")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(
                    self._has_answered.wait(), _IDLE_SECONDS if self._task is None else _BUSY_SECONDS
                )
        if self._spare is not None and self._spare.hear != self._hear_kernel:
            self._end_spare()
        spare, self._spare = self._spare, None
        return spare

    async def shutdown_requested(self, restart: bool = False) -> None:
        self._is_running = False  # As the kernel ends it frees entries, and that must not cost it its spare.

    async def cleanup(self, restart: bool = False) -> None:
        self._is_running = False
        if self._kernel is not None:
            self._kernel.listen()
            self._kernel.hang_up()
        if not restart:
            self._end_spare()
        await super().cleanup(restart)

    def _hear_kernel(self, kind: str, *arguments: Any) -> None:
        if kind == "imported":
            self._steps.append(Step(*arguments))
        elif kind == "obstacle":
            (self._obstacle,) = arguments
        elif kind == "refused":
            self._refused.update(*arguments)
        elif kind == "ended":
            self._is_running = False
            asyncio.get_running_loop().call_later(_ORPHAN_SECONDS, self._end_orphan, self._spare)
        self._tend()

    def _hear_spare(self, kind: str, reason: str = "it died") -> None:
        assert self._spare is not None
        if kind == "ready":
            self._task = None
        elif kind == "running":
            self._spare.hear = self._hear_kernel
            self._has_answered.set()
        else:
            self.log.info("The spare of kernel %s has ended, as %s", self.kernel_id, reason)
            if kind == "gave up" and self._task and self._is_running:
                self._left_out.append(self._task)
            elif self._is_running:
                self._losses += 1
            self._end_spare()
            self._has_answered.set()
        self._tend()

    def _tend(self) -> None:
        """Start, feed or end the spare, and tell the kernel how it stands."""
        if not self._is_running or self._kernel is None:
            return
        if self._refused:
            state = "none, as the next restart must be a plain one"
        elif self._losses >= _MOST_LOSSES:
            state = f"none, as {_MOST_LOSSES} have died"
        else:
            state = f"none, as {self._obstacle}" if self._obstacle else ""
        if state:
            self._end_spare()
        else:
            self._feed_spare()
            state = "ready" if self._task is None else f"importing {self._task}" if self._task else "starting"
            state += f", without {', '.join(self._left_out)}" if self._left_out else ""
            state += f", without what follows a change of {', '.join(sorted(self._unsteady))}" if self._unsteady else ""
        if (news := (state, self._spare.popen.pid if self._spare else None)) != self._told:
            self._told = news
            self._kernel.send("spare", *news)

    def _feed_spare(self) -> None:
        if self._spare is None:
            self._spare = _Process("spare", self._launch[0], self._launch[1], self._hear_spare)
            self._steps_given, self._task = 0, ""
        while self._task is None and self._steps_given < len(self._steps):
            step = self._steps[self._steps_given]
            self._steps_given += 1
            is_left_out = any(f"{step.module}.".startswith(f"{module}.") for module in self._left_out)
            if not is_left_out and self._unsteady.isdisjoint(step.notebook_variables):
                self._task = step.module
                self._spare.send("import", step, self._left_out)

    def _end_spare(self) -> None:
        if self._spare is not None:
            self._spare.kill()
            self._spare = None

    def _end_orphan(self, spare: _Process | None) -> None:
        if spare is self._spare:
            self._end_spare()
