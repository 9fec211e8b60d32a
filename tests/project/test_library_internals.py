"""What gpuws relies on in other libraries, and what it leaves as it found it."""

import importlib
import json
import threading

from harness import require

from gpuws._library_internals import fits

IMPORT_ALL = """
import importlib, importlib.util, json
from gpuws._library_internals import RELIANCES, missing_names
checked = {}
for key, reliance in RELIANCES.items():
    if not importlib.util.find_spec(reliance.module.partition(".")[0]):
        continue
    try:
        importlib.import_module(reliance.module)
    except ImportError as error:
        if "libcurand" not in str(error):  # A machine with no GPU may lack it.
            raise
    checked[key] = missing_names(key)
print(json.dumps(checked))
"""


def test_every_patch_and_private_name_fits_the_installed_libraries(lab):
    checked = json.loads(lab.script(IMPORT_ALL))
    assert "IPython's scripts" in checked
    assert {key: missing for key, missing in checked.items() if missing} == {}


def test_the_doctor_says_what_no_longer_fits_and_imports_no_library_to_find_out(k):
    assert "relies on" not in k.run("import sys, zipfile", "%gpu doctor")
    assert k.value("{'torch', 'jax', 'pandas', 'h5py', 'distributed'} & sys.modules.keys()") == set()
    said = " ".join(k.run("del zipfile._EndRecData", "%gpu doctor").split())
    assert "relies on zipfile._EndRecData, which the installed release lacks" in said


def test_the_audit_hook_is_not_installed_before_an_evaluation(lab):
    k = lab.kernel(load=False)
    k.run(
        "import sys; hooks = []", "sys.addaudithook(lambda e, _: hooks.append(e) if e == 'sys.addaudithook' else None)"
    )
    k.run("%load_ext gpuws", "import gpuws; gpuws.workspace().declare('a', lambda: 1);", "%gpu ls", "%gpu doctor")
    assert k.value("len(hooks)") == 0
    k.run("%gpu x = 1", "%gpu y = 2")
    assert k.value("len(hooks)") == 1


def test_a_table_is_refused_if_pandas_no_longer_fits(k):
    require("pandas")
    k.run("import sys, pandas as pd", "table = pd.DataFrame({'a': [1]})")
    k.run("internals_of_pandas = sys.modules.pop('pandas._libs.internals')")
    assert "relies on pandas._libs.internals" in k.refusal("%gpu --keep kept = table.copy()")
    k.run("sys.modules['pandas._libs.internals'] = internals_of_pandas")
    assert "created" in k.run("%gpu --keep kept = table.copy()")


def test_a_function_that_another_library_has_patched_still_fits(monkeypatch):
    run = threading.Thread.run
    importlib.import_module("concurrent.futures.thread")
    monkeypatch.setattr(threading.Thread, "run", lambda self: run(self))
    assert fits("idle threads")
    monkeypatch.delattr(threading.Thread, "run")
    assert not fits("idle threads")
