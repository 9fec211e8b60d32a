"""Installing in a clean environment, from each kind of source. It needs a package index."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pytest
from front_ends import LOAD
from harness import ROOT, require

pytestmark = [
    pytest.mark.skipif(not os.environ.get("GPUWS_REQUIRE_ALL"), reason="needs a package index: GPUWS_REQUIRE_ALL=1"),
    pytest.mark.timeout(1200),
    pytest.mark.slow,
]
CHECK = """
import importlib.metadata, pathlib, gpuws
package = pathlib.Path(gpuws.__file__).parent
print(package, *(path.name for path in package.rglob("*") if path.is_file()), sep="\\n")
"""
KERNEL = """
import sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="gpuws")
reply = client.execute_interactive("get_ipython().kernel.parent.gpuws_spare;", output_hook=lambda message: None)
print(manager.kernel_spec.display_name, type(manager.provisioner).__name__, reply["content"]["status"] == "ok")
print("numpy" in sys.modules)
manager.shutdown_kernel(now=True)
"""


def build_into(directory):
    subprocess.run([sys.executable, "-m", "build", "--outdir", directory, ROOT], check=True, capture_output=True)


@pytest.fixture
def sources(made_once):
    directory = made_once("dist", build_into)
    (wheel,), (sdist,) = directory.glob("*.whl"), directory.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_tour_and_the_model_example_run_and_every_file_is_there(lab, sources, tmp_path, hub_cache, kind):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    env = lab.env | {"PYTHONPATH": "", "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "GPUWS_BACKEND": "auto"}

    def run(program, *arguments):
        finished = subprocess.run(
            [programs / program, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    run("pip", "install", "--no-compile", sources[kind], "nbconvert")
    package, *names = run("python", "-c", CHECK).splitlines()
    assert package.startswith(str(tmp_path))
    assert {"py.typed", "gpuws.cuh", *os.listdir(ROOT / "nbextension")} <= set(names)
    assert "backend" in run("gpuws", "doctor")
    assert run("python", "-c", KERNEL).split() == ["Python", "(gpuws)", "SpareProvisioner", "True", "False"]
    assert "created" in run("ipython", "--ext=gpuws", "-c", "%gpu a = xp.asarray([1])")
    run("jupyter", "nbconvert", "--execute", "--to=notebook", f"--output-dir={tmp_path}", ROOT / "notebooks/tour.ipynb")
    assert "reused (modified" in str(nbformat.read(tmp_path / "tour.ipynb", as_version=4))
    run("jupyter", "nbconvert", "--to=html", "tour.ipynb")
    assert "host backend" in (tmp_path / "tour.html").read_text()
    if kind != "sdist":  # The wheel was built from it.
        hub_cache("distilbert/distilgpt2")
        check_that_the_readmes_model_survives_a_crash(lab, programs / "python", Path(package))


def test_an_editable_install_has_the_kernel_too(lab, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    installed = lab.python("-m", "pip", "--python", python, "install", "--no-compile", "-e", ROOT, PYTHONPATH="")
    assert installed.returncode == 0, installed.stderr
    said = subprocess.check_output([python, "-c", KERNEL], cwd=tmp_path, env=lab.env | {"PYTHONPATH": ""}, text=True)
    assert said.split() == ["Python", "(gpuws)", "SpareProvisioner", "True", "False"]


def check_that_the_readmes_model_survives_a_crash(lab, python, package):
    require("transformers")
    # The tests' own frameworks are found after all that was installed here, which saves installing gigabytes.
    (package.parent / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    k = lab.kernel(load=False, python=python, PYTHONPATH=ROOT / "tests/helpers", HF_HUB_OFFLINE=1, GPUWS_BACKEND="auto")
    first = k.attempt(example)  # Transformers writes to stderr.
    assert first.text.count("created") == 1, first
    k.run("model.lm_head.weight.data[0, 0] = 7")
    k.restart(crash=True)
    second = k.attempt(example)
    assert second.text.count("reattached") == 1, second
    assert k.value("model.lm_head.weight[0, 0].item(), __import__('gpuws').__path__") == (7, [str(package)])


def test_it_installs_beside_colabs_pins_and_runs_the_tour_and_a_restart(lab, sources, tmp_path):
    venv.create(tmp_path / "env")
    python, pins = tmp_path / "env/bin/python", ROOT / "tests/samples/colab_pins.txt"

    def pip(*arguments):
        finished = lab.python("-m", "pip", "--python", python, *arguments, PYTHONPATH="")
        assert finished.returncode == 0, finished.stderr
        return set(finished.stdout.splitlines())

    pip("install", "--no-compile", "--requirement", pins)
    before = pip("freeze")
    pip("install", "--no-compile", sources["wheel"])
    after = pip("freeze")
    assert before <= after and "ipython==7.34.0" in after
    added = {line.split()[0].partition("==")[0].replace("_", "-") for line in after - before}
    assert added == {"gpuws", "inotify-simple", "msgspec", "pyelftools"}

    k = lab.kernel(load=False, python=python, PYTHONPATH=ROOT / "tests/helpers", GPUWS_BACKEND="host")
    cells = [
        cell for cell in nbformat.read(ROOT / "notebooks/tour.ipynb", as_version=4).cells if cell.cell_type == "code"
    ]
    results = [k.attempt(cell.source) for cell in cells]
    failed = [r.traceback for r, cell in zip(results, cells, strict=True) if r.error and not cell.metadata.get("tags")]
    said = "".join(result.text for result in results)
    assert failed == [] and "reused (modified" in said and "Please report this" not in said
    k.run(LOAD, "%gpu free --all", "%gpu --keep kept = xp.asarray([1])\n%gpu plain = xp.asarray([2])", "kept += 1")
    assert "inotify" not in k.run("%gpu doctor")
    assert k.value("gpuws.__file__").startswith(str(tmp_path)) and "%gpu why kept" in k.complete("%gpu why ke")
    k.run("import weakref; x = gpuws.xp.ones(9); alive = weakref.ref(x)", "x")
    k.run(*k.value("[holder.release for holder in ws.why('x').holders]"))
    assert k.value("alive() is None")
    k.restart()
    assert "kept: 8 B waiting" in k.run(LOAD) and k.value("(list(ws), ws['kept'].tolist())") == (["kept"], [2])
