"""Which files count as a declaration's inputs."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from harness import require
from releases import LAST

import gpuws
from gpuws._declarations.file_reads import sees_native_reads
from gpuws._entries.file_stamps import Stamper, changed

needs_inotify = pytest.mark.skipif(not sees_native_reads(), reason="needs inotify")

# Reads as a library written in C does, with no event that Python could see.
NATIVE = """
import ctypes
def first_byte(path):
    libc = ctypes.CDLL(None)
    descriptor, buffer = libc.open(path.encode(), os.O_RDONLY), ctypes.create_string_buffer(1)
    libc.read(descriptor, buffer, 1), libc.close(descriptor)
    return buffer.raw[0]
def write_natively(path, byte):
    libc = ctypes.CDLL(None)
    descriptor = libc.creat(path.encode(), 0o600)
    libc.write(descriptor, bytes([byte]), 1), libc.close(descriptor)
"""
VALUE = "x.tolist() if hasattr(x, 'tolist') else np.asarray(x).tolist()"


def status(line):
    return line.splitlines()[-1].split("  ")[-1]


@pytest.fixture
def far(sh, tmp_path_factory):
    """A directory away from the working one. `far()` gives it in cells, and no survey can read it off the code."""
    directory = tmp_path_factory.mktemp("far")
    sh.run(f"def far(name=''): return os.path.join(bytes.fromhex({os.fsencode(directory).hex()!r}).decode(), name)")
    return directory


@pytest.fixture
def without_inotify(sh):
    sh.run("saved = internals.replace_inotify(None)")
    yield
    sh.run("internals.replace_inotify(saved);")


def follows(sh, expression, change, flags=""):
    """Check that the declaration is reused until `change`, and then gives what plain Python does."""
    declaration = f"%gpu {flags} x = {expression}"
    assert status(sh.run(declaration)) == "created"
    assert status(sh.run(declaration)) == "reused"
    before = sh.value(VALUE)
    rebuilt = status(sh.run(change, declaration))
    assert status(sh.run(declaration)) == "reused"
    assert before != sh.value(VALUE) == sh.value(f"np.asarray({expression}).tolist()")
    return rebuilt


HDF5 = """
import glob, h5py
def write(v, name='run1.h5'):
    with h5py.File(far(name), 'w') as file: file['a'] = [v]
def read(path, mode='r'):
    with h5py.File(path, mode) as file: return file['a'][:]
"""
ZARR = "import zarr\nz = zarr.create_array(far('s'), shape=(4,), chunks=(2,), dtype='i8')\ndef write(v): z[:2] = v"
PARQUET = """
import pandas as pd, pyarrow as pa, pyarrow.csv, pyarrow.dataset, pyarrow.feather, pyarrow.parquet as pq
def write(v, part='year=1'):
    os.makedirs(far(f'set/{part}'), exist_ok=True)
    pq.write_table(pa.table({'a': [v]}), far(f'set/{part}/t.parquet'))
    pa.feather.write_feather(pa.table({'a': [v]}), far('t.arrow'))
    pd.DataFrame({'a': [v]}).to_csv(far('t.csv'))
"""
RAW = "import concurrent.futures, multiprocessing.pool\ndef write(v): np.full(2, v).tofile(far('raw'))"
IMAGES = """
import pathlib, PIL.Image
def write(v, name='cats/1.png'):
    os.makedirs(os.path.dirname(far(name)), exist_ok=True)
    PIL.Image.new('L', (1, 1), v).save(far(name))
def images(): return [np.asarray(PIL.Image.open(p)) for p in sorted(pathlib.Path(far()).glob('*/*'))]
"""
SQLITE = """
import contextlib, sqlite3
def query(*lines):
    with contextlib.closing(sqlite3.connect(far('db'))) as db, db: return [db.execute(q).fetchall() for q in lines][-1]
def write(v): query('drop table if exists t', f'create table t as select {v}')
def by_uri(): return sqlite3.connect(f"file:{far('d%62')}?mode=ro", uri=True).execute('select * from t').fetchall()
"""
# The writer stays connected, so what it writes is only in the log.
WAL = f"""{SQLITE}
query('pragma journal_mode=wal', 'create table t as select 0')
def write(v):
    global writer
    writer = sqlite3.connect(far('db'), isolation_level=None)
    writer.execute(f'insert into t values ({{v}})')
"""
LINKED = """
import h5py
os.makedirs(far('a')), os.makedirs(far('b'))
def write(v):
    with h5py.File(far('b/data.h5'), 'w') as file: file['a'] = [v]
    np.full(1, v).tofile(far('b/raw'))
layout = h5py.VirtualLayout((1,), 'i8')
layout[:] = h5py.VirtualSource('../b/data.h5', 'a', (1,))
with h5py.File(far('a/index.h5'), 'w') as file:
    file['link'] = h5py.ExternalLink(far('b/data.h5'), 'a')
    file.create_virtual_dataset('virtual', layout)
    file.create_dataset('external', (1,), 'i8', external=far('b/raw'))
del layout, file
def read(name):
    with h5py.File(far('a/index.h5')) as file: return np.asarray(file[name])
"""
RUNS = """
import glob, pathlib
os.makedirs(far('1')), os.makedirs(far('2'))
def write(v): np.save(far(f'{v}/final.npy'), v)
"""
JAX = "import jax, jax.numpy as jnp\ndef write(v): np.save(far('a.npy'), [v])"
LIBRARY_OF = {HDF5: "h5py", LINKED: "h5py", ZARR: "zarr", PARQUET: "pyarrow", IMAGES: "PIL", JAX: "jax"}
READERS = {
    "hdf5 by f-string": (HDF5, "(lambda n: read(f'{far()}/run{n}.h5'))(1)", "write(2)"),
    "hdf5 open for update": (HDF5, "read(far('run' + '1.h5'), 'a')", "write(2)"),
    "hdf5 by glob": (HDF5, "[read(p) for p in sorted(glob.glob(far('*.h5')))]", "write(2, 'run2.h5')"),
    "zarr chunk": (ZARR, "zarr.open(far('s'), mode='r')[:]", "write(2)"),
    "zarr chunk that was never written": (ZARR, "zarr.open(far('s'), mode='r')[:]", "z[3] = 2"),
    "zarr chunk that zeros delete": (ZARR, "zarr.open(far('s'), mode='r')[:]", "write(0)"),
    "parquet file": (PARQUET, "pq.read_table(far('set/year=1/t.parquet'))['a'].to_numpy()", "write(2)"),
    "arrow dataset": (PARQUET, "pa.dataset.dataset(far('set')).to_table()['a'].to_numpy()", "write(2)"),
    "new partition": (PARQUET, "pd.read_parquet(far('set'))['a'].to_numpy()", "write(2, 'year=2')"),
    "mapped arrow": (PARQUET, "pa.ipc.open_file(pa.memory_map(far('t.arrow'))).read_all()['a'].to_numpy()", "write(2)"),
    "csv by arrow": (PARQUET, "pa.csv.read_csv(far('t.csv'))['a'].to_numpy()", "write(2)"),
    "csv by pandas": (PARQUET, "pd.read_csv(far('t.csv'))['a'].to_numpy()", "write(2)"),
    "memmap": (RAW, "np.memmap(far('raw'), 'i8', 'r')", "write(2)"),
    "threads": (
        RAW,
        "concurrent.futures.ThreadPoolExecutor().submit(np.fromfile, far('raw'), 'i8').result()",
        "write(2)",
    ),
    "edited image": (IMAGES, "images()", "write(2)"),
    "image of another type": (IMAGES, "images()", "write(2, 'cats/2.bmp')"),
    "new class of images": (IMAGES, "images()", "write(2, 'dogs/1.png')"),
    "listing alone": (IMAGES, "len(os.listdir(far('cats')))", "write(2, 'cats/2.png')"),
    "sqlite": (SQLITE, "query('select * from t')", "write(2)"),
    "sqlite by uri": (SQLITE, "by_uri()", "write(2)"),
    "sqlite in wal mode": (WAL, "query('select * from t')", "writer.execute('insert into t values (2)');"),
    "arrow's own file": (PARQUET, "pa.ipc.open_file(pa.OSFile(far('t.arrow'))).read_all()['a'].to_numpy()", "write(2)"),
    "hdf5 external link": (LINKED, "read('link')", "write(2)"),
    "hdf5 virtual data set": (LINKED, "read('virtual')", "write(2)"),
    "hdf5 external storage": (LINKED, "read('external')", "write(2)"),
    "glob of a file that appears": (RUNS, "len(glob.glob(far('*/final.npy')))", "write(2)"),
    "glob in a directory that appears": (RUNS, "len(glob.glob(far('3/*')))", "os.mkdir(far('3')); write(3)"),
    "glob under a root": (RUNS, "len(glob.glob('**/final.npy', root_dir=far(), recursive=True))", "write(2)"),
    "pathlib's glob": (RUNS, "len(list(pathlib.Path(far()).glob('*/final.npy')))", "write(2)"),
    "pathlib's rglob": (RUNS, "len(list(pathlib.Path(far()).rglob('final.npy')))", "write(2)"),
    "exists": (RUNS, "[os.path.exists(far(f'{n}/final.npy')) for n in (1, 2)]", "write(2)"),
    "is_file": (RUNS, "[pathlib.Path(far(f'{n}/final.npy')).is_file() for n in (1, 2)]", "write(2)"),
    "exists no longer": (RUNS, "[os.path.exists(far('1/final.npy'))]", "os.remove(far('1/final.npy'))"),
    "isdir": (RUNS, "[os.path.isdir(far('3'))]", "os.mkdir(far('3'))"),
    "getsize": (RUNS, "os.path.getsize(far('1/final.npy'))", "np.save(far('1/final.npy'), [1, 2])"),
    "jnp.load": (JAX, "np.asarray(jnp.load(far('a.npy')))", "write(2)"),
    "jax.tree.map": (JAX, "jax.tree.map(np.load, {'a': far('a.npy')})['a']", "write(2)"),
}


@pytest.mark.parametrize("has_inotify", [True, False])
@pytest.mark.parametrize("reader", READERS)
def test_a_file_counts_whoever_opens_it_and_however_its_path_was_found(sh, far, request, reader, has_inotify):
    setup, expression, change = READERS[reader]
    require(LIBRARY_OF.get(setup, "numpy"))
    if not has_inotify:
        request.getfixturevalue("without_inotify")
    sh.run(setup, "write(1)")
    assert follows(sh, expression, change).startswith("rebuilt (")


def test_a_database_in_wal_mode_counts_by_what_is_written_and_not_by_who_reads(sh, far):
    sh.run(WAL, "%gpu x = query('select * from t')")
    sh.run("reader = sqlite3.connect(far('db')); reader.execute('select * from t').fetchall();")
    assert (far / "db-wal").exists() and status(sh.run("%gpu x = query('select * from t')")) == "reused"
    assert status(sh.run("write(1)", "%gpu x = query('select * from t')")) == "rebuilt (db changed)"
    declaration = "%gpu x = reader.execute('select * from t').fetchall()"
    assert status(sh.run(declaration, "write(2)", declaration)).startswith("rebuilt")
    assert sh.value(VALUE) == [[0], [1], [2]]
    sh.run("reader.close(); writer.close()")


@pytest.mark.parametrize(
    "expression",
    [
        "np.load(cfg['data'])",
        "[np.load(p) for p in glob.glob('*.npy') + glob.glob('data/*.npy')]",
        "[np.load(p) for p in pathlib.Path().rglob('*.npy')]",
        "[np.load(p) for p in glob.glob('*') if p.endswith('.npy')]",
        "[np.load(p) for p in pathlib.Path().iterdir() if p.is_file() and p.suffix == '.npy']",
        "(os.makedirs(cfg['out'], exist_ok=True), pathlib.Path(cfg['best']).resolve(), np.load(cfg['data']))[2]",
        pytest.param("(lambda cfg: first_byte(cfg['data']))(cfg)", marks=needs_inotify),
    ],
)
def test_what_a_notebook_writes_beside_its_data_is_no_change(sh, tmp_path, expression):
    (tmp_path / "data").mkdir()
    for name in ("a.npy", "data/a.npy"):
        np.save(tmp_path / name, 1)
    for name in ("notes.ipynb", "loss.png"):
        (tmp_path / name).write_text("1")
    config = "cfg = dict(data='data/a.npy', out='data/out', best='data/best.pt', plot='loss.png')"
    sh.run(NATIVE, "import glob, pathlib", config, f"%gpu x = {expression}")
    (tmp_path / "data/out/checkpoint-1").mkdir(parents=True)
    for name in ("notes.ipynb", "loss.png", "new.png", "data/best.pt", "data/log.txt", "data/out/checkpoint-1/w.pt"):
        (tmp_path / name).write_text("22")
    assert status(sh.run(f"%gpu x = {expression}")) == "reused"


@pytest.mark.parametrize("names", ["os.listdir()", "glob.glob('*')", "map(str, pathlib.Path().rglob('*'))"])
def test_a_new_file_of_a_type_that_was_read_in_the_working_directory_counts(sh, names):
    sh.run("import glob, pathlib; np.save('a.npy', 1)")
    expression = f"sum(np.load(name) for name in {names} if name.endswith('.npy'))"
    assert follows(sh, expression, "np.save('b.npy', 2)") == "rebuilt (the list of files in ./ changed)"


def test_a_file_that_is_gone_is_a_change(sh, tmp_path):
    sh.run("np.save('a.npy', 1)", "%gpu x = np.load('a.npy')", "os.remove('a.npy')")
    assert sh.attempt("%gpu x = np.load('a.npy')").error == "FileNotFoundError"
    assert sh.value(VALUE) == 1


def test_a_function_that_is_listened_to_passes_for_the_original(sh):
    require("pyarrow")
    sh.run("""
    import pickle, shutil, pyarrow as pa
    open('a', 'w').close(); os.symlink('a', 'link'); os.symlink('a', 'other'); earlier = pa.OSFile('a')
    def checks():
        shutil.copystat('link', 'other', follow_symlinks=False)  # It asks whether `os.stat` supports that.
        class Mine(pa.OSFile): pass
        again = pickle.loads(pickle.dumps(os.stat))
        return [isinstance(earlier, pa.OSFile), issubclass(Mine, pa.OSFile), again == os.stat]
    """)
    sh.run("%gpu x = checks()", "earlier.close()")
    assert sh.value(VALUE) == [True, True, True]


def test_a_pool_of_threads_from_an_earlier_cell_is_followed(sh, far):
    sh.run(RAW, "write(1); pool = multiprocessing.pool.ThreadPool(1)", "sys.pool = pool")
    try:
        expression = "vars(sys)['po' + 'ol'].apply(np.fromfile, [far('raw'), 'i8'])"
        assert follows(sh, expression, "write(2)") == "rebuilt (raw changed)"
    finally:
        sh.run("pool.close(); pool.join(); del sys.pool")


@needs_inotify
@pytest.mark.parametrize(
    ("setup", "expression", "path"),
    [
        ("", "[first_byte(f'{n}.raw') for n in [1]]", "1.raw"),
        ("", "[first_byte(f'data/deep/{n}.raw') for n in [1]]", "data/deep/1.raw"),
        ("root = os.path.abspath('data')", "[first_byte(f'{root}/deep/{n}.raw') for n in [1]]", "data/deep/1.raw"),
        ("import subprocess", "list(subprocess.check_output('cat *.raw', shell=True))", "1.raw"),
    ],
)
def test_native_code_and_child_processes_are_followed_near_what_is_named(sh, tmp_path, setup, expression, path):
    (tmp_path / "data/deep").mkdir(parents=True)
    sh.run(NATIVE, setup or "pass", f"write_natively({path!r}, 1)")
    assert follows(sh, expression, f"write_natively({path!r}, 2)") == "rebuilt (1.raw changed)"
    (tmp_path / path).with_name("unread.bin").touch()
    assert status(sh.run(f"%gpu x = {expression}")) == "reused"


@needs_inotify
def test_a_tree_too_large_to_watch_counts_as_a_whole(sh, tmp_path):
    for number in range(1100):
        (tmp_path / f"data/{number}").mkdir(parents=True)
        (tmp_path / f"data/{number}/a.raw").write_bytes(b"1")
    last = os.listdir(tmp_path / "data")[-1]
    expression = "sum(first_byte(f'data/{n}/a.raw') for n in range(1100))"
    sh.run(NATIVE)
    assert follows(sh, expression, f"write_natively('data/{last}/a.raw', 2)") == "rebuilt (a file in data/ changed)"


@needs_inotify
def test_when_the_system_loses_events_the_watched_directories_count_as_a_whole(sh):
    flood = """
    def flood():
        with internals.inotify_left_unread():
            return [first_byte(f'{n // 10_000}.raw') for n in range(10_001)][-1]
    """
    sh.run(NATIVE, flood, "write_natively('0.raw', 1); write_natively('1.raw', 1)", "%gpu x = flood()")
    assert status(sh.run("%gpu x = flood()")) == "reused"
    assert status(sh.run("write_natively('1.raw', 2)", "%gpu x = flood()")).startswith("rebuilt")
    assert sh.value(VALUE) == 2


def test_the_doctor_says_when_there_is_no_inotify(sh, without_inotify):
    assert "there is no inotify" in sh.run("%gpu doctor")


def test_an_open_hdf5_file_from_an_earlier_cell_counts_even_if_it_answers_from_its_buffer(sh, far):
    require("h5py")
    sh.run(HDF5, "write(1); file = h5py.File(far('run1.h5'), 'r+'); data = file['a']; data[0];", "%gpu x = data[:]")
    assert status(sh.run("%gpu x = data[:]")).startswith("reused")
    assert status(sh.run("data[0] = 2; file.flush()", "%gpu x = data[:]")) == "rebuilt (run1.h5 changed)"
    assert sh.value("(x.tolist(), file.close())") == ([2], None)


def test_a_zarr_array_from_an_earlier_cell_counts(sh, far):
    require("zarr")
    sh.run(ZARR, "write(1)", "%gpu x = z[:]")
    assert status(sh.run("%gpu x = z[:]")).startswith("reused")
    assert status(sh.run("write(2)", "%gpu x = z[:]")).startswith("rebuilt")
    assert sh.value("x.tolist()") == [2, 2, 0, 0]


@needs_inotify
def test_any_other_open_handle_counts_if_it_is_read(sh, far):
    (far / "read").write_bytes(b"1")
    (far / "idle").write_bytes(b"1")
    sh.run("class Handle:  # As a native library's is: nothing in it says which file it has open.\n    pass")
    sh.run("files = Handle(); files.numbers = [os.open(far(name), os.O_RDONLY) for name in ('read', 'idle')]")
    declaration = "%gpu x = (lambda files: list(os.pread(files.numbers[0], 1, 0)))(files)"
    sh.run(declaration)
    (far / "idle").write_bytes(b"22")
    assert status(sh.run(declaration)).startswith("reused")
    (far / "read").write_bytes(b"22")
    assert status(sh.run(declaration)) == "rebuilt (read changed)"
    sh.run("for number in files.numbers: os.close(number)")


@pytest.mark.parametrize(("link", "target", "path"), [("now.npy", "{}/a.npy", "now.npy"), ("now", "{}", "now/a.npy")])
def test_a_link_counts_by_what_it_points_to(sh, tmp_path, link, target, path):
    for version in (1, 2):  # As an archive leaves them: of one size and one time.
        (tmp_path / str(version)).mkdir()
        np.save(tmp_path / f"{version}/a.npy", version)
        os.utime(tmp_path / f"{version}/a.npy", ns=(1, 1))
    os.symlink(target.format(1), tmp_path / link)
    follows(sh, f"np.load({path!r})", f"os.remove({link!r}); os.symlink({target.format(2)!r}, {link!r})")


@pytest.mark.parametrize(
    "read", ["open('a.raw', 'rb').read()[0]", pytest.param("first_byte('a.raw')", marks=needs_inotify)]
)
@pytest.mark.parametrize("change", ["write_natively('a.raw', 2)", "os.replace('b.raw', 'a.raw')"])
def test_a_file_that_changes_during_the_evaluation_rebuilds_next_time(sh, read, change):
    sh.run(NATIVE, "write_natively('a.raw', 1); write_natively('b.raw', 2); os.utime('a.raw', (1, 1))")
    sh.run(f"def load():\n    value = {read}\n    if value == 1: {change}\n    return value", "%gpu x = load()")
    assert status(sh.run("%gpu x = load()")) == "rebuilt (a.raw changed)"
    assert (sh.value(VALUE), status(sh.run("%gpu x = load()"))) == (2, "reused")


@pytest.mark.parametrize(
    "write",
    [
        "np.save('out.npy', 1)",
        pytest.param("write_natively('out.npy', 1)", marks=needs_inotify),
        pytest.param("__import__('h5py').File('out.npy', 'w').close()", marks=needs_inotify),
    ],
)
def test_a_file_that_is_only_written_does_not_count(sh, tmp_path, write):
    require("h5py" if "h5py" in write else "numpy")
    (tmp_path / "out.npy").write_bytes(b"")
    sh.run(NATIVE, f"def make():\n    {write}\n    return 1", "%gpu x = make()")
    (tmp_path / "out.npy").write_bytes(b"other")
    assert status(sh.run("%gpu x = make()")) == "reused"


def test_a_download_cache_and_temporary_files_cause_no_second_evaluation(sh):
    sh.run("""
    import tempfile
    def load():
        if not os.path.exists('cache.npy'): np.save('cache.npy', 1)
        with tempfile.TemporaryDirectory() as scratch:
            np.save(f'{scratch}/t.npy', np.load('cache.npy'))
            return np.load(f'{scratch}/{os.listdir(scratch)[0]}')
    """)
    assert follows(sh, "load()", "np.save('cache.npy', 2)") == "rebuilt (cache.npy changed)"


def test_the_system_and_caches_do_not_count_unless_a_data_set_there_is_named(sh, far):
    (far / "set").mkdir()
    sh.run("os.environ['TORCH_HOME'] = far(); np.save(far('set/a.npy'), 1); folder = far('set')")
    unnamed = "%gpu y = np.load(far('set/a.npy')) + len(open('/proc/uptime').read() + open('/dev/null').read())"
    try:
        sh.run(unnamed)
        assert follows(sh, "np.load(folder + '/a' + '.npy')", "np.save(far('set/a.npy'), 2)").startswith("rebuilt")
        assert status(sh.run(unnamed)) == "reused"
    finally:
        sh.run("del os.environ['TORCH_HOME']")


def test_what_is_encoded_for_a_child_process_is_not_recorded(sh):
    expression = "len(os.fsencode('='.join(['KEY', chr(97) + '.' + chr(98)]))) + subprocess.call('true')"
    sh.run("import subprocess", f"%gpu x = {expression}")
    assert sh.value("internals.recorded_files('x')") == []


def test_a_store_of_many_directories_has_a_small_record(sh, tmp_path):
    for number in range(1500):
        (tmp_path / f"store/{number}").mkdir(parents=True)
        (tmp_path / f"store/{number}/0").write_bytes(b"1")
    expression = "sum(open(f'store/{n}/0', 'rb').read()[0] for n in range(1500))"
    assert follows(sh, expression, "open('store/7/0', 'w').write('2');") == "rebuilt (a file in store/ changed)"


STAMPED_BY_A_RELEASE = """
import glob, json, os, sys
from gpuws._inputs import file_reads
with file_reads.watching(sys._getframe(), ["absent.npy"], False) as watch:
    for path in ["link", *glob.glob("many/*.raw"), *(f"few/{name}" for name in os.listdir("few"))]:
        open(path).close()
print(json.dumps(file_reads.stamps_of(watch, ["absent.npy"]) | file_reads.watched_stamps(["few"])))
"""


def test_the_last_releases_stamps_change_only_with_the_files(lab, released, monkeypatch):
    monkeypatch.chdir(lab.directory)
    for path in map(Path, ["few/a.raw", *(f"many/{number}.raw" for number in range(1100))]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("1")
    for link in ("link", "many/link.raw"):
        os.symlink(Path("few/a.raw").absolute(), link)
    stamps = json.loads(lab.script(STAMPED_BY_A_RELEASE, **released(LAST)))
    assert stamps.keys() == {"absent.npy", "link", "few/", "few/a.raw", "few/**/", "many/", "many/*/"}
    assert changed(stamps) == []
    Path("few/a.raw").write_text("22")
    assert sorted(changed(stamps)) == ["a file in few/", "a file in many/", "a.raw", "link"]


def test_a_data_set_in_many_directories_leaves_out_what_is_written_beside_it(sh, tmp_path):
    for number in range(1200):
        (tmp_path / f"data/{number % 3}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"data/{number % 3}/{number}.png").write_bytes(b"1")
    expression = "sum(open(p, 'rb').read()[0] for p in glob.glob('data/*/*.png'))"
    sh.run("import glob", f"%gpu x = {expression}")
    assert len(sh.value("internals.recorded_files('x')")) <= 1000
    for name in ("loss.png", "data/loss.png", "data/0/log.txt"):
        (tmp_path / name).touch()
    assert status(sh.run(f"%gpu x = {expression}")) == "reused"
    for name in ("0/0", "1/1", "2/2"):
        (tmp_path / f"data/{name}.png").write_bytes(b"22")
        assert status(sh.run(f"%gpu x = {expression}")).startswith("rebuilt")


TINY_MODEL = """
import torch, transformers
transformers.logging.set_verbosity_error(); transformers.logging.disable_progress_bar()
def save(folder, value):
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=4, n_embd=2, n_layer=1, n_head=1))
    torch.nn.init.constant_(model.wte.weight, value)
    model.save_pretrained(folder)
def weights(name, **options): return transformers.GPT2Model.from_pretrained(name, **options).wte.weight.detach()
"""


@needs_inotify
def test_a_hugging_face_folder_counts(sh, tmp_path):
    require("transformers")
    sh.run(TINY_MODEL, "save('new', 2); save('model', 1)")
    change = "os.replace('new/model.safetensors', 'model/model.safetensors')"
    assert follows(sh, "weights('model')", change) == "rebuilt (model.safetensors changed)"


def test_a_trainer_that_writes_beside_the_model_and_its_data_changes_no_input(sh, tmp_path):
    require("transformers")
    require("accelerate")
    sh.run(TINY_MODEL, "save('data/model', 1); np.save('data/ids.npy', [[1, 2]] * 4)")
    sh.run("options = dict(output_dir='data/out', max_steps=2, save_steps=1, use_cpu=True, disable_tqdm=True)")
    declarations = """
    %gpu model = transformers.GPT2LMHeadModel.from_pretrained('data/model')
    %gpu rows = [dict(input_ids=ids, labels=ids) for ids in np.load('data/ids.npy').tolist()]
    %gpu steps = transformers.TrainingArguments(**options).max_steps
    """
    sh.run(declarations, "import copy; arguments = transformers.TrainingArguments(**options)")
    assert sh.attempt("transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=rows).train()").error is None
    assert (tmp_path / "data/out/checkpoint-2").is_dir()
    assert sh.run(declarations).count("  reused") == 3


def test_a_model_from_the_hubs_cache_is_rebuilt_only_for_another_revision(sh, far):
    require("transformers")
    repository = far / "models--some--model"
    sh.run(TINY_MODEL, *(f"save({str(repository / 'snapshots' / (str(n) * 40))!r}, {n})" for n in (1, 2)))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("1" * 40)
    declaration = "%gpu x = weights('some/model', cache_dir=far(), local_files_only=True)"
    sh.run(declaration)
    for path in repository.rglob("*"):
        os.utime(path, ns=(1, 1))
    (far / ".locks").mkdir(exist_ok=True)
    assert status(sh.run(declaration)) == "reused"
    (repository / "refs/main").write_text("2" * 40)
    assert status(sh.run(declaration)) == "rebuilt (the revision in Hugging Face's cache changed)"
    assert sh.value("x[0, 0].item()") == 2


def test_stamping_a_directory_of_revisions_leaves_no_descriptor_open(tmp_path):
    (pulls := tmp_path / "models--some--model/refs/pr").mkdir(parents=True)
    assert Stamper().file(str(pulls)) is None
    assert pulls not in [link.resolve() for link in Path("/proc/self/fd").glob("*")]


def test_the_functions_that_were_listened_to_are_put_back_after_an_error(sh):
    functions = "list(map(id, (os.stat, os.fsencode, os.path.expanduser, np.random.seed)))"
    sh.run(f"before = {functions}")
    assert sh.attempt("%gpu x = 1 / 0").error == "ZeroDivisionError"
    assert sh.value(f"before == {functions}")


@pytest.mark.parametrize(
    "declaration",
    [
        "%gpu --watch version.txt --watch 'my data' x = [1]",
        "%gpu --watch=$name --keep --watch {folder}/ x = [1]",
        "%%gpu build --watch version.txt x --watch 'my data'\nx = [1]",
        "%gpu load --watch version.txt x a.npy --watch 'my data'",
    ],
)
def test_watch_takes_files_and_directories(sh, tmp_path, declaration):
    (tmp_path / "my data/deep").mkdir(parents=True)
    (tmp_path / "version.txt").write_text("1")
    sh.run("name, folder = 'version.txt', 'my data'; np.save('a.npy', 1)", declaration)
    (tmp_path / "my data/notes.ipynb").touch()
    assert status(sh.run(declaration)) == "reused"
    (tmp_path / "version.txt").write_text("2")
    assert status(sh.run(declaration)) == "rebuilt (version.txt changed)"
    for change in (lambda path: path.write_text("1"), lambda path: path.write_text("2"), os.remove):
        change(tmp_path / "my data/deep/.hidden")
        assert status(sh.run(declaration)) == "rebuilt (a file in my data/ changed)"
    (tmp_path / "version.txt").unlink()
    assert "no file or directory 'version.txt' to watch" in sh.refusal(declaration)


def test_adding_a_watch_rebuilds_and_removing_one_does_not(sh, tmp_path):
    (tmp_path / "v").write_text("1")
    assert status(sh.run("%gpu x = [1]", "%gpu --watch v x = [1]")) == "rebuilt (now watching v)"
    (tmp_path / "v").write_text("2")
    assert status(sh.run("%gpu x = [1]")) == "reused"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%gpu --watch", "--watch needs a file or a directory"),
        ("%gpu --watch x = [1]", "Write %gpu NAME = EXPRESSION"),
        ("%gpu --watch --keep x = [1]", "--watch needs a file or a directory"),
        ("%gpu --watch nowhere x = [1]", "no file or directory 'nowhere' to watch"),
        ("%gpu --watch s3://bucket/a x = [1]", "Only a file or a directory can be watched"),
        ("%gpu x = [1] --watch data", "Flags go before the name"),
        ("%gpu load x a.npy --watch", "Write: %gpu load"),
    ],
)
def test_a_bad_watch_is_refused(sh, line, message):
    assert message in sh.refusal(line)
    assert sh.value("list(ws)") == []


def test_the_api_watches_too(ws, tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, 1)
    first = ws.declare("watching", lambda: np.load(path), watch=[path])
    assert ws.declare("watching", lambda: np.load(path), watch=str(path)) is first
    np.save(path, 2)
    assert ws.declare("watching", lambda: np.load(path), watch=[path]).tolist() == 2
    with pytest.raises(gpuws.Error, match="Only a file or a directory"):
        ws.declare("watching", list, watch=[3])
