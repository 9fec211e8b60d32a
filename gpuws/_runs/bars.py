"""Progress bars, which a resumed run makes again and then moves to where they were."""

from collections.abc import Mapping
from typing import Any

from .._origins import library_class

Tasks = Mapping[int, Mapping[str, Any]]  # Those of Rich's `Progress`, by id, each as the arguments that add it.


def is_bar(value: object) -> bool:
    return issubclass(type(value), library_class("tqdm.std", "tqdm"))


def move_bar(bar: Any, position: int) -> None:
    if position != bar.n and not bar.disable:
        bar.n = bar.last_print_n = bar.initial = position
        bar.refresh()


def tasks_of(tool: Any) -> Tasks:
    tasks = tool.tasks if issubclass(type(tool), library_class("rich.progress", "Progress")) else ()
    names = ("description", "total", "completed", "visible")
    return {task.id: {name: getattr(task, name) for name in names} | task.fields for task in tasks}


def put_back_tasks(progress: Any, tasks: Tasks) -> None:
    """The cell's variables know them by their ids, which are given out in order."""
    for task_id, arguments in tasks.items():
        if task_id in progress.task_ids:
            progress.update(task_id, **arguments)
            continue
        while (added := progress.add_task(**arguments)) < task_id:
            progress.remove_task(added)
