"""What an open panel costs: processor time, slowdown of a cell, delay, message sizes and scrolling."""

import contextlib
import statistics
import time

import panel_browser
from harness import BACKEND, PRELUDE
from panel_client import PanelClient

ROUNDS = 8
ROUND_SECONDS = 0.3
IDLE_SECONDS = 3
MANY = 10_000

SETUP = """
import ipywidgets
held = [ws.declare(f'a{i}', lambda: xp.zeros(1000)) for i in range(20)]
x = xp.ones(1 << 20, 'f4')
def python_step():
    total = 0
    for i in range(10_000): total += i * i
def array_step():
    for _ in range(10): y = x * 2 + 1
    float(y[0])
def rate(step, seconds):
    start, steps = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        step(); steps += 1
    return steps / spent
array_step()
"""
CLOSE = "ipywidgets.Widget.close_all()"
DECLARE_MANY = f"many = [ws.declare(f'm{{i}}', lambda: xp.zeros(1)) for i in range({MANY})]"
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


def _idle_shares(kernels):
    """Of one core, for each whole process over the same stretch of time."""
    before = [kernel.value("time.process_time()") for kernel in kernels]
    time.sleep(IDLE_SECONDS)
    return [(k.value("time.process_time()") - start) / IDLE_SECONDS for k, start in zip(kernels, before, strict=True)]


def _slowdown(kernel, label, step):
    """The median of paired rounds in one kernel, which take turns to go first."""
    rates = {True: [], False: []}
    for number in range(ROUNDS):
        for is_open in (True, False) if number % 2 else (False, True):
            kernel.run("%gpu panel" if is_open else CLOSE)
            rates[is_open].append(float(kernel.run(f"print(rate({step}, {ROUND_SECONDS}))")))
    slowdown = statistics.median(closed / opened for opened, closed in zip(*rates.values(), strict=True)) - 1
    opened, closed = map(statistics.median, rates.values())
    figure = f"{slowdown:+.1%} ({opened:,.0f} steps/s)"
    return f"Panel: slowdown of {label}", figure, f"{closed:,.0f} steps/s with no panel", "under 2%", slowdown < 0.02


def _delay(kernel, panel):
    """From a declaration to its row's arrival, while a pure-Python loop holds the interpreter."""
    delays = []
    for name in ("first", "second", "third"):
        declare = f"{name} = ws.declare({name!r}, lambda: xp.ones(1)); made = time.time()"
        request = kernel.start(f"rate(python_step, 0.05); {declare}; rate(python_step, 0.55)")
        panel.wait(lambda: name in panel.rows)  # noqa: B023
        arrived = time.time()
        kernel.finish(request)
        delays.append(arrived - kernel.value("made"))
    return "Panel: delay during a busy cell", f"{max(delays):.2f} s", "", "under 0.5 s", max(delays) < 0.5


def _idle_row(what, shares):
    return (
        f"Panel: idle, {what}",
        f"{shares[0]:.2%} of a core",
        f"{shares[1]:.2%} with no panel",
        "under 1%",
        shares[0] < 0.01,
    )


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
        notebook.run(PRELUDE, DECLARE_MANY, "%gpu panel")
        notebook.row("m0").wait_for()
        gaps = notebook.panel.locator(".gw-scroller").evaluate(SCROLL)
    slow = statistics.quantiles(gaps, n=20)[-1]
    figure = f"{statistics.median(gaps):.1f} ms a frame; 95th percentile {slow:.1f} ms"
    return f"Panel: scrolling {MANY:,} arrays", figure, "16.7 ms at 60 Hz", "95% within two frames", slow < 34


def run(lab):
    kernel, plain = lab.kernel(), lab.kernel()
    for each in (kernel, plain):
        each.run(SETUP)
    panel = PanelClient(kernel)
    rows = [
        _slowdown(kernel, "a pure-Python loop", "python_step"),
        _slowdown(kernel, "a GPU loop" if BACKEND == "cuda" else "a NumPy loop", "array_step"),
    ]
    panel.show()
    rows += [_delay(kernel, panel), _idle_row("20 arrays", _idle_shares([kernel, plain]))]
    kernel.run(DECLARE_MANY)
    rows.append(_sizes(kernel, panel))
    for each in (kernel, plain):
        each.stop()
    return rows if panel_browser.missing() else [*rows, _scrolling(lab)]
