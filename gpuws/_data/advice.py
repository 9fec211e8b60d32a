"""For a file in a format that gpuws does not read, the declaration that would load it."""

import codecs
import contextlib
import re
import zlib

from .npy import MAGIC

_PICKLE = "a pickle, which could run any code"

# How a file starts, what that makes it, and an expression that reads it.
_FORMATS = (
    (rb"\x80[\x02-\x05]\x8a\x0al\xfc\x9cF", f"a PyTorch file: {_PICKLE}", "torch.load({path}, weights_only=True)"),
    (rb"\x80[\x02-\x05]", f"{_PICKLE} (go on only if you trust it)", "pickle.load(open({path}, 'rb'))"),
    (rb"\x89HDF|MATLAB 7\.3", "HDF5", "h5py.File({path})[DATASET][...]"),
    (rb"MATLAB", "a MATLAB file", "scipy.io.loadmat({path})[VARIABLE]"),
    (rb"PAR1", "Parquet", "pandas.read_parquet({path}).to_numpy()"),
    (rb"ARROW1", "Arrow", "pandas.read_feather({path}).to_numpy()"),
    (rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|GIF8", "an image", "imageio.v3.imread({path})"),
    (rb"RIFF....WAVE", "a sound", "scipy.io.wavfile.read({path})[1]"),
)
_MARKS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+|nan|inf)(e[-+]?\d+)?\s*", re.IGNORECASE)


def _sentence(what: str, name: str, expression: str) -> str:
    return f"it is {what}, not .npy, .npz or .safetensors. Declare it instead:\n  %gpu {name} = {expression}"


def for_zip(path: str, filenames: list[str], name: str) -> str:
    if any(filename.endswith("data.pkl") for filename in filenames):
        return _sentence(f"a PyTorch file: {_PICKLE}", name, f"torch.load({path!r}, weights_only=True)")
    if any(filename.startswith("xl/") for filename in filenames):
        return _sentence("a spreadsheet", name, f"pandas.read_excel({path!r}).to_numpy()")
    return "it is a zip archive with no .npy member. Unpack it first"


def _for_gzip(path: str, start: bytes, name: str) -> str:
    inner = b""
    with contextlib.suppress(zlib.error):
        inner = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, len(start) * 64)
    if inner.startswith(MAGIC):
        return _sentence("gzip-compressed", name, f"np.load(gzip.open({path!r}))")
    if inner and b"\0" not in inner and inner.lstrip()[:1] not in b"<[{" and path.endswith(".gz"):
        return for_other(path, inner, name)  # NumPy's and pandas's readers unpack such a file.
    return "it is gzip-compressed. Unpack it first"


def for_other(path: str, start: bytes, name: str) -> str:
    if start.startswith(b"\x1f\x8b"):
        return _for_gzip(path, start, name)
    for pattern, what, expression in _FORMATS:
        if re.match(pattern, start, re.DOTALL):
            return _sentence(what, name, expression.format(path=repr(path)))
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the data. Run `git lfs pull` in its repository"
    encoding = next((encoding for mark, encoding in _MARKS if start.startswith(mark)), None)
    text = start.decode(encoding or "utf-8", "replace")
    if "\0" in text:
        return _sentence("in an unknown format", name, f"np.fromfile({path!r}, dtype=DTYPE)")
    if text.lstrip().startswith("<"):
        return "it is HTML or XML, such as the error page of a failed download. Fetch it again"
    if text.lstrip().startswith(("[", "{")):
        return _sentence("JSON", name, f"json.load(open({path!r}))")
    encoding = encoding or ("latin-1" if "\ufffd" in text[:-1] else None)
    return _sentence("text", name, _table_reader(path, text, encoding))


def _table_reader(path: str, text: str, encoding: str | None) -> str:
    lines = text.splitlines()
    lines = lines[:-1] if len(lines) > 2 and not text.endswith("\n") else lines  # The last may be cut short.
    rows = [(number, line) for number, line in enumerate(lines) if line.strip() and not line.startswith("#")]
    separator = next((mark for mark in "\t;," if rows and mark in rows[-1][1]), None)
    numeric = [all(_NUMBER.fullmatch(cell) for cell in line.split(separator)) for _, line in rows]
    options = f", encoding={encoding!r}" if encoding else ""
    if numeric and all(numeric[1:] or numeric):
        options += f", delimiter={separator!r}" if separator else ""
        options += "" if numeric[0] else f", skiprows={rows[0][0] + 1}"
        return f"np.loadtxt({path!r}{options})"
    options += "" if separator == "," else f", sep={separator!r}" if separator else r", sep=r'\s+'"
    # A heading has no numbers.
    is_data = rows and any(_NUMBER.fullmatch(cell.strip('"').replace(",", ".")) for cell in rows[0][1].split(separator))
    options += ", header=None" if is_data else ""
    options += ", decimal=','" if separator == ";" and "," in rows[-1][1] else ""
    return f"pandas.read_csv({path!r}{options}).select_dtypes('number').to_numpy()"
