"""What gpuws needs of PyTorch's optimizers: hearing of their steps, and what they train."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias

Optimizer: TypeAlias = Any


class StepHooks:
    """PyTorch's global hooks, which see every optimizer's step, also within Trainer and Lightning.

    A compiled step is compiled again whenever the hooks change, so they are not added and removed for each cell.
    """

    def __init__(self, before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> None:
        self._before, self._after = _hook(before), _hook(after)
        self._handles: list[Any] = []

    def set_enabled(self, is_wanted: bool) -> None:
        if is_wanted and not self._handles and "torch" in sys.modules:
            module = importlib.import_module("torch.optim.optimizer")
            self._handles = [
                module.register_optimizer_step_pre_hook(self._before),
                module.register_optimizer_step_post_hook(self._after),
            ]
        while self._handles and not is_wanted:
            self._handles.pop().remove()


def _hook(function: Callable[[Optimizer], None]) -> Callable[[Optimizer, object, object], None]:
    """torch.compile must call it and not trace it. A step breaks the graph there in any case."""
    untraced: list[Callable[[Optimizer], None]] = []

    def hook(optimizer: Optimizer, arguments: object, options: object) -> None:
        if not untraced:  # This imports the compiler, which takes seconds unless a step is about to do so anyway.
            untraced.append(sys.modules["torch"].compiler.disable(function))
        untraced[0](optimizer)

    return hook


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.requires_grad]


def state_bytes(optimizer: Optimizer) -> int:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return sum(_size(value) for state in states for value in state.values())


def parameter_bytes(optimizer: Optimizer) -> int:
    return sum(map(_size, parameters_of(optimizer)))


def _size(value: Any) -> int:
    return int(value.numel() * value.element_size()) if sys.modules["torch"].is_tensor(value) else 0


def abandon_step(optimizer: Optimizer) -> None:
    """Called from the hook before a step that will not be taken. What was prepared for it would spoil the next one."""
    optimizer.zero_grad()
    for name in ("grad_scale", "found_inf"):  # A GradScaler sets these on a fused optimizer for one step.
        optimizer.__dict__.pop(name, None)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (
            isinstance(scaler := frame.f_locals.get("self"), sys.modules["torch"].amp.GradScaler)
            and scaler.is_enabled()
        ):
            scaler.update(scaler.get_scale())  # Otherwise it would take the next gradients for unscaled already.
