"""The connection between the provisioner and one of its processes. Each message is a kind and its arguments, in JSON.

From a kernel:   "imported" Step, "obstacle" text or None, "refused" variables
To a kernel:     "spare" state and process id
To a spare:      "import" Step and the modules that are left out, "take over"
From a spare:    "ready", "gave up" reason, "running"
From either, when it has gone: "ended"
"""

import contextlib
import json
import socket
from typing import Any

# A process finds its end in this variable: "kernel" or "spare", a space, and the descriptor.
VARIABLE = "GPUWS_KERNEL_LINK"
_LARGEST_MESSAGE = 1 << 18


def pair() -> tuple[socket.socket, socket.socket]:
    """Messages arrive whole, so that a busy or dying kernel cannot leave the server waiting for half of one."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(link: socket.socket, *message: object) -> None:
    with contextlib.suppress(OSError):  # If the other side has ended, `receive` tells.
        link.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)


def receive(link: socket.socket) -> list[Any]:
    try:
        return list(json.loads(link.recv(_LARGEST_MESSAGE)))
    except (ConnectionError, ValueError):
        return ["ended"]
