"""A real fine-tuning notebook under Run All."""

import pytest
from harness import PRELUDE, require

pytestmark = pytest.mark.slow

IMPORTS = """
import torch, transformers, warnings
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
transformers.logging.set_verbosity_error(); transformers.logging.disable_progress_bar(); warnings.simplefilter("ignore")
device = "cuda" if ws.snapshot().backend == "cuda" else "cpu"
config = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
def encode(texts):
    "One row for each text."
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts, truncation=True, max_length=6).input_ids]
def loss_of(model):
    ids = torch.tensor([rows[0]["input_ids"]], device=device)
    with torch.no_grad(): return model.eval()(ids, labels=ids).loss.item()
"""
DATA = """
%gpu --keep tokenizer = AutoTokenizer.from_pretrained(name)
%gpu --keep rows = encode([f"The notebook has now crashed {n} times in a row." for n in range(4)])
"""
MODELS = {
    "two names": "%gpu --keep base = {load}\n%gpu --keep model = get_peft_model(base, config)",
    "one name": "%gpu --keep model = {load}\n%gpu --keep model = get_peft_model(model, config)",
    "one line": "%gpu --keep model = get_peft_model({load}, config)",
}
BASELINE = "%gpu --once baseline = loss_of(model)"
TRAIN = """
arguments = TrainingArguments("out", max_steps=2, per_device_train_batch_size=2, learning_rate=1e-2, report_to=[],
                              disable_tqdm=True, use_cpu=device == "cpu", save_steps=2)
Trainer(model, arguments, train_dataset=rows).train();
"""
# A GPT-2 and its tokenizer, saved as the Hub would have them.
FROM_A_CONFIG = """
import tokenizers
words = tokenizers.ByteLevelBPETokenizer()
words.train_from_iterator(["The notebook has now crashed 0 1 2 3 times in a row."], show_progress=False)
transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer).save_pretrained("tiny")
sizes = dict(vocab_size=words.get_vocab_size(), n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained("tiny")
"""


@pytest.mark.parametrize("name", ["tiny", "distilbert/distilgpt2"])
def test_an_unchanged_run_all_with_lora_and_a_trainer_neither_rebuilds_nor_asks(lab, hub_cache, name):
    require("peft")
    forms = MODELS if name == "tiny" else {"two names": MODELS["two names"]}
    if name != "tiny":
        hub_cache(name)
    kernel = lab.kernel(HF_HUB_OFFLINE=1)
    if name == "tiny":
        kernel.run(IMPORTS, FROM_A_CONFIG)
    load = "AutoModelForCausalLM.from_pretrained(name).to(device)"

    def declare(lines):
        kernel.run(PRELUDE, IMPORTS, f"name = {name!r}")
        return "\n".join(kernel.run(cell) for cell in (DATA, lines.format(load=load), BASELINE))

    for form, lines in forms.items():
        kernel.run("%gpu free --all")
        declare(lines)
        said = [declare(lines)]
        assert "modified" not in said[0], form
        kernel.run(TRAIN)
        trained = kernel.value("loss_of(model), float(baseline)")
        said.append(declare(lines))
        if form == "two names" and name == "tiny":
            kernel.restart(crash=True)
            said.append(declare(lines))
        assert not any(word in "".join(said) for word in ("created", "rebuilt", "wrapped", "not checked")), said
        assert kernel.value("loss_of(model), float(baseline)") == trained and trained[0] < trained[1]
