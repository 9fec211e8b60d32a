"""The worker plugin: it opens the worker's workspace and tells the scheduler which chunks are there."""

import asyncio
from collections.abc import Mapping
from typing import Any

from distributed import WorkerPlugin

from .._errors import Error
from .._workspace.workspace import the_runtime
from . import cupy_frames, names, versions, worker_workspace
from .worker_chunks import worker_chunks


def new_plugin() -> Any:
    """Its class is local, and so is sent whole. Otherwise a worker without gpuws could no longer join the cluster."""
    module, probe, plugin_name = __name__, versions.probe(), names.PLUGIN
    expected = versions.own_version()

    async def setup(plugin: Any, worker: Any) -> None:
        try:
            theirs = await asyncio.to_thread(probe)
            releases = {theirs.get("release"), expected["release"]} - {None}
            if theirs.get("protocol") != expected["protocol"] or len(releases) > 1:
                raise ImportError("it lacks gpuws, or has another version")
            await __import__(module, fromlist=["enrol"]).enrol(worker)
        except Exception as error:
            await worker.scheduler.gpuws(action="decline", address=worker.address, reason=str(error))

    def teardown(plugin: Any, worker: Any) -> None:
        if plugin_name in worker.handlers:
            __import__(module, fromlist=["leave"]).leave(worker)

    members = {"name": plugin_name, "idempotent": True, "setup": setup, "teardown": teardown, "__module__": "__main__"}
    return type("GPUWorkspacePlugin", (WorkerPlugin,), members)()


async def enrol(worker: Any) -> None:
    if not worker_workspace.has_own_process(worker):
        raise Error("it is a thread of the notebook, and needs a process of its own, as Client(processes=True) gives")
    held = worker_chunks()

    def open_workspace() -> tuple[str, list[tuple[str, int, tuple[int, ...]]]]:
        worker_workspace.join(worker)
        cupy_frames.register(the_runtime().backend())
        return the_runtime().backend().name, [(id_, n, tuple(facts)) for id_, n, facts in held.claim_waiting()]

    async def follow(marks: Mapping[str, bool | None]) -> None:
        await asyncio.to_thread(held.follow, marks)

    backend, chunks = await asyncio.to_thread(open_workspace)
    worker.handlers[names.PLUGIN] = follow
    answer = await worker.scheduler.gpuws(action="enrol", address=worker.address, backend=backend, chunks=chunks)
    for array_id, numbers in answer["surplus"].items():
        await asyncio.to_thread(held.drop, array_id, numbers)
    await follow(answer["marks"])


def leave(worker: Any) -> None:
    """A nanny may kill a closing worker before its exit handlers run, and that would count as a crash."""
    if worker.status.name == "closing":
        the_runtime().store.keeper.say_goodbye()
