"""A real Jupyter server on loopback, and a real Chromium that looks at it."""

import contextlib
import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import urllib.request

import nbformat
import psutil
from harness import DEADLINE, eventually
from nbformat.v4 import new_code_cell, new_notebook

WAIT_MS = 60_000
_NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]  # Emulating one costs more than the pages do.
_UNUSED_EXTENSIONS = ["debugger", "extensionmanager", "lsp", "toc"]
# Through the page's own connection and notebook, so that the widget manager sees what a user's would.
_START_CELL = """source => {
    const { content, sessionContext } = window.jupyterapp.shell.currentWidget;
    content.model.sharedModel.addCell({ cell_type: "code", source, metadata: { trusted: true } });
    const cell = content.widgets.at(-1);
    window.lastCell = cell.constructor.execute(cell, sessionContext).then(
        (reply) => ({ status: reply.content.status, outputs: cell.model.outputs.toJSON() }), String);
}"""
# Drawing a cell costs the browser more than the rest of a test's step does.
_START_CODE = """code => {
    const future = window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code });
    const outputs = [];
    future.onIOPub = ({ content }) => { if (content.text || content.ename) outputs.push(content) };
    window.lastCell = future.done.then((reply) => ({ status: reply.content.status, outputs }), String);
}"""
_CLEAR_CELLS = """() => {
    const cells = window.jupyterapp.shell.currentWidget.content.model.sharedModel;
    cells.deleteCellRange(0, cells.cells.length);
}"""
_CONTROL_ROUND_TRIP = """async () => {
    await window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestDebug(
        { seq: 1, type: "request", command: "debugInfo" }).done;
}"""
_KERNEL_IS_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status === "idle";
}"""


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


def missing():
    """What this machine lacks for the browser tests."""
    modules = [name for name in ("playwright", "jupyterlab", "notebook") if importlib.util.find_spec(name) is None]
    return modules + ([] if chromium() else ["chromium"])


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=WAIT_MS / 2)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium(), args=_NO_GPU) as browser:
        yield browser


class Server:
    """Serves both JupyterLab and Notebook from a `Lab`'s directory."""

    def __init__(self, lab):
        self.directory = lab.directory / "notebooks"
        self.directory.mkdir()
        self.token = secrets.token_hex(16)
        home = lab.directory / "jupyter"
        self._settings = home / "config/lab/user-settings"
        self._configure("@jupyterlab/apputils-extension/notification", fetchNews="false", checkForUpdates=False)
        self.set_windowing("none")
        disabled = {f"@jupyterlab/{name}-extension": True for name in _UNUSED_EXTENSIONS}
        (home / "config/labconfig").mkdir()
        (home / "config/labconfig/page_config.json").write_text(json.dumps({"disabledExtensions": disabled}))
        env = lab.env | {f"JUPYTER_{kind.upper()}_DIR": str(home / kind) for kind in ("config", "data", "runtime")}
        env |= {"JUPYTER_TOKEN": self.token, "PATH": os.path.dirname(sys.executable) + os.pathsep + env["PATH"]}
        options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
        options += ["--JupyterNotebookApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
        options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
        command = [sys.executable, "-m", "jupyterlab", *options]
        with open(lab.directory / "server.log", "w") as log:
            self._process = subprocess.Popen(command, env=env, cwd=self.directory, stdout=log, stderr=log)
        try:
            self.url = f"http://127.0.0.1:{eventually(self._port, DEADLINE)}"
        except BaseException:
            self.close()
            raise

    def _configure(self, plugin, **settings):
        path = self._settings / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))

    def set_windowing(self, mode):
        """For the pages that are loaded from now on. With "full", a cell that is off screen is not in the page."""
        self._configure("@jupyterlab/notebook-extension/tracker", windowingMode=mode)

    def _port(self):
        assert self._process.poll() is None, "the server did not start: see server.log"
        sockets = psutil.Process(self._process.pid).net_connections()
        return next((socket.laddr.port for socket in sockets if socket.status == psutil.CONN_LISTEN), None)

    def api(self, path, method="GET"):
        request = urllib.request.Request(f"{self.url}/api/{path}?token={self.token}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=DEADLINE) as reply:
            return json.loads(reply.read() or "null")

    def end_session(self, path):
        for session in self.api("sessions"):
            if session["path"] == path:
                self.api(f"sessions/{session['id']}", "DELETE")

    def close(self):
        children = psutil.Process(self._process.pid).children(recursive=True) if self._process.poll() is None else []
        self._process.kill()
        self._process.wait()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


class NotebookPage:
    """A new notebook, open in `app`: "lab" or "notebook"."""

    def __init__(self, browser, server, app, width=1200, height=1400, scale=1, cells=()):
        self.server = server
        self.path = server.directory / f"{secrets.token_hex(4)}.ipynb"
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(new_notebook(cells=list(map(new_code_cell, cells)), metadata=metadata), self.path)
        self._context = browser.new_context(viewport={"width": width, "height": height}, device_scale_factor=scale)
        self.page = self._context.new_page()
        self.page.set_default_timeout(WAIT_MS)
        self.errors = []
        self.requests = []
        self.page.on("pageerror", lambda error: self.errors.append(f"{error.message}\n{error.stack}"))
        self.page.on("console", lambda m: self.errors.append(f"{m.text} {m.location}") if m.type == "error" else None)
        self.page.on("request", lambda request: self.requests.append(request.url))
        route = f"lab/workspaces/{self.path.stem}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{server.url}/{route}/{self.path.name}?token={server.token}")
        self.wait_for_kernel()
        self.panel = self.page.locator(".gw-panel:not([hidden])").last

    def wait_for_kernel(self):
        self.page.wait_for_function(_KERNEL_IS_READY)
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def command(self, name, **arguments):
        self.page.evaluate("async ([name, a]) => { await jupyterapp.commands.execute(name, a) }", [name, arguments])

    def start(self, code, in_cell=False):
        self.page.evaluate(_START_CELL if in_cell else _START_CODE, textwrap.dedent(code).strip("\n"))

    def finish(self):
        result = self.page.evaluate("window.lastCell")
        assert result["status"] == "ok", result
        assert not any(output.get("name") == "stderr" for output in result["outputs"]), result
        text = "".join("".join(output.get("text", "")) for output in result["outputs"])
        assert "Please report this" not in text, text
        return text.strip()

    def run(self, *cells):
        """Run cells that must succeed quietly, and return what the last one printed."""
        for code in cells:
            self.start(code)
            text = self.finish()
        return text

    def show(self, *cells):
        """Like `run`, but in cells of the notebook, which display their outputs."""
        for code in cells:
            self.start(code, in_cell=True)
            self.finish()

    def wait_for_delivery(self):
        """Until the kernel has been sent all that the page has sent. It answers on this channel even during a cell."""
        self.page.evaluate(_CONTROL_ROUND_TRIP)

    def clear(self):
        self.page.evaluate(_CLEAR_CELLS)

    def resize(self, width, height):
        self.page.set_viewport_size({"width": width, "height": height})

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def restart(self):
        self.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
        self.wait_for_kernel()

    def start_new_kernel(self):
        session = "jupyterapp.shell.currentWidget.sessionContext"
        self.page.evaluate(f"async name => {{ await {session}.changeKernel({{ name }}) }}", "python3")
        self.wait_for_kernel()
        for button in self.page.locator(".jp-Dialog .jp-mod-accept").all():  # It says that the kernel died.
            button.click()
        self.errors.clear()  # Jupyter's own, about the requests that the old kernel left unanswered.

    @contextlib.contextmanager
    def throttled(self, rate):
        session = self._context.new_cdp_session(self.page)
        session.send("Emulation.setCPUThrottlingRate", {"rate": rate})
        try:
            yield
        finally:
            session.send("Emulation.setCPUThrottlingRate", {"rate": 1})

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {name}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def row(self, name):
        return self.panel.locator(".gw-row", has=self.page.locator(".gw-name").get_by_text(name, exact=True))

    def button(self, label):
        return self.panel.get_by_role("button", name=label, exact=True)

    def close(self):
        self._context.close()
        self.server.end_session(self.path.name)
