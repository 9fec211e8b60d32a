"""Seeing the panel's messages while they still wait in the kernel's queue.

A click travels behind every cell that Run All has sent. ipykernel has no public way to look down that queue, so this
listens on the stream that fills it. Each message still arrives later in the usual way, which is all that happens on a
kernel whose insides differ.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

_IN_HEADER = b"comm_msg"
_INCOMING = 1  # zmq.POLLIN


class EarlyMessages:
    """`on_message` is given the id and content of each custom message to the comms, on the thread that reads it."""

    def __init__(self, kernel: Any, comm_ids: list[str], on_message: Callable[[str, Any], None]) -> None:
        self._kernel = kernel
        self._comm_ids = comm_ids
        self._on_message: Callable[[str, Any], None] | None = on_message
        self._stream: Any = getattr(kernel, "shell_stream", None)
        self._deliver: Any = getattr(self._stream, "_recv_callback", None)
        if self._deliver is not None:
            self._on_streams_thread(self._listen)

    def _on_streams_thread(self, change: Callable[[], None]) -> None:
        if self._is_read_by_main_thread():
            change()
        else:
            self._stream.io_loop.add_callback(change)

    def _is_read_by_main_thread(self) -> bool:
        """Since ipykernel 7, a thread of its own reads the stream even while a cell runs."""
        return getattr(self._kernel, "shell_channel_thread", None) is None

    def _listen(self) -> None:
        self._deliver = self._stream._recv_callback
        self._stream.on_recv(self._receive, copy=False)

    def _stop_listening(self) -> None:
        if self._stream._recv_callback == self._receive:
            self._stream.on_recv(self._deliver, copy=False)

    def _receive(self, frames: list[Any]) -> Any:
        with contextlib.suppress(Exception):  # The kernel reports a malformed message itself.
            self._peek(frames)
        return self._deliver(frames)

    def _peek(self, frames: list[Any]) -> None:
        session = self._kernel.session
        _, parts = session.feed_identities(frames, copy=False)
        if self._on_message is None or _IN_HEADER not in parts[1].bytes:
            return
        # This checks the signature, and without `content` it does not count the message as seen.
        message = session.deserialize(parts, content=False, copy=False)
        content = session.unpack(message["content"])
        if message["msg_type"] == "comm_msg" and content["comm_id"] in self._comm_ids:
            self._on_message(content["comm_id"], content["data"].get("content"))

    def catch_up(self) -> None:
        """Read what has arrived during a cell, if nothing else has."""
        # Only a kernel with a queue of its own just queues what it reads.
        has_queue = self._is_read_by_main_thread() and hasattr(self._kernel, "msg_queue")
        if self._deliver is not None and has_queue and threading.current_thread() is threading.main_thread():
            self._stream.flush(_INCOMING)

    def close(self) -> None:
        self._on_message = None
        if self._deliver is not None:
            self._on_streams_thread(self._stop_listening)
