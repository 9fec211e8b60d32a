"""Training that is killed for real ends, after Run All, bit for bit as a run that was never killed."""

import pytest
from harness import BACKEND, require

DEFINITIONS = f"""
import copy, random, torch, cuts
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm
device = {"cuda" if BACKEND == "cuda" else "cpu"!r}
random.seed(0); np.random.seed(0); torch.manual_seed(0)
def sample(i, noise): return torch.full((8,), i / 24) + noise, i % 2
class Plain(Dataset):
    def __len__(self): return 24
    def __getitem__(self, i):
        with open("loads", "a") as log: log.write(".")
        return sample(i, 0)
class Augmented(Plain):
    def __getitem__(self, i): return sample(i, torch.randn(8) * random.random() * np.random.rand())
class Shuffling(IterableDataset):
    def __iter__(self):
        pool = list(range(24))
        while pool: yield sample(pool.pop(int(torch.randint(len(pool), ()))), 0)
def endless(loader):
    while True: yield from loader
def make(): return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 2)).to(device)
def loss_of(x, y): return nn.functional.cross_entropy(model(x.to(device)), y.to(device))
def result():
    return [t.flatten().tolist() for t in model.state_dict().values()], losses, torch.rand(1, device=device).item()
"""
SETUP = """
%gpu --keep model = make()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
plan = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
loader, losses = {loader}, []
"""
SHUFFLED = "DataLoader(Augmented(), 4, shuffle=True)"
STEP = "tick(); loss = loss_of(x, y); loss.backward(); opt.step(); opt.zero_grad(); losses.append(loss.item())"
EPOCHS = f"for epoch in range(3):\n    for x, y in loader:\n        {STEP}\n    plan.step()"
ACCUMULATING = """
scaler = torch.amp.GradScaler(device)
for epoch in range(3):
    bar = tqdm(enumerate(loader), total=len(loader), disable=True)
    for i, (x, y) in bar:
        tick()
        with torch.autocast(device, torch.float16 if device == "cuda" else torch.bfloat16):
            loss = loss_of(x, y)
        scaler.scale(loss).backward()
        if i % 4 == 3: scaler.step(opt); scaler.update(); opt.zero_grad()
        losses.append(loss.item())
"""
BY_HAND = f"""
X, Y = map(torch.stack, zip(*[(x, torch.tensor(y)) for x, y in map(Plain().__getitem__, range(24))]))
for epoch in range(2):
    perm = torch.randperm(24)
    for i in range(0, 24, 4):
        x, y = X[perm[i : i + 4]], Y[perm[i : i + 4]]
        {STEP}
parts = []
with torch.inference_mode():
    for x in X.split(6): tick(); parts.append(model(x.to(device)))
E = torch.cat(parts).clone()
for row in E.split(8): tick(); losses.append(row.sum().item())
"""
UNROLLED = """
for x, y in loader:
    loss = 0
    for _ in range(3): tick(); loss = loss + loss_of(x, y)
    loss.backward(); opt.step(); opt.zero_grad(); losses.append(loss.item())
"""
CASES = {
    "shuffling, dropout and augmentation": (SHUFFLED, EPOCHS),
    "augmentation in workers": ("DataLoader(Augmented(), 4, shuffle=True, num_workers=2)", EPOCHS),
    "a generator of the loader's own": (
        "DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(1))",
        EPOCHS,
    ),
    "an iterable data set": ("DataLoader(Shuffling(), 4)", EPOCHS),
    "a generator round the loader": (SHUFFLED, f"for _, (x, y) in zip(range(18), endless(loader)):\n    {STEP}"),
    "accumulation and mixed precision": (SHUFFLED, ACCUMULATING),
    "batches by hand, and a value between loops": ("None", BY_HAND),
    "one graph over an inner loop": (SHUFFLED, UNROLLED),
}


def run_all(shell, *cells, kill_at=None):
    shell.run(DEFINITIONS, *cells[:-1], f"cuts.plan({True if kill_at else ()}, {kill_at}, 'kill')")
    return shell.crash_in(cells[-1]) if kill_at else shell.run(cells[-1])


def plainly(shell, *cells):
    run_all(shell, *(cell.replace("%gpu --keep ", "").replace("%%gpu resume training\n", "") for cell in cells))
    return shell.value("result()")


@pytest.mark.parametrize(("loader", "body"), CASES.values(), ids=CASES)
def test_kills_change_nothing(forked, loader, body):
    cells = SETUP.format(loader=loader), f"%%gpu resume training\n{body}"
    expected = plainly(forked, *cells)
    for tick in (3, 2, 4, 6, 4):  # Twice in the first epoch, at both edges of one, and in the middle of the last.
        run_all(forked, *cells, kill_at=tick)
    assert "training goes on" in run_all(forked, *cells)
    assert forked.value("result()") == expected
    assert forked.value("cuts.tick.count") < 12
    forked.restart(crash=True)
    assert "training finished" in run_all(forked, *cells)
    assert forked.value("result(), cuts.tick.count") == (expected, 0)


@pytest.mark.parametrize(("workers", "most_loads"), [(0, 3), (2, 3 + 4 + 1)])
def test_batches_that_are_passed_over_are_not_loaded(forked, lab, workers, most_loads):
    loader = f"DataLoader(Plain(), 1, shuffle=True, num_workers={workers})"
    cells = (
        SETUP.format(loader=loader),
        "%%gpu resume training\nfor x, y in tqdm(loader, disable=True): tick(); losses.append(x.sum().item())",
    )
    expected = plainly(forked, *cells)
    run_all(forked, *cells, kill_at=22)
    earlier = len((lab.directory / "loads").read_text())
    run_all(forked, *cells)
    assert forked.value("result()") == expected
    assert 3 <= len((lab.directory / "loads").read_text()) - earlier <= most_loads


def test_cells_above_the_run_see_the_untrained_model_and_edits_there_count(forked):
    setup = SETUP.format(loader=SHUFFLED).replace("opt = ", "%gpu --keep opt = ")
    baseline = "untrained = copy.deepcopy(model); before = untrained[0].weight.sum().item()"
    training = f"%%gpu resume training\n{EPOCHS}"
    edits = ("", "", "opt.param_groups[0]['lr'] = 0.1", "opt.param_groups[0]['lr'] = 0.1; torch.manual_seed(1);")
    expected = [(plainly(forked, setup, baseline, edit, training), forked.value("before")) for edit in edits]
    for edit, (numbers, before), steps in zip(edits, expected, (18, 0, 18, 18), strict=True):
        run_all(forked, setup, baseline, edit, training)
        assert forked.value("result(), before, cuts.tick.count") == (numbers, before, steps)


def test_a_model_that_was_never_declared_resumes_and_starts_over_in_place(forked):
    cells = SETUP.format(loader=SHUFFLED).replace("%gpu --keep ", ""), f"%%gpu resume training\n{EPOCHS}"
    expected = plainly(forked, *cells)
    run_all(forked, *cells, kill_at=9)
    run_all(forked, cells[0], "first = model[0]", cells[1])
    assert forked.value("result(), first is model[0]") == (expected, True)
    forked.run("weights = first.weight.detach().clone()", "%gpu free training")
    assert forked.value("losses, opt.state == {}, torch.equal(weights, first.weight)") == ([], True, False)


def test_restore_alone_gives_the_last_save_after_a_crash(forked):
    cells = SETUP.format(loader=SHUFFLED), f"%%gpu resume training\n{EPOCHS}"
    run_all(forked, *cells, kill_at=9)
    assert "from the run training" in forked.run(DEFINITIONS, "%gpu restore")
    assert (
        forked.value("len(losses), int(opt.state[model[0].weight]['step']), int(model[1].num_batches_tracked)")
        == (8,) * 3
    )


@pytest.mark.parametrize("target", ["model", "(made := nn.Identity())"])
def test_a_hook_that_would_not_be_there_on_resuming_is_refused(forked, target):
    forked.run(DEFINITIONS, SETUP.format(loader=SHUFFLED))
    hook = f"handle = {target}.register_forward_hook(lambda *arguments: None)"
    assert "added or removed a hook" in forked.refusal(f"%%gpu resume training\n{hook}\n{EPOCHS}")
    forked.run("handle.remove()", "%gpu free training", SETUP.format(loader=SHUFFLED), hook)
    forked.run(f"%%gpu resume training\n{EPOCHS}\n    {hook.replace('handle', 'own')}; own.remove()")
    assert forked.value("len(losses)") > 0


def test_a_model_of_the_notebooks_own_that_is_compiled_under_its_name_is_trained_once(forked):
    own = "class Own(nn.Linear):\n    def forward(self, x): return super().forward(x).tanh()"
    setup = SETUP.format(loader=SHUFFLED).replace("make()", "Own(8, 2).to(device)")
    cells = own, setup, "model = torch.compile(model, backend='eager')", f"%%gpu resume training\n{EPOCHS}"
    expected = plainly(forked, *cells)
    run_all(forked, *cells, kill_at=9)
    for outcome in ("goes on", "finished"):
        assert f"training {outcome}" in run_all(forked, *cells)
        assert forked.value("result()") == expected
    assert "modified" not in forked.run(DEFINITIONS, own, setup)
    assert "__" not in forked.run("%gpu keep --all")


def test_compiling_in_place_is_refused_within_the_cell(forked):
    forked.run(DEFINITIONS, SETUP.format(loader=SHUFFLED))
    compiling = "model.compile(backend='eager')"
    assert "called compile() on model" in forked.refusal(f"%%gpu resume training\n{compiling}\n{EPOCHS}")
    forked.run("%gpu free training", compiling, f"%%gpu resume training\n{EPOCHS}")
    assert forked.value("len(losses)") == 18


def test_persistent_workers_are_refused(forked):
    forked.run(DEFINITIONS, SETUP.format(loader="DataLoader(Plain(), 4, num_workers=1, persistent_workers=True)"))
    assert "persistent_workers=False" in forked.refusal(f"%%gpu resume training\n{EPOCHS}")
    assert forked.value("losses") == []


@pytest.mark.gpu
def test_dropout_that_cudnn_draws_is_refused(forked):
    forked.run(DEFINITIONS, "lstm = nn.LSTM(4, 4, 2, dropout=0.5).cuda()")
    assert "drawn by cuDNN" in forked.refusal("%%gpu resume r\nfor _ in range(3): lstm(torch.ones(2, 4).cuda())")


def test_a_simulation_on_the_device_resumes(forked):
    setup = "xp.random.seed(0)\n%gpu --keep u = xp.zeros(1000)"
    step = "u += xp.random.rand(1000) - xp.roll(u, 1) / 9"
    cell = f"%%gpu resume training\nt = 0\nwhile t < 10:\n    tick(); t += 1\n    {step}"
    numbers = "u.tolist(), float(xp.random.rand())"
    run_all(forked, setup.replace("%gpu --keep ", ""), cell.partition("\n")[2])
    expected = forked.value(numbers)
    run_all(forked, setup, cell, kill_at=7)
    run_all(forked, setup, cell)
    assert forked.value(f"({numbers}), cuts.tick.count") == (expected, 4)


@pytest.mark.parametrize("donated", ["()", "0"])
def test_a_jax_loop_that_rebinds_its_parameters_resumes(framework_kernel, donated):
    require("jax")
    setup = """
        import jax, jax.numpy as jnp, cuts
        %gpu --keep params = dict(w=jnp.ones(3000), b=jnp.zeros(3))
        key = jax.random.key(0)
    """
    body = f"""
        def noisy(p, k): return jax.tree.map(lambda a: a * 0.9 + jax.random.normal(k, a.shape), p)
        step = jax.jit(noisy, donate_argnums={donated})
        for i in range(8):
            tick()
            key, subkey = jax.random.split(key)
            params = step(params, subkey)
    """
    k, numbers = framework_kernel, "float(params['w'].sum()), params['b'].tolist()"
    k.run(setup.replace("%gpu --keep ", ""), "cuts.plan()", body)
    expected = k.value(numbers)
    k.run(setup, "cuts.plan(True, 6)")
    assert k.attempt(f"        %%gpu resume training{body}").error == "KeyboardInterrupt"
    said = k.run("del step, subkey", setup, "cuts.plan()", f"        %%gpu resume training{body}")
    assert (k.value(numbers), k.value("cuts.tick.count")) == (expected, 3)
    assert "still holds" not in said
    for above in ((), (setup,)):
        k.run(*above, f"        %%gpu resume --fresh training{body}")
        assert k.value(numbers) == expected
