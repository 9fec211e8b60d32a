"""What an open panel costs: processor time, slowdown of a cell, delay, message sizes and scrolling.

The workspace holds 20 arrays and, where transformers is installed, an 8B model.
"""

import ast
import contextlib
import functools
import importlib.util
import statistics
import time

import panel_browser
from common import MODEL_8B
from harness import BACKEND, PRELUDE
from panel_client import PanelClient

ROUNDS = 60
ROUND_SECONDS = 0.5
IDLE_SECONDS = 2
DELAYS = 10
LEAK_BYTES = 40 << 20
MANY = 10_000

SETUP = f"""
import ipywidgets, queue, threading
held = [ws.declare(f'a{{i}}', lambda: xp.zeros(1000)) for i in range(20)]
x = xp.ones({1 << (20 if BACKEND == "cuda" else 14)}, 'f4')
def python_step():
    total = 0
    for i in range(10_000): total += i * i
def array_step():
    for _ in range(10): y = x * 2 + 1
    float(y[0])
def rate(step, seconds):
    start, on_processor, steps = time.perf_counter(), time.thread_time(), 0
    while (spent := time.perf_counter() - start) < seconds:
        step(); steps += 1
    return steps / spent, max(1 - (time.thread_time() - on_processor) / spent, 0)
idle_shares = queue.Queue()
def watch_idle():
    start = time.process_time(); time.sleep({IDLE_SECONDS})
    idle_shares.put((time.process_time() - start) / {IDLE_SECONDS})
array_step()
"""
CLOSE = "ipywidgets.Widget.close_all()"
DECLARE_MANY = f"many = [ws.declare(f'm{{i}}', lambda: xp.zeros(1)) for i in range({MANY})]"
PLAIN_LIST = """() => {
    const list = document.createElement("pre");
    list.style.cssText = "position: fixed; top: 100px; width: 800px; height: 322px; overflow: auto; background: #fff";
    list.textContent = "m0  (1,)  float64  8 B  device\\n".repeat(10000);
    return document.body.appendChild(list);
}"""
SCROLL = """async (scroller) => {
    const frame = () => new Promise(requestAnimationFrame), gaps = [];
    for (let last = await frame(); gaps.length < 120; ) {
        scroller.scrollTop += 120;
        const now = await frame();
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""


def _slowdown(kernel, label, step):
    """The median of paired rounds in one kernel, which take turns to go first.

    The share of time for which the loop was off the processor is given too: it is what waiting for the
    GIL costs, and holds steady on a machine whose speed does not. Noise that hides the answer gives no verdict.
    """
    rounds = {True: [], False: []}
    for number in range(ROUNDS):
        for is_open in (True, False) if number % 2 else (False, True):
            kernel.run("%gpu panel" if is_open else CLOSE)
            rounds[is_open].append(ast.literal_eval(kernel.run(f"print(rate({step}, {ROUND_SECONDS}))")))
    pairs = [closed[0] / opened[0] - 1 for opened, closed in zip(rounds[True], rounds[False], strict=True)]
    slowdown, error = statistics.median(pairs), statistics.stdev(pairs) / ROUNDS**0.5
    opened, closed = (
        "{:,.0f} steps/s, held up {:.2%} of the time".format(*map(statistics.median, zip(*rounds[key], strict=True)))
        for key in (True, False)
    )
    met = None if abs(slowdown - 0.02) < 2 * error else slowdown < 0.02
    figure = f"{slowdown:+.1%} ± {error:.1%} ({opened})"
    return f"Panel: slowdown of {label}", figure, f"no panel: {closed}", "under 2%", met


def _delay(kernel, panel, label, code, has_arrived):
    """The worst of several, spread over the poller's cycle, while a pure-Python loop holds the interpreter."""
    delays = []
    for number in range(DELAYS):
        change = f"{code.format(number)}; made = time.time()"
        lead = 0.05 * (number + 1)
        request = kernel.start(f"# {number}\nrate(python_step, {lead}); {change}; rate(python_step, 0.55);")
        panel.wait(functools.partial(has_arrived, panel, number))
        arrived = time.time()
        kernel.finish(request)
        delays.append(arrived - kernel.value("made"))
    return f"Panel: delay during a busy cell, {label}", f"{max(delays):.2f} s", "", "under 0.5 s", max(delays) < 0.5


def _has_row(panel, number):
    return f"new{number}" in panel.rows


def _has_grown(panel, number):
    cell = panel.cells[-1]
    return cell["caption"] == f"# {number}" and sum(cell["after"]) - sum(cell["before"]) > LEAK_BYTES / 2


def _idle(kernel):
    """The processor time of the whole kernel."""
    shares = []
    for code in (CLOSE, "%gpu panel"):
        kernel.run(code)
        kernel.run("threading.Timer(0.1, watch_idle).start()")
        time.sleep(IDLE_SECONDS + 0.2)
        shares.append(kernel.value("idle_shares.get()"))
    closed, opened = shares
    return "Panel: idle kernel", f"{opened:.2%} of a core", f"{closed:.2%} with no panel", "under 1%", opened < 0.01


def _sizes(kernel, panel):
    largest = max(panel.sizes)
    panel.sizes.clear()
    kernel.run("del many[-1]")
    figure = f"{sum(panel.sizes) / 1000:.1f} KB for one change; largest message {largest / 1000:.1f} KB"
    return f"Panel: updates, {MANY:,} arrays", figure, "", "under 50 KB", max(largest, sum(panel.sizes)) < 50_000


def _scrolling(lab):
    with (
        panel_browser.open_browser() as browser,
        contextlib.closing(panel_browser.Server(lab)) as server,
        contextlib.closing(panel_browser.NotebookPage(browser, server, "lab")) as notebook,
    ):
        notebook.show(PRELUDE, DECLARE_MANY, "%gpu panel")
        notebook.row("m0").wait_for()
        gaps = notebook.panel.locator(".gw-scroller").evaluate(SCROLL)
        plain_gaps = notebook.page.evaluate_handle(PLAIN_LIST).evaluate(SCROLL)
    figure, plain = (
        f"{statistics.median(times):.1f} ms a frame, 95th percentile {statistics.quantiles(times, n=20)[-1]:.1f} ms"
        for times in (gaps, plain_gaps)
    )
    met = statistics.median(gaps) < 17 and statistics.quantiles(gaps, n=20)[-1] < 34
    return f"Panel: scrolling {MANY:,} arrays", figure, f"plain text: {plain}", "60 frames a second", met


def run(lab):
    kernel = lab.kernel()
    if importlib.util.find_spec("transformers"):
        kernel.run(MODEL_8B, "%gpu --keep model = model_8b()")
    kernel.run(SETUP)
    panel = PanelClient(kernel)
    rows = [
        _slowdown(kernel, "a pure-Python loop", "python_step"),
        _slowdown(kernel, "a GPU loop" if BACKEND == "cuda" else "a NumPy loop", "array_step"),
        _idle(kernel),
        _delay(kernel, panel, "a new array", "new{0} = ws.declare('new{0}', lambda: xp.ones(1))", _has_row),
        _delay(kernel, panel, "a leak into a list", f"held.append(xp.ones({LEAK_BYTES}, 'u1'))", _has_grown),
    ]
    kernel.run(DECLARE_MANY)
    rows.append(_sizes(kernel, panel))
    kernel.stop()
    return rows if panel_browser.missing() else [*rows, _scrolling(lab)]
