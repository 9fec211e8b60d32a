"""The re-run check for each kind of input, beside a hit in joblib.Memory's cache for the same call."""

import importlib.util

from common import MODEL_8B, ON_GPU, gpuws_kernel, measure, ms

SETUP = """
import contextlib, dataclasses, io, joblib, warnings
warnings.filterwarnings("ignore", "Persisting input arguments")
def work(value): return np.ones(4)
cached = joblib.Memory("joblib", verbose=0).cache(work)
def ours(repeats):
    gpu("x = work(value)")
    with contextlib.redirect_stdout(io.StringIO()) as said:
        taken = magic_seconds("x = work(value)", repeats)
    assert said.getvalue().count("  reused\\n") == repeats, said.getvalue()
    return taken
def theirs(repeats):
    cached(value)
    return seconds(lambda: cached(value), repeats)
@dataclasses.dataclass
class Record:
    id: int
    text: str
    score: float
"""
TABLE = """
import pandas
value = pandas.DataFrame(np.random.default_rng(0).random(({0}, 9)))
value["text"] = pandas.Series(["a", "some", "a few words"]).take(np.arange({0}) % 3).array
"""
RECORDS = {"dicts": "{'id': n, 'text': str(n), 'score': n / 7}", "dataclasses": "Record(n, str(n), n / 7)"}


def both(k, setup, repeats):
    k.run("value = None", setup)
    return measure(k, f"ours({repeats})"), measure(k, f"theirs({repeats if repeats > 10 else 1})")


def growth(what, few, many):
    return (
        f"The same with ten times the {what}",
        f"{many / few:.1f}x",
        f"{ms(few)} with a tenth",
        "12x",
        many <= 12 * few,
    )


def run(lab):
    if not all(map(importlib.util.find_spec, ["joblib", "pandas"])):
        yield "Re-run checks", "needs joblib and pandas", "", "", None
        return
    k = gpuws_kernel(lab)
    k.run(SETUP)
    mine, peer = both(k, "value = xp.ones(256)", 200)
    yield "Re-run check, small array", ms(mine), f"{ms(peer)} joblib.Memory", "1 ms", mine < 1e-3
    for name, record in RECORDS.items():
        (few, _), (mine, peer) = (both(k, f"value = [{record} for n in range({n})]", 5) for n in (30_000, 300_000))
        yield f"Re-run check, 300,000 {name}", ms(mine), f"{ms(peer)} joblib.Memory", "1 s", mine < 1
        yield growth(name, few, mine)
    (few, _), (mine, peer) = (both(k, TABLE.format(rows), 3) for rows in (1_200_000, 12_000_000))
    yield "Re-run check, 1 GB DataFrame with text", ms(mine), f"{ms(peer)} joblib.Memory", "1x", mine <= peer
    yield growth("rows", few, mine)
    if importlib.util.find_spec("transformers"):
        mine, peer = both(k, f"{MODEL_8B}value = model_8b()", 5)
        what = "Re-run check, 8B model" if ON_GPU else "Re-run check, a tiny model with the 8B model's 291 tensors"
        yield what, ms(mine), f"{ms(peer)} joblib.Memory", "150 ms", mine < 0.15
