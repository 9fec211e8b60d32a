"""What `%%gpu resume` costs a loop, and how soon a cell is under way again."""

import statistics
import tempfile
import time

from bench_training import DECLARATIONS, SETUP, met, slowdown
from common import ON_GPU, gpuws_kernel, ms

STEPS = 400 if ON_GPU else 40
BATCH = 10_000
RESUME = "%%gpu resume training\n"
# The cells call builtins, so that the benchmark's own state is no input of theirs and no part of what a run saves.
CLOCK = f"""
import builtins
marks, is_stopping = [], False
def tick():
    marks.append(time.perf_counter())
    if is_stopping: raise KeyboardInterrupt
def stop_once_saved(number):
    if is_stopping: tick()
    if number == {BATCH}: saves.clear()
    if number >= {BATCH}:
        if saves: raise KeyboardInterrupt
        internals.make_save_due(); time.sleep(0.05)
builtins.mark, builtins.after_batch = tick, stop_once_saved
"""
TRAINING = f"for _ in range({STEPS}):\n    mark(); step(model, opt, loss_of)"
EMPTY = "mark()\nfor _ in range(10_000_000): pass\nmark()"

LOADER = f"""
torch.manual_seed(0)
images = torch.utils.data.TensorDataset(torch.rand({32 * (BATCH + 1000)}, 16))
loader = torch.utils.data.DataLoader(images, 32, shuffle=True)
"""
# One real step puts the model and the optimizer's state among what has to come back.
BATCHES = "step(model, opt, loss_of)\nfor number, batch in enumerate(loader): after_batch(number)"
SKIPPING = f"""
model.load_state_dict((saved := torch.load(file))[0]); opt.load_state_dict(saved[1]); del saved
for number, batch in enumerate(loader):
    if number == {BATCH}: mark()
"""


def marks_of(k, *cells, stop_at_first=False):
    """The seconds from sending the first cell to each mark, and to the end of the last cell."""
    k.run(f"marks.clear(); is_stopping = {stop_at_first}")
    began = time.perf_counter()
    for cell in cells:
        result = k.attempt(cell)
        assert result.error in (None, "KeyboardInterrupt"), result.traceback
    ended = time.perf_counter()
    return [moment - began for moment in (*k.value("marks"), ended)]


def declarations(rate):
    return DECLARATIONS.format(keep="%gpu --keep ", model="llama").replace("1e-5", str(rate))


def run(lab):
    k = gpuws_kernel(lab)
    k.run(SETUP, CLOCK)
    yield from empty_loop(k)
    yield from training(k)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield from passing_over_batches(k, f"{folder}/checkpoint.pt")


def empty_loop(k):
    def per_iteration(cell):
        rounds = [marks_of(k, cell) for _ in range(3)]
        return statistics.median(end - start for start, end, _ in rounds) / 1e7

    mine, plain = per_iteration(f"%%gpu resume --fresh empty\n{EMPTY}"), per_iteration(EMPTY)
    figures = f"{(mine - plain) * 1e6:.3f} us added", f"{plain * 1e6:.3f} us"
    yield "Each of ten million empty iterations", *figures, "0.2 us", mine - plain <= 0.2e-6


def training(k):
    k.run("%gpu free --all", DECLARATIONS.format(keep="", model="llama"))
    plain = marks_of(k, TRAINING.replace(str(STEPS), str(STEPS // 4)))[5:-1]
    k.run("del model, opt; ws.trim();", declarations(1e-5), "saves.clear()")
    mine = marks_of(k, RESUME + TRAINING)[5:-1]
    title = f"A 1B model with AdamW in a resume cell, {STEPS} steps with {k.value('len(saves)')} saves"
    yield slowdown(title, mine, plain)

    (taken,) = marks_of(k, declarations(1e-5), RESUME + TRAINING)
    yield "Run All after the finished run", ms(taken), "", "1 s", met(taken <= 1)
    taken, _ = marks_of(k, declarations(2e-5), RESUME + TRAINING, stop_at_first=True)
    yield "Run All with a new learning rate, until the first step", ms(taken), "", "1 s", met(taken <= 1)


def passing_over_batches(k, file):
    k.run("%gpu free --all", declarations(1e-5), LOADER, f"file = {file!r}")
    marks_of(k, RESUME + BATCHES)
    k.run("torch.save([model.state_dict(), opt.state_dict()], file)", declarations(1e-5), LOADER)
    mine, _ = marks_of(k, RESUME + BATCHES, stop_at_first=True)
    assert k.value("number") > BATCH, "the run started over"
    peer, _ = marks_of(k, SKIPPING, stop_at_first=True)
    title = f"From the cell's start to its first new step, past batch {BATCH:,} of a shuffled loader"
    yield title, ms(mine), f"{ms(peer)} (`torch.load` from RAM, and skipping)", "1 s", met(mine <= 1)
