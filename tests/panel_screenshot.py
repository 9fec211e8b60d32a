"""Takes docs/panel.png in a real JupyterLab: python tests/panel_screenshot.py [FOLDER]

With a folder, it writes the light, dark and narrow panels there instead.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from harness import ROOT, Lab
from panel_browser import NotebookPage, Server, open_browser

CELLS = [
    "import time, numpy as np\nr = np.linspace(-4, 4, 4096, dtype='f4')",
    "%gpu --keep scan = xp.asarray(np.sin(r[:, None] * 2) * np.cos(r * 1.5) + np.exp(-r[:, None] ** 2 - r**2))",
    "%gpu --keep weights = {k: xp.ones((n, 4096), 'f4') for k, n in [('embed', 8192), ('head', 4096)]}",
    "%gpu volume = xp.ones((384, 512, 512), 'f2')",
    "for n in (2, 5, 8, 4):\n    work = xp.ones((n, 4096, 2048), 'f4'); time.sleep(0.3); del work",
    "%gpu frames = xp.ones((96, 1080, 1920), 'u2')",
    "first = frames[0]; del frames",
    "%gpu spectrum = xp.ones((4096, 4096), 'c8')",
    "batch = xp.ones((256, 3, 224, 224), 'f4'); del r",
    "%gpu park spectrum",
    "%gpu mask = scan > 0.5",
]


def main(folder):
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(contextlib.closing(Lab(stack.enter_context(tempfile.TemporaryDirectory()))))
        lab.env["GPUWS_BACKEND"] = "host"  # As the captions say.
        server = stack.enter_context(contextlib.closing(Server(lab)))
        notebook = NotebookPage(stack.enter_context(open_browser()), server, "lab", width=1080, height=1700, scale=2)
        stack.callback(notebook.close)
        notebook.command("application:toggle-left-area")

        def shoot(path):
            notebook.page.mouse.move(0, 0)
            notebook.page.wait_for_timeout(500)
            notebook.panel.screenshot(path=path)

        notebook.run("%load_ext gpuws\nfrom gpuws import xp\n%gpu panel")
        if folder:
            shoot(folder / "empty.png")
        notebook.run(*CELLS)
        notebook.row("scan").click()
        notebook.button("Statistics").click()
        notebook.panel.locator("canvas").wait_for()
        shoot(folder / "light.png" if folder else ROOT / "docs/panel.png")
        if folder:
            notebook.set_theme("Dark")
            notebook.row("weights").click()
            notebook.button("Free").click()
            shoot(folder / "dark.png")
            notebook.set_theme("Light")
            notebook.row("frames").click()
            notebook.page.set_viewport_size({"width": 400, "height": 1700})
            shoot(folder / "narrow.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
