"""An IPython shell in the test's own process, with the interface of `harness.Kernel`."""

import contextlib
import io
import os
import sys
import textwrap

from harness import CellRunner, Result, without_colours
from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class _RecordingHook(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, format_dict, md_dict=None):
        self.shell.recording.shown.append(format_dict)

    def finish_displayhook(self):
        self._is_active = False


class _RecordingPublisher(DisplayPublisher):
    def publish(self, data, metadata=None, *, update=False, **options):
        if not update:
            self.shell.recording.shown.append(data)


class _RecordingShell(InteractiveShell):
    """Puts what a kernel would send to its front end in `recording`."""

    recording = Result()

    def _showtraceback(self, etype, evalue, stb):
        self.recording.error, self.recording.traceback = etype.__name__, without_colours("\n".join(stb))


class Shell(CellRunner):
    """It uses this process's workspace, which has no name and so no keeper."""

    def __init__(self):
        main = sys.modules["__main__"]
        self._shell = _RecordingShell.instance(
            config=Config({"HistoryManager": {"enabled": False}}),
            displayhook_class=_RecordingHook,
            display_pub_class=_RecordingPublisher,
        )
        self._shell.display_formatter.active_types = self._shell.display_formatter.format_types
        sys.modules["__main__"] = main
        _RecordingShell.clear_instance()

    @contextlib.contextmanager
    def working_in(self, directory):
        """Be this process's shell for a while, and afterwards undo what cells commonly change in a process."""
        main, path, environment = sys.modules["__main__"], sys.path[:], dict(os.environ)
        modules = set(sys.modules)
        sys.modules["__main__"] = self._shell.user_module
        sys.path.insert(0, str(directory))
        InteractiveShell._instance = self._shell
        try:
            with contextlib.chdir(directory):
                yield self
        finally:
            self._shell.extension_manager.unload_extension("gpuws")
            self._shell.config.pop("GPUWorkspace", None)
            InteractiveShell._instance = None
            sys.modules["__main__"], sys.path[:] = main, path
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment)
            for name in sys.modules.keys() - modules:
                if str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__")).startswith(str(directory)):
                    del sys.modules[name]

    def attempt(self, code, cell_id=None):
        result = self._shell.recording = Result()
        with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
            self._shell.run_cell(textwrap.dedent(code).strip("\n"), store_history=True, cell_id=cell_id)
        result.stdout, result.stderr = stdout.getvalue(), stderr.getvalue()
        return result

    def value(self, expression):
        """Evaluate to a literal, leaving no trace in the history and running no cell hook."""
        with self._shell.builtin_trap:
            return eval(eval(f"repr(({expression}))", self._shell.user_ns), {})

    def complete(self, code):
        with provisionalcompleter():
            found = rectify_completions(code, self._shell.Completer.completions(code, len(code)))
            return sorted(code[: completion.start] + completion.text for completion in found)
