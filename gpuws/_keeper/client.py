"""Talking to the keeper without ever being at its mercy.

Each exchange is a generator that yields when it has to wait. `Client.drive` runs one until a
deadline, so an exchange with a stopped keeper is put aside and taken up again where it stood.
"""

import contextlib
import select
import socket
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from . import protocol, rendezvous
from .protocol import Message, MessageSocket, ProtocolError
from .rendezvous import Unavailable

T = TypeVar("T")
Exchange: TypeAlias = Generator[None, None, T]

PATIENCE_SECONDS = 1.5
_RECOVERY_SECONDS = 1.0
_MOST_LAUNCHES = 20
_RELAUNCH_SECONDS = 0.05


class Disconnected(Exception):
    """The keeper exited or was killed."""


class Reply(NamedTuple):
    done: Message
    items: list[Message]
    descriptor: int | None


@dataclass
class HeldWorkspace:
    name: str
    pid: int | None = None
    blocks: dict[str, Message] = field(default_factory=dict)
    arrays: list[Message] = field(default_factory=list)
    label: Message | None = None
    loans: list[Message] = field(default_factory=list)
    unwritten: str | None = None  # Why its work is still in memory, although its wait has run out.

    def add(self, item: Message) -> None:
        if "block" in item:
            self.blocks[item["block"]["id"]] = item["block"]
        elif "loan" in item:
            self.loans.append(item["loan"])
        elif "array" in item:
            self.arrays.append(item["array"])
            self.label = self.label or item["array"].get("label")  # A b68c6e8 keeper has no other place.

    def attachment_ids(self) -> list[str]:
        return [block_id for block_id, facts in self.blocks.items() if facts.get("attachment")]

    def memory_blocks(self) -> dict[str, Message]:
        return {block_id: facts for block_id, facts in self.blocks.items() if not facts.get("attachment")}


class Client:
    def __init__(self) -> None:
        self.channel: MessageSocket | None = None
        self.keeper_pid: int | None = None
        self.features: list[str] = []
        self.events: list[Message] = []

    def drive(self, exchange: Exchange[T], seconds: float) -> T:
        """Return the exchange's result, or raise `TimeoutError` and leave it ready to be driven again.

        `seconds` limits the keeper's silence. A large workspace may take longer than that with a keeper that is well.
        """
        silence = 0.0
        while True:
            try:
                next(exchange)
            except StopIteration as finished:
                result: T = finished.value
                return result
            if silence >= seconds:
                raise TimeoutError
            started = time.monotonic()
            silence = 0.0 if self._wait_for_keeper(seconds - silence) else silence + time.monotonic() - started

    def _wait_for_keeper(self, seconds: float) -> bool:
        """Whether it has sent or taken something."""
        if self.channel is None:
            time.sleep(0.002)
            return False
        poll = select.poll()
        poll.register(self.channel.socket, select.POLLIN | select.POLLOUT * self.channel.has_unsent)
        return bool(poll.poll(seconds * 1000))

    def connect(self, runtime_dir: str, start: bool) -> Exchange[bool]:
        """Greet the keeper. False if there is none and `start` is off."""
        for attempt in range(_MOST_LAUNCHES):
            connection = rendezvous.connect(runtime_dir) or (yield from self._find_lost_keeper(runtime_dir))
            if connection is not None:
                self.channel = MessageSocket(connection)
                try:
                    reply = yield from self.request({"op": "hello", "versions": [protocol.VERSION]})
                except Disconnected:
                    # The keeper was exiting just as this process connected.
                    self.close()
                    continue
                if reply.done.get("version") != protocol.VERSION:
                    raise Unavailable(f"the running keeper speaks protocol {reply.done.get('version')}")
                self.keeper_pid, self.features = reply.done.get("pid"), reply.done.get("features", [])
                return True
            if not start:
                return False
            yield from self._launch(runtime_dir, pause=_RELAUNCH_SECONDS if attempt else 0)
        raise Unavailable(f"no keeper came up in {rendezvous.keeper_directory(runtime_dir)}")

    def _find_lost_keeper(self, runtime_dir: str) -> Exchange[socket.socket | None]:
        if (recovery := rendezvous.ask_for_recovery(runtime_dir)) is None:
            return None
        with recovery:
            # Containers that share a network share the recovery socket too, so the keeper that heard may be another's.
            deadline, hung_up = time.monotonic() + _RECOVERY_SECONDS, select.poll()
            hung_up.register(recovery, select.POLLIN)
            while not hung_up.poll(0) and time.monotonic() < deadline:
                yield
        return rendezvous.connect(runtime_dir)

    def _launch(self, runtime_dir: str, pause: float) -> Exchange[None]:
        not_before = time.monotonic() + pause
        while time.monotonic() < not_before:
            yield
        with rendezvous.launch(runtime_dir) as launcher:
            while launcher.poll() is None:
                yield
            if launcher.returncode:
                assert launcher.stderr is not None
                last_words = launcher.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                directory = rendezvous.keeper_directory(runtime_dir)
                raise Unavailable(f"the keeper could not start in {directory}: {last_words}")

    def send(self, message: Message, descriptor: int | None = None) -> Exchange[None]:
        """Send a message that has no answer, and close `descriptor`."""
        assert self.channel is not None
        self.channel.queue(message, descriptor)
        self.channel.flush()
        while self.channel.has_unsent:
            # The keeper stops reading from a client that has not taken its events, so take them.
            self.listen()
            yield
            self.channel.flush()

    def request(self, message: Message) -> Exchange[Reply]:
        assert self.channel is not None
        self.channel.queue(message)
        items: list[Message] = []
        while True:
            self.channel.flush()
            for answer, descriptor in self.channel.receive():
                if "done" in answer:
                    return Reply(answer["done"], items, descriptor)
                protocol.close_descriptor(descriptor)
                if "item" in answer:
                    items.append(answer["item"])
                elif "event" in answer:
                    self.events.append(answer["event"])
            if self.channel.ended:
                raise Disconnected
            yield

    def listen(self) -> None:
        """Between requests: collect events, and raise `Disconnected` if the keeper has gone."""
        assert self.channel is not None
        for message, descriptor in self.channel.receive():
            protocol.close_descriptor(descriptor)
            if "event" in message:
                self.events.append(message["event"])
        if self.channel.ended:
            raise Disconnected

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close()
        self.channel = self.keeper_pid = None


def ask_once(runtime_dir: str, request: Message, feature: str | None = None) -> tuple[int | None, Reply]:
    """Return the keeper's process id and its answer; no id if no keeper runs. The request may need a `feature`."""
    client = Client()

    def exchange() -> Exchange[tuple[int | None, Reply]]:
        if not (yield from client.connect(runtime_dir, start=False)):
            return None, Reply({}, [], None)
        if feature is not None and feature not in client.features:
            raise Unavailable(
                "the running keeper is from an earlier gpuws, which cannot lend its memory to another process. Nothing "
                "is lost: work in the notebook itself. A new keeper starts once the old one holds nothing."
            )
        return client.keeper_pid, (yield from client.request(request))

    try:
        return client.drive(exchange(), PATIENCE_SECONDS)
    except Disconnected:
        return None, Reply({}, [], None)
    except TimeoutError:
        assert client.channel is not None
        pid, _ = protocol.peer_credentials(client.channel.socket)
        raise Unavailable(f"the keeper does not answer; `kill -CONT {pid}` resumes a stopped one") from None
    except ProtocolError as error:
        raise Unavailable(f"the keeper's answer was not understood: {error}") from None
    finally:
        client.close()


def has_feature(runtime_dir: str, feature: str) -> bool:
    """Whether the running keeper is from a release that has this."""
    client = Client()
    with contextlib.closing(client):
        client.drive(client.connect(runtime_dir, start=False), PATIENCE_SECONDS)
        return feature in client.features


def survey(runtime_dir: str) -> tuple[int | None, list[HeldWorkspace]]:
    """The keeper's process id, and everything that it holds."""
    if sys.platform != "linux":
        return None, []
    pid, reply = ask_once(runtime_dir, {"op": "list"})
    return pid, listed_workspaces(reply)


def listed_workspaces(reply: Reply) -> list[HeldWorkspace]:
    workspaces: list[HeldWorkspace] = []
    for item in reply.items:
        if facts := item.get("workspace"):
            label, unwritten = facts.get("label"), facts.get("unwritten")
            workspaces.append(HeldWorkspace(facts["name"], facts["pid"], label=label, unwritten=unwritten))
        else:
            workspaces[-1].add(item)
    return workspaces


def borrow(runtime_dir: str, workspace: str, block_id: str) -> int | None:
    """A descriptor of one of a workspace's blocks, which the caller closes. None if the keeper no longer has it."""
    return ask_once(runtime_dir, {"op": "lend", "workspace": workspace, "id": block_id}, "lend")[1].descriptor
