"""Real modules, optimizers and estimators train on as their twins do without gpuws, whatever has happened to them.

One kernel and one kill serve a whole batch. A model and its optimizer are two entries, so they must find each other.
"""

import importlib.util

import pytest
from harness import BACKEND, PRELUDE, repeats, require

pytestmark = pytest.mark.slow

EVERYDAY = """
nn:LSTM nn:LazyBatchNorm1d nn:LazyConv2d nn:MultiheadAttention optim:Adafactor optim:LBFGS optim:SparseAdam
schedule:SequentialLR altered:pruned altered:spectral_norm altered:for_quantized_training altered:quantized
altered:built_anew sklearn:linear_model.SGDClassifier sklearn:ensemble.RandomForestClassifier
"""
SETUP = """
import comparisons, logging, warnings
warnings.simplefilter("ignore"); logging.disable(logging.WARNING)
internals.record_patiently()
def keep(number, name):
    made = comparisons.make(name)
    globals().update({f"model{number}": made.model, f"rest{number}": [made.inputs, made.optimizer, made.schedule]})
def train(number, seed):
    try: return comparisons.train(comparisons.Subject(globals()[f"model{number}"], *globals()[f"rest{number}"]), seed)
    except Exception as error: return repr(error)
def digests(names): return {name: internals.digest(globals()[f"model{number}"]) for number, name in enumerate(names)}
def twin(name):
    made = comparisons.make(name)
    return [comparisons.train(made, seed) for seed in range(3)]
"""


@pytest.mark.parametrize("families", ["nn", "optim schedule altered", "transformers sklearn"][: repeats(1, 3)])
def test_training_goes_on_as_a_twins_does(lab, families):
    require("torch")
    k = lab.kernel()
    k.run(SETUP)
    whole_range = k.value(f"[f'{{f}}:{{name}}' for f in {families.split()} for name in comparisons.FAMILIES[f][1]]")
    absent = tuple(library for library in ("transformers", "sklearn") if not importlib.util.find_spec(library))
    names = [name for name in repeats(EVERYDAY.split(), whole_range) if not name.startswith(absent)]
    expected = k.value(f"[twin(name) for name in {names}]")

    def differing(seed):
        k.run(f"found = [train(number, {seed}) for number in range({len(names)})]")
        tolerance = 1e-4 if BACKEND == "cuda" else 0  # Some of its kernels add in any order.
        return {
            name: (found, twins[seed])
            for name, found, twins in zip(names, k.value("found"), expected, strict=True)
            if found != pytest.approx(twins[seed], rel=tolerance, abs=tolerance)
        }

    k.run(f"for pair in enumerate({names}): keep(*pair)")
    untrained = k.value(f"digests({names})")
    k.run("%gpu keep " + " ".join(f"model{number} rest{number}" for number in range(len(names))))
    k.run("%gpu checkpoint --label untrained")
    assert differing(0) == {}
    k.run("%gpu checkpoint --label trained")
    assert differing(1) == {}
    k.run("%gpu rollback --label untrained")
    assert differing(0) == {}
    k.restart(crash=True)
    k.run(PRELUDE, SETUP, "%gpu restore")
    assert differing(1) == {}
    k.run("%gpu rollback --label untrained")
    assert k.value(f"digests({names})") == untrained  # Or a run would take its model for changed.
    k.run("%gpu rollback --label trained")
    assert differing(1) == {}
    k.run("%gpu dump --to saved", "%gpu free --all", "gc.collect()", "%gpu restore --from saved")
    assert differing(2) == {}
