"""Fine-tuning through real kills: by a plain loop, by Hugging Face's Trainer, and by Lightning.

The language model is tiny, but under `--full` it is distilgpt2, or on a GPU one of its size.
"""

import contextlib

import harness
import pytest
from forked import TORCH, ForkedShells
from harness import BACKEND, require

pytestmark = pytest.mark.slow

KILLS = (3, 2, 4, 2, 3)  # Each comes as that step of an execution begins, so the steps before it are saved.
RESUMED_FROM = (2, 3, 6, 7, 9)
STEPS = 12

IMPORTS = f"""
import copy, cuts, torch, warnings
from frameworks import DEVICE
warnings.simplefilter("ignore"); torch.manual_seed(0)
STEPS, losses = {STEPS}, []
def weights(): return [p.detach().double().sum().item() for p in model.parameters()]
"""
LANGUAGE_MODEL = """
import transformers, peft
transformers.logging.set_verbosity_error(); transformers.logging.disable_progress_bar()
rows = [dict.fromkeys(["input_ids", "labels"], ids) for ids in torch.randint(64, (20, 8))]
def load(): return transformers.AutoModelForCausalLM.{source}, attn_implementation="eager").to(DEVICE)
"""
PLAIN_LOOP = """%%gpu resume tuning
model.train()
for epoch in range(3):
    for batch in torch.utils.data.DataLoader(rows, 5, shuffle=True):
        tick()
        loss = model(**{key: ids.to(DEVICE) for key, ids in batch.items()}).loss
        loss.backward(); opt.step(); opt.zero_grad(); losses.append(loss.item())
"""
TRAINER = """
lora = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1, task_type="CAUSAL_LM")
%gpu --keep model = peft.get_peft_model(load(), lora)
class Ticking(transformers.TrainerCallback):
    def on_step_begin(self, *arguments, **options): tick()
options = transformers.TrainingArguments(
    "out", max_steps=STEPS, learning_rate=1e-2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    use_cpu=DEVICE == "cpu", report_to=[], disable_tqdm=True, logging_steps=3, save_strategy="no", save_steps=1,
)
trainer = transformers.Trainer(model, options, train_dataset=rows, callbacks=[Ticking])
"""
TRAIN = "%%gpu resume tuning\ntrainer.train(resume_from_checkpoint=gpuws.resume(trainer))"
LIGHTNING = """
import lightning, logging
logging.disable(logging.INFO)
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout())
    def training_step(self, batch):
        tick()
        return (self.net(batch) - 1).square().mean()
    def configure_optimizers(self):
        opt = torch.optim.AdamW(self.parameters(), 1e-2)
        return [opt], [torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)]
%gpu --keep model = Module()
loader, callbacks = torch.utils.data.DataLoader(torch.arange(160.0).sin().reshape(20, 8), 4, shuffle=True), []
trainer = lightning.Trainer(
    accelerator=DEVICE, devices=1, max_steps=STEPS, callbacks=callbacks
)
"""
FIT = "%%gpu resume tuning\ntrainer.fit(model, loader, ckpt_path=gpuws.resume(trainer))"


@contextlib.contextmanager
def shell_with(lab, *modules):
    require(modules[0].partition(".")[0])
    shells = ForkedShells(lab, TORCH if BACKEND == "cuda" else (*TORCH, *modules))  # They may start CUDA on import.
    with contextlib.closing(shells.start(lab)) as shell:
        yield shell


@pytest.fixture
def shell(lab):
    with shell_with(lab, "peft", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2") as shell:
        yield shell


@pytest.fixture
def language_model(hub_cache):
    if harness.is_full_run and BACKEND == "host":
        return IMPORTS + LANGUAGE_MODEL.format(source=f"from_pretrained({str(hub_cache('distilbert/distilgpt2'))!r}")
    sizes = "n_layer=6" if harness.is_full_run else "n_layer=2, n_embd=32, n_head=2, vocab_size=64"
    return IMPORTS + LANGUAGE_MODEL.format(source=f"from_config(transformers.GPT2Config({sizes})")


def run(shell, *cells):
    """These libraries write to stderr."""
    for cell in cells:
        result = shell.attempt(cell)
        assert result.error is None, result.traceback
    return result.stdout


def plainly(cell):
    return cell.replace("%gpu --keep ", "").replace("%%gpu resume tuning\n", "")


def through_five_kills(shell, above, cell):
    for tick in KILLS:
        run(shell, *above, f"cuts.plan(True, {tick}, 'kill'); internals.make_room_at_once()")
        shell.crash_in(cell)
    said = run(shell, *above, "cuts.plan()", cell)
    assert shell.value("cuts.tick.count") == STEPS - RESUMED_FROM[-1]
    return said


def test_a_plain_loop_ends_as_if_it_had_never_been_killed(shell, language_model):
    above = language_model, "%gpu --keep model = load()\nopt = torch.optim.AdamW(model.parameters(), 1e-4)"
    run(shell, *map(plainly, (*above, PLAIN_LOOP)))
    expected = shell.value("weights(), losses")
    assert "tuning goes on" in through_five_kills(shell, above, PLAIN_LOOP)
    assert shell.value("weights(), losses") == expected


def test_a_trainer_ends_as_its_own_resume_does(shell, language_model, lab):
    own = plainly(TRAINER).replace('save_strategy="no"', 'save_strategy="steps"').replace('"out"', '"own"')
    for step in (None, *RESUMED_FROM):  # Each execution writes the later checkpoints anew.
        run(shell, language_model, own, f"trainer.evaluate(rows); trainer.train({step and f'own/checkpoint-{step}'!r})")
    expected = shell.value("weights(), trainer.state.global_step")
    above = language_model, TRAINER, "trainer.evaluate(rows)"  # A baseline leaves its timings in the trainer.
    assert "tuning goes on from step 9 of the trainer" in through_five_kills(shell, above, TRAIN)
    assert shell.value("weights(), trainer.state.global_step") == expected
    assert not any((lab.directory / "out").iterdir())

    assert "tuning finished" in run(shell, *above, "cuts.plan()", TRAIN)
    assert shell.value("(weights(), trainer.state.global_step), cuts.tick.count") == (expected, 0)

    slower = TRAINER.replace("1e-2", "1e-3")
    assert "tuning starts over" in run(shell, language_model, slower, TRAIN)
    resumed = shell.value("weights()")
    run(shell, "del trainer", "%gpu free --all", language_model, plainly(slower), "trainer.train()")
    assert shell.value("weights()") == resumed != expected[0]


def test_lightning_ends_as_its_own_resume_does(lab):
    saver = "[lightning.pytorch.callbacks.ModelCheckpoint('own', '{step}', save_top_k=-1, every_n_train_steps=1, "
    own = plainly(LIGHTNING).replace("True), []", f"True), {saver}enable_version_counter=False)]")
    with shell_with(lab, "lightning") as shell:
        for step in (None, *RESUMED_FROM):
            run(shell, IMPORTS, own, f"trainer.fit(model, loader, ckpt_path={step and f'own/step={step}.ckpt'!r})")
        expected = shell.value("weights()")
        assert "tuning goes on from step 9 of the trainer" in through_five_kills(shell, (IMPORTS, LIGHTNING), FIT)
        assert shell.value("weights()") == expected
        assert "tuning finished" in run(shell, IMPORTS, LIGHTNING, "cuts.plan()", FIT)
        assert shell.value("weights(), cuts.tick.count") == (expected, 0)


def test_checkpointing_a_trainer_itself_names_the_way_that_works(shell, language_model):
    callback = """
        class Saving(transformers.TrainerCallback):
            def on_step_end(self, *arguments, **options): ws.checkpoint()
    """
    run(shell, language_model, TRAINER.replace("\ntrainer = ", "\n%gpu --keep trainer = "), callback)
    assert "gpuws.resume(trainer)" in shell.attempt("trainer.add_callback(Saving); trainer.train()").traceback
