"""What the benchmarks share: the stock kernel, sizes, and figures."""

from harness import BACKEND

ON_GPU = BACKEND == "cuda"
GiB = 1 << 30
LARGE = 8 * GiB if ON_GPU else GiB // 4
HEAP = "heap = [[[number] for number in range(1000)] for _ in range(2000)]"  # 2M lists.

# Leaves as much free as an idle H100 with 80 GB has.
FILL_TO_80_GB = "filler = xp.cuda.Memory(max(xp.cuda.runtime.memGetInfo()[0] - int(78.6 * 2**30), 0))"

# Without a GPU, it has the modules and tensors of the 8B model, but tiny ones.
MODEL_8B = f"""
import torch, transformers
def model_8b():
    words, width, inner = {(128_256, 4096, 14_336) if ON_GPU else (64, 64, 64)}
    config = transformers.LlamaConfig(
        vocab_size=words, hidden_size=width, intermediate_size=inner, num_hidden_layers=32, num_key_value_heads=8
    )
    with torch.device("{"cuda" if ON_GPU else "cpu"}"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
"""


def stock_kernel(lab):
    k = lab.kernel(load=False)
    k.run(f"import numpy as np, {'cupy' if ON_GPU else 'numpy'} as xp; from timing import *")
    return k


def gpuws_kernel(lab, **env):
    k = lab.kernel(**env)
    k.run("from timing import *", "%gpu warm = xp.ones(4 << 20, 'u1')")
    return k


def measure(k, expression):
    """Time in a real cell, so that output costs what it costs the user."""
    k.run(f"_measured = {expression}")
    return k.value("_measured")


def ms(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def size(nbytes):
    unit, name = (GiB, "GiB") if nbytes >= GiB else (1 << 20, "MiB") if nbytes >= 1 << 19 else (1 << 10, "KiB")
    return f"{nbytes / unit:.3g} {name}"
