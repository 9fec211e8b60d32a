"""Libraries that know nothing of gpuws work on its arrays, parked ones too."""

import os
import textwrap
import time

import pytest
from harness import require

# Each cell holds the workspace's `a` to an ordinary copy of it.
WORK = {
    "blas": "assert xp.allclose(a @ a, b @ b)",
    "fft": "assert xp.allclose(xp.fft.fft2(a), xp.fft.fft2(b))",
    "solver": "assert xp.allclose(xp.linalg.solve(a, a[0]), xp.linalg.solve(b, b[0]))",
    "pickle": "import pickle; assert (pickle.loads(pickle.dumps(a)) == b).all()",
    "sparse": """
        from cupyx.scipy import sparse
        rows = xp.arange(a.size + 1, dtype='i4')
        diagonal = sparse.csr_matrix((a.ravel(), rows[:-1], rows), shape=(a.size, a.size))
        assert xp.allclose(diagonal @ a.ravel(), b.ravel() ** 2)
    """,
    "graph": """
        a += 0; xp.cuda.Device().synchronize()
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture(); a += 1; graph = stream.end_capture()
            for move in (ws.unpark, ws.park):
                graph.launch(); move('a')
        assert xp.allclose(a, b + 2)
    """,
}
NEEDS_GPU = {"sparse": pytest.mark.gpu, "graph": pytest.mark.gpu}


@pytest.mark.parametrize("location", ["device", "parked"])
@pytest.mark.parametrize("work", [pytest.param(name, marks=NEEDS_GPU.get(name, ())) for name in WORK])
def test_libraries(k, work, location):
    k.run("%gpu a = np.random.default_rng(0).random((512, 512)) + 9 * np.eye(512)", "b = a.copy()")
    # In one cell, or the array would come back before the cell that names it.
    k.run(f"ws.{'park' if location == 'parked' else 'unpark'}('a')\n{textwrap.dedent(WORK[work]).strip()}")
    assert k.value("row('a').location") == ("parked" if work == "graph" else location)


def test_torch_multiprocessing_takes_a_clone(lab, tmp_path):
    require("torch")
    (tmp_path / "job.py").write_text("""
import gpuws, torch, torch.multiprocessing as mp
def total(rank, tensor): print(int(tensor.sum()))
if __name__ == "__main__":
    array = gpuws.workspace().declare("a", lambda: gpuws.xp.ones(1 << 20, "f4"))
    mp.spawn(total, (torch.from_dlpack(array).clone(),))
    print(int(array.sum()))
""")
    assert lab.python("job.py").stdout.split() == [str(1 << 20)] * 2


SIMULATION = """
import gpuws
state = gpuws.workspace().declare("state", lambda: print("built") or gpuws.xp.zeros(1 << 20), keep=True)
def step(): state[...] {}
"""


def test_a_simulation_is_edited_under_autoreload_while_its_state_stays(lab, tmp_path):
    k, path = lab.kernel(PYTHONDONTWRITEBYTECODE=1), tmp_path / "simulation.py"
    path.write_text(SIMULATION.format("+= 1"))
    assert k.run("%load_ext autoreload\n%autoreload 2\nfrom simulation import state, step", "step()") == ""
    where = k.value("address(state)")
    for seconds, (edit, value) in enumerate((("*= 10", 10), ("= = broken", 100), ("-= 1", 99)), 1):
        path.write_text(SIMULATION.format(edit))
        os.utime(path, (time.time() + seconds,) * 2)
        assert "built" not in k.attempt("step()").stdout
        assert k.value("(address(state), float(state[-1]))") == (where, value)
