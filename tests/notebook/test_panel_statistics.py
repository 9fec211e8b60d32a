"""The statistics of a row, against values worked out by hand or by NumPy."""

import numpy as np
import pytest
from harness import BACKEND, MiB
from panel_client import PanelClient


@pytest.fixture
def statistics(k):
    panel = PanelClient(k).show("import ml_dtypes\nnan, inf = np.nan, np.inf\n%gpu panel")

    def of(code, name="a"):
        k.run(code)
        answer = panel.click("statistics", name)
        return answer.get("statistics", answer)

    yield of
    del k.client.get_iopub_msg
    k.run("__import__('ipywidgets').Widget.close_all()")


@pytest.mark.parametrize(
    ("array", "figures", "nans", "infinities", "counted"),
    [
        ("np.array([1, 2, 6], 'f4')", ("1", "6", "3"), 0, 0, 3),
        ("np.array([1, nan, inf, -inf, 3, nan])", ("1", "3", "2"), 2, 2, 2),
        ("np.array([nan, nan], 'f2')", (None, None, None), 2, 0, 0),
        ("np.full(1000, 60000, 'f2')", ("60000", "60000", "60000"), 0, 0, 1000),
        ("np.array([-1.5, nan, 2.5], ml_dtypes.bfloat16)", ("-1.5", "2.5", "0.5"), 1, 0, 2),
        ("np.array([True, False, True, True])", ("0", "1", "0.75"), 0, 0, 4),
        ("np.array([3 + 4j, 1j, complex(nan, 0)], 'c8')", ("1", "5", "3"), 1, 0, 2),
        ("np.array([-128, 127], 'i1')", ("-128", "127", "-0.5"), 0, 0, 2),
        ("np.array([2**64 - 1, 2**64 - 3], 'u8')", (str(2**64 - 3), str(2**64 - 1), "1.84467e+19"), 0, 0, 2),
        ("np.array([1.5e308, 1.5e308, -1.5e308])", ("-1.5e+308", "1.5e+308", "5e+307"), 0, 0, 3),
        ("np.array(7.0)", ("7", "7", "7"), 0, 0, 1),
        ("np.zeros((0, 3))", (None, None, None), 0, 0, 0),
    ],
)
def test_figures(statistics, array, figures, nans, infinities, counted):
    found = statistics(f"%gpu a = {array}")
    assert (found["minimum"], found["maximum"], found["mean"]) == figures
    assert (found["nans"], found["infinities"], sum(found["histogram"])) == (nans, infinities, counted)


def test_an_array_of_several_pieces_agrees_with_numpy(statistics):
    expression = "np.random.default_rng(1).normal(size=(2500, 2000)).T"
    found, expected = statistics(f"%gpu a = {expression}"), eval(expression)
    figures = [float(found[key]) for key in ("minimum", "maximum", "mean")]
    assert figures == pytest.approx([expected.min(), expected.max(), expected.mean()], rel=1e-5)
    assert found["histogram"] == np.histogram(expected, 32)[0].tolist()


def test_small_integers_get_a_bin_each(statistics):
    assert statistics("%gpu a = np.array([2, 2, 3, 5, 6, 6, 6])")["histogram"] == [2, 1, 0, 1, 3]


def test_the_heat_map_takes_the_two_longest_axes(statistics):
    image = "image = np.zeros((128, 4, 3)); image[:, :, 0] = [0, 1, 5, nan]\n%gpu a = image\ndel image"
    heat_map = statistics(image)["heatMap"]
    assert (heat_map["index"], heat_map["low"], heat_map["high"]) == ("[::2, :, 0]", "0", "5")
    assert heat_map["shades"] == [[0, 51, 255, -1]] * 64


def test_members_ordinary_views_and_parked_arrays(k, statistics):
    assert statistics("%gpu w = {'p': xp.ones(3), 'q': xp.full(3, 4)}", "w['q']")["mean"] == "4"
    assert "Open one of its arrays" in statistics("pass", "w")["error"]
    assert statistics("v = xp.arange(10)[1::4]", "v")["mean"] == "5"
    assert statistics("%gpu park w", "w['p']")["mean"] == "1"
    assert k.value("row('w').location") == "parked"


def test_it_needs_no_large_temporary(k, statistics):
    k.run(f"%gpu a = xp.ones({128 * MiB}, 'u1')", "a[0] = 0\n%gpu trim")
    if BACKEND == "cuda":
        watch = """
            class Watch(xp.cuda.MemoryHook):
                name, total = 'watch', 0
                def alloc_preprocess(self, device_id, mem_size): Watch.total += mem_size
            watch = Watch(); watch.__enter__()
            def peak(): watch.__exit__(); return Watch.total
            pooled = xp.get_default_memory_pool().total_bytes()
            def left(): return xp.get_default_memory_pool().total_bytes() - pooled
        """
    else:
        watch = """
            import tracemalloc; tracemalloc.start()
            def peak(): return tracemalloc.get_traced_memory()[1]
            def left():
                traces = tracemalloc.take_snapshot().traces; tracemalloc.stop()
                return sum(trace.size for trace in traces if trace.domain == np.lib.tracemalloc_domain)
        """
    assert statistics(watch)["histogram"] == [1, 128 * MiB - 1]
    assert 0 < k.value("peak()") < 96 * MiB
    assert k.value("left()") < 1024  # Nothing stays behind, in the user's pool or as an array.
