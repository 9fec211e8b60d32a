"""Plays the browser's part against a real kernel, by the panel's own messages."""

import contextlib
import itertools
import json
import queue
import time

from harness import DEADLINE

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class PanelClient:
    """Sees every message that the kernel publishes, whoever reads it."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.items = {}
        self.answers = {}
        self.sizes = []  # Of the widget's messages and the static table's updates, in bytes.
        self.open_comms = set()
        self.table = None
        self.comm_id = None
        self._requests = itertools.count()
        self._read = kernel.client.get_iopub_msg
        kernel.client.get_iopub_msg = self._next_message

    def show(self, code="%gpu panel"):
        self.kernel.run(code)
        return self

    def _next_message(self, timeout):
        message = self._read(timeout=timeout)
        kind, content = message["msg_type"], message["content"]
        if kind == "comm_open":
            self.open_comms.add(content["comm_id"])
            if "table_class" in content["data"]["state"]:
                self.comm_id = content["comm_id"]
        elif kind == "comm_close":
            self.open_comms.discard(content["comm_id"])
        elif kind == "comm_msg" and content["data"]["method"] == "custom":
            self.sizes.append(len(json.dumps(content)))
            self._apply(content["data"]["content"])
        elif kind in ("display_data", "update_display_data") and content["transient"].get("display_id"):
            self.sizes.append(len(json.dumps(content)))
            self.table = content["data"]
        return message

    def _apply(self, message):
        if message["type"] == "answer":
            self.answers[message["request"]] = message
        elif message["type"] == "items":
            if message["reset"]:
                self.items.clear()
            for key, value in message["items"].items():
                self.items[key] = value
                if value is None:
                    del self.items[key]

    def _of_kind(self, prefix):
        return {key.removeprefix(prefix): value for key, value in self.items.items() if key.startswith(prefix)}

    @property
    def rows(self):
        return {row["name"]: {**row, "id": id_} for id_, row in self._of_kind("row:").items()}

    @property
    def cells(self):
        return sorted(self._of_kind("cell:").values(), key=lambda cell: cell["serial"])

    def wait(self, condition):
        """Read messages until `condition` holds. Unlike running a cell, this asks nothing of the kernel."""
        deadline = time.monotonic() + DEADLINE
        while not (result := condition()):
            self._next_message(max(deadline - time.monotonic(), 0))
        return result

    def listen(self, seconds):
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while (left := deadline - time.monotonic()) > 0:
                self._next_message(left)

    def send(self, content, subshell=None):
        client = self.kernel.client
        message = client.session.msg(
            "comm_msg", {"comm_id": self.comm_id, "data": {"method": "custom", "content": content}}
        )
        if subshell:
            message["header"]["subshell_id"] = subshell
        client.shell_channel.send(message)

    def press(self, action, row_id="", subshell=None):
        request = str(next(self._requests))
        self.send({"type": "click", "request": request, "action": action, "row": row_id}, subshell)
        return request

    def answer(self, request):
        return self.wait(lambda: self.answers.get(request))

    def click(self, action, name=None):
        return self.answer(self.press(action, "" if name is None else self.rows[name]["id"]))

    def new_subshell(self):
        client = self.kernel.client
        client.control_channel.send(client.session.msg("create_subshell_request", {}))
        return client.get_control_msg(timeout=DEADLINE)["content"]["subshell_id"]
