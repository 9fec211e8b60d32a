"""The keeper process. It runs as `_keeper.server`, outside its package, so that it imports no NumPy."""

import contextlib
import functools
import os
import resource
import selectors
import socket
import sys
import time

from . import listeners, protocol, rendezvous
from .holdings import HeldBlock, HeldLoan, Holding, Holdings
from .listeners import Listener
from .protocol import Message, MessageSocket, ProtocolError

_EMPTY_SECONDS = 2.0  # Long enough for the first array to arrive, and to span a `del` and a re-run.
_LONGEST_SLEEP = 3600.0
_SPARE_DESCRIPTORS = 32  # A keeper that is full must still accept the client that comes to free it.


class Connection:
    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.channel = MessageSocket(connection)
        self.pid = pid
        self.death: int | None = None  # Readable once the process is dead, whoever inherited its socket.
        self.greeted = False
        self.holding: Holding | None = None
        self.loan: tuple[Holding, HeldLoan] | None = None
        self.staged: list[HeldBlock] = []
        self.exit_note: int | None = None  # A file that is no longer empty if its death was deliberate.


def _owner_pid(holding: Holding) -> int | None:
    return holding.client.pid if isinstance(holding.client, Connection) else None


class Keeper:
    def __init__(self, directories: list[str], listener: Listener, recovery: socket.socket | None) -> None:
        self._directories = directories
        self._listener: Listener | None = listener
        self._recovery = recovery
        self._holdings = Holdings()
        self._clients: set[Connection] = set()
        self._selector = selectors.DefaultSelector()
        for listening in filter(None, (listener.socket, recovery)):
            self._selector.register(listening, selectors.EVENT_READ)
        self._descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS

    def run(self) -> None:
        """Serve until nothing has been held for a while."""
        exit_at: float | None = None
        while True:
            deadline = self._holdings.expire(time.time())
            timeout = None if deadline is None else min(deadline - time.time(), _LONGEST_SLEEP)
            if not self._holdings.is_empty():
                exit_at = None
            else:
                exit_at = exit_at or time.monotonic() + _EMPTY_SECONDS
                timeout = exit_at - time.monotonic()
                if timeout <= 0:
                    return
            ready = self._selector.select(timeout)
            if not ready and exit_at is None:  # A wait has run out, and a dump needs the directory.
                self._mend_listener()
            for key, _ in ready:
                if key.data is None:
                    self._accept(key.fileobj)
                elif key.data in self._clients:
                    self._serve(key.data, dead=key.fd == key.data.death)

    def close(self) -> None:
        if self._recovery is not None:
            self._recovery.close()  # Before the lock goes, so that the next keeper can have the address.
        self._close_listener()

    def _close_listener(self) -> None:
        if self._listener is not None:
            self._selector.unregister(self._listener.socket)
            self._listener.close()
            self._listener = None

    def _mend_listener(self) -> None:
        if self._listener is None or not self._listener.is_in_place():
            self._close_listener()
            self._listener = listeners.open_first(self._directories)
            if self._listener is not None:
                self._selector.register(self._listener.socket, selectors.EVENT_READ)

    def _accept(self, listener: object) -> None:
        assert isinstance(listener, socket.socket)
        try:
            connection, _ = listener.accept()
        except OSError:  # Out of descriptors: the caller stays in the backlog.
            time.sleep(0.05)
            return
        pid, uid = protocol.peer_credentials(connection)
        if uid != os.geteuid():
            connection.close()
            return
        if listener is self._recovery:
            with connection:
                self._mend_listener()
            return
        client = Connection(connection, pid)
        self._clients.add(client)
        self._selector.register(connection, selectors.EVENT_READ, client)
        # Linux before 5.3 has no pidfd. There, only the closing of the socket shows that a client has died.
        with contextlib.suppress(OSError, AttributeError):
            client.death = os.pidfd_open(pid)
            self._selector.register(client.death, selectors.EVENT_READ, client)

    def _serve(self, client: Connection, dead: bool = False) -> None:
        channel = client.channel
        try:
            channel.flush()
            # Nothing more is read from a client that does not take its answers.
            if dead or not channel.has_unsent:
                for request, descriptor in channel.receive():
                    self._answer(client, request, descriptor)
                    channel.flush()
                    if channel.has_unsent and not dead:
                        break
        except (ProtocolError, OSError):
            dead = True
        if dead or channel.ended:
            self._disconnect(client)
        else:
            self._watch(client)

    def _watch(self, client: Connection) -> None:
        events = selectors.EVENT_WRITE if client.channel.has_unsent else selectors.EVENT_READ
        self._selector.modify(client.channel.socket, events, client)

    def _tell(self, client: Connection, event: Message) -> None:
        """It is sent at once, so that it arrives even if this process is killed after its next answer."""
        client.channel.queue({"event": event})
        with contextlib.suppress(OSError):  # The fault comes up again when that client is served.
            client.channel.flush()
        self._watch(client)

    def _disconnect(self, client: Connection) -> None:
        self._leave(client, deliberate=client.exit_note is not None and os.fstat(client.exit_note).st_size > 0)
        protocol.close_descriptor(client.exit_note)
        if client.loan is not None:
            client.loan[0].loans.end(client.loan[1])
        self._clients.remove(client)
        self._selector.unregister(client.channel.socket)
        client.channel.close()
        if client.death is not None:
            self._selector.unregister(client.death)
            os.close(client.death)

    def _leave(self, client: Connection, deliberate: bool) -> None:
        while client.staged:
            os.close(client.staged.pop().descriptor)
        if client.holding is not None:
            client.holding.leave(deliberate, time.time())
            client.holding = None

    def _answer(self, client: Connection, request: Message, descriptor: int | None) -> None:
        try:
            operation = protocol.operation_of(request)
            needs_workspace = operation in ("block", "commit", "fetch", "close")
            if client.greeted == (operation == "hello") or (needs_workspace and client.holding is None):
                raise ProtocolError(f"{operation} is out of order")
            if operation == "exit_note":
                client.exit_note, descriptor = descriptor, client.exit_note
            elif operation != "block":  # Each of the others has a method of its name.
                getattr(self, f"_{operation}")(client, request)
            elif descriptor is not None and descriptor < self._descriptor_limit:
                client.staged.append(HeldBlock(request["block"], descriptor))
                descriptor = None
        finally:
            protocol.close_descriptor(descriptor)

    def _hello(self, client: Connection, request: Message) -> None:
        client.greeted = protocol.VERSION in request["versions"]
        client.channel.queue({"done": {"version": protocol.VERSION, "pid": os.getpid(), "features": protocol.FEATURES}})

    def _open(self, client: Connection, request: Message) -> None:
        if client.holding is not None:
            raise ProtocolError("a workspace is already open")
        name, owner = request["name"], request["owner"]
        for holding in list(self._holdings.by_name.values()):
            # A kernel that has just died may have sent requests that are still unread, and those must apply first.
            if isinstance(holding.client, Connection) and (holding.name == name or holding.owner == owner):
                self._serve(holding.client)
        self._holdings.expire(time.time())
        holding = client.holding = self._holdings.find(name, owner)
        rivals = self._holdings.rivals_of(holding, name, owner)
        holding.enter(client, owner, request["linger"])
        holding.loans.note_arrival(functools.partial(self._tell, client))
        for item in holding.items():
            client.channel.queue({"item": item})
        answer = {"name": holding.name, **holding.label_field(), **({"rivals": rivals} if rivals else {})}
        client.channel.queue({"done": answer})

    def _commit(self, client: Connection, request: Message) -> None:
        assert client.holding is not None
        staged, client.staged = client.staged, []
        client.holding.linger = request["linger"]
        if "dump" in request:
            client.holding.dump_plan = request["dump"] if protocol.is_dump_plan(request["dump"]) else None
        outcome = client.holding.commit(staged, request["put"], request["drop"])
        if protocol.is_labelling(request):
            client.holding.label = request["label"]
            self._holdings.rename(client.holding, request["name"] or client.holding.name)
            outcome["name"] = client.holding.name
        client.channel.queue({"done": {"accepted": [block.facts["id"] for block in staged], **outcome}})

    def _fetch(self, client: Connection, request: Message) -> None:
        assert client.holding is not None
        block = client.holding.blocks.get(request["id"])
        client.channel.queue({"done": {}}, None if block is None else os.dup(block.descriptor))

    def _lend(self, client: Connection, request: Message) -> None:
        """Like `fetch`, for any workspace and without opening it."""
        holding = self._holdings.by_name.get(request["workspace"])
        block = None if holding is None else holding.blocks.get(request["id"])
        answer = {} if block is None else {"block": block.facts}
        client.channel.queue({"done": answer}, None if block is None else os.dup(block.descriptor))

    def _borrow(self, client: Connection, request: Message) -> None:
        """The first begins this connection's loan. Each says how the entry stands now."""
        if client.loan is None and (holding := self._holdings.by_name.get(request["workspace"])) is not None:
            loan = HeldLoan(request["name"], request["loan"], client.pid, functools.partial(self._tell, client))
            holding.loans.begin(loan)
            client.loan = holding, loan
        if client.loan is None:
            client.channel.queue({"done": {}})
            return
        holding, loan = client.loan
        loan.is_told = False
        for item in holding.items_of(loan.key):
            client.channel.queue({"item": item})
        state = {"moved": loan.has_moved, "left": loan.owner_has_left, "readers": holding.loans.readers_beside(loan)}
        client.channel.queue({"done": {"workspace": holding.name, "pid": _owner_pid(holding), **state}})

    def _close(self, client: Connection, request: Message) -> None:
        self._leave(client, deliberate=True)
        client.channel.queue({"done": {}})

    def _list(self, client: Connection, request: Message) -> None:
        is_brief = request.get("brief") is True
        for holding in self._holdings.by_name.values():
            if not (holding.arrays or holding.loans or is_brief):
                continue
            workspace = {"name": holding.name, "pid": _owner_pid(holding), **holding.label_field()}
            if holding.unwritten is not None:
                workspace["unwritten"] = holding.unwritten
            client.channel.queue({"item": {"workspace": workspace}})
            for item in holding.outline() if is_brief else holding.items():
                client.channel.queue({"item": item})
            for facts in [] if is_brief else holding.loans.facts():
                client.channel.queue({"item": {"loan": facts}})
        client.channel.queue({"done": {}})

    def _free(self, client: Connection, request: Message) -> None:
        holding = self._holdings.by_name.get(request["workspace"])
        if holding is not None and isinstance(holding.client, Connection):
            # That kernel holds descriptors too, and only it knows whether an array is still waiting.
            holding.client.channel.queue({"event": {"free": request["names"]}})
            self._watch(holding.client)
        elif holding is not None:
            holding.drop(request["names"])
        client.channel.queue({"done": {}})


def main(directories: list[str]) -> None:
    """Listen in the first usable directory and go to the background, unless a keeper is there already."""
    try:
        listener = Listener(rendezvous.usable(directories)[0])
    except BlockingIOError:
        return
    recovery = listeners.open_recovery_socket(directories)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if os.fork():
        os._exit(0)
    os.setsid()
    listeners.listen(listener.socket)  # Clients should see this process's id, and not the launcher's.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with contextlib.closing(Keeper(directories, listener, recovery)) as keeper:
        keeper.run()


if __name__ == "__main__":
    main(sys.argv[1:])
