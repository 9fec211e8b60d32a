"""Digesting values by their contents."""

import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from frameworks import DEVICE, library, restarted, tiny_gpt2, tiny_tokenizer
from harness import ROOT

from gpuws._memory.host import host_checksum
from gpuws._values.digest import fingerprint
from gpuws._values.skeleton import Unstorable

pytestmark = pytest.mark.xdist_group("frameworks")


def digest_of(value):
    return fingerprint(value, lambda array: host_checksum(array if isinstance(array, np.ndarray) else array.get()))


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @functools.cached_property
    def total(self):
        return len(vars(self))


@dataclasses.dataclass(slots=True)
class Slotted:
    n: object


Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "A B")


def different_values():
    day, shared = datetime.datetime(2020, 1, 1), [1]
    yield from (None, 1, 1.0, True, "1", b"1", "a" * 2000, "a" * 2001, np.float32(1), np.int32(1), np.str_("2"))
    yield from ([], (), {}, set(), [[], [1]], [[1], []], [1, [2]], [[1], 2], [(1,), ([1],)], [([1],), (1,)])
    yield from ({"a": 1}, {"b": 1}, {"a": 1, "b": 2}, {"b": 2, "a": 1}, {(1,): 2}, {(2,): 1}, {1, 2}, {1, 3})
    yield from ([shared, shared], [[1], [1]], Mode.A, Mode.B, day, day.replace(tzinfo=datetime.UTC), day.date())
    yield from (collections.OrderedDict(a=1), collections.Counter("ab"), collections.deque([1]), bytearray(b"1"))
    yield from (np.float32, np.float64, np.dtype("f4"), np.dtype("f8"), np.sin, np.cos, len, [].append, [1].append)
    yield from (functools.partial(max, 1), functools.partial(max, 2), range(3), range(4), slice(3))
    for make in (Slotted, lambda n: Plain(n=n), lambda n: Plain(m=n), lambda n: Pair(n, 0), lambda n: lambda: n):
        yield from (make(1), make(2), [make(1), make(2)], [make(2), make(1)])
    yield from ([Plain(a=1), Plain(b=1)], [Plain(b=1), Plain(a=1)])
    for size in (2, 40):
        square = np.arange(size * size).reshape(size, size)
        yield from (square, square.T, square.ravel(), square.view("u8"), square.astype(object), square + 1)
        yield from (np.ma.masked_less(square, 1), np.ma.masked_less(square, 2), np.rec.fromarrays(square))


def test_unequal_values_differ_and_copies_agree():
    values = list(different_values())
    found = [digest_of(value) for value in values]
    assert len(set(found)) == len(values)
    assert [digest_of(value) for value in different_values()] == found
    assert [v for v, digest in zip(values, found, strict=True) if digest_of(copy.deepcopy(v)) != digest] == []


def test_each_edit_in_place_shows(xp):
    value = Plain(step=0, note=None, weights=xp.zeros(500))
    seen = {digest_of(value)}
    for edit in ("step = 1", "note = 'text'", "weights[7] = 1", "weights = value.weights[1:]"):
        exec(f"value.{edit}", {"value": value})
        seen.add(digest_of(value))
    assert len(seen) == 5


def test_another_process_with_other_hashes_agrees():
    script = """
import dataclasses, enum, pathlib
from gpuws._values.digest import fingerprint
class Node: pass
nodes = [Node() for _ in range(20)]
for number, node in enumerate(nodes):
    node.name, node.others = str(number), set(nodes)
Key, Mode = dataclasses.make_dataclass("Key", ["name"], frozen=True), enum.Enum("Mode", "A B C D E")
words = "one two three four five six".split()
sets = [set(words), set(map(Key, words)), set(Mode), set(zip(words, words)), set(map(pathlib.Path, words))]
print(fingerprint([set(nodes), sets, set(map(frozenset, words)), lambda x: x in {"a", "b", "c"}], None))
"""
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=e) for e in environments)
    assert first == second


def test_a_model_does_not_show_which_process_made_it(xp):
    model = tiny_gpt2()
    before = digest_of(model)
    model.generation_config._original_object_hash += 1  # It is the hash of a string.
    assert digest_of(model) == before


def test_each_object_is_visited_once_and_at_any_depth():
    visits = []

    class Counted:
        def __getstate__(self):
            visits.append(1)

    value = Counted()
    for _ in range(3000):
        value = Plain(left=value, right=(value, value))
    digest_of(value)
    assert len(visits) == 1


def test_a_cached_property_and_the_order_of_attributes_are_no_change():
    used, unused = [Plain(a=1, b=2), Plain(a=3, b=4)], [Plain(b=2, a=1), Plain(a=3, b=4)]
    assert used[0].total == 2
    assert digest_of(used) == digest_of(unused) == digest_of([Plain(a=1, b=2), Plain(a=3, b=4)])
    assert digest_of(used[0]) == digest_of(unused[0])


def test_a_look_at_the_attributes_of_a_partial_function_is_no_change():
    function = functools.partial(max, 1)
    before = digest_of(function)
    assert vars(function) == {} and digest_of(function) == before != digest_of(functools.partial(max, 2))


def test_a_part_that_cannot_be_taken_apart_is_refused():
    with pytest.raises(Unstorable, match="cannot be compared"):
        digest_of(Plain(guard=threading.Lock()))


def test_a_model_is_changed_by_training_and_not_by_use(xp):
    torch = library("torch")
    model, tokens = tiny_gpt2(), torch.arange(8, device=DEVICE)[None]
    before = digest_of(model)
    model(tokens, labels=tokens, output_hidden_states=True).loss.backward()
    model.generate(tokens, max_new_tokens=2, pad_token_id=0)
    assert digest_of(model) == digest_of(restarted(model)) == digest_of(tiny_gpt2()) == before
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    optimizer.step()
    assert (trained := digest_of(model)) != before
    assert digest_of(restarted(scheduler)) == digest_of(scheduler)
    model.lm_head.requires_grad_(False)
    assert digest_of(model) != trained


def test_modules_that_are_built_alike_agree(xp):
    torch = library("torch")

    def build():
        torch.manual_seed(0)
        linear = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4))
        linear.register_forward_hook(lambda module, inputs, output: output + 1)
        layers = [linear, torch.compile(torch.nn.Linear(4, 4), backend="eager"), torch.nn.LSTM(4, 4)]
        return torch.nn.Sequential(*layers).to(DEVICE)

    model = build()
    model(torch.ones(1, 4, device=DEVICE))
    assert digest_of(model) == digest_of(build()) == digest_of(restarted(model))


def test_a_tokenizer_is_changed_by_a_new_token_and_not_by_use():
    tokenizer = tiny_tokenizer()
    before = digest_of(tokenizer)
    tokenizer(["load it once", "it"], padding=True, truncation=True, max_length=4)
    assert digest_of(tokenizer) == digest_of(restarted(tokenizer)) == before
    tokenizer.add_tokens(["twice"])
    assert digest_of(tokenizer) != before


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("module", ["scipy.sparse", pytest.param("cupyx.scipy.sparse", marks=pytest.mark.gpu)])
def test_a_sparse_matrix_is_changed_by_an_edit_and_not_by_use(xp, module, form):
    sparse, asarray = library(module), np.asarray if module.startswith("scipy") else xp.asarray
    unsorted = (asarray([1.0, 2.0, 3.0]), asarray([2, 0, 1], "i4"), asarray([0, 2, 3, 3], "i4"))
    matrix = sparse.csr_matrix(unsorted, shape=(3, 3)).asformat(form)
    before = digest_of(matrix)
    assert (matrix @ matrix).sum() == 15
    matrix.sum_duplicates()
    assert digest_of(matrix) == digest_of(matrix.copy()) == before
    matrix.data[0] = 9
    assert digest_of(matrix) != before


def test_a_dataframe_is_the_same_however_its_columns_are_stored():
    pandas = library("pandas")
    frame = pandas.DataFrame(np.arange(1000.0).reshape(500, 2), pandas.date_range("2020", periods=500), copy=False)
    frame["x"], frame["text"], frame["kind"] = 1.0, list(map(str, range(500))), pandas.Categorical(["a", "b"] * 250)
    frame["maybe"], frame["when"] = pandas.array([1, None] * 250), frame.index.tz_localize("UTC")
    before = digest_of(frame)
    assert len(frame.groupby("kind")["x"].sum()) == 2 and frame.loc["2020-01-02", "text"] == "1" and repr(frame)
    for twin in (frame, frame.copy(), restarted(frame), pickle.loads(pickle.dumps(frame))):
        assert digest_of(twin) == before
    found = {before, digest_of(frame.rename(columns={"x": "y"})), digest_of(frame.shift(freq="D"))}
    for column, value in {0: -1, "text": "other", "kind": "b", "maybe": None}.items():
        frame.loc["2020-01-01", column] = value
        found.add(digest_of(frame))
    assert len(found) == 7


def test_an_arrow_table_is_the_same_however_it_is_chunked():
    arrow = library("pyarrow")
    table = arrow.table({"x": range(100), "text": [None, *map(str, range(99))]})
    assert digest_of(arrow.concat_tables([table[:33], table[33:]])) == digest_of(table) != digest_of(table[::-1])


def test_a_fitted_estimator_and_a_jax_tree(xp):
    x = np.random.default_rng(0).random((20, 3))
    forest = library("sklearn.ensemble").RandomForestRegressor(2, random_state=0)
    before = digest_of(forest.fit(x, x[:, 0]))
    assert len(forest.predict(x)) == 20
    assert digest_of(forest) == digest_of(forest.fit(x, x[:, 0])) == before != digest_of(forest.fit(x, x[:, 1]))
    jax = library("jax")
    first, again, other = ({"w": jax.numpy.full(9, n, "bfloat16"), "key": jax.random.key(0)} for n in (1, 1, 2))
    assert digest_of(first) == digest_of(again) != digest_of(other)


def test_a_tensor_whose_storage_has_been_freed_is_not_read():
    tensor = library("torch").ones(9999, device=DEVICE)
    before = digest_of(tensor)
    tensor.untyped_storage().resize_(0)  # As offloading does.
    assert digest_of(tensor) != before


def test_a_vectorizer_does_not_count_by_the_address_of_its_stop_words():
    text = library("sklearn.feature_extraction.text")
    first, second = (text.TfidfVectorizer(stop_words=["the"]).fit(["the cat"]) for _ in range(2))
    assert digest_of(first) == digest_of(second) != digest_of(second.fit(["the dog"]))


@pytest.mark.parametrize("name", ["cache", "_feature_cache"])
def test_an_attribute_of_a_namespace_counts_whatever_its_name(name):
    assert digest_of(argparse.Namespace(**{name: "a"})) != digest_of(argparse.Namespace(**{name: "b"}))
