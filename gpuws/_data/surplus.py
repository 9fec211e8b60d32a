"""What a file holds besides its arrays, and how much of that another format can keep."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._units import format_list


class Surplus(NamedTuple):
    metadata: Mapping[str, str] = {}  # Of a safetensors header, or of all the shards' together.
    index_fields: Mapping[str, Any] = {}  # Those of an index, but for its weight map.
    comment: bytes = b""  # Of a zip archive.
    unkept: tuple[str, ...] = ()  # Descriptions of what no save can keep.

    def __bool__(self) -> bool:
        return any(map(len, self))

    def lost_in(self, keeps_metadata: bool, keeps_index: bool, keeps_comment: bool) -> list[str]:
        lost = list(self.unkept)
        if self.metadata and not keeps_metadata:
            lost.append(f"the metadata ({format_list(list(self.metadata))})")
        if self.index_fields and not keeps_index:
            inner = self.index_fields.get("metadata", {})
            names = [*inner, *(name for name in self.index_fields if name != "metadata")]
            lost.append(f"the index's fields ({format_list(names)})")
        if self.comment and not keeps_comment:
            lost.append("the archive's comment")
        return lost


class Inventory(NamedTuple):
    members: list[str]
    surplus: Surplus
