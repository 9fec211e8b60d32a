"""Objects of the real libraries come back from a SIGKILL. One kernel and one kill serve them all."""

import contextlib
import importlib.util
import re
from typing import NamedTuple

import pytest
from frameworks import DEVICE, SETUP
from harness import BACKEND, PRELUDE, Lab, lacking

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("killed objects")]


class Case(NamedTuple):
    cells: list[str]  # Run before the kill, and again after it.
    probe: str  # An expression that must give the same literal on both sides of the kill.
    work: tuple[str, ...] = ()  # Cells that run once, before the kill.
    check: str = "True"  # An expression that must be true after it.
    needs: tuple[str, ...] = ()
    has_copies: bool = False  # Some of its memory cannot lie in the workspace.


CLASSES = """
internals.record_patiently()
import dataclasses
@dataclasses.dataclass
class Batch: name: str; values: object; extra: dict
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(16, 32, 2), nn.Linear(32, 4)
    def forward(self, x): return self.out(self.lstm(x)[0])
def pretrained(kind, source):
    if isinstance(source, str): return kind.from_pretrained(source).to(DEVICE)
    return kind.from_config(source).to(DEVICE).eval()
def tokenizer(source):
    if isinstance(source, str): return transformers.AutoTokenizer.from_pretrained(source)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "load", "it", "once"]
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
def new_config():
    return transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
def tiny_gpt2(): return pretrained(transformers.AutoModelForCausalLM, new_config())
def encoded(tokenizer): return tokenizer("load it once", return_tensors="pt").to(DEVICE)
def fit(model):
    options = transformers.TrainingArguments(
        "trainer", max_steps=2, bf16=True, use_cpu=DEVICE == "cpu", report_to=[], save_strategy="no", disable_tqdm=True
    )
    rows = [dict.fromkeys(["input_ids", "labels"], TOKENS[0].cpu())] * 8
    transformers.Trainer(model, options, train_dataset=rows).train()
    model.eval()
"""
SEED = "torch.manual_seed(0);"  # A Trainer sets a seed of its own, under which later entries would be out of date.
LORA = "peft.LoraConfig(r=4, target_modules=['c_attn'], fan_in_fan_out=True, init_lora_weights=False)"
CASES = {
    "causal": Case(
        [
            "%gpu --keep causal = pretrained(transformers.AutoModelForCausalLM, CAUSAL)",
            "%gpu --keep causal_words = tokenizer(FOLDERS[0])",
        ],
        "causal.generate(**encoded(causal_words), max_new_tokens=2, pad_token_id=0).tolist(), "
        "total(causal(**encoded(causal_words)).logits)",
        check="causal.lm_head.weight is causal.transformer.wte.weight and not causal.training "
        "and row('causal').nbytes < 1.01 * size(causal)",
        needs=("transformers",),
    ),
    "encoder": Case(
        [
            "%gpu --keep encoder = pretrained(transformers.AutoModel, ENCODER)",
            "%gpu --keep encoder_words = tokenizer(FOLDERS[1])",
        ],
        "total(encoder(**encoded(encoder_words)).last_hidden_state)",
        check="not encoder.training",
        needs=("transformers",),
    ),
    "lora": Case(
        [
            f"%%gpu build --keep lora\nlora = peft.get_peft_model(tiny_gpt2(), {LORA})",
            "%gpu --keep lora_opt = torch.optim.AdamW([p for p in lora.parameters() if p.requires_grad])",
        ],
        "total(lora(TOKENS).logits), total(*moments(lora_opt))",
        work=("lora(TOKENS, labels=TOKENS).loss.backward(); lora_opt.step()",),
        check="parameters_of(lora_opt) == {id(p) for p in lora.parameters() if p.requires_grad}",
        needs=("transformers", "peft"),
    ),
    "base": Case(
        [
            "%gpu --keep base = transformers.AutoModelForCausalLM.from_config(tiny_config).to(DEVICE).eval()",
            "%gpu --keep adapted = peft.get_peft_model(base, lora_config)",
        ],
        "total(adapted(TOKENS).logits)",
        check="adapted.base_model.model is base",
        needs=("transformers", "peft"),
    ),
    "tuned": Case(
        ["%gpu --keep tuned = tiny_gpt2()"],
        "total(*tuned.parameters())",
        work=("fit(tuned)",),
        check="tuned(TOKENS).logits.isfinite().all().item() and fit(tuned) is None",
        needs=("transformers", "accelerate"),
    ),
    "compiled": Case(
        ["%gpu --keep compiled = mlp()", "%gpu compiled = torch.compile(compiled, backend=COMPILER)"],
        "total(compiled(X))",
        work=("train(compiled, torch.optim.SGD(compiled.parameters(), 0.1))",),
        check="type(compiled._orig_mod) is nn.Sequential",
    ),
    "normed": Case(
        ["%gpu --keep normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 64)).to(DEVICE)"],
        "total(normed(X))",
        work=("train(normed, torch.optim.SGD(normed.parameters(), 0.1))",),
        check="nn.utils.parametrize.is_parametrized(normed)",
    ),
    "recurrent": Case(
        ["%gpu --keep recurrent = Recurrent().to(DEVICE)"],
        "total(recurrent(X))",
        work=("train(recurrent, torch.optim.SGD(recurrent.parameters(), 0.1))",),
        check="isinstance(recurrent, Recurrent)",
    ),
    "batch_norm": Case(
        ["%gpu --keep batch_norm = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)).to(DEVICE)"],
        "total(batch_norm(X)), int(batch_norm[1].num_batches_tracked)",
        work=("batch_norm(X); batch_norm(X + 1); batch_norm.eval();",),
    ),
    "halved": Case(
        ["%gpu --keep halved = mlp()"],
        "total(halved(X.bfloat16()))",
        work=("halved.bfloat16(); halved.append(nn.Linear(4, 2).to(DEVICE, torch.bfloat16));",),
        check="len(halved) == 4 and row('halved').nbytes == size(halved)",
    ),
    "eight_bit": Case(
        ["%gpu --keep eight_bit = mlp().to(torch.float8_e4m3fn)"],
        "total(*eight_bit.parameters())",
        check="eight_bit[0].weight.dtype == torch.float8_e4m3fn",
    ),
    "tensor": Case(
        ["%gpu --keep --object tensor = torch.rand(999, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)"],
        "total(tensor)",
        check="tensor.requires_grad",
    ),
    "shards": Case(
        ["%gpu load --keep --torch shards sharded"],
        "total(assigned(shards)(X))",
        check="assigned(shards)[0].weight.data_ptr() == shards['0.weight'].data_ptr()",
    ),
    "sparse": Case(
        ["%gpu --keep sparse = scipy.sparse.random_array((300, 300), density=0.1, format='csr')"],
        "(sparse @ np.arange(300)).tolist()",
        work=("sparse.data *= 2",),
        needs=("scipy.sparse",),
    ),
    "device_sparse": Case(
        ["%gpu --keep device_sparse = cupyx.scipy.sparse.random(2000, 2000, 0.1, 'csr')"],
        "device_sparse.toarray().get().sum(0).tolist()",
        work=("device_sparse.data *= 2",),
        check="(device_sparse @ xp.ones(2000)).shape == (2000,)",
        needs=("cupyx.scipy.sparse",),
    ),
    "frame": Case(
        [
            "%gpu --keep frame = pandas.DataFrame({'x': np.arange(999.0), 'word': [f'w{n}' for n in range(999)]}, "
            "pandas.date_range('2020', periods=999))"
        ],
        "frame.to_csv()",
        work=("frame['y'] = frame.x * 2; frame.iloc[0, 0] = -1",),
        needs=("pandas",),
        has_copies=True,
    ),
    "table": Case(
        ["%gpu --keep table = pyarrow.table({'x': np.arange(999), 'word': [f'w{n}' for n in range(999)]})"],
        "table.to_pydict()",
        needs=("pyarrow",),
    ),
    "fitted": Case(
        [
            "%gpu --keep fitted = sklearn.ensemble.RandomForestClassifier(2, random_state=0)"
            ".fit(np.sin(np.arange(900).reshape(-1, 3)), np.arange(300) % 3)"
        ],
        "fitted.predict_proba(np.eye(3)).tolist()",
        needs=("sklearn.ensemble",),
        has_copies=True,
    ),
    "tree": Case(
        ["%gpu --keep tree = {'layer': {'w': jax.numpy.arange(999.0), 'b': jax.numpy.ones(3)}, 'steps': (1, 2)}"],
        "jax.tree.map(lambda leaf: float(jax.numpy.sum(leaf)), tree)",
        check="isinstance(tree['layer']['w'], jax.Array)",
        needs=("jax",),
    ),
    "record": Case(
        ["%gpu --keep record = Batch('first', xp.arange(999), {'seen': 0})"],
        "record.name, int(record.values.sum()), record.extra",
        work=("record.values += 1; record.extra['seen'] += 1",),
        check="isinstance(record, Batch)",
    ),
    "nested": Case(
        ["%gpu --keep nested = {'a': {'b': [xp.arange(999), 'text']}, 'c': None}"],
        "[int(part.sum()) for part in nested['a']['b'][::2]], nested['a']['b'][1]",
        work=("nested['a']['b'].append(xp.ones(999))",),
    ),
    "plain": Case(
        ["%gpu restore plain_opt", "%gpu restore plain"],
        "total(plain(X)), total(*moments(plain_opt))",
        work=(
            "plain = mlp(); plain_opt = torch.optim.AdamW(plain.parameters()); train(plain, plain_opt)",
            "same = id(plain), id(plain_opt), parameters_of(plain_opt)",
            "%gpu keep plain plain_opt",
            "assert same == (id(plain), id(plain_opt), parameters_of(plain_opt)); train(plain, plain_opt)",
        ),
        check="parameters_of(plain_opt) == set(map(id, plain.parameters()))",
    ),
}

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(16, 64), nn.Linear(64, 4)
    def forward(self, x): return self.out(self.hidden(x).relu())
"""
TRAINING = [
    NET,
    "torch.manual_seed(1);",
    "%gpu --keep net = Net().to(DEVICE)",
    "%gpu --keep opt = torch.optim.AdamW(net.parameters(), 0.01)",
    "%gpu --keep schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: DECAY**step)",
]
IN_PLAIN_PYTORCH = """
torch.manual_seed(1); twin = Net().to(DEVICE); twin_opt = torch.optim.AdamW(twin.parameters(), 0.01)
expected = train(twin, twin_opt, 6, torch.optim.lr_scheduler.LambdaLR(twin_opt, lambda step: DECAY**step))
"""
SHARDED = """
if not os.path.exists("sharded"):
    os.mkdir("sharded"); gpuws.save("sharded/model.safetensors.index.json", mlp().state_dict(), shard_size=1000)
def assigned(weights):
    with torch.device("meta"): empty = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    empty.load_state_dict(weights, assign=True)
    return empty
"""
LAST_CELL = """
interrupted[0].weight.data.fill_(7); interrupted.added = 1; counts += 1
total(interrupted[0].weight), int(counts[0])
print("running", flush=True); time.sleep(100)
"""


def is_available(module):
    return importlib.util.find_spec(module.partition(".")[0]) and (BACKEND == "cuda" or "cupyx" not in module)


def sources(hub_cache):
    """The two models' folders, or configs of their architectures on a machine that cannot reach the hub."""
    if BACKEND == "cuda":
        causal = "transformers.GPT2Config(n_layer=6)"
        return causal, "transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)"
    return [repr(str(hub_cache(name))) for name in ("distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2")]


class Story:
    """The kernel after the kill, and what was seen on the way. A case that fails does not hold up the others."""

    def __init__(self, lab, hub_cache):
        self.k, self.probes, self.statuses, self.failures = lab.kernel(load=False), {}, {}, {}
        self._cases = {name: case for name, case in CASES.items() if all(map(is_available, case.needs))}
        imports = {module for case in self._cases.values() for module in case.needs}
        self._start = [PRELUDE + SETUP, *(f"import {module}" for module in sorted(imports)), CLASSES, SHARDED]
        self._start += [f"DECAY, COMPILER = 0.5, {'inductor' if DEVICE == 'cuda' else 'eager'!r}"]
        if "peft" in imports:  # The declarations that read these two fill them in.
            self._start += [f"tiny_config, lora_config = new_config(), {LORA}"]
        if "transformers" in imports:
            self._start += ["CAUSAL, ENCODER = {}, {}".format(*sources(hub_cache))]
            self._start += ["FOLDERS = [each if isinstance(each, str) else None for each in (CAUSAL, ENCODER)]"]

    def cell(self, code):
        """Libraries may warn, so unlike `run` this lets a cell write to stderr."""
        result = self.k.attempt(code)
        assert result.error is None and "Please report this" not in result.stdout, result.traceback or result.stdout
        return result.text

    @contextlib.contextmanager
    def _part(self, name):
        try:
            yield
        except AssertionError as error:
            self.failures.setdefault(name, error)

    def before(self):
        list(map(self.cell, self._start))
        for name, case in self._cases.items():
            with self._part(name):
                list(map(self.cell, [SEED, *(cell for cell in case.cells if "restore" not in cell), *case.work]))
                self.probes[name] = self.k.value(f"({case.probe},)")
        with self._part("training"):
            self.k.run(*TRAINING, "losses = train(net, opt, 3, schedule)")
            self.probes["training"] = self.k.value("losses")
            self.statuses["training"] = [self.k.run(cell) for cell in TRAINING]
        with self._part("torn"):
            self.k.run("%gpu --keep interrupted = mlp()", "%gpu --keep counts = xp.zeros(9)", "%gpu unkept = mlp()")
            self.k.run("train(unkept, torch.optim.SGD(unkept.parameters(), 0.1));")
            self.k.run("class Gone(nn.Linear): pass", "%gpu --keep gone = Gone(16, 4).to(DEVICE)")
            self.probes["unkept"], self.probes["gone"] = self.k.value("(total(unkept(X)), gone.weight.tolist())")
            self.k.finish(self.k.start(LAST_CELL), until="running")

    def after(self):
        list(map(self.cell, self._start))
        for name, case in self._cases.items():
            with self._part(name):
                self.statuses[name] = list(map(self.cell, [SEED, *case.cells]))[1:]

    def require(self, name):
        if name in self.failures:
            raise self.failures[name]


@pytest.fixture(scope="module")
def story(tmp_path_factory, hub_cache):
    if not is_available("torch"):
        lacking("torch")
    with contextlib.closing(Lab(tmp_path_factory.mktemp("killed"))) as lab:
        story = Story(lab, hub_cache)
        story.before()
        story.k.restart(crash=True)
        story.after()
        yield story


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.gpu] * ("device" in n)) for n in CASES])
def test_it_comes_back_as_it_was(story, name):
    case = CASES[name]
    if missing := [module for module in case.needs if not is_available(module)]:
        lacking(missing[0])
    story.require(name)
    first, *others = story.statuses[name]
    assert "reattached" in first and all("reattached" in status or "reused" in status for status in others), others
    assert not re.search("torn|out of date|not checked", "".join(story.statuses[name])), story.statuses[name]
    assert ("modified" in first) == (bool(case.work) and "restore" not in case.cells[0]), first
    assert story.k.value(f"({case.probe},)") == story.probes[name]
    assert story.k.value(case.check) is True
    story.cell(f"{name};")
    assert case.has_copies or story.k.value(f"internals.copied_buffers({name!r})") == []


def test_training_goes_on_as_in_plain_pytorch_and_follows_an_edit(story):
    story.require("training")
    k = story.k
    assert all("reused" in status and "out of date" not in status for status in story.statuses["training"][2:])
    statuses = [k.run(cell) for cell in TRAINING][2:]
    assert all("reattached" in status and "out of date" not in status for status in statuses), statuses
    k.run("%gpu restore net", "losses = train(net, opt, 3, schedule)", IN_PLAIN_PYTORCH)
    assert story.probes["training"] + k.value("losses") == k.value("expected")

    k.run(NET.replace("relu())", "relu()) * 2"))
    assert k.value("isinstance(net, Net) and torch.equal(net(X), twin(X) * 2)")
    assert all("out of date" not in k.run(cell) for cell in TRAINING[1:])
    k.run(NET.replace("64", "32"))
    k.run(TRAINING[1])
    assert "Net changed" in k.refusal(TRAINING[2]) and k.value("torch.equal(net(X), twin(X))")


def test_what_the_last_cell_was_changing_is_handed_out_only_when_accepted(story):
    story.require("torn")
    k = story.k
    assert "may be half-written" in k.refusal("%gpu --keep interrupted = mlp()")
    k.run("%gpu restore interrupted", "%gpu --keep interrupted = mlp()")
    assert k.value("(interrupted[0].weight.unique().tolist(), hasattr(interrupted, 'added'))") == ([7], False)
    assert "may be half-written" in k.refusal("%gpu --keep counts = xp.zeros(9);")


def test_an_object_that_was_not_kept_is_rescued(story):
    story.require("torn")
    assert "reattached (modified since it was declared)" in story.k.run("%gpu unkept = mlp()")
    assert story.k.value("total(unkept(X))") == story.probes["unkept"]


def test_one_whose_class_is_missing_goes_on_waiting_and_can_be_saved(story):
    story.require("torn")
    k = story.k
    refusal = k.refusal("%gpu restore gone")
    assert "Gone" in refusal and "goes on waiting" in refusal and k.value("row('gone').location == 'waiting'")
    k.run("%gpu save gone gone.safetensors")
    assert k.value("gpuws.load('gone.safetensors')['weight'].tolist()") == story.probes["gone"]
    k.run("class Gone(nn.Linear):\n    def __setstate__(self, state): raise KeyError('renamed')")
    assert "renamed" in k.refusal("%gpu restore gone") and k.value("row('gone').location == 'waiting'")
    k.run("class Gone(nn.Linear): pass", "%gpu restore gone")
    assert k.value("gone.weight.tolist()") == story.probes["gone"]


JOB = """
import collections, os, sys, gpuws
ws, xp = gpuws.workspace(), gpuws.xp
class Job:
    def __init__(self): print("made"); self.sums, self.seen = xp.zeros(999), []
job, log = ws.declare("job", Job, keep=True), ws.declare("log", lambda: [0], keep=True, as_object=True)
print(int(job.sums[0]), job.seen, log, flush=True)
ws.restore("job", "log")  # Until it is accepted, an entry goes on saying that it may be torn.
job.sums += 1; job.seen.append("recorded"); log.append(1)
if "crash" in sys.argv:
    ws.keep("job"); job.sums += 1; job.seen.append("lost"); os.kill(os.getpid(), 9)
"""


def test_a_script_records_its_objects_when_it_keeps_them_and_when_it_exits(lab):
    runs = [lab.python("-c", JOB, ending, GPUWS_WORKSPACE="job") for ending in ("exit", "crash", "exit", "exit")]
    assert [run.stdout for run in runs] == [
        "made\n0 [] [0]\n",
        "1 ['recorded'] [0, 1]\n",
        "3 ['recorded', 'recorded'] [0, 1]\n",
        "4 ['recorded', 'recorded', 'recorded'] [0, 1, 1]\n",
    ]
    assert ["possibly torn" in run.stderr for run in runs] == [False, False, True, False]
