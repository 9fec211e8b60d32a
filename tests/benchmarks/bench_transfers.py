"""Uploads, downloads, files and map_chunks, beside CuPy, PyTorch and safetensors. transfer_rates.py does the timing."""

import json

from common import ON_GPU, GiB, size

HEADLINE = 4 * GiB if ON_GPU else GiB // 4
SMALLER = [1 << 10, 32 << 10, 1 << 20, 3 << 20, 12 << 20, 20 << 20, 32 << 20, 128 << 20]
SHARES_OF_THE_LIMIT = {"download out": 0.75, "map_chunks": 0.45}
STOCK = {"upload": "`cupy.asarray`", "download": "`.get()`", "npy": "`cupy.load`"}


def timings(lab, *arguments):
    process = lab.spawn("-m", "transfer_rates", *arguments)
    stdout, stderr = process.communicate(timeout=600)
    assert not process.returncode, stderr
    return json.loads(stdout.splitlines()[-1])


def rate(seconds, nbytes=HEADLINE):
    return f"{nbytes / seconds / 1e9:.1f} GB/s"


def figure(seconds, nbytes):
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else rate(seconds, nbytes)


def run(lab):
    found = timings(lab, "all", HEADLINE, *SMALLER)
    yield from headlines(found)
    extra = found["extra memory"]
    yield "Extra host memory after these transfers", size(extra), "", "256 MiB", extra < 256 << 20
    yield from sizes("all cores", found["sizes"])
    yield from sizes("two cores", timings(lab, "two", *SMALLER, HEADLINE // 4)["sizes"])
    largest = timings(lab, "sizes", 2 * HEADLINE)
    yield from sizes("all cores", largest["sizes"])


def headlines(found):
    up, down = found["limit up"], found["limit down"]
    yield f"Pinned copy of {size(HEADLINE)}, the limit", "", f"up {rate(up)}, down {rate(down)}", "", None
    for what, key, factor, limit, aim in (
        ("Upload", "upload", 4, up, "aim 90%"),
        ("Download to a new array", "download", 6, down, "aim 60%"),
        ("Download with `out=`", "download out", None, down, "75% of the limit"),
        (".npy in the page cache", "npy", 10, up, "aim 80%"),
        ("The same by `%gpu load`", "npy declared", 10, up, "aim 80%"),
        ("safetensors, one tensor", "one tensor", 3, up, "aim: ahead of every peer"),
        ("safetensors, 300 tensors", "300 tensors", 3, up, "aim: ahead of every peer"),
        ("`map_chunks`, cheap `f`, with `out=`", "map_chunks", 4, max(up, down), "45% of the limit"),
        ("The same within a pinned array", "map_chunks pinned", None, max(up, down), "aim 100%"),
    ):
        (_, ours), (_, stock), *_ = found[key].items()
        peers = "; ".join(f"{name} {rate(t) if t else 'does not run here'}" for name, t in list(found[key].items())[1:])
        mine = f"{rate(ours)}, {stock / ours:.1f}x, {limit / ours:.0%} of the limit"
        target, met = (f"{factor}x; {aim}", stock >= factor * ours) if factor else (aim, None)
        if key in SHARES_OF_THE_LIMIT:
            met = met is not False and limit / ours >= SHARES_OF_THE_LIMIT[key]
        yield f"{what}, {size(HEADLINE)}", mine, peers, target, met if ON_GPU else None


def sizes(cores, found):
    for kind, stock_name in STOCK.items():
        rows = sorted((int(nbytes), *pair) for nbytes, pair in found[kind].items())
        labels = ", ".join(size(nbytes) for nbytes, _, _ in rows)
        ours, stock = (", ".join(figure(row[column], row[0]) for row in rows) for column in (1, 2))
        met = all(mine <= 1.1 * theirs + 20e-6 for _, mine, theirs in rows)
        yield (
            f"{kind.capitalize()}, {cores}: {labels}",
            ours,
            f"{stock_name} {stock}",
            "+10% + 20 us",
            met if ON_GPU else None,
        )
