"""Real training, killed at random moments. All that comes back must be as an uninterrupted run had it at one step."""

import collections
import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BACKEND, repeats

STEPS = 40
SETUP = """
import torch, xxhash
from frameworks import DEVICE
from torch import nn
internals.record_patiently()
X = torch.arange(8 * 64.0, device=DEVICE).reshape(8, 64).sin()
def net(): return nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(0.1), nn.Linear(512, 64)).to(DEVICE)
def loss_of(forward): return (forward(X + torch.randn_like(X)) - X).square().mean()
def digest(value):
    if torch.is_tensor(value): return xxhash.xxh3_64_hexdigest(value.detach().cpu().numpy().tobytes())
    if isinstance(value, dict): return digest(list(value.items()))
    if isinstance(value, (list, tuple)): return xxhash.xxh3_64_hexdigest(" ".join(map(digest, value)).encode())
    return digest(value.state_dict()) if hasattr(value, "state_dict") else repr(value)
"""
DECLARATIONS = """
torch.manual_seed(0)
%gpu --keep model = net()
%gpu --keep opt = torch.optim.AdamW(model[:{split}].parameters(), {options})
%gpu --keep other = torch.optim.SGD(model[3].parameters(), 0.01, momentum=0.9)
%gpu --keep schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 200)
%gpu --keep scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0, growth_interval=7)
%gpu --keep losses = []
"""
STATE = "digest([model, opt, other, schedule, scaler, losses])"
LOOP = """
torch.manual_seed(1)
{before}
for step in range({steps}):
    {body}
    opt.zero_grad(); schedule.step(); losses.append(loss.item())
tell("end"); time.sleep(pause)
"""
PLAIN = "loss = loss_of(model); loss.backward(); observe(); opt.step()"
SCALED = """
    with torch.autocast(DEVICE, torch.float16): loss = loss_of(model)
    scaler.scale(loss).backward(); observe(); scaler.step(opt); scaler.update()"""
CAPTURE = """
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
side.wait_stream(torch.cuda.current_stream()); torch.cuda.set_stream(side)
def forward_and_backward():
    loss = loss_of(model); loss.backward()
    return loss.detach()
"""
CAPTURED = """
    if step == 20:
        with torch.cuda.graph(graph, stream=side): captured = forward_and_backward(); opt.step()
    if step >= 20 and step % 2 == 0: graph.replay(); loss = captured
    else: loss = forward_and_backward(); observe(); opt.step()"""

Style = collections.namedtuple("Style", "body options split before", defaults=("", 4, ""))
STYLES = {
    "plain": Style(PLAIN),
    "mixed precision": Style(SCALED),
    "fused": Style(SCALED, "fused=True"),
    "two optimizers": Style(f"{PLAIN}; other.step(); other.zero_grad()", split=3),
    "accumulation": Style(f"loss_of(model).backward(); loss_of(model).backward(); {PLAIN}"),
    "compiled": Style(
        "loss = loss_of(forward); loss.backward(); observe(); compiled_step()",
        before="forward, compiled_step = (torch.compile(f, backend='eager') for f in (model, lambda: opt.step()))",
    ),
} | ({"captured": Style(CAPTURED, "capturable=True", before=CAPTURE)} if BACKEND == "cuda" else {})
OBSERVE = f"""
def observe(): states.append({STATE})
pause, states, tell = 0, [], lambda _: None
"""
REPORT = """
def observe(): tell(len(losses)); time.sleep(0.003)
pause = 100
internals.announce_automatic_checkpoints(tell)
"""


def declarations(style):
    return DECLARATIONS.format(**style._asdict())


def loop(style):
    return LOOP.format(steps=STEPS, **style._asdict())


def uninterrupted(shell, style):
    """The state before the first step, and just before each. gpuws has no part in it."""
    cells = SETUP, declarations(style).replace("%gpu --keep ", ""), OBSERVE, "observe()", loop(style)
    for cell in cells:
        assert (result := shell.attempt(cell)).error is None, result.traceback
    return shell.value("states")


def kill_once(shell, style, states, chance, counts):
    shell.run(
        "%gpu free --all", declarations(style), REPORT, f"internals.count_as_large({chance.choice([0, 1 << 30])})"
    )
    shell.start(loop(style))
    heard, last_step, aims_at_copy = [], chance.randrange(STEPS), chance.random() < 0.3
    while heard[-1:] != ["end"]:
        heard.append(shell.hear())
        assert isinstance(heard[-1], int | str), heard[-1]
        is_late_enough = any(isinstance(each, int) and each >= last_step for each in heard[-3:])
        if is_late_enough and (heard[-1] == "copying" or not aims_at_copy):
            break
    time.sleep(chance.random() * chance.choice([0.002, 0.03]))
    heard += shell.kill()
    shell.restart(crash=True)
    shell.run(SETUP)
    result = shell.attempt(declarations(style))
    copying = [each for each in heard if each in ("copying", "copied")]
    counts["kills"] += 1
    counts["during a copy"] += copying[-1:] == ["copying"]
    if result.error is not None:
        assert "half-written" in result.traceback and "copied" not in heard, result.traceback
        counts["asked"] += 1
        return
    assert shell.value(STATE) in states, result.stdout
    # No more is lost than what came after the last whole checkpoint.
    steps_then = heard[: len(heard) - heard[::-1].index("copied")] if "copied" in heard else []
    assert shell.value("len(losses)") >= max((each for each in steps_then if isinstance(each, int)), default=0)
    counts["from a checkpoint"] += "before the crash" in result.stdout


@pytest.mark.slow
def test_all_that_comes_back_is_from_one_step(forked_shells, lab):
    kills = int(os.environ.get("GPUWS_STRESS_KILLS", repeats(2 * len(STYLES), 50 if BACKEND == "cuda" else 500)))
    seed, lanes = int(os.environ.get("GPUWS_STRESS_SEED", 0)), min(max(os.cpu_count() * 3 // 4, 1), 12)
    lanes = min(lanes, 7) if BACKEND == "cuda" else lanes  # Contexts are made one after another.

    def reference(name):
        with contextlib.closing(forked_shells.start(lab, f"reference {name}")) as shell:
            return uninterrupted(shell, STYLES[name])

    def lane(number):
        chance, counts = random.Random(1000 * seed + number), collections.Counter()
        with contextlib.closing(forked_shells.start(lab, f"lane {number}", GPUWS_CHECKPOINT_BUDGET=1)) as shell:
            shell.run(SETUP)
            for turn in range(number, kills, lanes):
                name = list(STYLES)[(turn + turn // lanes * (lanes % len(STYLES) == 0)) % len(STYLES)]
                kill_once(shell, STYLES[name], states[name], chance, counts)
        return counts

    with ThreadPoolExecutor(lanes) as pool:
        states = dict(zip(STYLES, pool.map(reference, STYLES), strict=True))
        counts = sum(pool.map(lane, range(lanes)), collections.Counter())
    print(dict(counts))
    assert counts["kills"] == kills and counts["from a checkpoint"] >= kills // 3


@pytest.mark.parametrize("name", STYLES)
def test_checkpoints_change_no_number(forked, name):
    style, results = STYLES[name], []
    forked.run(SETUP, "def observe(): time.sleep(0.002)\npause, tell = 0, lambda _: None", "copies = []")
    forked.run("internals.announce_automatic_checkpoints(copies.append); ws.checkpoint_budget = 1")
    forked.run("internals.count_as_large(0)")
    for cell in (declarations(style), declarations(style).replace("%gpu --keep ", "")):
        forked.run("%gpu free --all", cell)
        assert (result := forked.attempt(loop(style))).error is None and not result.stdout, result
        results.append(forked.value(STATE))
    assert results[0] == results[1] and "copied" in forked.value("copies")


@pytest.mark.gpu
@pytest.mark.occupies_card
def test_a_device_side_assert(forked):
    style = Style(f"{PLAIN}\n    if step == 35: X[torch.tensor([99], device=DEVICE)].sum().item()")
    states = uninterrupted(forked, STYLES["plain"])
    forked.run(declarations(style), "def observe(): time.sleep(0.005)", "ws.checkpoint_budget = 1")
    assert "fatal CUDA error" in forked.attempt(loop(style)).stdout
    forked.restart()
    assert forked.run(SETUP, declarations(style)).count("before the crash") >= 4
    assert forked.value(STATE) in states[1:] and forked.value("schedule.last_epoch == len(losses) > 0")
