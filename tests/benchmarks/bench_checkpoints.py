"""Checkpoints and dumps of a 1B model with AdamW, beside torch.save, the bus and the disk."""

from common import MODEL_8B, ON_GPU, gpuws_kernel, measure, ms, size

SIZES = (
    "hidden_size=2048, intermediate_size=5632, vocab_size=32000"
    if ON_GPU
    else "hidden_size=128, vocab_size=999, intermediate_size=256"
)
TRAINING = f"""
import torch, transformers, safetensors.torch
from disk_rates import *
device = {"cuda" if ON_GPU else "cpu"!r}
def llama():
    config = transformers.LlamaConfig(num_hidden_layers=22, num_attention_heads=32, num_key_value_heads=4, {SIZES})
    with torch.device(device): return transformers.LlamaForCausalLM(config)
%gpu --keep model = llama()
%gpu --keep opt = torch.optim.AdamW(model.parameters())
tokens = torch.arange(16, device=device)[None]
def step(): model(tokens, labels=tokens).loss.backward(); opt.step(); opt.zero_grad()
step()
"""
LORA = """
import peft
%gpu --keep model = peft.get_peft_model(model_8b(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
%gpu --keep opt = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
step()
def held(): return (now := ws.snapshot()).device_bytes + now.parked_bytes
"""
BUS = """
def bus_rate(nbytes=1 << 30):
    source = torch.empty(nbytes, dtype=torch.uint8, device=device)
    target = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    return nbytes / seconds(lambda: target.copy_(source), 5)
"""


def rate(bytes_per_second):
    return f"{bytes_per_second / 1e9:.3g} GB/s"


def met(condition):
    return condition if ON_GPU else None


def run(lab):
    k = gpuws_kernel(lab)
    k.run(TRAINING, "for _ in range(2): step(); ws.checkpoint()")
    nbytes = k.value("ws.snapshot().checkpoints[0].nbytes")
    yield from on_the_device(k, f"1B model with AdamW, {size(nbytes)}")
    k.run("ws.drop_checkpoint('latest'); ws.drop_checkpoint('latest~1')")
    if ON_GPU:
        yield from to_the_host(k, nbytes)
    yield from on_disk(k, nbytes)
    yield from with_lora(k)


def on_the_device(k, what):
    """Each follows a step of training, or there would be nothing to copy."""
    taken, back = measure(k, "seconds(ws.checkpoint, 5, step)"), measure(k, "seconds(ws.rollback, 5, step)")
    with_state = measure(k, "seconds(ws.rollback, 5, lambda: (step(), opt.param_groups[0].update(lr=1.0)))")
    save = measure(k, "seconds(lambda: torch.save([model.state_dict(), opt.state_dict()], 'peer.pt'))")
    load = measure(k, "seconds(lambda: torch.load('peer.pt'))")
    k.run("os.unlink('peer.pt'); ws.trim();")
    title = f"A repeated checkpoint on the device, {what}"
    yield title, ms(taken), f"{ms(save)} (`torch.save`)", "25 ms", met(taken <= 0.025)
    for title, mine in ("A rollback", back), ("A rollback that also undoes a change of the learning rate", with_state):
        yield title, f"{ms(mine)}, {load / mine:.0f}x", f"{ms(load)} (`torch.load`)", "100x", met(load >= 100 * mine)


def with_lora(k):
    k.run("%gpu free --all", MODEL_8B, LORA, "model_bytes = row('model').nbytes; before = held()")
    taken = measure(k, "[seconds(lambda: ws.checkpoint(label=label), 3, step) for label in 'abc'][-1]")
    copies, model_bytes, added = k.value("len(ws.snapshot().checkpoints), model_bytes, held() - before")
    yield "A repeated checkpoint of an 8B model with LoRA", ms(taken), "", "30 ms", met(taken <= 0.03)
    figure = f"{size(added)}, {added / model_bytes:.2f} times the model"
    yield f"What {copies} such checkpoints hold", figure, "", "the frozen weights once", met(added < 1.1 * model_bytes)


def to_the_host(k, nbytes):
    k.run(BUS, "ws.capacity = ws.snapshot().device_bytes")
    first = measure(k, "seconds(ws.checkpoint, 2, step)")
    mine, bus = nbytes / measure(k, "seconds(ws.checkpoint, 5, step)"), measure(k, "bus_rate()")
    assert k.value("ws.snapshot().checkpoints[0].location") == "parked"
    figure = f"{rate(mine)}, {mine / bus:.0%}; the first two take {ms(first)} each"
    yield "A repeated checkpoint to host memory", figure, f"{rate(bus)} (pinned copy)", "70%", mine >= 0.7 * bus
    k.run("ws.drop_checkpoint('latest'); ws.drop_checkpoint('latest~1'); ws.capacity = None")


def on_disk(k, nbytes):
    write, read = measure(k, f"direct_rates('raw', {min(nbytes, 6 << 30)})")
    took, extra = measure(k, "with_peak_ram(lambda: ws.dump('saved'))")
    k.run("part = {n: t for n, t in model.state_dict().items()}; part_bytes = sum(t.nbytes for t in part.values())")
    peer = measure(k, "part_bytes / seconds(lambda: (safetensors.torch.save_file(part, 'peer'), sync('peer')))")
    mine, peers = nbytes / took, f"{rate(write)} (direct I/O); {rate(peer)} (safetensors)"
    yield "A dump, synced", f"{rate(mine)}, {mine / write:.0%}", peers, "85%", met(mine >= 0.85 * write)
    yield "Extra RAM for that", size(extra), "", "512 MiB", extra < 512 << 20
    mine = measure(k, "part_bytes / seconds(lambda: gpuws.save('own.safetensors', part))")
    yield "`gpuws.save`, synced", f"{rate(mine)}, {mine / write:.0%}", peers, "85%", met(mine >= 0.85 * write)
    k.run("del part; os.unlink('peer'); os.unlink('own.safetensors')", "%gpu free --all", "evict('saved')")
    mine = nbytes / measure(k, "magic_seconds('restore --from saved')")
    yield (
        "Restoring it, cold",
        f"{rate(mine)}, {mine / read:.0%}",
        f"{rate(read)} (direct I/O)",
        "85%",
        met(mine >= 0.85 * read),
    )
