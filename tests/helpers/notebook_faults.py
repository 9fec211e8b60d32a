"""Faults that gpuws has had. Each takes one fix out, to show that the generated notebooks would notice."""

from collections.abc import Callable
from typing import NamedTuple

from gpuws._declarations.file_reads import native_reads, record, watch
from gpuws._declarations.inputs import comparison, file_stamps, fingerprints, library_defaults, signature, syntax
from gpuws._process import lasting_state
from gpuws._values import generators


class Fault(NamedTuple):
    shown_by: str  # Notebooks without this text are not worth trying.
    introduce: Callable[[], None]
    causes: str = "stale"  # Or "needless".


def _replace(owner, name, value):
    assert hasattr(owner, name)
    setattr(owner, name, value)


def _adjust_results(owner, name, adjust):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: adjust(original(*arguments, **options), *arguments))


def _ignore_objects():
    _adjust_results(fingerprints.Reading, "fingerprint", lambda found, *_: found._replace(state=""))


def _ignore_judgement(kind):
    _adjust_results(generators, "judge", lambda found, *_: found._replace(**{kind: []}))


def _see_only_python():
    _replace(watch, "_calls_to_wrap", list)
    _replace(native_reads, "INotify", None)
    lasting_state()["inotify"] = None


def _stamp_afterwards():
    def restamp(stamps, *_):
        return {key: file_stamps.Stamper().again(key, stamp) or stamp for key, stamp in stamps.items()}

    _adjust_results(record, "_files", restamp)


def _compare_objects_by_identity():
    def by_identity(found, old, inputs, *_):
        renewed = signature.with_present_objects(old, inputs)
        found.changed += ["an object"] if renewed.inputs != old.inputs else []
        return found

    _adjust_results(signature, "compare", by_identity)


FAULTS = {
    "a reused draw leaves its generator behind": Fault(
        "rand", lambda: _replace(generators, "advance", lambda *_: None)
    ),
    "Run All reuses a draw from elsewhere": Fault("rand", lambda: _ignore_judgement("out_of_step")),
    "another seed is not noticed": Fault("seed(", lambda: _ignore_judgement("reseeded")),
    "the default dtype is not noticed": Fault(
        "set_default", lambda: _replace(library_defaults, "changed", lambda _: [])
    ),
    "files that native code opens are not seen": Fault("read_hdf5_part", _see_only_python),
    "Zarr's threads are not seen": Fault(
        "zarr", lambda: (_see_only_python(), _replace(watch, "_MACHINERY", ("concurrent.",)))
    ),
    "listings are not seen": Fault("*.h5", lambda: _replace(record, "_directories", lambda *_: {})),
    "links are not followed": Fault("now.npy", lambda: _replace(file_stamps.Stamper, "_link_to", lambda *_: "")),
    "files are stamped after the evaluation": Fault("read_and_count", _stamp_afterwards),
    "a DataFrame's contents are not compared": Fault("df.a", _ignore_objects),
    "a sparse matrix's contents are not compared": Fault("csr @", _ignore_objects),
    "an instance's contents are not compared": Fault("model.run", _ignore_objects),
    "edited code is not noticed": Fault(
        "make()", lambda: _replace(comparison.Fingerprint, "has_code_of", lambda *_: True)
    ),
    "contents count where only shapes were read": Fault(
        "ones_like", lambda: _replace(syntax, "_LAYOUT_FUNCTIONS", ()), "needless"
    ),
    "an equal copy rebuilds": Fault("model.run", _compare_objects_by_identity, "needless"),
}
