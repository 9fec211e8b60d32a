"""The reclaim ladder: by `capacity` on both backends, and by a card that is really full on CUDA."""

import pytest
from harness import BIG, NATIVE_REFERENCE, PRELUDE

LOCATIONS = "{a.name: a.location for a in ws.snapshot().arrays}"


def declare(name, mebibytes=8, value=1):
    return f"%gpu {name} = xp.full({mebibytes} << 20, {value}, 'u1')"


def test_the_arrays_unnamed_for_longest_are_parked_and_one_line_says_so(k):
    k.run("ws.capacity = '24MiB'", declare("a"), declare("b"), declare("c"), "a.shape")
    said, status = k.run(declare("d")).splitlines()
    assert said == "gpuws: to make room for d (8.0 MiB): parked b (8.0 MiB)." and status.endswith("created")
    assert k.value(LOCATIONS) == {"a": "device", "b": "parked", "c": "device", "d": "device"}


def test_no_more_is_parked_than_needed(k):
    k.run("ws.capacity = '20MiB'", declare("small", 2), declare("large", 16))
    assert "parked large (16.0 MiB)" in k.run(declare("new", 16))


def test_twelve_arrays_take_turns_in_room_for_three(k):
    k.run("ws.capacity = '24MiB'", *(declare(f"a{i}", value=i) for i in range(12)))
    k.run(*(f"a{i} += 1" for i in range(12)))
    assert k.value("[(int(a.min()), int(a.max())) for a in map(ws.__getitem__, ws)]") == [(i, i) for i in range(1, 13)]
    assert k.value("settled().device_bytes") == 24 << 20


def test_a_changed_declaration_fits_and_a_failed_one_leaves_the_old_array(k):
    k.run("ws.capacity = '80MiB'", declare("a", 48), "a[0] = 5")
    assert k.attempt("%gpu a = xp.ones(49 << 20, 'u1')[None, None][9]").error == "IndexError"
    assert k.value("(a.size >> 20, int(a[0]), int(a[-1]))") == (48, 5, 1)
    k.run(declare("a", 49))
    assert k.value(f"({LOCATIONS}, settled().parked_bytes)") == ({"a": "device"}, 0)


def test_waiting_arrays_are_parked_first(lab):
    k = lab.kernel(GPUWS_CAPACITY="16MiB")
    k.run(declare("--keep old", value=7))
    k.restart()
    assert "parked old (" in k.run(PRELUDE, declare("a"), declare("b"))
    assert k.value("(row('old').location, row('old').parked, int(ws['old'][-1]))") == ("waiting", True, 7)


def test_garbage_goes_before_anything_is_parked_and_outputs_that_cannot_help_stay(k):
    k.run("ws.capacity = '16MiB'; gc.disable()", "xp.ones(1 << 20)", declare("a"))
    try:
        k.run(NATIVE_REFERENCE, "loop = [native_reference(ws.declare('lost', lambda: xp.ones(8 << 20, 'u1')))]")
        # In one cell, as the sweep between cells may collect garbage for reasons of its own.
        said = k.run("loop.append(loop); del loop\n" + declare("b"))
    finally:
        k.run("gc.enable()")
    assert "collected" in said and "parked" not in said
    assert k.value("_.shape") == (1 << 20,)


@pytest.mark.occupies_card
def test_a_full_device_costs_only_the_outputs_that_nothing_else_holds(k):
    k.run("in_use = xp.ones(1 << 20)", "xp.ones(9)", "in_use", "xp.ones(1 << 20)")
    result = k.attempt("%gpu b = np.broadcast_to(np.uint8(1), ws.snapshot().devices[0].total_bytes - (4 << 20))")
    assert result.error == "OutOfMemory" and "let go of 1 array that only old outputs" in result.stdout
    assert k.value("(___.shape, __ is in_use, 'released' in _)") == ((9,), True, True)


@pytest.mark.parametrize("setting", ["reclaim", "auto_park"])
def test_when_nothing_helps_the_error_says_what_to_type(k, setting):
    k.run(
        f"%config GPUWorkspace.{setting} = False",
        "ws.capacity = '20MiB'; t = xp.ones(10 << 20, 'u1')",
        declare("a", 16),
    )
    message = k.refusal(declare("b"))
    assert message.startswith("gpuws.OutOfMemory: No room for b (8.0 MiB).")
    assert "16.0 MiB in use of a capacity of 20.0 MiB" in message and " free of " in message
    rows = [line.split() for line in message.splitlines()]
    assert ["a", "16.0", "MiB", "%gpu", "free", "a"] in rows and ["t", "10.0", "MiB", "del", "t"] in rows
    assert k.value(LOCATIONS) == {"a": "device"}


@pytest.mark.occupies_card
def test_nothing_is_parked_if_that_would_not_be_enough(k):
    k.run("ws.capacity = '16MiB'", declare("a", 4))
    total = k.value("ws.snapshot().devices[0].total_bytes")
    k.run("ws.capacity = None")
    k.refusal(f"%gpu b = np.broadcast_to(np.uint8(1), {total + (1 << 30)})")
    assert k.value(LOCATIONS) == {"a": "device"}


def test_trim_gives_back_a_dropped_temporary(k, meter):
    k.run(f"temporary = xp.ones({8 * BIG}, 'u1'); del temporary", "%gpu four = xp.ones(4, 'f4')")
    assert k.run("%gpu trim").startswith("gave back")
    assert meter.arrays() == 0 and k.value("four.tolist()") == [1] * 4


@pytest.fixture
def crowded(k):
    """The card is full but for 4 GiB. `n` is 60% of that."""
    k.run("ws.trim(); filler = xp.cuda.Memory(xp.cuda.runtime.memGetInfo()[0] - (4 << 30)); n = int(0.6 * (4 << 30))")
    return k


@pytest.mark.gpu
@pytest.mark.counts_memory
@pytest.mark.parametrize("allocation", ["b = xp.ones(n, 'u1')", "%gpu b = xp.ones(n, 'u1')"])
def test_after_a_function_fails_holding_the_card_the_next_allocation_succeeds(crowded, allocation):
    k = crowded
    k.attempt("def f():\n    big = xp.ones(n, 'u1')\n    raise ValueError('mine')\nf()")
    assert "let go of 1 array" in k.run(allocation)
    assert k.value("int(b[-1])") == 1 and "raise ValueError" in k.attempt("%tb").traceback


@pytest.mark.gpu
@pytest.mark.counts_memory
def test_on_a_full_card_caches_go_then_arrays_are_parked_then_cupys_own_except_catches(crowded):
    k = crowded
    assert "of caches" in k.run("xp.ones(n, 'u1');", "%gpu a = xp.full(n, 3, 'u1')")
    assert "parked a" in k.run("%gpu a = xp.full(n + (1 << 26), 4, 'u1')")
    assert "parked a" in k.run("b = xp.ones(n, 'u1')")
    caught = "try: xp.ones(n, 'u1')\nexcept xp.cuda.memory.OutOfMemoryError as e: print(isinstance(e, gpuws.Error), e)"
    said = k.run(caught)
    assert said.startswith("True No room for 2.4 GiB") and "del b" in said
    assert "gpuws/" not in k.attempt("xp.ones(n, 'u1')").traceback
    assert k.value("int(a[-1])") == 4


@pytest.mark.gpu
@pytest.mark.counts_memory
def test_the_users_allocator_is_wrapped_and_comes_back_and_pytorchs_cache_goes(lab):
    k = lab.kernel(load=False)
    k.run("import cupy, torch; pool = cupy.cuda.MemoryPool(); mine = pool.malloc; cupy.cuda.set_allocator(mine)")
    k.run("%load_ext gpuws", "n = int(cupy.cuda.runtime.memGetInfo()[0] * 0.6)")
    k.run("torch.empty(n, dtype=torch.uint8, device='cuda');")
    assert "of caches" in k.run("a = cupy.empty(n, 'u1')")
    assert k.value("(pool.used_bytes() >= n, torch.cuda.memory_reserved())") == (True, 0)
    is_mine = "cupy.cuda.get_allocator() is mine"
    for cell, expected in [
        ("%config GPUWorkspace.reclaim = False", True),
        ("%config GPUWorkspace.reclaim = True", False),
        ("%reload_ext gpuws", False),
        ("%unload_ext gpuws", True),
    ]:
        k.run(cell)
        assert k.value(is_mine) == expected, cell
