"""Where a magic stands: in a function, or in a loop."""

import dis
import functools
import sys
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType

from .._entries.entry import Namespace

_ALWAYS_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_ENDS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_BACKWARD_JUMPS = {code for name, code in dis.opmap.items() if "JUMP_BACKWARD" in name}


def is_inside_function(namespace: Namespace) -> bool:
    """Whether the magic was written in a notebook function or class. A library may call it from anywhere."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in ("gpuws", "IPython"):
        frame = frame.f_back
    if frame is None or frame.f_globals is not namespace:
        return False
    return bool(frame.f_code.co_flags & CO_OPTIMIZED) or frame.f_locals is not namespace


def is_in_loop(frame: FrameType) -> bool:
    code = frame.f_code
    return not _BACKWARD_JUMPS.isdisjoint(code.co_code[::2]) and _can_recur(code, frame.f_lasti)


@functools.lru_cache(maxsize=64)
def _can_recur(code: CodeType, position: int) -> bool:
    """Whether control can return to an instruction. A backward jump alone may only end an `except` clause."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    successors: dict[int, list[int]] = {}
    for instruction, following in zip(instructions, [*instructions[1:], None], strict=True):
        targets = [h.target for h in handlers if h.start <= instruction.offset < h.end]
        targets += [instruction.argval] if instruction.opcode in dis.hasjrel else []
        if following is not None and instruction.opname not in _ALWAYS_JUMPS | _ENDS:
            targets.append(following.offset)
        successors[instruction.offset] = targets
    start = max(offset for offset in successors if offset <= position)
    reached: set[int] = set()
    frontier = list(successors[start])
    while frontier:
        if (offset := frontier.pop()) not in reached:
            reached.add(offset)
            frontier += successors[offset]
    return start in reached
