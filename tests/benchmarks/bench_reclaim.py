"""`why`, parking and the reclaim ladder, beside stock CuPy."""

import statistics
import time

from common import FILL_TO_80_GB, HEAP, ON_GPU, gpuws_kernel, measure, ms, stock_kernel

HEAPS = {
    "lists": HEAP,
    "instances": "class Node:\n    def __init__(self, n): self.n = n\nheap = [Node(n) for n in range(2_000_000)]",
    "dicts": "heap = {n: {'id': n} for n in range(2_000_000)}",
}
HOLD_AND_FAIL = "def f():\n    big = xp.ones(n, 'u1')\n    raise ValueError\nf()"


def run(lab):
    ours = gpuws_kernel(lab)
    yield from why(ours)
    if ON_GPU:
        stock = stock_kernel(lab)
        yield from wrapper(ours)
        yield from parking(ours, stock)
        ours.run(FILL_TO_80_GB)
        for what, scenario, allowed in (
            ("48 GiB changed to 49 GiB, after a failed try", grow, 15),
            ("60% of the card, after a function failed holding 60%", fail_and_retry, None),
            ("Twelve arrays of 8 GiB, used in turn", take_turns, None),
        ):
            mine, taken = outcome(ours, scenario, "%gpu ")
            met = taken is not None and taken <= (allowed or taken)
            yield what, mine, outcome(stock, scenario, "")[0], ms(allowed) if allowed else "succeeds", met


def why(k):
    k.run("%gpu x = xp.ones(9)", "results = {'runs': [{'best': x[:1]}]}; del x")
    for kind, cell in HEAPS.items():
        k.run(cell)
        taken = measure(k, "seconds(lambda: ws.why('x'), 3)")
        assert k.value("ws.why('x').holders[0].path") == 'results["runs"][0]["best"]'
        yield f"`%gpu why x` among 2M {kind}", ms(taken), "", "100 ms", taken <= 0.1
        taken = measure(k, "seconds(lambda: ws.why('x', deep=True), 3)")
        yield f"`%gpu why --deep x` among 2M {kind}", ms(taken), "", "1 s", taken <= 1
    k.run("del heap, results")


def wrapper(k):
    k.run("x = xp.ones(256, 'f4')\ndef add():\n    for _ in range(2000): x + x")
    times = {True: [], False: []}
    for _ in range(25):
        for wrapped, taken in times.items():
            taken.append(measure(k, f"setattr(ws, 'reclaim', {wrapped}) or seconds(add) / 2000"))
    k.run("ws.reclaim = True")
    mine, bare = (statistics.median(taken) for taken in times.values())
    figures = f"{mine * 1e6:.1f} us, {mine / bare - 1:+.1%}", f"{bare * 1e6:.1f} us"
    yield "Small `x + x` through the allocator wrapper", *figures, "+5%", mine <= 1.05 * bare


def parking(ours, stock):
    ours.run("%gpu a = xp.ones(4 << 30, 'u1')")
    settled = "internals.finish_chores(), time.sleep(0.3)"
    park = measure(ours, f"seconds(lambda: ws.park('a'), 3, lambda: (ws.unpark('a'), {settled}))")
    unpark = measure(ours, f"seconds(lambda: ws.unpark('a'), 3, lambda: ({settled}, ws.park('a')))")
    stock.run("a = xp.ones(4 << 30, 'u1'); on_host = a.get(); xp.asarray(on_host);")
    download, upload = measure(stock, "seconds(a.get, 3)"), measure(stock, "seconds(lambda: xp.asarray(on_host), 3)")
    yield "Park 4 GiB", ms(park), f"{ms(download)} (`.get()`)", "no slower", park <= download
    figures = f"{ms(unpark)}, {upload / unpark:.1f}x as fast", f"{ms(upload)} (`asarray`)"
    yield "Unpark 4 GiB", *figures, "1.8x", upload >= 1.8 * unpark
    ours.run("del a")
    stock.run("del a, on_host; xp.get_default_memory_pool().free_all_blocks()")
    stock.run("xp.get_default_pinned_memory_pool().free_all_blocks()")


def outcome(k, scenario, declare):
    """In words, and in seconds if it succeeds."""
    k.run("before = set(globals())")
    start = time.perf_counter()
    error = scenario(k, declare)
    taken = time.perf_counter() - start
    k.attempt("raise ValueError")  # Replaces the scenario's traceback.
    k.run("[globals().pop(name) for name in set(globals()) - before]; import gc; gc.collect();")
    k.run("xp.get_default_memory_pool().free_all_blocks()")
    return (error, None) if error else (f"succeeds in {ms(taken)}", taken)


def grow(k, declare):
    k.run(f"{declare}a = xp.ones(48 << 30, 'u1')", "a[-1] = 5")
    if declare:
        assert k.attempt(f"{declare}a = xp.ones(49 << 30, 'u1')[None][9]").error == "IndexError"
        assert k.value("(a.size >> 30, int(a[0]), int(a[-1]))") == (48, 1, 5)
    return k.attempt(f"{declare}a = xp.ones(49 << 30, 'u1')\nassert a.size >> 30 == 49 and a[-1] == 1").error


def fail_and_retry(k, declare):
    k.run("n = int(0.6 * 79.2 * 2**30)")
    assert k.attempt(HOLD_AND_FAIL).error == "ValueError"
    return k.attempt("b = xp.ones(n, 'u1')").error


def take_turns(k, declare):
    cells = [f"{declare}a{i} = xp.full(1 << 30, {i}, 'i8')" for i in range(12)]
    cells += [f"a{i} += 1" for i in range(12)]
    cells += [f"assert a{i}.min() == a{i}.max() == {i + 1}" for i in range(12)]
    return next(filter(None, (k.attempt(cell).error for cell in cells)), None)
