"""The settings: traitlets, each with an environment variable as its default."""

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import platformdirs
from traitlets import TraitError, TraitType
from traitlets.config import Configurable

from .._errors import Error
from .._keeper.rendezvous import default_runtime_dir
from .._memory import system
from .._units import parse_size

T = TypeVar("T")

NOTEBOOK_VARIABLE = "GPUWS_NOTEBOOK"  # A kernel sets it for the Dask workers that it starts.

_SWITCH_WORDS = {"1": True, "true": True, "on": True, "yes": True}
_SWITCH_WORDS |= {"0": False, "false": False, "off": False, "no": False}
_LONGEST_LINGER = 365 * 86400
_MOST_DUMP_DAYS = 3650
_LONGEST_NAME = 1000


class BadSetting(Error, TraitError):
    """Being a `TraitError`, it makes traitlets put the old value back."""


if TYPE_CHECKING:
    _Trait = TraitType[T, Any]
else:

    class _Trait(TraitType, Generic[T]):
        """The traitlets that Colab pins takes no type arguments."""


class Setting(_Trait[T]):
    """`read` turns a value or a variable's text into the setting, or raises if it is not `wanted`."""

    allow_none = True

    def __init__(
        self, variable: str, read: Callable[[Any], T], wanted: str, fallback: Callable[[], T], help: str
    ) -> None:
        super().__init__(help=f"{help} The default comes from {variable}.", config=True)
        self.variable = variable
        self.info_text = wanted
        self._read = read
        self._fallback = fallback

    def default(self, obj: Any = None) -> T:
        text = os.environ.get(self.variable)
        return self._checked(self.variable, text) if text else self._fallback()

    def _validate(self, obj: Any, value: Any) -> T:
        checked = self._checked(f"GPUWorkspace.{self.name}", value)
        self._cross_validate(obj, checked)
        return checked

    def _checked(self, label: str, value: Any) -> T:
        try:
            return self._read(value)
        except (KeyError, OverflowError, TypeError, ValueError):
            raise BadSetting(f"{label} cannot be {value!r}. Set it to {self.info_text}.") from None


def _backend(value: Any) -> str:
    if str(value).lower() not in ("auto", "cuda", "host"):
        raise ValueError
    return str(value).lower()


def _size(value: Any) -> int | None:
    if value is None or str(value).lower() == "none":
        return None
    nbytes = parse_size(value) if isinstance(value, str) else int(value)
    if nbytes <= 0 or isinstance(value, bool):
        raise ValueError
    return nbytes


def _size_or_zero(value: Any) -> int | None:
    return 0 if str(value) == "0" else _size(value)


def _seconds(value: Any) -> float:
    if math.isnan(seconds := float(value)) or not 0 <= seconds <= _LONGEST_LINGER:
        raise ValueError
    return seconds


def _days(value: Any) -> float | None:
    if value is None or str(value).lower() == "none":
        return None
    if not 0 <= (days := float(value)) <= _MOST_DUMP_DAYS:
        raise ValueError
    return days


def _share(value: Any) -> float:
    if not 0 <= (share := float(value)) <= 1:
        raise ValueError
    return share


def _name(value: Any) -> str | None:
    if value is not None and (not isinstance(value, str) or len(value) > _LONGEST_NAME):
        raise ValueError
    return value or None


def _directory(value: Any) -> str:
    if not os.fspath(value):
        raise ValueError
    return system.absolute_path(os.path.expanduser(os.fsdecode(value)))


def _switch(variable: str, help: str) -> Setting[bool]:
    return Setting(variable, lambda v: _SWITCH_WORDS[str(v).lower()], "True or False", lambda: True, help)


class WorkspaceSettings(Configurable):
    backend = Setting(
        "GPUWS_BACKEND",
        _backend,
        "auto, cuda or host",
        lambda: "auto",
        "Where entries live. auto takes the host only when the driver, a device or CuPy is absent.",
    )
    capacity = Setting(
        "GPUWS_CAPACITY",
        _size,
        "a size such as '512MiB', or None",
        lambda: None,
        "A cap on the workspace's device bytes.",
    )
    name = Setting(
        "GPUWS_WORKSPACE",
        _name,
        f"text of at most {_LONGEST_NAME} characters, or None",
        lambda: None,
        "The name under which entries wait after a restart. None finds those of this kernel or notebook.",
    )
    linger = Setting(
        "GPUWS_LINGER",
        _seconds,
        "a number of seconds, from 0 to a year",
        lambda: 1800.0,
        "How long entries wait after a restart. 0 turns the keeper off.",
    )
    runtime_dir = Setting(
        "GPUWS_RUNTIME_DIR", _directory, "a directory", default_runtime_dir, "Where the keeper's socket goes."
    )
    park_dir = Setting(
        "GPUWS_PARK_DIR",
        _directory,
        "a directory",
        lambda: platformdirs.user_cache_dir("gpuws"),
        "Where the host backend parks entries.",
    )
    dump_dir = Setting(
        "GPUWS_DUMP_DIR",
        _directory,
        "a directory",
        lambda: os.path.join(platformdirs.user_cache_dir("gpuws"), "dumps"),
        "Where kept work and checkpoints go on waiting when linger has run out.",
    )
    dump_days = Setting(
        "GPUWS_DUMP_DAYS",
        _days,
        "a number of days, from 0 to 3650, or None",
        lambda: None,
        "How long work stays there. None keeps it until it is back or freed. With 0, nothing is written.",
    )
    checkpoint_budget = Setting(
        "GPUWS_CHECKPOINT_BUDGET",
        _share,
        "a share of a cell's time, from 0 to 1",
        lambda: 0.02,
        "For how much of its time automatic checkpoints may stall a cell. 0 turns them off.",
    )
    pinned_limit = Setting(
        "GPUWS_PINNED_LIMIT",
        _size_or_zero,
        "a size such as '4GiB', 0, or None",
        lambda: system.total_ram() // 2,
        "A cap on the host memory that gpuws page-locks.",
    )
    release_history = _switch(
        "GPUWS_RELEASE_HISTORY", "Let go of old outputs and tracebacks that keep a dropped array alive."
    )
    reclaim = _switch("GPUWS_RECLAIM", "Make room and retry when an allocation fails.")
    auto_park = _switch("GPUWS_AUTO_PARK", "Let the making of room park entries, as its last resort.")
    shareable = _switch("GPUWS_SHAREABLE", "Use shareable blocks, which restarts, parking and attaching need.")
