"""Models from Hugging Face, downloaded once into the checkout's cache."""

import fcntl

from environment import CACHE
from harness import lacking, require

# A model's repository also holds the same weights in other formats, and in folders of their own.
_WANTED = ["*.json", "*.txt", "*.safetensors"]
_UNWANTED = ["coreml/*", "onnx/*", "openvino/*"]


def download(name):
    """Return the model's folder. After this, `from_pretrained(name)` finds it too, in any kernel."""
    require("huggingface_hub")
    from huggingface_hub import snapshot_download

    # This file names the folder once the download is whole. Its lock makes other workers wait until then.
    with open(CACHE / "huggingface" / f"{name.replace('/', '--')}.done", "a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if not (folder := record.read()):
            try:
                path = snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
            except OSError as error:
                lacking(f"{name} from Hugging Face ({type(error).__name__})")
            record.write(folder := str(CACHE.joinpath(path).relative_to(CACHE)))
    return CACHE / folder
