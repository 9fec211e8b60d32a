"""Framing and validation of the keeper's messages. docs/internals/keeper-protocol.md is the specification."""

import array
import json
import os
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

VERSION = 1
FEATURES = ("lend", "dump", "label", "exit_note", "borrow", "retry")  # What the first release's keeper could not do.
SOCKET_NAME = "keeper.sock"
MESSAGE_LIMIT = 4 << 20
NAME_LIMIT = 4096

_HEADER = struct.Struct(">IB")  # The length of the JSON text, and how many descriptors come with it.
_LARGEST_NUMBER = 1 << 62
_MOST_EARLY_DESCRIPTORS = 4

Message = dict[str, Any]


class ProtocolError(Exception):
    """The peer sent something that this version does not allow."""


def encode(message: Message, has_descriptor: bool = False) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    if len(body) > MESSAGE_LIMIT:
        raise ProtocolError(f"a message of {len(body)} bytes is over the limit of {MESSAGE_LIMIT}")
    return _HEADER.pack(len(body), has_descriptor) + body


def decode(buffer: bytearray) -> Iterator[tuple[Message, bool]]:
    """Take each whole message off the front of `buffer`, and say whether it has a descriptor."""
    while len(buffer) >= _HEADER.size:
        length, descriptors = _HEADER.unpack_from(buffer)
        if length > MESSAGE_LIMIT or descriptors > 1:
            raise ProtocolError("the header is out of range")
        end = _HEADER.size + length
        if len(buffer) < end:
            return
        try:
            message = json.loads(buffer[_HEADER.size : end].decode())
        except (ValueError, RecursionError):
            raise ProtocolError("the message is not JSON") from None
        if not isinstance(message, dict):
            raise ProtocolError("the message is not an object")
        del buffer[:end]
        yield message, bool(descriptors)


Rule = Callable[[Any], bool]


def _name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= NAME_LIMIT


def _flag(value: Any) -> bool:
    return isinstance(value, bool)


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= _LARGEST_NUMBER


def _seconds(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= _LARGEST_NUMBER


def _optional(rule: Rule) -> Rule:
    return lambda value: value is None or rule(value)


def _list_of(rule: Rule) -> Rule:
    return lambda value: isinstance(value, list) and all(map(rule, value))


def _object(**rules: Rule) -> Rule:
    # Unknown fields pass, so that a later release can add some without a new version.
    return lambda value: isinstance(value, dict) and all(k in value and ok(value[k]) for k, ok in rules.items())


_BLOCK = _object(id=_name, size=_count, card=_name, parked=_flag)
_ARRAY = _object(
    name=_name,
    blocks=_list_of(_name),
    nbytes=_count,
    kept=_flag,
    rescued=_flag,
    waiting=_flag,
    expires=_optional(_seconds),
    description=lambda value: isinstance(value, str),
)
_LOAN = _object(blocks=_list_of(_BLOCK))


def _loan(value: Any) -> bool:
    """It is passed on with more fields, and must fit in a message then too."""
    return _LOAN(value) and len(json.dumps(value)) <= MESSAGE_LIMIT // 2


is_labelling = _object(label=_optional(_object(version=_count)), name=_optional(_name))
is_dump_plan = _object(
    command=_list_of(_name),
    cwd=_name,
    environment=lambda value: isinstance(value, dict) and all(isinstance(text, str) for text in value.values()),
    directory=_name,
    days=_seconds,
    seconds=_seconds,
)
_REQUESTS = {
    "hello": _object(versions=_list_of(_count)),
    "open": _object(name=_name, owner=_optional(_name), linger=_seconds),
    "block": _object(block=_BLOCK),
    "commit": _object(put=_list_of(_ARRAY), drop=_list_of(_name), linger=_seconds),
    "fetch": _object(id=_name),
    "close": _object(),
    "exit_note": _object(),
    "lend": _object(workspace=_name, id=_name),
    "borrow": _object(workspace=_name, name=_name, loan=_loan),
    "list": _object(),
    "free": _object(workspace=_name, names=_list_of(_name)),
}


def operation_of(request: Message) -> str:
    """Validate a request and return its operation."""
    operation = request.get("op")
    if not isinstance(operation, str) or operation not in _REQUESTS or not _REQUESTS[operation](request):
        raise ProtocolError("the request is malformed")
    return operation


def title_of(array: Message) -> str:
    """What people call an array, which the keeper may store under another name."""
    return str(array.get("title", array["name"]))


def peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """The process id and user id of the other end, as the system vouches for them."""
    layout = struct.Struct("iII")
    pid, uid, _ = layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))
    return pid, uid


def close_descriptor(descriptor: int | None) -> None:
    if descriptor is not None:
        os.close(descriptor)


class MessageSocket:
    """Messages and descriptors over a socket, without ever blocking."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self._unsent: deque[tuple[memoryview, int | None]] = deque()
        self._unparsed = bytearray()
        self._descriptors: deque[int | None] = deque()  # None where the descriptor limit swallowed one.

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def queue(self, message: Message, descriptor: int | None = None) -> None:
        """The channel owns `descriptor` from here on."""
        self._unsent.append((memoryview(encode(message, descriptor is not None)), descriptor))

    def flush(self) -> None:
        """Send what the socket takes. What a vanished peer cannot receive is discarded."""
        while self._unsent:
            data, descriptor = self._unsent[0]
            rights = [] if descriptor is None else [descriptor]
            extra = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", rights))] if rights else []
            try:
                sent = self.socket.sendmsg([data], extra, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(data)
            self._unsent.popleft()
            close_descriptor(descriptor)
            if sent < len(data):
                self._unsent.appendleft((data[sent:], None))

    def receive(self) -> Iterator[tuple[Message, int | None]]:
        """Yield the messages that have arrived. The caller owns their descriptors."""
        while True:
            for message, has_descriptor in decode(self._unparsed):
                if has_descriptor and not self._descriptors:
                    raise ProtocolError("a promised descriptor is missing")
                yield message, self._descriptors.popleft() if has_descriptor else None
            if self.ended or not self._read():
                return

    def _read(self) -> bool:
        room = socket.CMSG_SPACE(_MOST_EARLY_DESCRIPTORS * 4)
        try:
            data, extras, flags, _ = self.socket.recvmsg(1 << 16, room, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, extras, flags = b"", [], 0
        for _, kind, payload in extras:
            if kind == socket.SCM_RIGHTS:
                self._descriptors.extend(array.array("i", payload[: len(payload) // 4 * 4]))
        if flags & socket.MSG_CTRUNC:
            self._descriptors.append(None)
        if len(self._descriptors) > _MOST_EARLY_DESCRIPTORS:
            raise ProtocolError("descriptors came without messages")
        self._unparsed += data
        self.ended = not data
        return bool(data)

    def close(self) -> None:
        self.socket.close()
        self.ended = True
        while self._unsent:
            close_descriptor(self._unsent.pop()[1])
        while self._descriptors:
            close_descriptor(self._descriptors.pop())
