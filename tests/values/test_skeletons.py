"""Taking values apart and putting them together, on the real libraries."""

import collections
import copy
import dataclasses
import gc
import io
import pickle
import subprocess
import sys
import threading
import types

import cloudpickle
import numpy as np
import pytest
from frameworks import DEVICE, aligned_copy, lasting_places, library, restarted, stored, tiny_gpt2, tiny_tokenizer
from harness import BACKEND, ROOT, lacking, require

from gpuws._declarations import recipe
from gpuws._values import object_ids
from gpuws._values.definitions import follow_definitions
from gpuws._values.regions import place_of
from gpuws._values.skeleton import Unloadable, Unstorable, put_together, take_apart

pytestmark = pytest.mark.xdist_group("frameworks")  # One worker imports the frameworks.


@pytest.fixture
def torch(xp):
    module = library("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def notebook(monkeypatch):
    """A module that stands for the notebook. `notebook.run(source)` runs a cell in it."""
    main = types.ModuleType("__main__")
    main.run = lambda source: exec(source, vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)
    return main


def move(value):
    """Move every buffer in place, and check that the value lies on the new memory alone."""
    memories = []
    for buffer in take_apart(value, "x").buffers:
        assert buffer.can_move(), buffer.path
        memories.append(aligned_copy(buffer.as_bytes()))
        buffer.move_to(memories[-1])
    assert lasting_places(value) == set(map(place_of, memories)) != set()


@pytest.fixture(params=["restarted", "moved"])
def carried(request):
    """Gives a value back on other memory: either loaded from its skeleton, or the same object after a move."""
    return restarted if request.param == "restarted" else lambda value: move(value) or value


def logits(torch, model):
    with torch.no_grad():
        return model(torch.arange(8, device=DEVICE)[None]).logits


def test_distilgpt2_keeps_its_ties_and_its_outputs(torch, hub_cache, carried):
    transformers = library("transformers")
    if BACKEND == "cuda":
        model = tiny_gpt2()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(hub_cache("distilbert/distilgpt2"))
    expected = logits(torch, model)
    buffers = {buffer.path: (buffer.role, buffer.shape) for buffer in take_apart(model, "model").buffers}
    named = {name: ("parameter", tuple(p.shape)) for name, p in model.state_dict().items()}
    assert buffers.items() <= named.items() and len(buffers) == len(named) - 1
    model = carried(model)
    assert model.lm_head.weight is model.transformer.wte.weight and not model.training
    assert torch.equal(logits(torch, model), expected)


def test_a_sentence_encoder_and_its_tokenizer(torch, hub_cache, carried):
    transformers = library("transformers")
    if BACKEND == "cuda":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        model = transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).to(DEVICE).eval()
        tokenizer = tiny_tokenizer()
    else:
        folder = hub_cache("sentence-transformers/all-MiniLM-L6-v2")
        model = transformers.AutoModel.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def embed(model, tokenizer):
        with torch.no_grad():
            return model(**tokenizer(["load it once", "it"], padding=True, return_tensors="pt").to(DEVICE))[0]

    expected = embed(model, tokenizer)
    assert torch.equal(embed(*carried([model, tokenizer])), expected)


NETWORK = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).relu())

def start(device):
    torch.manual_seed(0)
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: decay**step)

def train(model, optimizer, scheduler):
    x = torch.linspace(-1, 1, 64, device=model.first.weight.device).reshape(16, 4)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1] ** 2).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses

decay = 0.9
"""


@pytest.mark.filterwarnings("error:.*optimizer.step")  # A scheduler says so if it has lost sight of the steps.
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_training_goes_on_whichever_value_comes_back_first(torch, notebook, order):
    notebook.run(NETWORK)
    plain, values = notebook.start(DEVICE), notebook.start(DEVICE)
    expected = notebook.train(*plain) + notebook.train(*plain)
    losses = notebook.train(*values)
    all_parts = [take_apart(value, "x") for value in values]
    memories = {buffer.address: aligned_copy(buffer.as_bytes()) for parts in all_parts for buffer in parts.buffers}
    records = [(parts.skeleton, [memories[buffer.address] for buffer in parts.buffers]) for parts in all_parts]
    ids = frozenset().union(*(parts.nodes for parts in all_parts))
    del values, all_parts
    gc.collect()
    assert not any(object_ids.find(node) is not None for node in ids)
    notebook.run(NETWORK)
    loaded = {position: put_together(*records[position]) for position in order}
    model, optimizer, scheduler = (loaded[position] for position in range(3))
    assert isinstance(model, notebook.Net) and scheduler.optimizer is optimizer
    assert list(map(id, model.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))
    assert losses + notebook.train(model, optimizer, scheduler) == expected


def test_a_move_in_the_middle_of_training_changes_no_loss(torch, notebook):
    notebook.run(NETWORK)
    plain, values = notebook.start(DEVICE), notebook.start(DEVICE)
    assert notebook.train(*values) == notebook.train(*plain)
    roles = collections.Counter(buffer.role for buffer in take_apart(values, "x").buffers)
    assert roles == {"parameter": 6, "buffer": 3, "optimizer state": 18}
    move(values)
    assert notebook.train(*values) == notebook.train(*plain)


def test_an_edited_class_applies_to_a_live_model(torch, notebook):
    notebook.run(NETWORK)
    model = notebook.start(DEVICE)[0]
    assert take_apart(model, "model").definitions == {("__main__", "Net")}
    notebook.run(NETWORK.replace("self.last(self.norm(self.first(x)).relu())", "'edited'"))
    follow_definitions(model)
    assert isinstance(model, notebook.Net) and model(None) == "edited"


def test_a_missing_class_is_named_and_the_skeleton_loads_once_it_is_back(notebook):
    notebook.run(source := "class Settings: pass")
    value = notebook.Settings()
    value.size = 3
    record = stored(value)
    del value, notebook.Settings
    with pytest.raises(Unloadable, match="It needs Settings, which is not defined yet"):
        put_together(*record)
    notebook.run(source)
    assert put_together(*record).size == 3


def test_a_closure_is_stored_and_sees_the_live_globals(notebook):
    notebook.run("def scaler(by): return lambda x: x * by + offset\noffset = 1\nvalue = {'f': scaler(10)}")
    twin = restarted(notebook.value)
    notebook.offset = 2
    assert twin["f"](3) == 32


def test_a_function_from_a_declaration_keeps_the_variable_that_hides_the_notebooks(notebook):
    notebook.run("by, offset = 100, 1")
    value = recipe.from_body(("f",), "by = 10\nf = lambda x: x * by + offset").evaluate(vars(notebook), {})
    (twin,) = restarted(restarted(value))
    notebook.offset = 2
    assert twin(3) == 32
    assert pickle.loads(cloudpickle.dumps(twin))(3) == 32  # As when it goes to Dask.


def test_lora_shares_the_parameters_of_its_base(torch, carried):
    peft, base = library("peft"), tiny_gpt2()
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    expected, flags = logits(torch, model), [p.requires_grad for p in model.parameters()]
    assert take_apart(base, "base").nodes <= take_apart(model, "model").nodes
    model = carried(model)
    assert torch.equal(logits(torch, model), expected) and [p.requires_grad for p in model.parameters()] == flags


def test_what_a_trainer_leaves_on_a_model_is_left_out_and_named(torch, tmp_path, carried):
    transformers, model = library("transformers"), tiny_gpt2()
    require("accelerate")
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, bf16=True, use_cpu=DEVICE == "cpu", **quiet)
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert take_apart(model, "model").left_out == ["model.forward"]
    weights = copy.deepcopy(model.state_dict())
    model = carried(model)
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert logits(torch, model).isfinite().all()


def test_only_hooks_that_cannot_be_pickled_are_left_out(torch):
    model, lock = torch.nn.Sequential(torch.nn.Identity()), threading.Lock()
    model[0].register_forward_hook(lambda module, inputs, output: output + 1)
    handle = model[0].register_forward_hook(lambda module, inputs, output: lock and output + 10)
    assert take_apart(model, "model").left_out == [f"model.0._forward_hooks[{handle.id}]"]
    assert (restarted(model)(0), model(0)) == (1, 11)


def compiled(torch):
    return torch.compile(torch.nn.Linear(4, 4), backend="eager")


def with_weight_norm(torch):
    return torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))


def with_old_weight_norm(torch):
    with pytest.warns(FutureWarning):
        return torch.nn.utils.weight_norm(torch.nn.Linear(4, 4))


def lstm(torch):
    return torch.nn.LSTM(4, 4, num_layers=2)


def batch_norm(torch):
    model = torch.nn.BatchNorm1d(4)
    model(torch.randn(8, 4))
    return model.eval()


@pytest.mark.filterwarnings("error:RNN module weights")  # cuDNN says this if they are no longer in one piece.
@pytest.mark.parametrize("make", [compiled, with_weight_norm, with_old_weight_norm, lstm, batch_norm])
def test_unusual_modules_give_the_same_outputs_and_still_train(torch, make, carried):
    model, x = make(torch).to(DEVICE), torch.randn(3, 4, device=DEVICE)
    with torch.no_grad():
        expected, name = model(x)[0], type(model).__name__
    model = carried(model)
    output = model(x)[0]
    torch.testing.assert_close(output, expected)
    output.sum().backward()
    assert type(model).__name__ == name and all(p.grad is not None for p in model.parameters())


def test_parameters_that_view_one_storage_stay_in_one_piece(torch, carried):
    """This is how cuDNN wants the weights of an LSTM."""
    model = lstm(torch).to(DEVICE)
    flat, offset = torch.cat([p.detach().flatten() for p in model.parameters()]), 0
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.set_(flat.untyped_storage(), offset, parameter.shape)
            offset += parameter.numel()
    expected = flat.clone()
    del flat
    model = carried(model)
    assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1
    assert torch.equal(torch.cat([p.flatten() for p in model.parameters()]), expected)
    assert model._flat_weights[0] is model.weight_ih_l0


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "bool"])
def test_tensors_of_every_dtype_keep_their_bits(torch, dtype, carried):
    value = {"w": torch.randn(4, 8, device=DEVICE).to(getattr(torch, dtype))}
    expected = value["w"].view(torch.uint8).clone()
    assert [(b.dtype, b.shape) for b in take_apart(value, "x").buffers] == [(dtype, (4, 8))]
    tensor = carried(value)["w"]
    assert tensor.dtype is getattr(torch, dtype) and torch.equal(tensor.view(torch.uint8), expected)


def test_memory_that_an_outside_view_reaches_cannot_move(torch, xp):
    value = {"tensor": torch.ones(1024, device=DEVICE), "array": xp.ones(1024)}
    views = [value["tensor"][1:], value["array"][1:]]
    assert [buffer.can_move() for buffer in take_apart(value, "x").buffers] == [False, False]
    views.clear()
    move(value)


def test_views_still_overlap(xp, carried):
    whole = xp.arange(1024.0).reshape(32, 32)
    value = {"whole": whole, "corner": whole[::-2, 3:].T}
    del whole
    assert len(take_apart(value, "x").buffers) == 1
    value = carried(value)
    value["whole"][-1, 3] = -1
    assert value["corner"][0, 0] == -1 and value["corner"].shape == (29, 16)


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize("module", ["scipy.sparse", pytest.param("cupyx.scipy.sparse", marks=pytest.mark.gpu)])
def test_sparse_matrices(xp, module, form, carried):
    matrix = library(module).random(100, 100, density=0.2, format=form).copy()
    expected = matrix.toarray()
    matrix = carried(matrix)
    assert matrix.format == form and (matrix.toarray() == expected).all()


def test_a_lazy_module_keeps_its_device_and_dtype(torch):
    twin = restarted(torch.nn.LazyBatchNorm1d(device=DEVICE, dtype=torch.float64))
    assert twin(torch.rand(3, 4, device=DEVICE, dtype=torch.float64)).shape == (3, 4)
    assert twin.weight.requires_grad and list(dict(twin.named_parameters())) == ["weight", "bias"]


def test_a_handle_still_removes_its_hook_after_two_restarts(torch):
    module = torch.nn.Identity()
    module.handles = [module.register_forward_hook(lambda module, inputs, output: output + 1)]
    twin = restarted(restarted(module))
    assert twin(1) == 2
    twin.handles[0].remove()
    assert twin(1) == 1


def test_a_sparse_tensor(torch):
    tensor = torch.eye(64, device=DEVICE).to_sparse()
    assert torch.equal(restarted(tensor).to_dense(), tensor.to_dense())


def test_a_dataframe_with_an_index_and_text():
    pandas = library("pandas")
    columns = {"x": np.arange(500.0), "text": [f"row {n}" for n in range(500)], "mixed": [1, "a"] * 250}
    frame = pandas.DataFrame(columns, index=pandas.date_range("2020", periods=500, tz="UTC", name="day"))
    frame["kind"] = pandas.Categorical(["a", "b"] * 250)
    twin = restarted(frame)
    pandas.testing.assert_frame_equal(twin, frame)
    twin.iloc[0, 0] = 7
    assert (twin["x"].iloc[0], frame["x"].iloc[0]) == (7, 0)


def test_a_live_value_that_cannot_move_is_built_anew():
    frame = library("pandas").DataFrame({"x": np.arange(500.0)})
    skeleton, memories = stored(frame)
    assert put_together(skeleton, memories) is frame
    twin = put_together(skeleton, memories, anew=True)
    assert twin.equals(frame) and lasting_places(twin) == set(map(place_of, memories))


@pytest.mark.parametrize("writer", [0, 1])
@pytest.mark.parametrize(
    "selection", ["frame[['x', 'text', 'maybe']]", "frame[5:]", "frame['x']", "frame.set_index('y')"]
)
def test_tables_that_come_back_on_the_same_memory_still_copy_on_write(selection, writer):
    pandas = library("pandas")
    if int(pandas.__version__.partition(".")[0]) < 3:
        lacking("pandas 3")
    frame = pandas.DataFrame({"x": np.zeros(500), "y": np.zeros(500), "text": "a", "maybe": pandas.array([0] * 500)})
    all_parts = [take_apart(value, "x") for value in (frame, eval(selection, {"frame": frame}))]
    records = [(parts.skeleton, [buffer.as_bytes() for buffer in parts.buffers]) for parts in all_parts]
    del frame, all_parts
    gc.collect()
    tables = [put_together(*record) for record in records]
    assert any(np.shares_memory(a, b) for a in records[0][1] for b in records[1][1])
    written, other = tables[writer], tables[1 - writer]
    expected = pickle.loads(pickle.dumps(other, 4))
    for column, dtype in enumerate(written.dtypes if written.ndim == 2 else []):
        written.iloc[7, column] = "b" if dtype == "str" else 1
    if written.ndim == 1:
        written.iloc[7] = 1
    assert other.equals(expected) and not written.iloc[7:8].isin([0, "a"]).any(axis=None)


def parquet_frame():
    stream = io.BytesIO()
    library("pandas").DataFrame({"x": np.arange(500.0), "text": ["some text"] * 500}).to_parquet(stream)
    return library("pandas").read_parquet(stream)


def used_frame():
    frame = library("pandas").DataFrame(np.ones((500, 2)), index=np.random.default_rng(0).permutation(500))
    frame["when"] = np.arange(500).astype("datetime64[s]")
    assert frame.loc[7, 0] == 1 and repr(frame)
    return frame


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(1024),
        lambda: {"train": (np.ones(1024), np.ones(2048)[1:])},
        lambda: library("scipy.sparse").coo_array(np.ones((30, 30))),
        lambda: library("pyarrow").table({"x": range(500)}),
        lambda: [library("jax").device_put(np.ones(512), library("jax").devices("cpu")[0])],
        parquet_frame,
        used_frame,
    ],
)
def test_what_cannot_move_can_be_rebuilt_on_a_copy(make):
    value = make()
    gc.collect()
    parts = take_apart(value, "x")
    assert any(buffer.can_rebuild() for buffer in parts.buffers)
    assert [buffer.path for buffer in parts.buffers if not (buffer.can_rebuild() or buffer.can_move())] == []
    memories = [aligned_copy(buffer.as_bytes()) for buffer in parts.buffers]
    assert lasting_places(put_together(parts.skeleton, memories, anew=True)) == set(map(place_of, memories))


def test_nothing_is_rebuilt_that_a_module_or_an_outside_holder_would_still_show(torch, xp):
    module = torch.nn.Identity()
    module.table = (xp.ones(1024),)
    value = [(xp.ones(1024),), (xp.ones(1024),), (xp.ones(1024),), module]
    outside = [value[0], value[1][0][1:]]
    assert [buffer.can_rebuild() for buffer in take_apart(value, "x").buffers] == [False, False, True, False]
    outside.clear()
    assert [buffer.can_rebuild() for buffer in take_apart(value, "x").buffers] == [True, True, True, False]


def test_an_arrow_table():
    table = library("pyarrow").table({"x": np.arange(1000), "text": [f"row {n}" for n in range(999)] + [None]})
    assert restarted(table).equals(table) and restarted(table.slice(3, 700)).equals(table.slice(3, 700))


@pytest.mark.parametrize("kind", ["linear_model.Ridge", "ensemble.RandomForestRegressor", "svm.SVR"])
def test_a_fitted_estimator(kind):
    module, name = kind.split(".")
    x = np.random.default_rng(0).random((40, 200))
    model = getattr(library(f"sklearn.{module}"), name)()
    model.set_params(**{"n_estimators": 3} if module == "ensemble" else {}).fit(x, x[:, 0])
    assert (restarted(model).predict(x) == model.predict(x)).all()


def test_a_jax_tree(xp):
    jax = library("jax")
    if BACKEND == "cuda" and jax.default_backend() != "gpu":
        lacking("JAX with CUDA")
    tree = {"w": jax.numpy.arange(512.0), "layers": [jax.numpy.ones((8, 8), "bfloat16")], "key": jax.random.key(1)}
    twin = restarted(tree)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and bool((a == b).all()), twin, tree))


@dataclasses.dataclass(slots=True)
class Batch:
    name: str
    rows: object


def test_a_dataclass_in_a_nested_dict_with_a_cycle(xp, carried):
    value = {"splits": {"train": [Batch("a", xp.arange(1024))]}, "small": np.arange(3), "tags": {"x", "y"}}
    value["self"] = value
    assert [buffer.path for buffer in take_apart(value, "data").buffers] == ["['splits']['train'][0].rows"]
    value = carried(value)
    (batch,) = value["splits"]["train"]
    assert value["self"] is value and value["tags"] == {"x", "y"} and value["small"].tolist() == [0, 1, 2]
    assert batch.name == "a" and batch.rows.tolist() == list(range(1024))


def test_a_part_that_cannot_be_pickled_is_named_by_its_path():
    value = {"jobs": [types.SimpleNamespace(size=1, guard=threading.Lock())]}
    with pytest.raises(Unstorable, match=r"data\['jobs'\]\[0\]\.guard is a lock.*Remove it") as raised:
        take_apart(value, "data")
    assert raised.value.path == "data['jobs'][0].guard"


def test_a_value_that_is_too_deep_is_refused_with_a_remedy():
    value = []
    for _ in range(200_000):  # From Python 3.14 on, the size of the stack is the limit.
        value = [value]
    with pytest.raises(Unstorable, match="chain is nested too deeply"):
        take_apart(value, "chain")


def test_a_lambda_with_a_constant_slice_comes_back():
    assert restarted(lambda rows: [row[1:] for row in rows[:1]])([[1, 2], [3]]) == [[2]]


def test_a_damaged_or_later_skeleton_is_refused():
    skeleton, memories = stored([np.zeros(1024)])
    for wrong, memories_given, message in [
        (skeleton[:25], memories, "damaged"),
        (skeleton.replace(b"skeleton 2", b"skeleton 9"), memories, "Upgrade gpuws"),
        (skeleton, [], "do not match"),
    ]:
        with pytest.raises(Unloadable, match=message):
            put_together(wrong, memories_given)


def test_another_process_loads_a_skeleton_and_imports_no_framework():
    script = """
import pickle, sys
from gpuws._values.skeleton import put_together
value = put_together(*pickle.load(sys.stdin.buffer))
print(value["double"](value["x"].sum()), {"torch", "jax", "pandas", "pyarrow", "cupy", "scipy"} & sys.modules.keys())
"""
    record = pickle.dumps(stored({"x": np.ones(1024), "double": eval("lambda x: 2 * x", {})}))
    assert subprocess.check_output([sys.executable, "-c", script], input=record, cwd=ROOT) == b"2048.0 set()\n"
