"""Settings, and the choice of backend."""

import shutil
import subprocess

import pytest

from gpuws._memory.system import available_ram
from gpuws._units import format_size, parse_size

DECLARE = "import gpuws; ws = gpuws.workspace(); a = ws.declare('a', lambda: 1); b = ws.declare('b', lambda: 1)"


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("512MiB", 512 << 20), ("1.5 GiB", 3 << 29), ("2g", 2 << 30), ("2GB", 2 * 10**9), (" 100 ", 100), ("7B", 7)],
)
def test_sizes(text, nbytes):
    assert parse_size(text) == nbytes


def test_sizes_are_shown_in_the_unit_that_fits():
    sizes = (0, 1023, 1024, (1 << 20) - 1, 48 << 30, None)
    assert [*map(format_size, sizes)] == ["0 B", "1023 B", "1.0 KiB", "1.0 MiB", "48.0 GiB", "unavailable"]


def test_the_environment_gives_the_defaults(lab):
    code = "import gpuws; w = gpuws.workspace(); print(w.capacity, w.linger, w.reclaim, w.auto_park, w.name)"
    assert lab.script(code) == "None 1800.0 True True None"
    env = {"GPUWS_CAPACITY": "1KiB", "GPUWS_LINGER": "5", "GPUWS_RECLAIM": "off", "GPUWS_WORKSPACE": "mine"}
    assert lab.script(code, **env) == "1024 5.0 False True mine"


@pytest.mark.parametrize(
    ("variable", "value"),
    [("GPUWS_BACKEND", "gpu"), ("GPUWS_CAPACITY", "lots"), ("GPUWS_LINGER", "-1"), ("GPUWS_RECLAIM", "maybe")],
)
def test_a_bad_variable_is_named(lab, variable, value):
    stderr = lab.python("-c", "import gpuws; gpuws.workspace()", **{variable: value}).stderr
    assert f"{variable} cannot be {value!r}. Set it to" in stderr and "gpuws/" not in stderr


def test_config_works_before_and_after_loading(lab):
    k = lab.kernel(load=False)
    k.run("%config GPUWorkspace.linger = 600", "%load_ext gpuws", "%config GPUWorkspace.capacity = '512MiB'")
    k.run("import gpuws; ws = gpuws.workspace()", "%gpu x = [1]")
    assert "cannot be 'lots'" in k.attempt("%config GPUWorkspace.capacity = 'lots'").stderr
    other = "host" if k.value("ws.snapshot().backend") == "cuda" else "cuda"
    assert "cannot change once" in k.attempt(f"%config GPUWorkspace.backend = {other!r}").stderr
    assert k.value("(ws.linger, ws.capacity, ws.backend == ws.snapshot().backend)") == (600, 512 << 20, True)
    assert "GPUWS_LINGER" in k.run("%config GPUWorkspace")


def test_without_a_gpu_cuda_is_an_error_and_auto_says_why_once(lab):
    refused = lab.python("-c", DECLARE, GPUWS_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert refused.returncode == 1 and "The backend is set to cuda, but" in refused.stderr
    assert "gpuws/" not in refused.stderr
    automatic = lab.python("-c", DECLARE, GPUWS_BACKEND="auto", CUDA_VISIBLE_DEVICES="")
    assert automatic.returncode == 0 and automatic.stderr.count("using host memory and NumPy, as") == 1


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    ("version", "expected"), [(12080, '[cuda12]"'), (13000, '[cuda13]"'), (11080, "update it for CUDA 12")]
)
def test_with_a_driver_and_no_cupy_auto_names_the_extra(lab, tmp_path, version, expected):
    source = f"int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}"
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    code = f"import sys; sys.modules['cupy'] = None; {DECLARE}"
    finished = lab.python("-c", code, GPUWS_BACKEND="auto", LD_LIBRARY_PATH=tmp_path)
    assert finished.returncode == 0 and expected in finished.stderr


@pytest.mark.parametrize(
    ("membership", "directory", "files"),
    [
        ("0::/a/b", "a", {"memory.max": 1000, "memory.current": 700, "memory.stat": "inactive_file 50\nanon 9"}),
        (
            "4:memory:/a",
            "memory/a",
            {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 50"},
        ),
    ],
)
def test_a_cgroups_limit_bounds_the_available_ram(tmp_path, membership, directory, files):
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{membership}\n")
    (tmp_path / directory).mkdir(parents=True)
    for name, contents in files.items():
        (tmp_path / directory / name).write_text(f"{contents}\n")
    assert available_ram(tmp_path / "cgroup", tmp_path) == 350
