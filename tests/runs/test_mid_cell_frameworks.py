"""Crashes in the loops of Hugging Face's Trainer and of Lightning, and a restart through a real server."""

import contextlib

import pytest
from forked import TORCH, ForkedShells
from frameworks import SETUP
from front_ends import Server
from harness import BACKEND, PRELUDE, require

pytestmark = pytest.mark.slow

TRAINER = """
import transformers
from frameworks import tiny_gpt2
%gpu --keep model = tiny_gpt2()
def fit(after_step):
    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options): after_step()
    options = transformers.TrainingArguments(
        "trainer", max_steps=9999, use_cpu=DEVICE == "cpu", report_to=[], save_strategy="no", disable_tqdm=True,
        gradient_accumulation_steps=2, per_device_train_batch_size=2,
    )
    rows = [dict.fromkeys(["input_ids", "labels"], TOKENS[0].cpu())] * 8
    transformers.Trainer(model, options, train_dataset=rows, callbacks=[Callback]).train()
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
    def training_step(self, batch): return self.net(batch).square().mean()
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
%gpu --keep model = Module()
def fit(after_step):
    class Callback(lightning.Callback):
        def on_train_batch_end(self, *arguments): after_step()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_steps=9999, callbacks=[Callback()], **options)
    trainer.fit(model, torch.utils.data.DataLoader(X.cpu(), 2))
"""
FIT = """
ws.checkpoint_budget, weights = 1, []
def after_step():
    weights.append(total(*model.parameters()))
    if len(weights) > 5 and internals.automatic_checkpoints(): tell((weights, sys.stdout.getvalue())); die()
fit(after_step)
"""


@pytest.mark.parametrize(
    ("modules", "cell"),
    [(("transformers.trainer", "transformers.models.gpt2.modeling_gpt2"), TRAINER), (("lightning",), LIGHTNING)],
    ids=["Trainer", "Lightning"],
)
def test_a_frameworks_own_loop_is_protected(lab, modules, cell):
    require(modules[0].partition(".")[0])
    shells = ForkedShells(lab, TORCH if BACKEND == "cuda" else (*TORCH, *modules))  # They may start CUDA on import.
    with contextlib.closing(shells.start(lab)) as shell:
        assert (result := shell.attempt(SETUP + cell)).error is None, result.traceback
        shell.start(FIT)
        told = shell.hear()
        assert isinstance(told, tuple), told
        weights, said = told
        assert "gpuws" not in said
        shell.restart(crash=True)
        assert "before the crash" in (result := shell.attempt(SETUP + cell)).stdout, result
        steps = weights.index(shell.value("total(*model.parameters())")) + 1
        assert f"already trained model ({steps} step" in shell.attempt(FIT).traceback


DECLARATIONS = """
%gpu --keep model = mlp()
%gpu --keep opt = torch.optim.AdamW(model.parameters())
%gpu --keep schedule = torch.optim.lr_scheduler.StepLR(opt, 10)
%gpu --keep losses = []
"""
LOOP = """
ws.checkpoint_budget = 0
for _ in range(50): losses += train(model, opt, 1, schedule)
print(total(*model.parameters()), flush=True); time.sleep(100)
"""


def test_a_deliberate_restart_in_mid_loop_loses_nothing(lab):
    require("torch")
    with contextlib.closing(Server(lab, "jupyterlab")) as server:
        k = server.open(server.new_notebook())
        k.run(PRELUDE, SETUP, DECLARATIONS)
        weights = float(k.finish(k.start(LOOP), until="\n").stdout)
        k.restart()
        assert "crash" not in k.run(PRELUDE, SETUP, DECLARATIONS)
        assert k.value("{int(s['step']) for s in opt.state.values()}, schedule.last_epoch") == ({50}, 50)
        assert k.value("total(*model.parameters()), len(losses)") == (weights, 50)
