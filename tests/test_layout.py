"""The package's layers and its public face."""

import ast

from harness import ROOT

import gpuws

LAYERS = [
    {"__init__", "__main__"},
    {"_notebook"},
    {"_native"},
    {"_core"},
    {"_transfer", "_keeper"},
    {"_memory"},
    {"_errors"},
    {"_units", "_process", "_progress"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = sorted((ROOT / "gpuws").rglob("*.py"))


def part_of(path):
    return path.relative_to(ROOT / "gpuws").parts[0].removesuffix(".py")


def imports_of(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_imports_point_down_only():
    upward = [
        (str(path), ".".join(target))
        for path in SOURCES
        for target in imports_of(path)
        if target[0] == "gpuws" and target[1] != part_of(path) and DEPTH[target[1]] <= DEPTH[part_of(path)]
    ]
    assert upward == []


def test_each_dependency_stays_in_its_place():
    homes = {"IPython": "_notebook", "ipykernel": "_notebook", "anywidget": "_notebook", "cupy": "_memory"}
    homes |= {"cuda": "_memory", "torch": None, "jax": None, "numba": None, "pickle": None}
    strays = [(str(p), t[0]) for p in SOURCES for t in imports_of(p) if homes.get(t[0], part_of(p)) != part_of(p)]
    assert set(strays) == {(str(ROOT / "gpuws/_native/compiler.py"), "cuda")}  # NVRTC needs no device.


def test_only_the_supported_names_are_public():
    assert {name for name in vars(gpuws) if not name.startswith("_")} | {"xp"} == set(gpuws.__all__)
