"""What protecting a training loop costs, beside plain PyTorch and its `async_save`."""

import itertools
import statistics

from common import ON_GPU, gpuws_kernel, ms, size

SECONDS = 60 if ON_GPU else 4
SHRINK = 1 if ON_GPU else 32
SETUP = f"""
import torch, transformers
device = {"cuda" if ON_GPU else "cpu"!r}
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers={16 if ON_GPU else 2}, hidden_size={2048 // SHRINK}, intermediate_size={8192 // SHRINK},
        vocab_size={32000 // SHRINK}, num_attention_heads=32, num_key_value_heads=8,
    )
    with torch.device(device): return transformers.AutoModelForCausalLM.from_config(config)
tokens = torch.arange({512 if ON_GPU else 16}, device=device).repeat(4, 1)
def loss_of(model):
    with torch.autocast(device, enabled={ON_GPU}): return model(tokens, labels=tokens).loss
def tiny():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range({8 if ON_GPU else 6}))).to(device)
rows = torch.ones(8, 32, device=device)
def tiny_loss_of(model): return model(rows).square().mean()
def step(model, opt, loss_of, before_step=lambda: None):
    loss = loss_of(model); loss.backward(); before_step(); opt.step(); opt.zero_grad()
    return loss.item()
def free_on_card(): return {"torch.cuda.mem_get_info()[0]" if ON_GPU else "-ws.snapshot().device_bytes"}
saves = []
internals.announce_automatic_checkpoints(lambda word: word == "copied" and saves.append(time.perf_counter()))
"""
DECLARATIONS = "{keep}model = {model}()\n{keep}opt = torch.optim.AdamW(model.parameters(), 1e-5)"
# The first steps make the optimizer's state, and fill PyTorch's cache.
LOOP = """
for _ in range(5): step(model, opt, {loss})
free_at_first, ends = free_on_card(), [time.perf_counter()]
while ends[-1] < ends[0] + {seconds}:
    step(model, opt, {loss}); ends.append(time.perf_counter())
added = free_at_first - free_on_card()
"""
# Staging goes to pinned memory that is used again, on its own thread and stream, beside forward and backward.
PEER = f"""
import shutil, tempfile, warnings
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
warnings.simplefilter("ignore")
stager = DefaultStager(StagingOptions({ON_GPU}, False, True, {ON_GPU}))
stager._state_dict_stager.close = lambda: None  # PyTorch 2.11 would drop the pinned memory after each use.
def state(): return {{"model": model.state_dict(), "opt": opt.state_dict()}}
stager.stage(state()).result()
with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
    start = time.perf_counter()
    saving = dcp.async_save(state(), checkpoint_id=folder, no_dist=True, async_stager=stager)
    step(model, opt, loss_of, saving.staging_completion.result)
    with_save = time.perf_counter() - start
    saving.upload_completion.result()
    until_whole = time.perf_counter() - start
"""


def train(k, model, loss, seconds, is_kept):
    """The moment at which each step ended."""
    k.run("%gpu free --all", "model = opt = None; saves.clear(); ws.trim();")
    k.run(DECLARATIONS.format(keep="%gpu --keep " if is_kept else "", model=model))
    k.run(LOOP.format(loss=loss, seconds=seconds))
    return k.value("ends")


def per_step(ends):
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def step_times(ends):
    return [later - earlier for earlier, later in itertools.pairwise(ends)]


def slowdown(title, ends, plain_ends):
    """The machine's speed drifts between two loops by more than the target. What a loop loses to pauses does not."""
    mine, plain = per_step(ends), per_step(plain_ends)
    lost, plain_lost = (per_step(each) / statistics.median(step_times(each)) - 1 for each in (ends, plain_ends))
    figure = f"{ms(mine)} a step, {mine / plain - 1:+.1%}; {lost:+.1%} on its own median"
    peer = f"{ms(plain)}; {plain_lost:+.1%} on its own median (plain PyTorch)"
    return title, figure, peer, "+2%", met(mine <= 1.02 * plain)


def met(condition):
    return condition if ON_GPU else None


def stalls(ends, saves):
    """What each checkpoint added to the step in which it was taken."""
    times = step_times(ends)
    return [times[sum(end < save for end in ends) - 1] - statistics.median(times) for save in saves if save > ends[0]]


def run(lab):
    k = gpuws_kernel(lab)
    k.run(SETUP)
    rounds = [[train(k, "tiny", "tiny_loss_of", 2.4, kept) for kept in (True, False)] for _ in range(3)]
    middle = sorted(rounds, key=lambda pair: per_step(pair[0]) / per_step(pair[1]))[1]
    yield slowdown("Training a tiny model that is kept", *middle)

    plain = train(k, "llama", "loss_of", SECONDS / 6, is_kept=False)
    ends = train(k, "llama", "loss_of", SECONDS, is_kept=True)
    saves, added, nbytes = k.value("saves, added, row('model').nbytes + row('opt').nbytes")
    yield slowdown(f"A 1B model with AdamW, {size(nbytes)}, trained for {SECONDS} s", ends, plain)
    again = per_step(train(k, "llama", "loss_of", SECONDS / 6, is_kept=False))
    drift = f"{ms(again)} a step, {again / per_step(plain) - 1:+.1%}"
    yield "The plain loop again, which shows the machine's drift", "", drift, "", None
    yield "Device memory that its automatic checkpoints add", size(max(added, 0)), "", "none", met(added <= 0)
    lost = max(later - earlier for earlier, later in itertools.pairwise([*saves, ends[-1]]))
    figure = f"{ms(lost)}; the first of {len(saves)} is whole after {ms(saves[0] - ends[0])}"
    yield "The most that a kill would lose", figure, "", "10 s", met(lost <= 10)

    stall = statistics.median(stalls(ends, saves))
    result = k.attempt(PEER)
    if result.error is None:
        with_save, until_whole = k.value("with_save, until_whole")
        peer = f"{ms(with_save - per_step(plain))}, and whole after {ms(until_whole)} (`async_save` to RAM)"
    else:
        peer = f"`async_save` failed: {result.traceback.splitlines()[-1]:.100}"
    yield "The loop's stall for one automatic checkpoint", ms(stall), peer, "200 ms", met(stall <= 0.2)
