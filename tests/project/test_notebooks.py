"""The notebooks and the README's example run as they stand."""

import os
import re
import runpy
import shutil
import subprocess

import clusters
import nbformat
import pytest
from harness import BACKEND, ROOT, lacking, require

README_EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def run_notebook(k, name):
    """Return each code cell's text output."""
    outputs = []
    for cell in nbformat.read(ROOT / "notebooks" / name, as_version=4).cells:
        if cell.cell_type != "code":
            continue
        assert not cell.outputs
        if "kills-the-kernel" in cell.metadata.get("tags", ()):
            k.start(cell.source)
            assert k.manager.provisioner.process.wait(60) < 0
            k.restart(crash=True)
        else:
            outputs.append(k.run(cell.source))
    assert k.value("__import__('gpuws').workspace().snapshot().device_bytes") == 0
    return "\n".join(outputs)


def test_the_tour_gives_the_same_temperatures_twice(lab):
    k = lab.kernel(load=False)
    outputs = [run_notebook(k, "tour.ipynb") for _ in range(2)]
    first, second = (re.findall(r"peak (\S+) degrees, total heat (\d+)", output) for output in outputs)
    (first_peak, first_heat), (peak, heat) = first
    assert second == first
    assert float(peak) < float(first_peak) < 100 and int(heat) == pytest.approx(int(first_heat), rel=1e-4)
    for output in outputs:
        assert "reused (modified since it was declared)" in output and "del corner" in output
        assert "backend: 1 array, 4.0 MiB in use" in output


def test_the_link_that_run_py_prints_opens_the_tour(lab):
    require("jupyterlab")
    _, (*program, folder, address) = runpy.run_path(ROOT / "run.py")["COMMANDS"]["tour"]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--ServerApp.jpserver_extensions=jupyter_lsp=False"]
    server = lab.spawn(*program, ROOT / folder, address, *options, JUPYTER_RUNTIME_DIR=lab.directory / "jupyter")
    link = next(line for line in server.stderr if "?token=" in line)
    assert "/lab/tree/tour.ipynb?token=" in link and (ROOT / folder / "tour.ipynb").is_file()


def test_jupyterlabs_yarn_runs_from_an_environment_in_the_checkout(tmp_path):
    """Node reads the nearest package.json above a script to learn what kind of module it is."""
    require("jupyterlab")
    from jupyterlab.commands import YARN_PATH

    node = shutil.which("node") or lacking("Node.js")
    shutil.copy(ROOT / "package.json", tmp_path)
    (tmp_path / ".venv").mkdir()
    yarn = shutil.copy(YARN_PATH, tmp_path / ".venv")
    env = os.environ | {"HOME": str(tmp_path)}
    finished = subprocess.run([node, yarn, "config", "--json"], cwd=tmp_path / ".venv", env=env, capture_output=True)
    assert (finished.returncode, finished.stderr) == (0, b"")


def test_the_crash_twice(lab):
    k = lab.kernel(load=False)
    for output in (run_notebook(k, "crash.ipynb") for _ in range(2)):
        assert "samples, inside (rescued), tally (rescued)" in output
        assert (output.count("created"), output.count("reattached")) == (3, 3)
        assert float(re.search(r"finished: (\S+)", output)[1]) == pytest.approx(3.14159, abs=2e-3)


@pytest.mark.slow
def test_the_cluster_and_its_restart(lab):
    require("distributed")
    require("zarr")
    lab.env |= clusters.environment(lab.directory)
    k, notebook = lab.kernel(load=False), nbformat.read(ROOT / "notebooks/cluster.ipynb", as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]

    def run_all(sources):
        results = [k.attempt(source) for source in sources]  # Dask writes to stderr.
        assert not any(result.error for result in results), [result.traceback for result in results]
        return "\n".join(result.text for result in results)

    assert run_all(cells[:3]).count("8 chunks on 2 workers  22.5 MiB  created") == 2
    k.restart()  # The whole cluster goes with the kernel.
    output = run_all(cells)
    assert re.findall(r"MiB  (\w.*)", output.partition("name ")[0]) == ["reattached", "created"], output
    assert re.findall(r"warmest day.*: (\d+)", output) == ["200"] * 3 and "the first ones: True" in output
    assert "22.5 MiB  reused\n" in output and not clusters.chunks_with(lab.runtime_dir), output


@pytest.mark.gpu
@pytest.mark.occupies_card
def test_the_steering(lab):
    output = run_notebook(lab.kernel(load=False), "steering.ipynb")
    assert re.findall(r"hottest at (.*)", output) == ["x=16, y=20", "x=48, y=40"]
    assert "<Launch of heat: running" in output and "cancelled: True" in output


def test_the_steering_kernel_compiles(sh):
    require("cuda")
    assert sh.run(nbformat.read(ROOT / "notebooks/steering.ipynb", as_version=4).cells[2].source).startswith("heat(")


def run_noisily(k, sources):
    """Transformers and tqdm write to stderr."""
    results = [k.attempt(source) for source in sources]
    assert not any(result.error for result in results), [result.traceback for result in results]
    return "\n".join(result.text for result in results)


@pytest.mark.slow
def test_the_model_notebook_gives_the_numbers_of_plain_pytorch_and_does_no_work_twice(lab, hub_cache):
    require("transformers")
    if BACKEND == "host":  # A machine with a GPU may have no network, so there the notebook's other way is taken.
        hub_cache("distilbert/distilgpt2")
    k = lab.kernel(load=False, HF_HUB_OFFLINE=1)
    notebook = nbformat.read(ROOT / "notebooks/model.ipynb", as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    training = next(number for number, source in enumerate(cells) if source.startswith("%%gpu resume"))
    slower = [source.replace("RATE = 2e-4", "RATE = 1e-4") for source in cells]

    assert run_noisily(k, cells[:training]).count("created") == 2
    k.start(cells[training])
    assert k.manager.provisioner.process.wait(120) < 0
    k.restart(crash=True)
    resumed, again, changed = (run_noisily(k, sources) for sources in (cells, cells, slower))
    assert "training goes on" in resumed and "training finished" in again and "training starts over" in changed
    assert not re.search("created|rebuilt|torn|out of date|held by", resumed + again + changed)

    def losses(said):
        return re.findall(r"untrained loss.*|\d+ steps: the loss.*", said)

    k.run("%gpu free --all")
    for sources, outputs in (cells, [resumed, again]), (slower, [changed]):
        plain = (re.sub(r"%gpu --keep |%%gpu.*", "", each) for each in sources[: training + 1] if "kill" not in each)
        expected = losses(run_noisily(k, plain))
        assert len(expected) == 2 and all(losses(said) == expected for said in outputs)
    assert losses(changed) != losses(resumed)


@pytest.mark.slow
def test_the_readmes_loop_runs_once(lab, hub_cache):
    require("transformers")
    k, cells = lab.kernel(load=False, HF_HUB_OFFLINE=1), README_EXAMPLES[:2]
    if BACKEND == "host":
        hub_cache("distilbert/distilgpt2")
    else:
        cells[0] = re.sub(r"from_pretrained\(.*?\)", "from_config(transformers.GPT2Config(n_layer=6))", cells[0])
    assert "created" in run_noisily(k, cells)
    losses = k.value("losses")
    said = run_noisily(k, cells)
    assert "as before the run training" in said and "training finished" in said and k.value("losses") == losses


def test_the_readmes_example_of_arrays(lab):
    k = lab.kernel(load=False)
    assert k.run("%load_ext gpuws", README_EXAMPLES[2]).count("created") == 2
    assert k.value("isinstance(data, xp.ndarray)")
    assert "reused" in k.run(README_EXAMPLES[2]) and k.value("list(__import__('gpuws').workspace())") == ["data"]
