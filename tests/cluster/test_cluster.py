"""Arrays on a Dask cluster: a notebook, a scheduler, and two machines with one worker each."""

import contextlib
import importlib.util
import json

import clusters
import pytest
from harness import PRELUDE, Lab, eventually, kill, require
from panel_client import PanelClient

pytestmark = pytest.mark.xdist_group("cluster")

CONNECT = """
import dask, dask.array as da, distributed
from clusters import counted, equals, expected, on_host, source
client = distributed.Client({address!r})
client.wait_for_workers(2)
def by_name(function):
    return dict(client.run(lambda dask_worker: (dask_worker.name, function())).values())
"""
DECLARE = "%gpu --cluster x = source()"
KEEP = "%gpu --cluster --keep x = source()"
ALL = list(range(8))
DEALT = {"a": {"x": [0, 2, 4, 6]}, "b": {"x": [1, 3, 5, 7]}}
X_IS_RIGHT = "equals(x, expected(8))"


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    require("distributed")
    lab = Lab(tmp_path_factory.mktemp("dask"))
    with contextlib.closing(lab), contextlib.closing(clusters.Cluster(lab)) as cluster:
        cluster.start_machine("a")
        cluster.start_machine("b")
        cluster.lab, cluster.kernel = lab, lab.kernel()
        cluster.connect = CONNECT.format(address=cluster.address)
        cluster.kernel.run(cluster.connect)
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.evaluations()
    yield shared_cluster
    shared_cluster.kernel.run("%gpu free --all", "x = y = z = None")
    eventually(lambda: not shared_cluster.chunks())


@pytest.fixture
def k(cluster):
    return cluster.kernel


def test_chunks_are_computed_once_and_lie_in_the_workers_workspaces(cluster, k):
    assert k.run(DECLARE) == "x  (32, 3) float64, 8 chunks on 2 workers  768 B  created"
    assert cluster.chunks() == DEALT
    assert k.value("type(x) is da.Array and type(x._meta) is type(x.blocks[0].compute()) is xp.ndarray")
    k.run(f"assert {X_IS_RIGHT} and equals(x.sum(), expected(8).sum())")
    assert k.run(DECLARE).endswith("  reused")
    assert cluster.evaluations() == ALL


@pytest.mark.parametrize(
    "computation",
    ["x * 2 + x[::-1]", "x.T @ x", "x[5:19:2, 1]", "x - x.mean(axis=0)", "x.blocks[1] + x.blocks[2]"],
)
def test_any_computation_finds_the_chunks(cluster, k, computation):
    k.run(DECLARE)
    plain = computation.replace("x", "plain").replace("aplainis", "axis")
    k.run("plain = da.from_array(expected(8), chunks=(4, 3))")
    assert k.value(f"equals({computation}, on_host({plain}))")
    assert cluster.evaluations() == ALL and cluster.chunks() == DEALT


def test_a_task_runs_where_its_chunk_lies_and_reads_it_in_place(k):
    k.run(DECLARE)
    k.run("""
        def place(chunk):
            rows = {info.address: info.name for info in gpuws.workspace().snapshot().arrays}
            return distributed.get_worker().name, int(rows[address(chunk)].split()[1])
        places = dask.compute(*map(dask.delayed(place), x.to_delayed().ravel()))
        fused = x.map_blocks(lambda c: np.full((1, 1), ord(place(c)[0])), chunks=(1, 1), meta=np.empty((0, 0), int))
    """)
    assert k.value("places") == tuple(zip("abababab", ALL, strict=True))
    assert k.value("''.join(map(chr, fused.compute().ravel()))") == "abababab"
    k.run("del fused")


def test_a_task_that_is_not_routed_still_gets_its_chunks(cluster, k):
    k.run(DECLARE)
    assert k.value("bool((x.compute(scheduler='threads') == xp.asarray(expected(8))).all())")
    k.run("import cloudpickle; sent = cloudpickle.dumps(x)")
    total = "client.submit(lambda: float(cloudpickle.loads(sent).sum().compute(scheduler='sync'))).result()"
    assert k.value(total) == clusters.expected(8).sum()
    assert cluster.evaluations() == ALL and cluster.chunks() == DEALT


def test_changed_inputs_rebuild_and_the_old_chunks_go(cluster, k):
    lines = ["%gpu --cluster x = source(n)", "%gpu --cluster y = x + 1"]
    k.run("n = 4", *lines, "on_host(x + y);")
    assert [k.run(line).rpartition("  ")[2] for line in lines] == ["reused", "reused"]
    assert cluster.evaluations() == [0, 1, 2, 3]
    k.run("n = 2")
    assert [k.run(line).rpartition("  ")[2] for line in lines] == ["rebuilt (n changed)", "rebuilt (x changed)"]
    assert cluster.chunks() == {"a": {"x": [0], "y": [0]}, "b": {"x": [1], "y": [1]}}
    assert k.value("equals(y, expected(2) + 1)")
    assert k.run("%gpu --cluster --fresh x = source(n)").endswith("rebuilt (--fresh)")
    assert cluster.evaluations() == [0, 0, 1, 1]
    assert "rebuilt (--cluster was taken away)" in k.run("%gpu x = source(n)")


def test_edited_code_rebuilds_on_the_cluster(cluster, k):
    line = "%gpu --cluster x = source(2).map_blocks(step)"
    k.run("def step(chunk): return chunk + 1", line, "def step(chunk): return chunk + 2")
    assert "rebuilt (step changed)" in k.run(line) and k.value("equals(x, expected(2) + 2)")
    assert "2 chunks on 2 workers" in k.run("def step(chunk): return chunk + 3", "%gpu refresh")
    assert k.value("equals(x, expected(2) + 3)")


def test_a_store_that_only_the_workers_read_counts_as_an_input(k, tmp_path):
    require("zarr")
    path = str(tmp_path / "data.zarr")
    k.run(f"import zarr; stored = zarr.create_array({path!r}, shape=(8,), chunks=(4,), dtype='i4'); stored[:] = 1")
    k.run(f"path = {path!r}", "lazy = da.from_zarr(path)")
    lines = ["%gpu --cluster x = da.from_zarr(path)", "%gpu --cluster y = lazy"]
    k.run(*lines)
    assert all(k.run(line).endswith("reused") for line in lines)
    k.run("stored[4:] = 2")
    assert all("rebuilt" in k.run(line) for line in lines)
    assert k.value("on_host(x + y).tolist()") == [2] * 4 + [4] * 4


def test_unknown_lengths_scalars_and_persisted_inputs(k):
    k.run("y = source(4)[:, 0].persist()", "%gpu --cluster x, _, z = y[y > 10], None, y.sum()")
    assert k.value("x.chunks, z.shape") == (((0, 4, 4, 4),), ())
    assert k.value("equals(x, expected(4)[4:, 0]) and equals(z, expected(4)[:, 0].sum())")


def test_chunks_go_with_the_last_collection_that_reads_them(cluster, k):
    k.run(DECLARE, "y = x[:8] + 1", "x", "y", "del x")
    assert "name gone, held by y" in k.run("%gpu ls") and "del y" in k.run("%gpu why x")
    assert cluster.chunks() == DEALT
    assert k.value("equals(y, expected(2) + 1)")
    k.run("del y")
    eventually(lambda: not cluster.chunks())
    assert cluster.evaluations() == ALL
    assert k.value("equals(_, expected(2) + 1)")  # An old output holds no chunk, but still gives the right answer.
    assert cluster.evaluations() == [0, 1] and not cluster.chunks()


def test_a_kept_array_outlives_its_variable_until_it_is_freed(cluster, k):
    k.run(KEEP, "del x", "%gpu ls")
    assert cluster.chunks() == DEALT
    assert k.run(KEEP).endswith("reused")
    k.run("y = x.T")
    assert "del y" in k.run("%gpu free x") and cluster.chunks() == DEALT
    k.run("del y", "%gpu ls", "%gpu --cluster x = da.ones(2)")
    assert k.run("%gpu free x") == "freed x"
    assert not cluster.chunks() and cluster.evaluations() == ALL


def test_ls_and_the_panel_have_a_row_for_each_worker(k):
    k.run(KEEP)
    assert [line.split() for line in k.run("%gpu ls").splitlines()[1:4]] == [
        ["x", "(32,", "3)", "float64", "768", "B", "cluster", "kept;", "8", "chunks", "on", "2", "workers"],
        ["worker", "a", "4", "chunks", "float64", "384", "B", "cluster"],
        ["worker", "b", "4", "chunks", "float64", "384", "B", "cluster"],
    ]
    k.run("from gpuws._notebook.panel import encoding")
    rows = k.value("[(r['name'], r['size'], 'parent' in r) for _, r in encoding.array_rows(row('x'))]")
    assert rows == [("x", 768, False), ("worker a", 384, True), ("worker b", 384, True)]
    assert "worker a" in k.run("%gpu why x")


def test_the_panel_says_what_it_freed_on_a_cluster_and_what_holds_the_rest(k):
    def holders(name):
        return [(each["path"], each["what"]) for each in panel.click("holders", name)["holders"]["holders"]]

    panel = PanelClient(k).show()
    try:
        k.run(DECLARE)
        assert holders("x") == [("x", "a Dask array")]
        assert panel.click("free", "x")["text"] == "Freed x (768 B)."
        k.run(DECLARE, "y = x.T")
        assert panel.click("free", "x")["text"] == "x is out of the workspace, but y still holds it."
        assert holders("x") == holders("worker a") == [("y", "a Dask array that reads it")]
    finally:
        del k.client.get_iopub_msg
        k.run("gpuws.panel().close()")


def test_an_adaptive_cluster_would_not_close_a_worker_that_holds_chunks(k):
    k.run("%gpu --cluster x = source(1)")
    idle = "client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.workers_to_close(n=2, attribute='name'))"
    assert list(k.value(idle)) == ["b"]


def test_arrays_of_any_layout_travel_between_processes(k):
    k.run("""
        from gpuws._cluster.cupy_frames import from_frames, to_frames
        base = np.arange(12, dtype="f4").reshape(3, 4)
        hosts = [base, base.T, np.array(True), base[:0], base.astype("c8")]
        def travels(array):
            back = client.submit(lambda same: same, client.scatter([array], hash=False)[0]).result()
            return type(back) is xp.ndarray and back.dtype == array.dtype and bool(xp.array_equal(back, array))
    """)
    k.run("%gpu --cluster x = source(1)")
    assert k.value("[np.array_equal(from_frames(*to_frames(host)), host) for host in hosts]") == [True] * 5
    assert k.value("list(map(travels, [*map(xp.asarray, hosts), xp.asarray(base)[::2, ::2]]))") == [True] * 6


def test_checkpoints_and_other_workspaces_leave_the_chunks_alone(cluster, k):
    k.run(KEEP, "%gpu --keep y = xp.ones(3)")
    assert k.value("ws.checkpoint().names") == ("y",)
    attach = f"import gpuws; gpuws.attach('x', {k.value('ws.snapshot().name')!r})"
    assert "lie on a cluster" in cluster.lab.python("-c", attach).stderr
    assert cluster.chunks() == DEALT


def test_a_killed_worker_costs_no_evaluation_and_finds_its_model_again(cluster, k):
    k.run(DECLARE)
    k.run("""
        def predict():
            ws = gpuws.workspace()
            model = ws.declare("model", lambda: counted("model") or {"w": np.ones(3), "about": "text"}, keep=True)
            return ws.snapshot().name, float(model["w"].sum())
        def everywhere(task):
            return [client.submit(task, workers=[name], pure=False).result() for name in "ab"]
    """)
    before = k.value("everywhere(predict)")
    assert before == k.value("everywhere(predict)") and before[0][0].startswith("worker a of ")
    assert cluster.evaluations() == [*ALL, "model", "model"]
    kill(k.value("by_name(os.getpid)")["a"])
    assert k.value(X_IS_RIGHT)  # It waits for the worker, which is not up yet.
    assert k.value("everywhere(predict)") == before
    assert cluster.evaluations() == [] and cluster.chunks() == DEALT
    k.run("everywhere(lambda: gpuws.workspace().free('model'));")


def test_restarting_the_cluster_spares_what_is_kept(cluster, k):
    unrepeatable = "%gpu --cluster z = da.ones(2, chunks=1).map_blocks(lambda chunk: chunk * os.getpid())"
    k.run(KEEP, "%gpu --cluster y = source(2)", unrepeatable)
    cluster.evaluations()
    k.run("client.restart();")
    assert "rebuilt (chunks that were lost came out differently" in k.run(unrepeatable)
    assert k.value("row('z').out_of_date") is None
    assert k.value(X_IS_RIGHT) and cluster.evaluations() == []
    assert k.run("%gpu --cluster y = source(2)").endswith("reused (2 of 2 chunks computed again)")
    assert cluster.evaluations() == [0, 1]


def test_a_new_client_and_a_restarted_notebook_find_what_is_kept(cluster, k):
    k.run(KEEP, "%gpu --cluster y = source(2)")
    cluster.evaluations()
    k.run("client.close()")
    assert "8 chunks, no Dask client" in k.run("%gpu ls")
    assert "There is no Dask client" in k.refusal(KEEP)
    k.run(cluster.connect)
    assert k.value(X_IS_RIGHT) and k.run("%gpu --cluster y = source(2)").endswith("reused")
    k.restart()
    eventually(lambda: cluster.chunks() == DEALT)
    k.run(PRELUDE, cluster.connect)
    assert k.run(KEEP).endswith("8 chunks on 2 workers  768 B  reattached")
    assert k.value(X_IS_RIGHT) and cluster.evaluations() == []


def test_a_lost_machine_costs_only_its_own_chunks(cluster, k):
    k.run("%gpu --cluster y = source()", "%gpu --cluster x = y + 0", "del y", "%gpu --cluster z = source(2)", "%gpu ls")
    cluster.evaluations()
    cluster.lose_machine("b")
    try:
        assert k.value(X_IS_RIGHT) and k.value(X_IS_RIGHT)
        assert cluster.evaluations() == [1, 3, 5, 7]
        assert "1 of 2 chunks to be computed again" in k.run("%gpu ls")
        assert k.run("%gpu --cluster z = source(2)").endswith("reused (1 of 2 chunks computed again)")
        assert cluster.evaluations() == [1] and cluster.chunks() == {"a": {"x": ALL, "z": [0, 1]}}
    finally:
        cluster.start_machine("b")
        k.run("client.wait_for_workers(2)")


def test_a_failed_declaration_leaves_nothing_and_spares_the_earlier_array(cluster, k):
    k.run(DECLARE)
    assert k.attempt("%gpu --cluster x = source(fail_at=7)").error == "ZeroDivisionError"
    eventually(lambda: k.value("client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))") == 0)
    eventually(lambda: cluster.chunks() == DEALT)
    assert k.value(X_IS_RIGHT)


def test_an_interrupted_declaration_leaves_nothing(cluster, k):
    request = k.start("%gpu --cluster x = source(gate='open')")
    eventually(lambda: cluster.chunks() == {"a": {"x": [0, 2, 4, 6]}, "b": {"x": [1, 3, 5]}})
    k.manager.interrupt_kernel()
    assert k.finish(request).error == "KeyboardInterrupt"
    assert not cluster.chunks()
    (cluster.directory / "evaluations" / "open").touch()  # Tasks that were running cannot be stopped, and now finish.
    eventually(lambda: not any(k.value("client.run(lambda dask_worker: len(dask_worker.state.tasks))").values()))
    assert not cluster.chunks() and k.value("list(ws)") == []


def test_a_worker_without_gpuws_or_with_another_version_is_named(cluster, k):
    preloads = {
        "bare": "import sys; sys.modules['gpuws'] = None",
        "other": "from gpuws._cluster import versions; versions.PROTOCOL += 1",
    }
    k.run(DECLARE)
    for machine, code in preloads.items():
        cluster.start_machine(machine, "--no-nanny", "--preload", code)
    try:
        k.run("client.wait_for_workers(4)")
        refusal = k.refusal("%gpu --cluster y = source()")
        assert "worker bare (tcp://127.0.0.1:" in refusal and "cannot import gpuws" in refusal
        assert "worker other (tcp://127.0.0.1:" in refusal and "has another version of gpuws" in refusal
        assert k.value(X_IS_RIGHT) and cluster.evaluations() == ALL
    finally:
        for machine in preloads:
            cluster.lose_machine(machine)
        eventually(lambda: k.value("len(client.nthreads())") == 2)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%gpu --cluster y = np.ones(3)", "a cluster holds only Dask arrays"),
        ("%gpu --cluster y = da.from_array(np.array(['a']))", "which a GPU cannot hold"),
        ("%gpu --cluster y = da.ma.masked_less(source(1), 1)", "plain NumPy or CuPy arrays"),
        ("%gpu --cluster y = source(2).map_blocks(lambda c: c[1:], dtype=float)", "Dask was told (4, 3)"),
        ("%gpu --cluster y = source(1).map_blocks(lambda c: [1], meta=np.ones((0, 0)))", "A chunk of y is a list"),
        ("%gpu --cluster y = source(1).map_blocks(lambda c, g=(n for n in ()): c)", "cannot be sent to the workers"),
        ("%gpu --cluster --device 0 y = source()", "each worker uses its own device"),
        ("%gpu checkpoint x", "x.to_zarr"),
        ("%gpu park x", "lie on a cluster"),
        ("%gpu save x x.npy", "x.to_zarr"),
    ],
)
def test_bad_input_is_refused_with_a_remedy(cluster, k, line, words):
    k.run("%gpu --cluster x = source(1)")
    assert words in k.refusal(line)
    assert cluster.chunks() == {"a": {"x": [0]}}


SCRIPT = """
import json, sys
import clusters, distributed, gpuws

if __name__ == "__main__":
    with {cluster} as cluster, distributed.Client(cluster):
        ws = gpuws.workspace()
        x = ws.declare("x", clusters.source, keep=True, cluster=True)
        y = ws.declare("y", lambda: x + 1, cluster=True)
        sizes = [[worker.nbytes for worker in info.members] for info in ws.snapshot().arrays]
        print(json.dumps([clusters.equals(y, clusters.expected(8) + 1), sizes]))
"""
OPTIONS = "host='127.0.0.1', dashboard_address=None, threads_per_worker=1"


def run_twice_on_own_cluster(lab, cluster):
    lab.env |= clusters.environment(lab.directory)
    (lab.directory / "job.py").write_text(SCRIPT.format(cluster=cluster))
    for evaluations in (ALL, []):
        finished = lab.python("job.py", GPUWS_WORKSPACE="job")
        assert finished.returncode == 0, finished.stderr
        is_right, sizes = json.loads(finished.stdout.splitlines()[-1])
        assert is_right and list(map(sum, sizes)) == [768, 768]
        assert clusters.take_evaluations(lab.directory) == evaluations
        assert clusters.chunks_with(lab.runtime_dir) == {"x": ALL}


@pytest.mark.slow
def test_a_script_finds_its_chunks_with_a_whole_new_cluster(lab):
    require("distributed")
    run_twice_on_own_cluster(lab, f"distributed.LocalCluster(n_workers=2, {OPTIONS})")


@pytest.mark.gpu
@pytest.mark.slow
def test_the_same_with_dask_cuda(lab):
    if importlib.util.find_spec("dask_cuda") is None:
        pytest.skip("needs dask-cuda")
    run_twice_on_own_cluster(lab, f"__import__('dask_cuda').LocalCUDACluster(n_workers=1, {OPTIONS})")
