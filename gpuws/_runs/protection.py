"""What happens before and after each cell, so that a crash or a restart loses as little as it can."""

from .._entries.entry import Namespace
from .._entries.recorder import Recorder
from .._saved.recovery import Recovery
from .rebinding import Rebinding
from .training import Training


class Protection:
    def __init__(self, recorder: Recorder, recovery: Recovery, rebinding: Rebinding, training: Training) -> None:
        self._recorder = recorder
        self._recovery = recovery
        self._rebinding = rebinding
        self._training = training
        self._is_exiting = False

    def before_cell(self, source: str, cell_id: str | None, names: set[str] | None, namespace: Namespace) -> None:
        """`names` are those in its text, or None if it can run code that is not there. Not for a cell within a cell."""
        self.catch_up(first_recordings_too=True)
        self._recorder.before_cell(names, namespace, is_nested=False)
        self._training.before_cell(source, cell_id)

    def after_cell(self) -> bool:
        """Say whether any object was due to be recorded."""
        self._training.after_cell()
        has_objects = self._recorder.after_cell()
        self.catch_up(first_recordings_too=has_objects)
        return has_objects

    @property
    def is_behind(self) -> bool:
        """Whether something is still to be done, as when the device was busy."""
        return self._recorder.is_behind or self._rebinding.is_behind

    def catch_up(self, first_recordings_too: bool = False, wait: float | None = None) -> None:
        """`wait` is how long the device may take to become idle."""
        self._recorder.catch_up(first_recordings_too, wait)
        self._recovery.tidy()
        self._rebinding.set_aside(self._recorder.grace if wait is None else wait)

    def before_exit(self, wait: float) -> None:
        """A timer, a task or a widget may have changed anything that is kept since the last cell."""
        if not self._is_exiting:
            self._is_exiting = True
            self._recorder.expect_changes_anywhere()
            self._rebinding.look()
        self.catch_up(wait=wait)
