"""A Jupyter server that offers the kernel "Python (gpuws)" from this checkout, and small libraries to import in it."""

import os
import shutil
import textwrap
import tomllib
from pathlib import Path

from front_ends import Server
from harness import DEADLINE, ROOT, eventually

_SPARE = "[(spare.state, spare.pid) for spare in [get_ipython().kernel.parent.gpuws_spare]][0]"


def install(folder, name, code, version="1.0"):
    """Put a package there as `pip install --target` would. `code` is its text, or the text of each module."""
    (folder / name).mkdir(parents=True)
    for module, text in ({"__init__": code} if isinstance(code, str) else code).items():
        (folder / name / f"{module}.py").write_text(textwrap.dedent(text))
    (metadata := folder / f"{name}-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (metadata / "RECORD").write_text("".join(f"{name}/{file.name},,\n" for file in (folder / name).iterdir()))
    return metadata


def serve(lab):
    """Start a server with the kernelspec and the entry point that pyproject.toml declares, and nothing installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for source, target in project["tool"]["hatch"]["build"]["targets"]["wheel"]["shared-data"].items():
        path = lab.directory / "jupyter-path" / target.removeprefix("share/jupyter/")
        path.parent.mkdir(parents=True)
        shutil.copy(ROOT / source, path)
    groups = project["project"]["entry-points"]
    lines = [f"[{group}]\n{name} = {value}\n" for group in groups for name, value in groups[group].items()]
    (install(lab.directory / "installed", "marks", "") / "entry_points.txt").write_text("".join(lines))
    lab.env["PYTHONPATH"] += f"{os.pathsep}{lab.directory / 'installed'}"
    # Jupyter would blame the ports for a crash in a kernel's first ten seconds, and choose others.
    return Server(lab, "jupyter_server", "--KernelRestarter.random_ports_until_alive=False")


def spare_of(kernel):
    """Its state and its process id."""
    return kernel.value(_SPARE)


def ready_spare(kernel):
    """Wait until the spare has done every import that the kernel has, and return its process id.

    It does them in order, so the kernel imports one more module, which leaves a file that names its process.
    """
    name = f"m{os.urandom(4).hex()}"
    mark = Path(kernel.value("__import__('marks').__path__[0]"), f"{name}.py")
    mark.write_text("import os; os.close(os.open(f'{__file__}.{os.getpid()}', os.O_CREAT))")
    kernel.value(f"[__import__('importlib').invalidate_caches(), __import__('marks.{name}')][0]")

    def ready():
        _, pid = spare_of(kernel)
        return os.path.exists(f"{mark}.{pid}") and spare_of(kernel)[0].startswith("ready") and pid

    return eventually(ready, DEADLINE)
