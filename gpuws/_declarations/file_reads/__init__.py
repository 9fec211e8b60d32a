"""Finding out which files an evaluation reads, whoever opens them.

Python's audit events tell of every file that Python code opens, on any thread. They miss native libraries and child
processes. Linux can tell an unprivileged process of those only through inotify, and only in directories that it was
asked to watch beforehand. (fanotify needs privileges to cover a whole file system, a seccomp filter can never be
removed, and ptrace would slow every system call and shut debuggers out.) So a directory is watched as soon as there is
a sign that the evaluation may use it: its name is in the code, Python looks at it or at a file in it, or a
library prepares its path for native code.
"""

from .native_reads import sees_native_reads
from .record import stamps_of, watched_stamps, written_paths
from .watch import FileWatch, count_as_read, files_behind, is_watching, tidy, watching

__all__ = [
    "FileWatch",
    "count_as_read",
    "files_behind",
    "is_watching",
    "sees_native_reads",
    "stamps_of",
    "tidy",
    "watched_stamps",
    "watching",
    "written_paths",
]
