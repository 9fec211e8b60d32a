"""Putting together another process's object, on memory that this one may only read."""

from collections.abc import Callable, Sequence

from .._memory.backend import Array
from . import collector
from .adapters import modules, write_guards
from .header import Header, split
from .loading import Builder, load
from .members import Role


class _GuestBuilder(Builder):
    def __init__(
        self, header: Header, memories: Sequence[Array], roles: Sequence[Role], copy: Callable[[Array], Array]
    ) -> None:
        # Without its lasting ids it neither uses live objects nor displaces them, should the owner be this process.
        nameless = header._replace(nodes=[None] * len(header.nodes), storages=()).with_containers([], [])
        super().__init__(nameless, memories, [None] * len(header.nodes))
        self._root = header.nodes.index(header.root_node) if header.root_node else -1
        self._roles = roles
        self._copy = copy
        self.copied: set[int] = set()

    def _region(self, position: int) -> Array:
        number = self.header.regions[position][0]
        if number < len(self._roles) and number not in self.copied and self._is_private(self._roles[number]):
            self._memories[number] = self._copy(self._memories[number])
            self.copied.add(number)
        return super()._region(position)

    def _is_private(self, role: Role) -> bool:
        """A forward pass may write to these. Pickle makes the root before it asks for any of its memory."""
        return role == "buffer" or (role != "parameter" and modules.is_module(self.built.get(self._root)))


@collector.paused()
def put_together_as_guest(
    skeleton: bytes,
    memories: Sequence[Array],
    roles: Sequence[Role],
    copy: Callable[[Array], Array],
    is_read_only: Callable[[int], bool],
) -> tuple[object, set[int]]:
    """Return the object, and the positions of the `memories` of which it has a copy instead."""
    header, stream = split(skeleton)
    builder = _GuestBuilder(header, memories, roles, copy)
    value = load(stream, builder).value
    modules.set_eval_mode([item for item in builder.built.values() if modules.is_module(item)])
    if "parameter" in roles:
        write_guards.install(is_read_only)
    return value, builder.copied
