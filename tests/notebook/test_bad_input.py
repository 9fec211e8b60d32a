"""A mistake gets a short message with the cause and the remedy, and changes nothing."""

import signal

import pytest

REFUSALS = [
    ("%gpu lss", "Unknown subcommand lss. Did you mean ls?"),
    ("%gpu xp.ones(3)", "%gpu NAME = EXPRESSION"),
    ("%gpu --kep x = [1]", "Unknown flag --kep. Did you mean --keep?"),
    ("%gpu --keep=no x = [1]", "takes no value"),
    ("%gpu --keep", "one assignment"),
    ("%gpu x = xp.ones(3) --keep", "Flags go before the name"),
    ("%gpu x = await later()", "Await in plain Python first"),
    ("%gpu --keep ls", "Unknown flag --keep.\nWrite: %gpu ls"),
    ("%gpu free --al", "Did you mean --all?"),
    ("%gpu free", "%gpu free NAME"),
    ("%gpu free x --all", "Unexpected argument x"),
    ("%gpu free x xx", "nothing called xx. Did you mean x?"),
    ("%gpu keep x nothing", "nothing called nothing"),
    ("%gpu keep x words", "words would be text"),
    ("%gpu unkeep nothing", "%gpu ls lists them"),
    ("%gpu why nothing", "%gpu ls lists them"),
    ("%gpu park x nothing", "nothing called nothing"),
    ("%gpu restore nothing", "nothing called nothing"),
    ("%gpu ls x", "Unexpected argument x"),
    ("%gpu build x", "%%gpu build"),
    ("%%gpu biuld x\nx = 1", "Did you mean build?"),
    ("%%gpu build\nx = 1", "required: NAME"),
    ("%%gpu build 1x\nx = 1", "1x cannot be a variable's name"),
    ("%%gpu build x y\nx = [1]", "did not assign y"),
    ("%%gpu build x\ny = 1", "did not assign x"),
    ("%%gpu build x\ny = 1\nx = = 2", "line 2"),
    ("%gpu x = 1 +* 2", "Syntax error"),
    ("%gpu x = ", "Syntax error"),
    ("%gpu x = [1]; y = [2]", "%%gpu build"),
    ("%gpu x += 1", "plain Python: x += 1"),
    ("%gpu x[0] = 1", "plain Python: x[0] = 1"),
    ("%gpu x.shape = (1, 3)", "plain Python: x.shape = (1, 3)"),
    ("%gpu x = y = [1]", "cannot share"),
    ("%gpu x, *y = [1, 2]", "flat list of names"),
    ("%gpu x, x = [1, 2]", "appears twice"),
    ("%gpu x, y = [1, 2, 3]", "need 2 values"),
    ("%gpu x, y = 1", "need 2 values"),
    ("%gpu x, y = [1], 'text'", "y would be text"),
    ("%gpu x = None", "would be None"),
    ("%gpu x = (i for i in [1])", "a generator"),
    ("%gpu x = np.ones", "a function"),
    ("%gpu x = np.ndarray", "a class"),
    ("%gpu x = {'lock': __import__('threading').Lock()}", "x['lock'] is a lock, which cannot be stored"),
    ("def f():\n    %gpu x = [1]\nf()", "inside a function"),
    ("%gpu --device 99 x = [1]", "There is no device 99"),
    ("%gpu --device x = [1]", "needs a device's number"),
    ("%gpu --device -1 x = [1]", "needs a device's number"),
    ("%gpu x = xp.ones(9 << 20, 'u1')", "more than the capacity of 8.0 MiB"),
]
# A declaration holds these as objects. A transfer or a file needs arrays.
NOT_ARRAYS = [
    ("xp.ones(2), xp.ones(2)", "Stack them"),
    ("[[1], [1, 2]]", "differ in length"),
    ("np.array(['a'])", "dtype <U1, which a GPU cannot hold"),
    ("[object()]", "dtype object"),
    ("np.ones(2, 'g')", "astype('float32')"),
    ("np.zeros(2, 'M8[s]')", "astype('int64')"),
    ("np.zeros(2, 'i4,f4')", "dict of its fields"),
    ("np.ma.masked_equal([1, 2], 1)", ".filled("),
    ("{}", "empty dict"),
    ("{'a': [1], 'b': 'text'}", "['b'] would be a str"),
    ("{'a': {'b': [1]}}", "Flatten it"),
    ("{(1, 2): [1]}", "must be str or int"),
]


def test_each_mistake_is_refused_and_changes_nothing(sh):
    sh.run("ws.capacity = '8MiB'; words = 'text'", "%gpu x = xp.arange(3)", "x += 1")
    state = "(address(x), x.tolist(), [(a.id, a.kept, a.location) for a in ws.snapshot().arrays], 'y' in globals())"
    before = sh.value(state)
    for cell, expected in REFUSALS:
        message = sh.refusal(cell)
        assert expected in message and len(message.splitlines()) <= 3, cell
        assert sh.value(state) == before, cell


@pytest.mark.parametrize(("expression", "remedy"), NOT_ARRAYS)
def test_what_is_not_an_array_is_held_as_itself_but_not_transferred(sh, expression, remedy):
    sh.run(f"%gpu x = {expression}")
    assert sh.value(f"type(x) is type(({expression})) and row('x').kind == type(x).__name__")
    assert remedy in sh.attempt("gpuws.to_device(x)").traceback


def test_an_unclosed_bracket_is_pythons_syntax_error(sh):
    assert sh.attempt("%gpu --keep x = xp.ones((3,\ny = 2").error == "SyntaxError"
    assert sh.value("list(ws)") == []


@pytest.mark.parametrize("cell", ["%gpu x = broken(xp.ones(3))", "%%gpu build x\nx = xp.ones(3)\nx = broken(x)"])
def test_an_error_in_the_expression_shows_the_users_traceback(sh, cell):
    sh.run("def broken(a):\n    raise ValueError('mine')", "%gpu x = xp.arange(3)", "x += 1; before = x")
    result = sh.attempt(cell)
    assert result.error == "ValueError"
    assert "x = broken(" in result.traceback and "raise ValueError('mine')" in result.traceback
    assert "gpuws/" not in result.traceback
    assert sh.value("(x is before, x.tolist(), ws['x'] is x)") == (True, [1, 2, 3], True)


def test_an_unknown_name_in_the_expression_is_a_name_error(sh):
    result = sh.attempt("%gpu x = xp.ones(undefined)")
    assert result.error == "NameError" and "gpuws/" not in result.traceback


def test_an_interrupted_declaration_leaves_the_old_array(k):
    k.run("def slow():\n    a = xp.ones(1 << 22)\n    print('started', flush=True)\n    time.sleep(60)")
    k.run("%gpu x = xp.arange(3)", "x += 1")
    request = k.start("%gpu x = slow()")
    k.finish(request, until="started")
    k.manager.signal_kernel(signal.SIGINT)
    assert k.finish(request).error == "KeyboardInterrupt"
    assert k.run("%gpu x = xp.arange(3)").endswith("reused (modified since it was declared)")


def test_a_refusal_can_be_caught(sh):
    sh.run("ws.capacity = '2MiB'")
    caught = (
        "try:\n    %gpu x = xp.ones(1 << 20)\nexcept gpuws.OutOfMemory as e:\n    print(isinstance(e, MemoryError))"
    )
    assert sh.run(caught) == "True"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("ws['nothing']", "nothing called nothing"),
        ("ws.declare('a', xp.ones(3))", "make must be a function"),
        ("ws.declare(3, list)", "name must be text"),
        ("ws.declare('a', list, key=object())", "cannot be compared"),
        ("ws.declare('a', list, device='cuda')", "no device 'cuda'"),
    ],
)
def test_the_api_refuses_without_its_own_frames(sh, call, expected):
    result = sh.attempt(call)
    assert expected in result.traceback and "gpuws/" not in result.traceback
