"""Data that a loop streams in or out is neither repeated nor lost."""

import pytest
from harness import require

from gpuws._runs import iterators

# As in Hugging Face's data sets, a loaded state takes effect with the next item, and leaves out the shuffle buffer.
STREAM = """
import cuts, random
random.seed(0); made = []
class Stream:
    def __init__(self, buffered): self.buffered, self.at, self.start = buffered, 0, 0
    def __iter__(self):
        self.at, self.start, buffer = self.start, 0, []
        while self.at < 6:
            self.at += 1; tick()
            buffer.append(self.at + random.random())
            if len(buffer) > self.buffered: yield buffer.pop(0)
        yield from buffer
    def state_dict(self): return dict(at=self.at)
    def load_state_dict(self, state): self.start = state["at"]
stream = Stream({buffered})
"""
TWO_EPOCHS = "for epoch in range(2):\n    for item in {iterable}:\n        made.append(item)"


@pytest.mark.parametrize("iterable", ["stream", "Stream(stream.buffered)"])
@pytest.mark.parametrize(("buffered", "loaded"), [(0, 9), (2, 15)])
def test_a_state_dict_is_used_where_it_gives_the_same_items(sh, monkeypatch, iterable, buffered, loaded):
    monkeypatch.setattr(iterators, "_TIME_PER_SAMPLING", 0)
    above, loop = STREAM.format(buffered=buffered), TWO_EPOCHS.format(iterable=iterable)
    sh.run(above, "cuts.plan()", loop)
    expected = sh.value("made")
    sh.run(above, "cuts.plan(True, 5)")
    assert sh.attempt(cell := f"%%gpu resume streaming\n{loop}").error == "KeyboardInterrupt"
    assert "goes on" in sh.run(above, "cuts.plan()", cell)
    assert sh.value("made, cuts.tick.count") == (expected, loaded)


@pytest.mark.parametrize(
    ("module", "writer", "step"),
    [
        ("pyarrow.parquet", "ParquetWriter('result', table.schema)", "write_table(table)"),
        ("matplotlib.backends.backend_pdf", "PdfPages('result')", "savefig(library.Figure())"),
    ],
)
def test_a_writer_that_would_begin_its_file_anew_is_refused_at_once(sh, module, writer, step):
    require(module.partition(".")[0])
    require("pyarrow")
    sh.run(f"import cuts, pyarrow, {module} as library; cuts.plan(); table = pyarrow.table(dict(x=[1]))")
    cell = f"%%gpu resume writing\nwith library.{writer} as out:\n    for i in range(6): tick(); out.{step}"
    assert "result is open for overwriting" in sh.refusal(cell)
    assert sh.value("cuts.tick.count") <= 1


@pytest.mark.parametrize(("kind", "piece"), [("StringIO", "'.'"), ("BytesIO", "b'.'")])
def test_a_file_in_memory_is_saved_as_any_variable_is(sh, kind, piece):
    sh.run("import cuts, io; cuts.plan()")
    for _ in range(2):
        sh.run(f"out = io.{kind}()", f"%%gpu resume writing\nfor i in range(3): tick(); out.write({piece})")
        assert sh.value("len(out.getvalue()), cuts.tick.count") == (3, 3)


def test_an_hdf5_file_is_flushed_with_each_save(forked):
    require("h5py")
    cell = "%%gpu resume writing\nwith h5py.File('o.h5', 'a') as f:\n    for i in range(6): tick(); f[str(i)] = i"
    forked.run("import cuts, h5py; cuts.plan(True, 4, 'kill')")
    forked.crash_in(cell)
    assert "goes on" in forked.run("import cuts, h5py", cell)
    assert forked.value("list(h5py.File('o.h5'))") == list("012345")
