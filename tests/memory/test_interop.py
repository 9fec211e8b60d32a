"""PyTorch, JAX and Numba take workspace arrays without a copy, and keep them alive."""

import pytest
from harness import BACKEND, BIG, NATIVE_REFERENCE, Meter, require

ON_GPU = BACKEND == "cuda"
EXPORTS = {
    "torch": ("import torch", "torch.from_dlpack(a)", "t.data_ptr()", "int(t[-1])"),
    "jax": ("import jax.dlpack", "jax.dlpack.from_dlpack(a)", "t.unsafe_buffer_pointer()", "int(np.asarray(t)[-1])"),
    "numba": (
        ("from numba import cuda", "cuda.as_cuda_array(a)", "t.__cuda_array_interface__['data'][0]", "int(t[-1])")
        if ON_GPU
        else ("import numba", "numba.njit(lambda v: v[:])(a)", "address(t)", "int(t[-1])")
    ),
}


@pytest.mark.counts_memory
@pytest.mark.parametrize("library", EXPORTS)
def test_an_export_shares_the_memory_and_holds_it(framework_kernel, library):
    require(library)
    load, export, pointer, last = EXPORTS[library]
    k = framework_kernel
    k.run("%gpu a = xp.ones(9, 'u1')")
    k.attempt(f"{load}\nt = {export}\n{last}\ndel t")  # These libraries may warn as they start.
    meter = Meter()
    k.run(f"%gpu a = xp.full({BIG}, 5, 'u1')", f"t = {export}")
    assert k.value(f"{pointer} == address(a)")
    k.run("del a", f"%gpu b = xp.zeros({BIG}, 'u1')")
    assert meter.arrays() == 2
    assert k.value("row('a').holders") == ("t",)
    k.run("%gpu park a")
    assert k.value(last) == 5
    k.run("del t, b")
    assert meter.arrays() == 0 and k.value("settled().arrays") == ()


def test_pytorch_tensors_can_be_declared_and_read(framework_kernel):
    require("torch")
    k = framework_kernel
    k.run(f"import torch; t = torch.arange(4.0, device={'cuda' if ON_GPU else 'cpu'!r}, requires_grad=True)")
    k.run("%gpu x = t * 2", "%gpu on_host = torch.ones(2, 3).T", "%gpu w = torch.nn.Linear(2, 3).state_dict()")
    assert k.value("(x.tolist(), tuple(on_host.shape), sorted(w))") == ([0, 2, 4, 6], (3, 2), ["bias", "weight"])
    assert k.value("[type(each).__name__ for each in (x, on_host, w)]") == ["Tensor", "Tensor", "OrderedDict"]
    assert k.value("x.device == t.device and on_host.device.type == 'cpu'")
    assert k.run("%gpu x = t * 2").endswith("reused")
    assert "rebuilt (t changed)" in k.run("t.data[0] = 1", "%gpu x = t * 2")
    assert "bfloat16" in k.run("%gpu half = gpuws.to_device((t / 3).to(torch.bfloat16))")
    assert k.value("half.view('i2').tolist() == (t / 3).to(torch.bfloat16).view(torch.int16).tolist()")
    assert k.run("%gpu sparse = torch.eye(2).to_sparse()").endswith("created") and k.value("sparse.is_sparse")
    k.run("%gpu free x", "%gpu x = gpuws.to_device(t * 2)")
    k.run("model = torch.nn.Module(); model.register_buffer('b', torch.from_dlpack(x)[1:]); del x")
    assert k.value("[(h.path, h.what) for h in ws.why('x').holders]") == [('model._buffers["b"]', "a PyTorch tensor")]


def test_an_autograd_graph_in_the_history_does_not_keep_a_dropped_array(framework_kernel):
    require("torch")
    k = framework_kernel
    k.run(f"import torch; w = torch.ones(4, device={'cuda' if ON_GPU else 'cpu'!r}, requires_grad=True)")
    k.run("%gpu a = xp.ones(4, 'f4')", "loss = (w * torch.from_dlpack(a)).sum()", "loss", "del a")
    assert "autograd graphs of these tensors may hold it: loss" in k.run("%gpu why a")
    k.run("loss", "del loss")
    assert k.value("settled().arrays") == ()


def test_an_output_with_a_graph_stays_unless_that_graph_holds_the_dropped_array(framework_kernel):
    require("torch")
    k = framework_kernel
    k.run(
        NATIVE_REFERENCE, f"import torch; w = torch.ones(4, device={'cuda' if ON_GPU else 'cpu'!r}, requires_grad=True)"
    )
    k.run("(w * 2).sum()", "shown = max(Out)", "%gpu unrelated = xp.ones(4)", "native = native_reference(unrelated)")
    k.run("del unrelated")
    assert k.value("(row('unrelated').dropped, type(Out[shown]).__name__)") == (True, "Tensor")
    k.run("del native")
    assert k.value("settled().arrays") == ()


def test_jax_arrays_can_be_declared_and_read(framework_kernel):
    require("jax")
    k = framework_kernel
    k.attempt("import jax.numpy as jnp; j = jnp.arange(4); (j * 2, j.at[0].set(1), j.astype(jnp.bfloat16));")
    k.run("%gpu x = j * 2", "%gpu half = gpuws.to_device(j.astype(jnp.bfloat16))")
    assert k.value("(x.tolist(), type(x) is type(j), row('half').dtype)") == ([0, 2, 4, 6], True, "bfloat16")
    assert k.run("j = jnp.arange(4)", "%gpu x = j * 2").endswith("reused")
    assert k.run("j = j.at[0].set(1)", "%gpu x = j * 2").endswith("rebuilt (j changed)")
