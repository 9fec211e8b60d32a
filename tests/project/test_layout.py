"""The package's layers and its public face."""

import ast
import graphlib
import importlib.util
import sys

import pytest
from harness import ROOT

import gpuws

LAYERS = [
    {"__init__", "__main__"},
    {"_notebook"},
    {"_native", "_cluster"},
    {"_api"},
    {"_sharing"},
    {"_declare"},
    {"_checkpoints"},
    {"_objects"},
    {"_reclaim"},
    {"_report"},
    {"_store"},
    {"_inputs", "_holders"},
    {"_values"},
    {"_files"},
    {"_transfer"},
    {"_memory", "_keeper"},
    {"_library_internals"},
    {"_errors", "_origins"},
    {"_units", "_process", "_progress"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
# The packages or modules that may import each library. The frameworks are used only if the user has imported them.
HOMES = {
    **dict.fromkeys(["IPython", "ipykernel", "anywidget", "ipywidgets"], ("gpuws._notebook",)),
    **dict.fromkeys(["pickle", "_pickle", "cloudpickle"], ("gpuws._values",)),
    **dict.fromkeys(["torch", "jax", "numba", "pandas", "pyarrow", "transformers"], ()),
    **dict.fromkeys(["dask", "distributed"], ("gpuws._cluster",)),
    "cupy": ("gpuws._memory",),
    "cuda": ("gpuws._memory", "gpuws._native.compiler"),  # NVRTC needs no device.
}
# Attributes are told apart by name alone. Named tuples, `os`, ctypes and Dask have these, whatever gpuws defines.
LIBRARY_ATTRIBUTES = {"_asdict", "_exit", "_fields", "_handle", "_instances", "_replace"}
LIBRARY_ADAPTERS = ("gpuws._values.generators", "gpuws._values.adapters")  # Their job is a library's private state.


class Module:
    def __init__(self, path):
        parts = path.relative_to(ROOT).with_suffix("").parts
        self.name = ".".join(parts).removesuffix(".__init__")
        self.package = ".".join(parts[:-1])
        self.layer = parts[1]
        self.nodes = list(ast.walk(ast.parse(path.read_text())))

    def imports(self):
        """Dotted names, wherever they are imported: inside a function or for a type checker too."""
        for node in self.nodes:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), self.package)
                yield from (f"{base}.{alias.name}" for alias in node.names)

    def private_attributes_defined(self):
        names = []
        for node in self.nodes:
            if isinstance(node, ast.ClassDef):
                names += [part.name for part in node.body if isinstance(part, ast.FunctionDef)]
                names += [ast.unparse(part.targets[0]) for part in node.body if isinstance(part, ast.Assign)]
                names += [ast.unparse(part.target) for part in node.body if isinstance(part, ast.AnnAssign)]
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
                names.append(node.attr)
            elif isinstance(node, ast.Dict):  # A class may be made by `type`.
                names += [str(key.value) for key in node.keys if isinstance(key, ast.Constant)]
        return set(filter(is_private, names))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_on_self(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


@pytest.fixture(scope="module")
def modules():
    return {module.name: module for module in map(Module, sorted((ROOT / "gpuws").rglob("*.py")))}


def own_imports(module, modules):
    """For each import of gpuws's own: the module, and the name taken from it, if any."""
    for target in module.imports():
        if target in modules:
            yield modules[target], None
        elif target.startswith("gpuws."):
            source, _, name = target.rpartition(".")
            yield modules[source], name


def test_every_package_has_a_layer(modules):
    assert {module.layer for module in modules.values()} == DEPTH.keys()


def test_imports_point_down_only(modules):
    upward = [
        (module.name, target.name)
        for module in modules.values()
        for target, _ in own_imports(module, modules)
        if target.layer != module.layer and DEPTH[target.layer] <= DEPTH[module.layer]
    ]
    assert upward == []


def test_no_files_import_each_other_in_a_cycle(modules):
    graph = {name: {target.name for target, _ in own_imports(module, modules)} for name, module in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Its CycleError names the cycle.
    assert sorted(order) == sorted(modules)


def test_no_package_touches_the_private_names_of_another(modules):
    """An attribute that no package defines is a library's, such as `sys._getframe`, and is not judged here."""
    definers = {}
    for module in modules.values():
        for name in module.private_attributes_defined() - LIBRARY_ATTRIBUTES:
            definers.setdefault(name, set()).add(module.layer)
    touched = [
        (module.name, ast.unparse(node))
        for module in modules.values()
        if not module.name.startswith(LIBRARY_ADAPTERS)
        for node in module.nodes
        if isinstance(node, ast.Attribute) and not is_on_self(node)
        if module.layer not in definers.get(node.attr, {module.layer})
    ]
    imported = [
        (module.name, name)
        for module in modules.values()
        for target, name in own_imports(module, modules)
        if name and is_private(name) and target.layer != module.layer
    ]
    assert touched + imported == []


def test_each_library_stays_in_its_place(modules):
    strays = [
        (module.name, target)
        for module in modules.values()
        for target in module.imports()
        if not module.name.startswith(HOMES.get(target.partition(".")[0], "gpuws"))
    ]
    assert strays == []


def test_the_keeper_needs_only_the_standard_library(modules):
    imports = [target for module in modules.values() if module.layer == "_keeper" for target in module.imports()]
    outside = {target.partition(".")[0] for target in imports if not target.startswith("gpuws._keeper.")}
    assert outside - sys.stdlib_module_names == set()


def test_only_the_supported_names_are_public():
    assert {name for name in dir(gpuws) if not name.startswith("_")} | {"xp"} == set(gpuws.__all__)
