"""Putting together another process's object, on memory that this one may only read."""

import functools
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._errors import Error
from .._memory import foreign
from .._memory.backend import Array
from .._memory.ranges import Ranges
from .._process import gc_disabled, once
from .adapters import modules
from .header import Header, split
from .loading import Builder, load
from .members import Role
from .regions import place_of

_NOT_WRITES = ("requires_grad_", "detach_")  # Other functions whose names end so write to their first argument.


class _AttachingBuilder(Builder):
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


@gc_disabled()
def put_together_attached(
    skeleton: bytes,
    memories: Sequence[Array],
    roles: Sequence[Role],
    copy: Callable[[Array], Array],
    is_read_only: Callable[[int], bool],
) -> tuple[object, set[int]]:
    """Return the object, and the positions of the `memories` of which it has a copy instead."""
    header, stream = split(skeleton)
    builder = _AttachingBuilder(header, memories, roles, copy)
    value = load(stream, builder).value
    found = [item for item in builder.built.values() if modules.is_module(item)]
    numbers = Ranges((place_of(memory)[0], memory.nbytes, number) for number, memory in enumerate(memories))
    if found and (written := _held_back_writes(lambda: modules.set_eval_mode(found), numbers)):
        # Its `eval()` writes to parameters, as when it merges an adapter. So it is built again, with copies of those.
        roles = ["buffer" if number in written else role for number, role in enumerate(roles)]
        return put_together_attached(skeleton, memories, roles, copy, is_read_only)
    if "parameter" in roles:
        _guard_writes(is_read_only)
    return value, builder.copied


def _held_back_writes(run: Callable[[], None], numbers: Ranges[int]) -> set[int]:
    """Run some PyTorch code without its writes to these buffers, and return the numbers of those that it tried."""
    written = set()

    class HoldingBack(importlib.import_module("torch.overrides").TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            is_in_place = name == "__setitem__" or (name.endswith("_") and name not in _NOT_WRITES and name[:2] != "__")
            target = next(iter((*args, *kwargs.values())), None) if is_in_place else kwargs.get("out")
            if (number := numbers.match(target)) is not None:
                written.add(number)
                return target
            return function(*args, **kwargs)

    with HoldingBack():
        run()
    return written


_REMEDY = "Work on a copy of your own, such as copy.deepcopy(model), or make the change in the workspace that owns it."


def _guard_writes(is_read_only: Callable[[int], bool]) -> None:
    """`is_read_only` takes an address. The guards stay for the life of the process."""
    # Every module's class now leads to the workspace through this function. In the lasting state, a search for
    # holders stops at it.
    once("write guards", lambda: _install(is_read_only))


def _install(is_read_only: Callable[[int], bool]) -> Callable[[int], bool]:
    def refuse(tensors: Iterable[Any], action: str) -> None:
        if any(is_read_only(found.address) for found in filter(None, map(foreign.allocation_of, tensors))):
            raise Error(f"{action} would write to parameters that are attached, and so read-only. {_REMEDY}")

    def before_step(optimizer: Any, arguments: object, options: object) -> None:
        # A closure may yet give a gradient to a parameter that has none now.
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        refuse((p for p in parameters if p.requires_grad or p.grad is not None), "This optimizer's step")

    module = importlib.import_module("torch.nn").Module
    load = module._load_from_state_dict

    @functools.wraps(load)
    def guarded_load(self: Any, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any, **options: Any) -> Any:
        if not local_metadata.get("assign_to_params_buffers"):
            refuse((p for name, p in self._parameters.items() if prefix + name in state_dict), "load_state_dict")
        return load(self, state_dict, prefix, local_metadata, *rest, **options)

    module._load_from_state_dict = guarded_load
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(before_step)
    return is_read_only
