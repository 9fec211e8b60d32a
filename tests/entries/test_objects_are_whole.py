"""An object comes back whole or is refused while it still works, and a kept tensor can do all that a plain one can."""

import pytest
from frameworks import SETUP
from harness import require


@pytest.fixture
def nb(sh):
    require("torch")
    sh.run(SETUP, "internals.record_patiently()")
    yield sh
    sh.run("internals.record_patiently(False)")


def reload(sh, names):
    """Have entries built anew from their stored form, as after a restart."""
    sh.run(f"%gpu dump {names} --to saved", f"%gpu free {names}", "gc.collect()", "%gpu restore --from saved")


# Tensors.


@pytest.mark.parametrize(
    "grow",
    [
        "t.resize_(2000)",
        "torch.cat([t[:1000].clone()] * 2, out=t.resize_(0))",
        "t.untyped_storage().resize_(8000); t.resize_(2000)",
    ],
)
def test_a_kept_tensor_can_be_resized_and_its_views_follow(nb, grow):
    nb.run("%gpu --keep t = torch.arange(1000.0, device=DEVICE)", "%gpu checkpoint", "view = t[:3]")
    nb.run(f"{grow}; t[1000:] = 7; t[0] = 5")
    assert nb.value("view.tolist(), t[999:1001].tolist()") == ([5, 1, 2], [999, 7])
    nb.run("del view", "t;")
    assert nb.value("row('t').nbytes, internals.copied_buffers('t')") == (8000, [])
    reload(nb, "t")
    assert nb.value("t.resize_(3000)[[0, 1999]].tolist()") == [5, 7]
    nb.run("%gpu rollback --label latest")
    assert nb.value("t.tolist(), len(t.resize_(4000))") == (list(range(1000)), 4000)


def test_a_tensor_that_a_declaration_reads_can_still_be_resized(nb):
    nb.run("t = torch.ones(1000)", "%gpu y = t * 2")
    assert nb.value("len(t.resize_(2000))") == 2000


def test_a_tensor_on_an_arrays_memory_still_cannot_leave_it(nb):
    nb.run("array = np.zeros(1000); pair = [array, torch.from_numpy(array)]; del array", "%gpu keep pair")
    reload(nb, "pair")
    assert "not resizable" in nb.attempt("pair[1].resize_(2000)").traceback


def test_a_tensors_gradient_dtype_and_attributes_come_back(nb):
    nb.run("%gpu --keep model = mlp().bfloat16()", "weight = model[0].weight; weight.grad_dtype = torch.float32")
    nb.run("weight.scale = 1", "%gpu checkpoint", "weight.grad_dtype = model[0].bias.grad_dtype = None")
    nb.run("weight.scale = weight.added = 2", "%gpu rollback", "assert weight is model[0].weight; del weight")
    for _ in range(2):
        nb.run("model(X.bfloat16()).sum().backward()")
        found = nb.value("[str(p.grad.dtype) for p in model[0].parameters()], vars(model[0].weight)")
        assert found == (["torch.float32", "torch.bfloat16"], {"scale": 1})
        reload(nb, "model")


def test_a_mask_that_was_added_goes_with_a_rollback(sh):
    sh.run("%gpu --keep x = np.ma.array(np.ones(500))", "%gpu checkpoint", "x[0] = np.ma.masked", "%gpu rollback")
    assert sh.value("int(x.count())") == 500


def test_a_jax_array_stays_in_its_kind_of_memory(framework_kernel):
    require("jax")
    k, probe = framework_kernel, "x.sharding == pinned, np.asarray(x).tolist()"
    k.run("import jax; pinned = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind='pinned_host')")
    k.run("x = jax.device_put(np.arange(999, dtype='f4'), pinned)", "%gpu keep x")
    assert k.value(probe) == (True, list(range(999)))
    reload(k, "x")
    assert k.value(probe) == (True, list(range(999)))


# Classes that pickle themselves.

FORGETFUL = """
class Forgetful:
    def __init__(self): self.n, self.seen = 1, [2]
    def __getstate__(self): return {"n": self.n}
"""
REBUILT_INSIDE = """
class Agent:
    def __init__(self): self.net = mlp()
    def __getstate__(self): return {"weights": self.net.state_dict()}
    def __setstate__(self, state): self.__init__(); self.net.load_state_dict(state["weights"])
"""
REBUILT_WITH_LOCK = """
import threading
class Agent(nn.Module):
    def __init__(self, weights=None):
        super().__init__()
        self.net, self.lock = mlp(), threading.Lock()
        if weights: self.load_state_dict(weights)
    def __reduce__(self): return Agent, (self.state_dict(),)
"""


@pytest.mark.parametrize(
    ("cells", "probe"),
    [
        ([FORGETFUL, "x = Forgetful()"], "x.seen"),
        ([FORGETFUL + "    def __setstate__(self, state): self.n = state['n']", "x = Forgetful()"], "x.seen"),
        ([FORGETFUL, "import threading; x = Forgetful(); x.lock = threading.Lock()"], "x.seen"),
        (["import collections; x = collections.Counter('ab'); x.seen = [2]"], "x.seen"),
        (
            ["class Config(dict):\n    def __init__(self): self.__dict__ = self", "x = Config(); x.seen = [2]"],
            "x['seen']",
        ),
    ],
)
def test_what_a_classs_own_pickling_loses_is_stored_too(sh, cells, probe):
    sh.run(*cells, "%gpu keep x", "%gpu checkpoint", "x.seen = [3]", "%gpu rollback")
    assert sh.value(probe) == [2]
    reload(sh, "x")
    sh.run("x.seen = [*x.seen, 4]")
    assert sh.value(probe) == [2, 4]


def test_a_model_that_cannot_be_stored_can_still_be_left_out(nb):
    nb.run(
        FORGETFUL, "import threading; x = Forgetful(); x.seen = mlp(); x.seen.lock = threading.Lock()", "%gpu keep x"
    )
    reload(nb, "x")
    assert nb.value("vars(x)") == {"n": 1}


def test_a_cache_that_a_class_makes_afresh_is_not_stored(sh):
    sh.run(FORGETFUL + "    def __setstate__(self, state): vars(self).update(state, seen=[])")
    sh.run("%gpu --keep x = Forgetful()", "x.seen.append(xp.ones(1 << 20))")
    assert sh.value("row('x').nbytes") < 1 << 20
    reload(sh, "x")
    assert sh.value("vars(x)") == {"n": 1, "seen": []}


@pytest.mark.parametrize("definition", [REBUILT_INSIDE, REBUILT_WITH_LOCK])
def test_a_class_that_builds_its_model_anew_keeps_the_parameters_that_are_trained(nb, definition):
    nb.run(definition, "torch.manual_seed(0); agent = Agent(); opt = torch.optim.AdamW(agent.net.parameters())")
    nb.run("state = torch.get_rng_state()", "%gpu keep agent opt", "%gpu checkpoint")
    assert nb.value("torch.equal(state, torch.get_rng_state())")
    nb.run("expected = train(agent.net, opt, 4)", "%gpu rollback", "found = train(agent.net, opt, 2)")
    reload(nb, "agent opt")
    assert nb.value("found + train(agent.net, opt, 2) == expected")


def test_an_optimizer_that_only_wraps_another_comes_back(nb):
    nb.run("class Wrapper(torch.optim.Optimizer):\n    def __init__(self, base): self.base = base")
    nb.run("%gpu --keep opt = Wrapper(torch.optim.LBFGS(mlp().parameters()))", "before = dict(opt.base.defaults)")
    reload(nb, "opt")
    assert nb.value("opt.base.defaults == before, hasattr(opt, 'defaults')") == (True, False)


def test_a_gradient_scaler_is_stored_in_mid_step_as_between_steps(nb):
    nb.run("%gpu --keep scaler = torch.amp.GradScaler(DEVICE, 8.0)", "model = mlp()")
    nb.run("opt = torch.optim.SGD(model.parameters()); scaler.scale(model(X).sum()).backward(); scaler.unscale_(opt)")
    nb.run("%gpu checkpoint", "scaler.update(2.0)", "%gpu rollback", "scaler.step(opt); scaler.update()")
    assert nb.value("scaler.get_scale()") == 8


def test_an_object_that_would_not_load_is_refused_when_it_is_declared(sh):
    sh.run("class Failure(Exception):\n    def __init__(self, step, cause): super().__init__(f'{step}: {cause}')")
    refusal = " ".join(sh.refusal("%gpu --keep log = {'last': Failure(1, 'nan')}").split())
    assert "log['last'] is a Failure, which cannot be stored (loading it fails with TypeError" in refusal


def test_an_object_that_would_come_back_reset_is_refused_once_that_shows(sh):
    sh.run(
        "class Meter:\n    def __init__(self, name): self.name, self.count = name, 0\n"
        "    def __reduce__(self): return Meter, (self.name,)"
    )
    sh.run("%gpu --keep meter = Meter('loss')")
    assert "loses the value of count" in " ".join(sh.run("meter.count += 5").split())
    assert "loses the value of count" in " ".join(sh.refusal("%gpu checkpoint").split())
    assert sh.value("meter.count") == 5


@pytest.mark.parametrize(
    "owner",
    [
        "    def __init__(self): self.file = open('log', 'w')\n    def __reduce__(self): return Owner, ()",
        "    def __setstate__(self, state): pass\n    def __del__(self): open('log', 'w').close()",
    ],
)
def test_no_copy_is_made_of_an_object_that_owns_a_file(sh, owner):
    sh.run(f"class Owner:\n{owner}", "import collections, pathlib; x = collections.Counter({Owner(): 1})")
    sh.run("pathlib.Path('log').write_text('work')", "%gpu keep x", "%gpu checkpoint", "gc.collect()")
    assert sh.value("pathlib.Path('log').read_text()") == "work"
    sh.run(
        "for owner in x: getattr(owner, 'file', sys.stdin).name == 'log' and owner.file.close()",
        "%gpu free x",
        "del owner",
    )


@pytest.mark.gpu
def test_a_generator_whose_state_lies_in_curand_is_refused(sh):
    assert "cuRAND" in sh.refusal("%gpu --keep rng = xp.random.RandomState(0)")


# Rollbacks.


def test_a_rollback_that_cannot_be_finished_is_not_begun(sh):
    sh.run("class Part:\n    def __setstate__(self, state): vars(self).update(state)", "part = Part(); part.n = 0")
    sh.run("%gpu --keep a = {'losses': [1], 'x': xp.zeros(999)}", "%gpu --keep b = [part]", "%gpu checkpoint")
    sh.run("a['losses'].append(2); a['x'] += 1; part.n = 1", "Part.__setstate__ = lambda self, state: 1 / 0")
    assert "ZeroDivisionError" in sh.refusal("%gpu rollback")
    assert sh.value("a['losses'], int(a['x'].sum()), b[0] is part, part.n") == ([1, 2], 999, True, 1)
    assert "torn" not in sh.run("%gpu ls")


def test_an_object_that_had_no_attributes_loses_those_that_it_was_given(sh):
    sh.run("class Empty: pass", "%gpu --keep x = Empty()", "%gpu checkpoint", "held = x; x.n = 1", "%gpu rollback")
    assert sh.value("x is held, vars(x)") == (True, {})


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        ("random.Random(0)", "held.random()"),
        ("np.random.default_rng(0)", "held.random()"),
        ("np.random.RandomState(0)", "held.randn()"),
        ("torch.Generator(DEVICE).manual_seed(0)", "torch.rand(1, generator=held, device=DEVICE).item()"),
    ],
)
def test_a_generator_is_rolled_back_in_place(nb, generator, draw):
    nb.run(f"import random; held = {generator}; x = [held]; {draw}", "%gpu keep x", "%gpu checkpoint")
    nb.run(f"first = {draw}; {draw}", "%gpu rollback")
    assert nb.value(f"x[0] is held, {draw} == first") == (True, True)


MASKING = """
def mask(layer):
    layer.raw = layer._parameters.pop("weight")
    layer.register_forward_pre_hook(lambda module, inputs: setattr(module, "weight", module.raw.triu()))
"""


@pytest.mark.parametrize(
    "change",
    [
        "mask(model[0])",
        "nn.utils.parametrizations.orthogonal(model[0])",
        "nn.utils.spectral_norm(model[0])",
        "model[0].qconfig = torch.ao.quantization.default_qat_qconfig; torch.ao.quantization.prepare(model, True)",
        "import accelerate.hooks as h; h.add_hook_to_module(model[0], h.AlignDevicesHook(DEVICE))",
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_change_of_structure_goes_back_with_its_hooks_and_the_users_hooks_stay(nb, change):
    require("accelerate" if "accelerate" in change else "torch")
    nb.run(MASKING, "%gpu --keep model = mlp()", "%gpu checkpoint --label plain", "plain = model(X).tolist()")
    nb.run(f"{change};", "%gpu checkpoint --label changed", "changed = model(X).tolist()")
    nb.run("calls = []; handle = model.register_forward_hook(lambda *_: calls.append(1), with_kwargs=True)")
    for label in ("plain", "changed"):
        nb.run(f"%gpu rollback --label {label}")
        assert nb.value(f"model(X).tolist() == {label}")
    nb.run("handle.remove(); model(X).sum().backward()")
    assert nb.value("len(calls), all(p.grad is not None for p in model.parameters())") == (2, True)


def test_hooks_that_transformers_adds_in_use_go_back_with_its_note_of_them(nb):
    require("transformers")
    nb.run("from frameworks import tiny_gpt2; model = tiny_gpt2()", "%gpu keep model", "%gpu checkpoint")
    for _ in range(2):
        assert nb.value("len(model(TOKENS, output_hidden_states=True).hidden_states)") == 3
        nb.run("%gpu rollback")
