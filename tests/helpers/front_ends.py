"""Kernels that are started, named and stopped as each front end does it."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import urllib.request

import nbformat
import psutil
from harness import DEADLINE, Kernel, eventually, is_running, kill, lacking, require
from jupyter_client import BlockingKernelClient

from gpuws._entries.notebook_file import NotebookFile

LOAD = "%load_ext gpuws\nimport gpuws; ws = gpuws.workspace()"


def write_notebook(path, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(notebook, path)
    if NotebookFile(str(path)).identity is None:
        lacking("a file system that tells a file from an earlier one with the same inode")
    return path


def install_kernel(lab):
    """Make the tests' own kernel the one that Jupyter's programs start in this lab."""
    folder = lab.directory / "jupyter-path/kernels/python3"
    folder.mkdir(parents=True, exist_ok=True)
    argv = [sys.executable, "-m", Kernel.launcher, "-f", "{connection_file}"]
    (folder / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))
    lab.env |= {"JUPYTER_PATH": str(folder.parents[1]), "JUPYTER_RUNTIME_DIR": str(lab.directory / "jupyter-run")}


class Server:
    """A real server, which is told what a browser would tell it. `app` is `jupyterlab` or `notebook`."""

    def __init__(self, lab, app, *more_options):
        require(app)
        install_kernel(lab)
        self.root = lab.directory / "notebooks"
        self.root.mkdir(exist_ok=True)
        write_notebook(lab.directory / "probe.ipynb")
        self.runtime_dir = lab.directory / "jupyter-run"
        self._token, self._sessions = secrets.token_hex(16), []
        with socket.create_server(("127.0.0.1", 0)) as free:
            options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={free.getsockname()[1]}"]
        options += ["--ServerApp.base_url=/user/ada/", "--LabApp.extension_manager=readonly"]
        options += ["--ServerApp.jpserver_extensions=jupyter_lsp=False", "--FileContentsManager.delete_to_trash=False"]
        env = lab.env | {"JUPYTER_TOKEN": self._token}
        with open(lab.directory / "server.log", "a") as log:
            command = [sys.executable, "-m", app, *options, *more_options]
            self.process = subprocess.Popen(command, env=env, cwd=self.root, stdout=log, stderr=log)
        try:
            eventually(self._is_up, DEADLINE)
        except BaseException:
            self.close()
            raise

    def _is_up(self):
        assert self.process.poll() is None, "the server did not start: see server.log"
        with contextlib.suppress(OSError, ValueError, StopIteration):
            self._url = json.loads(next(self.runtime_dir.glob(f"*server-{self.process.pid}.json")).read_text())["url"]
            return self.api("status")

    def api(self, route, method="GET", **body):
        data, headers = json.dumps(body).encode() if body else None, {"Authorization": f"token {self._token}"}
        request = urllib.request.Request(f"{self._url}api/{route}", data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=DEADLINE) as reply:
            return json.loads(reply.read() or "null")

    def new_notebook(self):
        return self.api("contents", "POST", type="notebook")["path"]

    def copy(self, path):
        return self.api("contents", "POST", copy_from=path)["path"]

    def save(self, path):
        content = self.api(f"contents/{path}")["content"]
        self.api(f"contents/{path}", "PUT", type="notebook", format="json", content=content)

    def rename(self, old, new):
        self.api(f"contents/{old}", "PATCH", path=new)
        for session in self.api("sessions"):
            if session["path"] == old:
                self.api(f"sessions/{session['id']}", "PATCH", path=new, name=os.path.basename(new))

    def open(self, path, name=None, kernel_name="python3"):
        name, kernel = name or os.path.basename(path), {"name": kernel_name}
        self._sessions.append(
            Session(self, self.api("sessions", "POST", path=path, name=name, type="notebook", kernel=kernel))
        )
        return self._sessions[-1]

    def close(self):
        for session in self._sessions:
            session.client.stop_channels()
        children = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        for child in children:
            kill(child.pid)


class Session(Kernel):
    """A server's kernel. Cells go to it directly, and all else goes through the server."""

    def __init__(self, server, model):
        self._server, self._id, self._kernel_id = server, model["id"], model["kernel"]["id"]
        self._connect()

    def _new_client(self):
        client = BlockingKernelClient(connection_file=str(self._server.runtime_dir / f"kernel-{self._kernel_id}.json"))
        client.load_connection_file()
        return client

    def _connect(self):
        super()._connect()
        self._pid = None

    @property
    def pid(self):
        self._pid = self._pid or self.value("__import__('os').getpid()")
        return self._pid

    def _is_alive(self):
        return self._server.process.poll() is None

    def restart(self):
        self.client.stop_channels()
        self._server.api(f"kernels/{self._kernel_id}/restart", "POST")
        self._connect()

    def crash(self):
        """Kill the kernel, and wait for the one that the server starts by itself."""
        pid = self.pid
        self.client.stop_channels()
        kill(pid)
        self._connect()

    def interrupt(self):
        self._server.api(f"kernels/{self._kernel_id}/interrupt", "POST")

    def stop(self):
        self.client.stop_channels()
        self._server.api(f"sessions/{self._id}", "DELETE")


def start_in_vs_code(lab, path, **env):
    """It has a new connection file at each start, and is told its notebook by silent code."""
    kernel = lab.kernel(load=False, **env)
    kernel.value(f"exec({f'__vsc_ipynb_file__ = {str(path)!r}'!r})")
    return kernel


def stop_in_vs_code(kernel):
    """A restart is this and a new start. There is no shutdown request, and no SIGKILL follows."""
    for process in [*psutil.Process(kernel.pid).children(recursive=True), psutil.Process(kernel.pid)]:
        process.send_signal(signal.SIGTERM)
    eventually(lambda: not is_running(kernel.pid))
