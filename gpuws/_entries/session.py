"""Where the user's code runs. A front end keeps this up to date, and the layers below only read it."""

import time
from dataclasses import dataclass, field

from .entry import Namespace


@dataclass
class Session:
    namespace: Namespace | None = None  # Where magics bind their names. None in a script.
    cell: int | None = None  # The number of the running cell, or of the last one. None for the panel's own work.
    # gpuws's own parts and the shell's. They lead to every entry, so a walk over references must not enter them.
    machinery: list[object] = field(default_factory=list)
    started: float = field(default_factory=time.time)
