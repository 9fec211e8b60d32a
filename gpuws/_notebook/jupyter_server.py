"""Asking the Jupyter server that started this kernel what its notebook is called now."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import threading
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .._process import THREAD_PREFIX

_PATIENCE_SECONDS = 0.8
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class ServerSession(NamedTuple):
    root: str
    path: str  # Within `root`.


def _server_facts(connection_file: Path) -> dict[str, Any] | None:
    """A server writes its address and token beside its kernels' connection files."""
    for kind in ("jpserver", "nbserver"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(
                json.loads(connection_file.with_name(f"{kind}-{os.environ.get('JPY_PARENT_PID')}.json").read_text())
            )
    return None


def _connect(server: dict[str, Any]) -> http.client.HTTPConnection:
    """Directly: a proxy from the environment must not see the token."""
    if server.get("sock"):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(_PATIENCE_SECONDS)
        connection.sock.connect(server["sock"])
        return connection
    address = urlsplit(server["url"])
    host = address.hostname or "localhost"
    if address.scheme != "https":
        return http.client.HTTPConnection(host, address.port, _PATIENCE_SECONDS)
    context = ssl.create_default_context()
    if host in _THIS_MACHINE:  # Its certificate is for its public name.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, address.port, timeout=_PATIENCE_SECONDS, context=context)


def _ask(server: dict[str, Any], kernel_id: str, answers: list[ServerSession]) -> None:
    failures = (OSError, ValueError, LookupError, TypeError, AttributeError, http.client.HTTPException)
    with contextlib.suppress(*failures), contextlib.closing(_connect(server)) as connection:
        headers = {"Authorization": f"token {server['token']}"} if server.get("token") else {}
        connection.request("GET", f"{server['base_url']}api/sessions", headers=headers)
        root = server.get("root_dir") or server["notebook_dir"]
        for session in json.load(connection.getresponse()):
            if session["type"] == "notebook" and (session["kernel"] or {}).get("id") == kernel_id:
                answers.append(ServerSession(os.fspath(root), os.fspath(session["path"])))


def sessions_of(connection_file: Path) -> list[ServerSession]:
    """The notebooks that use this kernel. There are none if the server refuses, or does not answer in time."""
    answers: list[ServerSession] = []
    if (server := _server_facts(connection_file)) is not None:
        # A socket's own timeout would apply to each step, and not at all to looking up the host.
        arguments = (server, connection_file.stem.removeprefix("kernel-"), answers)
        asking = threading.Thread(target=_ask, args=arguments, name=f"{THREAD_PREFIX}server", daemon=True)
        asking.start()
        asking.join(_PATIENCE_SECONDS)
    return answers[:]
