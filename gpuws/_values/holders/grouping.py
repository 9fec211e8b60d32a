"""Saying many holders in one line: the model, rather than its 300 tensors."""

from collections.abc import Callable, Hashable, Iterable

from ..._units import plural, with_article
from .holder import Container, Holder

_MOST_APART = 3  # So many holders under one variable still get a line each.


def _grouped(holders: Iterable[Holder], key: Callable[[Holder], Hashable]) -> list[list[Holder]]:
    groups: dict[Hashable, list[Holder]] = {}
    for holder in holders:
        groups.setdefault(key(holder), []).append(holder)
    return list(groups.values())


def _as_one(holders: list[Holder], container: Container) -> Holder:
    arrays, first = {holder.array for holder in holders}, holders[0]
    noun = "tensor" if all(family == "PyTorch tensor" for family, _ in arrays) else "array"
    what = f"{with_article(container.kind)} with {plural(len(arrays), noun)}"
    return Holder(container.path, what, container.release, first.root, first.module, (), first.hidden, (container,))


def _innermost_in_common(holders: list[Holder]) -> Container | None:
    levels = zip(*(holder.containers for holder in holders), strict=False)
    return next((level[0] for level in reversed(list(levels)) if len(set(level)) == 1), None)


def _under_one_variable(holders: list[Holder], of_object: bool) -> list[Holder]:
    lines: list[Holder] = []
    for group in _grouped(holders, lambda holder: holder.model):
        is_many = len({holder.path for holder in group}) > 1 or group[0].hidden
        if group[0].model is not None and (of_object or is_many):
            lines.append(_as_one(group, group[0].model))
        else:
            lines += dict.fromkeys(group)
    is_many = len(lines) > _MOST_APART or (of_object and not all(line.model for line in lines))
    container = _innermost_in_common(holders) if is_many else None
    return lines if container is None else [_as_one(holders, container)]


def condensed(holders: Iterable[Holder], of_object: bool = False) -> list[Holder]:
    """`of_object` says that they hold the memory of an object, whose single arrays are of no interest."""

    def variable_of(holder: Holder) -> Hashable:
        return holder.containers[0].path if holder.containers else holder

    groups = _grouped(holders, variable_of)
    return list(dict.fromkeys(line for group in groups for line in _under_one_variable(group, of_object)))
