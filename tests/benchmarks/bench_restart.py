"""The whole wait after a crash: from the kill, through a real server's restart and Run All, to the first result.

The files that the peers load lie in RAM. Cells go to the kernel directly, so the browser's share is not counted.
"""

import contextlib
import tempfile
import time

import psutil
from common import ON_GPU, ms, size
from front_ends import write_notebook
from spares import ready_spare, serve, spare_of

ROUNDS = 2  # With a spare. The slowest is reported.
STEPS_BEFORE_THE_KILL = 90
LOAD = "%load_ext gpuws"
# Without a GPU the models have as many tensors as on one, but tiny ones.
IMPORTS = f"""
import os, torch, transformers
from transformers import LlamaConfig, LlamaForCausalLM
transformers.logging.disable_progress_bar()
DEVICE, SHRINK = {("cuda", 1) if ON_GPU else ("cpu", 32)}
def llama(layers, width, inner, words, dtype):
    config = LlamaConfig(
        num_hidden_layers=layers, hidden_size=width // SHRINK, intermediate_size=inner // SHRINK,
        vocab_size=words // SHRINK, num_attention_heads=32, num_key_value_heads=8,
    )
    with torch.device(DEVICE): return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
"""
LARGE, SMALL = "llama(32, 4096, 14336, 128256, torch.bfloat16)", "llama(16, 2048, 8192, 32000, torch.float32)"
TOKEN = """
with torch.no_grad(): token = model(torch.arange(8, device=DEVICE)[None]).logits[0, -1].argmax().item()
print(f"result of {os.getpid()}:", token, flush=True)
"""
STEP = f"""
def step(model, opt):
    tokens = torch.arange({2048 if ON_GPU else 16}, device=DEVICE).reshape(4, -1)
    with torch.autocast(DEVICE, enabled=DEVICE == "cuda"): loss = model(tokens, labels=tokens).loss
    loss.backward(); opt.step(); opt.zero_grad()
    return loss.item()
"""
# A resumed cell shows its earlier output again, so each line says which process it is from.
LOOP = "for number in range({}, 10**6):\n    step(model, opt); print(f'result of {{os.getpid()}}:', number, flush=True)"
OPTIMIZER = "opt = torch.optim.AdamW(model.parameters(), lr=1e-5)"


class Notebook:
    def __init__(self, server, name, kernel_name):
        write_notebook(server.root / f"{name}.ipynb")
        self.k = server.open(f"{name}.ipynb", kernel_name=kernel_name)
        self.cells = []
        self._requests = []
        self.start(*[LOAD] * ("gpuws" in name), IMPORTS)

    def start(self, *cells):
        """Send them all at once, as Run All does."""
        self._requests += [self.k.start(cell) for cell in cells]

    def wait(self, until=None):
        """For all cells to end, or for the last to print `until`. Libraries may write to stderr."""
        *earlier, last = self._requests
        results = [*map(self.k.finish, earlier)]
        assert not any(result.error for result in results), [result.traceback for result in results]
        results.append(self.k.finish(last, until))
        assert not results[-1].error, results[-1].traceback
        self._requests = [last] if until else []
        return "".join(result.stdout for result in results)

    def stop_cell(self):
        self.k.interrupt()
        self.k.finish(self._requests.pop())

    def crash_and_run_all(self):
        """The seconds until the new kernel answers and until the first result, and what the cells printed."""
        self.k.pid  # noqa: B018  # Asked before the clock starts.
        began, self._requests = time.perf_counter(), []
        self.k.crash()
        answered = time.perf_counter() - began
        result = f"result of {self.k.pid}:"
        self.start(*self.cells)
        printed = self.wait(result)
        return answered, time.perf_counter() - began, printed


def run(lab):
    lab.env["GPUWS_CHECKPOINT_BUDGET"] = "0.5"  # So that a few seconds of training have a save to go on from.
    with contextlib.closing(serve(lab)) as server:
        kinds = [("gpuws-spare", "gpuws"), ("gpuws-ordinary", "python3"), ("plain", "python3")]
        notebooks = {job: [Notebook(server, f"{name}-{job}", kernel) for name, kernel in kinds] for job in range(2)}
        for job, stage in enumerate([first_token, next_step]):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                yield from stage(*notebooks[job], folder)


def first_token(spare, ordinary, plain, folder):
    spare.cells = ordinary.cells = [LOAD, IMPORTS, f"%gpu --keep model = {LARGE}", TOKEN]
    plain.cells = [IMPORTS, f"model = LlamaForCausalLM.from_pretrained({folder!r}, device_map=DEVICE)", TOKEN]
    plain.start(f"model = {LARGE}; model.save_pretrained({folder!r})")
    for notebook in spare, ordinary:
        notebook.start(*notebook.cells[2:])
    for notebook in spare, ordinary, plain:
        notebook.wait()

    def measure(notebook):
        *seconds, printed = notebook.crash_and_run_all()
        assert notebook is plain or "reattached" in printed, printed
        notebook.wait()
        return seconds

    yield from compare("an 8B model's first token", "from_pretrained", spare, ordinary, plain, measure, 2, 8)


def next_step(spare, ordinary, plain, folder):
    declarations = f"%gpu --keep model = {SMALL}\n%gpu --keep {OPTIMIZER}"
    spare.cells = ordinary.cells = [LOAD, IMPORTS, declarations, STEP, f"%%gpu resume training\n{LOOP.format(0)}"]
    make, file = f"model = {SMALL}\n{OPTIMIZER}", f"{folder}/checkpoint.pt"
    load = f"saved = torch.load({file!r}); model.load_state_dict(saved[0]); opt.load_state_dict(saved[1]); del saved"
    plain.cells = [IMPORTS, make, load, STEP, LOOP.format(1)]
    plain.start(make, STEP, f"step(model, opt); torch.save([model.state_dict(), opt.state_dict()], {file!r})")
    for notebook in spare, ordinary:
        notebook.start(*notebook.cells[2:])
    for notebook in spare, ordinary:
        notebook.wait(f": {STEPS_BEFORE_THE_KILL}\n")
        notebook.stop_cell()
    plain.wait()

    def measure(notebook):
        notebook.k.pid  # noqa: B018  # A busy kernel could not tell.
        notebook.start(notebook.cells[-1])
        notebook.wait("goes on from" if notebook is not plain else "result")
        time.sleep(1)
        *seconds, printed = notebook.crash_and_run_all()
        assert notebook is plain or "goes on from" in printed, printed
        notebook.stop_cell()
        return seconds

    yield from compare("a 1B model's next training step", "torch.load", spare, ordinary, plain, measure, 3)


def compare(what, loader, spare, ordinary, plain, measure, most_seconds, least_ratio=0):
    def text(answered, seconds):
        return f"{ms(seconds)} (kernel after {ms(answered)})"

    pid = ready_spare(spare.k)
    memory = psutil.Process(pid).memory_info()
    state = spare_of(spare.k)[0]
    peer, without_spare, rounds = measure(plain), measure(ordinary), []
    for _ in range(ROUNDS):
        pid = ready_spare(spare.k)
        rounds.append(measure(spare))
        assert spare.k.pid == pid, "the spare was passed over"
    slowest = max(rounds, key=lambda seconds: seconds[1])
    target = f"{most_seconds} s" + f", and {least_ratio} times as fast" * bool(least_ratio)
    met = slowest[1] <= most_seconds and peer[1] >= least_ratio * slowest[1] if ON_GPU else None
    yield f"From a kill to {what}", text(*slowest), f"{text(*peer)} by `{loader}`", target, met
    yield "The same on the ordinary kernel", text(*without_spare), "", "", None
    yield (
        f"The spare's RAM ({state})",
        f"{size(memory.rss - memory.shared)} of its own, {size(memory.rss)} in all",
        "",
        "",
        None,
    )
    for notebook in spare, ordinary:
        notebook.k.run("%gpu free --all")
    for notebook in spare, ordinary, plain:
        notebook.k.stop()
