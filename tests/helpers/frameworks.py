"""Small models for the tests that run in this process, and loading a value as another process would."""

import sys
from unittest import mock

import numpy as np
from harness import BACKEND, require

from gpuws._values import object_ids
from gpuws._values.regions import place_of
from gpuws._values.skeleton import put_together, take_apart

DEVICE = "cuda" if BACKEND == "cuda" else "cpu"
# A cell for tests that train. Its inputs are no random draws, so they are the same in every kernel.
SETUP = """
import os, torch
from torch import nn
DEVICE = "cuda" if os.environ["GPUWS_BACKEND"] == "cuda" else "cpu"
X, TOKENS = torch.arange(128.0, device=DEVICE).reshape(8, 16).sin(), torch.arange(8, device=DEVICE)[None]
def mlp(width=64): return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 4)).to(DEVICE)
def train(model, opt, steps=1, schedule=None):
    losses = []
    for _ in range(steps):
        opt.zero_grad(); loss = model(X).square().mean(); loss.backward(); opt.step(); losses.append(loss.item())
        if schedule: schedule.step()
    return losses
def total(*tensors): return sum(tensor.detach().cpu().double().abs().sum().item() for tensor in tensors)
def size(model): return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
def moments(opt): return [state["exp_avg"] for state in opt.state.values()]
def parameters_of(opt): return {id(p) for group in opt.param_groups for p in group["params"]}
"""


def library(name):
    require(name.partition(".")[0])
    __import__(name)
    return sys.modules[name]


def aligned_copy(memory):
    """Blocks are aligned, and JAX would copy memory that is not."""
    if not isinstance(memory, np.ndarray):
        return memory.copy()
    room = np.empty(memory.nbytes + 64, np.uint8)
    result = room[-room.ctypes.data % 64 :][: memory.nbytes]
    result[:] = memory
    return result


def stored(value):
    parts = take_apart(value, "x")
    return parts.skeleton, [aligned_copy(buffer.as_bytes()) for buffer in parts.buffers]


def restarted(value):
    """The value as another process would load it, checked to lie on the memory that it was given."""
    skeleton, memories = stored(value)
    with mock.patch.object(object_ids, "find", return_value=None), mock.patch.object(object_ids, "register"):
        twin = put_together(skeleton, memories)
    assert lasting_places(twin) <= set(map(place_of, memories))
    return twin


def lasting_places(value):
    return {(b.address, b.device) for b in take_apart(value, "x").buffers if not b.is_temporary}


def tiny_gpt2():
    library("torch").manual_seed(0)
    transformers = library("transformers")
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).to(DEVICE).eval()


def tiny_tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "load", "it", "once"]
    return library("transformers").BertTokenizer(vocab={word: number for number, word in enumerate(words)})
