"""Libraries as inputs: where they lie, their lazy collections and their settings."""

import importlib.metadata
import os

import pytest
from harness import PRELUDE, require


def status(text):
    return text.splitlines()[-1].split("  ")[-1]


@pytest.mark.parametrize("is_installed", [True, False], ids=["pip install --target", "checkout"])
def test_a_library_outside_site_packages_is_not_followed_as_the_users_code(lab, tmp_path, is_installed):
    require("pandas")
    distribution = importlib.metadata.distribution("pandas")
    (target := tmp_path / "target").mkdir()
    for name in {file.parts[0] for file in distribution.files}:
        if is_installed or not name.endswith(".dist-info"):
            (target / name).symlink_to(distribution.locate_file(name))
    setup = f"sys.path.insert(0, {str(target)!r}); import pandas; from gpuws._origins import logic_digest"
    line = "%gpu --keep table = pandas.DataFrame({'a': [1.0, 2.0]}).rolling(1).mean()"
    kernel = lab.kernel()
    kernel.run(setup, line, "table.loc[0, 'a'] = 5; table.describe();")
    assert kernel.value("pandas.__file__").startswith(str(target))
    assert kernel.value("logic_digest.cache_info().currsize") == 0  # None of its functions was read.
    kernel.restart()
    assert status(kernel.run(PRELUDE, setup, line)) == "reattached (modified since it was declared)"


def test_the_users_module_beside_installed_ones_is_still_followed(sh, tmp_path):
    (tmp_path / "other-1.0.dist-info").mkdir()
    (tmp_path / "other-1.0.dist-info/RECORD").write_text("other.py,,\nmine_too/__init__.py,,\n")
    for name in ("other", "mine"):
        (tmp_path / f"{name}.py").write_text("N = 1\ndef make(): return N")
    cell = "%gpu a = other.make()\n%gpu b = mine.make()"
    said = sh.run("import mine, other", cell, "mine.N = other.N = 2", cell)
    assert list(map(status, said.splitlines())) == ["reused", "rebuilt (mine.make changed)"]


def test_a_function_that_makes_settings_is_reused_after_a_restart(lab):
    require("torch")
    above = """
        import torch
        def make():
            os.environ['PYTHONHASHSEED'] = '0'; torch.backends.cudnn.deterministic = True
            return np.ones(3)
    """
    kernel = lab.kernel()
    kernel.run(above, line := "%gpu --keep x = make()")
    kernel.restart()
    assert status(kernel.run(PRELUDE, "os.environ['OTHER'] = '1'", above, line)) == "reattached"


@pytest.mark.parametrize("read", ["os.environ['ROWS']", "os.environ.get('ROWS', '1')", "os.getenv('ROWS')"])
def test_a_users_module_depends_on_the_one_environment_variable_that_it_reads(sh, tmp_path, read):
    (tmp_path / "sized.py").write_text(f"import os, sys\ndef make(): return sys.modules['numpy'].ones(int({read}))")
    cell = "%gpu x = sized.make()"
    sh.run("sys.modules.pop('sized', None); import sized; os.environ['ROWS'] = '2'", cell)
    assert status(sh.run("os.environ['OTHER'] = '1'; sys.modules['other_name'] = os", cell)) == "reused"
    assert status(sh.run("os.environ['ROWS'] = '3'", cell)) == "rebuilt (sized.make changed)"
    sh.run("del os.environ['ROWS'], os.environ['OTHER'], sys.modules['other_name']")


def edit(path, text):
    """As if later, since Python tells an edit by the second."""
    moment = path.stat().st_mtime + 2
    path.write_text(text)
    os.utime(path, (moment, moment))


def test_a_large_checkout_counts_by_the_source_that_is_loaded(sh, tmp_path):
    (package := tmp_path / "large").mkdir()
    (package / "__init__.py").write_text("from . import sizes\n" + "# More of it.\n" * 50_000)
    (package / "sizes.py").write_text("calls = []\ndef size(): calls.append(1); return 1")
    line = "%gpu x = xp.ones(large.sizes.size())"
    assert status(sh.run("import importlib, large", line, "large.sizes.size();", line)) == "reused"
    edit(package / "sizes.py", "def size(): return 2")
    assert status(sh.run(line)) == "reused"
    assert status(sh.run("importlib.reload(large.sizes);", line)) == "rebuilt (large changed)"
    assert status(sh.run(line)) == "reused" and sh.value("len(x)") == 2


def test_a_module_that_only_the_declaration_imports_counts_after_a_restart(lab):
    (module := lab.directory / "mine.py").write_text("def make(): return 1")
    kernel, cell = lab.kernel(), "%%gpu build --keep x\nfrom mine import make\nx = make()"
    kernel.run(cell)
    kernel.restart()
    assert status(kernel.run(PRELUDE, cell)) == "reattached"
    edit(module, "def make(): return 2")
    kernel.restart()
    assert status(kernel.run(PRELUDE, cell)) == "rebuilt (mine changed)" and kernel.value("int(x)") == 2


def test_a_reloaded_module_is_not_read_from_its_earlier_source(sh, tmp_path):
    source = "SIZES = dict(a=1, b=2)\ndef size(): return SIZES[{!r}]"
    (tmp_path / "mine.py").write_text(source.format("a"))
    sh.run("import importlib, mine", "%gpu x = mine.size()")
    edit(tmp_path / "mine.py", source.format("b"))
    sh.run("importlib.reload(mine);", "%gpu x = mine.size()", "mine.SIZES['b'] = 3", "%gpu x = mine.size()")
    assert sh.value("int(x)") == 3


DASK = """
import dask, dask.array as da, dask.bag
k, data = 1, np.arange(8.0)
def scaled(block): return block * k
"""


@pytest.mark.parametrize(
    ("collection", "change"),
    [
        ("da.ones(8, chunks=4).map_blocks(scaled) + 1", "k = 2"),
        ("da.ones(8, chunks=4).map_blocks(lambda block: scaled(block)).sum()", "k = 2"),
        ("da.from_delayed(dask.delayed(scaled, pure=True)(data), (8,), float)", "k = 2"),
        ("da.from_array(data, chunks=4, name='data')[2:]", "data = data + 1; v = make()"),
        ("da.ones(8, chunks=4).map_blocks(np.add, k, name='added')", "k = 2; v = make()"),
        ("dask.delayed(scaled, pure=True)(data)", "k = 2"),
        ("dask.bag.from_sequence([1, 2]).map(scaled).sum()", "k = 2"),
    ],
)
def test_a_dask_collection_counts_by_its_tasks(sh, collection, change):
    require("dask")
    value = "np.asarray(v.compute(scheduler='threads'))"
    line = f"%gpu x = {value}"
    sh.run(DASK, f"def make(): return {collection}\nv = make()", line)
    assert status(sh.run(f"{value};", line)) == status(sh.run("v = make()", line)) == "reused"
    assert status(sh.run(change, line)).startswith("rebuilt")
    assert sh.value("x.tolist()") == sh.value(f"{value}.tolist()")


@pytest.mark.parametrize(
    ("library", "expression", "setting", "label"),
    [
        (
            "jax",
            "jax.random.uniform(jax.random.key(0), (3,))",
            "jax.threefry_partitionable(False)",
            "jax_threefry_partitionable",
        ),
        (
            "sklearn.preprocessing",
            "sklearn.preprocessing.Normalizer().fit_transform(np.eye(2))",
            "sklearn.config_context(transform_output='pandas')",
            "scikit-learn's transform_output",
        ),
    ],
)
def test_a_librarys_setting_rebuilds(sh, library, expression, setting, label):
    require(library.partition(".")[0])
    line = f"%gpu x = {expression}"
    assert status(sh.run(f"import {library}", line, line)) == "reused"
    assert status(sh.run(f"with {setting}:\n    {line}")) == f"rebuilt ({label} changed)"


def test_a_variable_that_only_a_query_names_counts(sh):
    require("pandas")
    line = "%gpu a = table.query('a > @least').a.to_numpy()"
    sh.run("import pandas; table = pandas.DataFrame({'a': [1, 2, 3]}); least = 1", line)
    assert status(sh.run(line)) == "reused"
    assert status(sh.run("least = 2", line)) == "rebuilt (least changed)"


LEAF = "w = torch.ones(2, requires_grad=True); "
OWN_DERIVATIVE = "f = jax.custom_vjp(lambda x: x); f.defvjp(lambda x: (x, None), lambda _, g: (g * {},))"


@pytest.mark.parametrize(
    ("library", "above", "expression", "unchanged"),
    [
        ("torch", LEAF + "(w * {}).sum().backward()", "w.grad[0]", "reused"),
        ("torch", LEAF + "(w * {}).sum().backward(); weights = [w]", "sum(p.grad[0] for p in weights)", "reused"),
        ("torch", LEAF + "w.register_hook(lambda g: g * {})", "torch.autograd.grad(w.sum(), w)[0][0]", "reused"),
        ("torch", LEAF + "loss = (w[0] - 1) * {}", "torch.autograd.grad(loss, w)[0][0]", "rebuilt"),
        ("jax", OWN_DERIVATIVE, "jax.grad(f)(1.0)", "reused"),
        ("numpy", "f = np.frompyfunc(lambda x: x * {}, 1, 1)", "f(1)", "rebuilt"),
    ],
)
def test_what_a_value_hides_counts_for_code_that_can_get_at_it(framework_kernel, library, above, expression, unchanged):
    require(library)
    for factor, word in (2, "created"), (2, unchanged), (3, "rebuilt"):
        said = framework_kernel.run(f"import {library}; {above.format(factor)};", f"%gpu x = float({expression})")
        assert status(said).startswith(word) and framework_kernel.value("float(x)") == factor


@pytest.mark.parametrize(
    ("above", "expression"),
    [
        ("plan = pl.scan_parquet('data/t.parquet')", "plan.collect()"),
        ("""query = "select a from read_parquet('data/t.parquet')\"""", "pl.SQLContext().execute(query).collect()"),
        ("pass", "pl.sql('select a from table1').collect()"),
    ],
    ids=["lazy frame", "file in a query", "variable in a query"],
)
def test_what_a_query_reads_counts(k, above, expression):
    require("polars")
    k.run("import polars as pl; os.makedirs('data', exist_ok=True)")
    for value in (1, 2):
        k.run(f"table1 = pl.DataFrame(dict(a=[{value}])); table1.write_parquet('data/t.parquet')", above)
        k.run(f"%gpu x = {expression}")
        assert k.value("x.item()") == value
