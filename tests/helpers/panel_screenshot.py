"""Takes docs/panel.png in a real JupyterLab: python tests/helpers/panel_screenshot.py [FOLDER]

With a folder, it also writes there the inline and the docked panel, in both themes and at three widths. Those pictures
add a reader and arrays on a cluster, so they need Dask.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from clusters import Cluster
from harness import ROOT, Lab
from panel_browser import NotebookPage, Server, open_browser

WIDTHS = (430, 690, 1366)
CELLS = [
    "def make(): return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)), nn.BatchNorm1d(2048))",
    "%gpu --keep model = make()",
    "%gpu --keep opt = torch.optim.AdamW(model.parameters())",
    "%gpu frames = xp.ones((48, 1080, 1920), 'u2')",
    "for _ in range(2):\n    model(torch.rand(8, 2048)).square().mean().backward(); opt.step(); opt.zero_grad()",
    "%gpu checkpoint",
    "first = frames[0]; del frames",
    "def solve(): return xp.ones((2048, 2048), 'c8')\n%gpu spectrum = solve()",
    "def solve(): return xp.zeros((2048, 2048), 'c8')\n%gpu spectrum = solve()",
    "batch = xp.ones((256, 3, 224, 224), 'f4')",
    "%gpu park spectrum",
]
CLUSTER_CELLS = [
    "%gpu --cluster --keep field = da.ones((8192, 2048), chunks=(1024, 2048))",
    "%gpu --cluster tiles = da.ones((4096, 1024), dtype='f4', chunks=1024)",
    "flipped = tiles.T; del tiles",
]


def add_reader_and_cluster(stack, lab, notebook):
    lab.kernel().run(f"%gpu attach model --from {notebook.path}")
    cluster = stack.enter_context(contextlib.closing(Cluster(lab)))
    for machine in ("node-1", "node-2"):
        cluster.start_machine(machine)
    notebook.run(f"import dask.array as da, distributed\nclient = distributed.Client({cluster.address!r})")
    notebook.run("client.wait_for_workers(2)", *CLUSTER_CELLS)


def main(folder):
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(contextlib.closing(Lab(stack.enter_context(tempfile.TemporaryDirectory()))))
        lab.env["GPUWS_BACKEND"] = "host"  # As the captions say.
        server = stack.enter_context(contextlib.closing(Server(lab)))
        notebook = NotebookPage(stack.enter_context(open_browser()), server, "lab", width=1280, height=1700, scale=2)
        stack.callback(notebook.close)
        notebook.command("application:toggle-left-area")

        def shoot(target, path, scale="css"):
            notebook.page.mouse.move(0, 0)
            notebook.page.wait_for_timeout(500)
            target.screenshot(path=path, scale=scale)

        notebook.run("import torch, torch._dynamo\nfrom torch import nn")
        notebook.show("%load_ext gpuws\nfrom gpuws import xp\n%gpu panel", *CELLS)
        notebook.row("model").click()
        notebook.button("Statistics").click()
        notebook.panel.locator(".gw-histogram").wait_for()
        shoot(notebook.panel, ROOT / "docs/panel.png", scale="device")
        if not folder:
            return
        add_reader_and_cluster(stack, lab, notebook)
        for theme in ("Light", "Dark"):
            notebook.set_theme(theme)
            notebook.row("field").click()
            notebook.button("Free").click()
            for width in WIDTHS:
                notebook.resize(width, 1700)
                shoot(notebook.panel, folder / f"inline-{theme}-{width}.png")
            notebook.button("Dock").click()
            notebook.row("tiles").click()
            for width in WIDTHS:
                notebook.resize(width, 768)
                shoot(notebook.page, folder / f"docked-{theme}-{width}.png")
            notebook.button("Close the dock").click()
            notebook.row("field").click()


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
