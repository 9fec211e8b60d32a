"""What a declaration may give, and that the result is always memory of its own."""

import pytest
from harness import BIG


@pytest.mark.parametrize(
    ("expression", "expected", "dtype"),
    [
        ("True", True, "bool"),
        ("2.5", 2.5, "float64"),
        ("xp.asarray([[1, 2], [3, 4]])", [[1, 2], [3, 4]], "int64"),
        ("xp.ones((0, 3), 'f2')", [], "float16"),
        ("xp.arange(4).sum()", 6, "int64"),
        ("np.arange(3, dtype='>i2')", [0, 1, 2], "int16"),
        ("np.asfortranarray([[1, 2], [3, 4]])", [[1, 2], [3, 4]], "int64"),
        ("xp.arange(6)[::-2]", [5, 3, 1], "int64"),
        ("xp.broadcast_to(xp.arange(2), (2, 2))", [[0, 1], [0, 1]], "int64"),
        ("np.array([1j], 'c8')", [1j], "complex64"),
    ],
)
def test_a_value_becomes_a_plain_array(sh, expression, expected, dtype):
    sh.run(f"%gpu x = {expression}")
    assert sh.value("(type(x) is xp.ndarray, x.tolist(), row('x').dtype)") == (True, expected, dtype)


@pytest.mark.gpu
def test_the_cuda_array_interface_is_enough_for_a_transfer(k):
    k.run("inner = xp.arange(3)\nclass Via: __cuda_array_interface__ = inner.__cuda_array_interface__")
    k.run("%gpu x = gpuws.to_device(Via())", "inner += 1")
    assert k.value("x.tolist()") == [0, 1, 2]


@pytest.mark.parametrize("length", [3, 4 << 20])
def test_the_result_never_aliases_a_variable(sh, length):
    sh.run(f"n = {length}; a = xp.ones(n); stash = []")
    sh.run("def stashed():\n    stash.append(xp.ones(n))\n    return stash[-1]")
    sh.run("%gpu x = a", "%gpu y = x[:]", "%gpu z = stashed()", "%gpu p, q = [xp.ones(n)] * 2")
    sh.run("a += 1; x += 2; stash[0] += 3; p += 4")
    assert sh.value("[float(v[-1]) for v in (a, x, y, z, stash[0], p, q)]") == [2, 3, 1, 1, 4, 5, 1]


def test_a_slice_of_a_temporary_costs_only_the_slice(k, meter):
    k.run(f"%gpu head = xp.ones({4 * BIG}, 'u1')[:{BIG}]", f"%gpu tail = xp.ones({4 * BIG}, 'u1')[-{BIG}:]")
    assert meter.arrays() == 2
    assert k.value("(ws.snapshot().device_bytes, int(head[-1]), int(tail[0]))") == (2 * BIG, 1, 1)


def test_temporaries_are_not_left_behind(k, meter):
    k.run(f"def work():\n    x = xp.ones({BIG // 4}, 'f4')\n    for _ in range(9): x = x * 2 + 1\n    return x")
    k.run("%gpu x = work().reshape(4, -1).T")
    assert meter.arrays() == 1
    assert k.value("(x.shape[1], float(x[0, 0]), float(x[-1, -1]))") == (4, 1023, 1023)


def test_an_array_that_escapes_the_evaluation_stays_valid_and_is_freed(k, meter):
    k.run(
        f"cache = []\ndef make():\n    cache.append(xp.full({BIG}, 3, 'u1'))\n    return np.ones(1)", "%gpu x = make()"
    )
    k.run(f"%gpu y = xp.zeros({BIG}, 'u1')")
    assert k.value("int(cache[0][-1])") == 3
    k.run("del cache, y")
    assert meter.arrays() == 0


@pytest.mark.gpu
@pytest.mark.counts_memory
def test_a_result_of_most_of_the_card_is_not_held_twice(k):
    k.run("n = int(xp.cuda.runtime.memGetInfo()[1] * 0.6)")
    statuses = [k.run("%gpu a = xp.ones(n, 'u1')") for _ in range(6)]
    assert statuses[0].endswith("created") and all(s.endswith("reused") for s in statuses[1:])
    assert k.value("(row('a').location, xp.get_default_memory_pool().total_bytes() < 1 << 25)") == ("device", True)
