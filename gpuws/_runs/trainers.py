"""Hugging Face's Trainer and Lightning's, which have loops of their own and resume them from checkpoints of their own.

A callback saves what such a checkpoint consists of. It is written out only when it is needed, after a crash.
"""

import copy
import os
import random
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .. import _origins as origins

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")

State = dict[str, Any]


class Offer(Protocol):
    def __call__(self, step: int, state: Callable[[], State]) -> None:
        """The state could be saved now. It is asked for only if a save is due."""


def _is_hugging_faces(value: object) -> bool:
    return issubclass(type(value), origins.library_class("transformers.trainer", "Trainer"))


def _lightning_of(value: object) -> Any:
    names = (name for name in _LIGHTNINGS if issubclass(type(value), origins.library_class(name, "Trainer")))
    return sys.modules.get(next(names, ""))


def parts_of(value: Any) -> dict[str, Any]:
    """What later cells need of a trainer. Lightning's is given its model only by `fit`."""
    return {"model": value.model, "state": value.state} if _is_hugging_faces(value) else {}


def is_replaced(part: str) -> bool:
    """Training begins by making the state anew, so the timings that an evaluation has logged there are no input."""
    return part.endswith(".state")


def follow(trainer: Any, offer: Offer) -> Callable[[], None]:
    """Add the callback, and return the function that removes it."""
    if _is_hugging_faces(trainer):
        trainer.add_callback(callback := _hugging_face_callback(trainer, offer))
        return lambda: trainer.remove_callback(callback)
    trainer.callbacks.append(callback := _lightning_callback(_lightning_of(trainer), offer))
    return lambda: setattr(trainer, "callbacks", [each for each in trainer.callbacks if each is not callback])


def write_checkpoint(trainer: Any, state: State, directory: str) -> str:
    """Returns what the framework is to resume from."""
    torch = sys.modules["torch"]
    if not _is_hugging_faces(trainer):
        torch.save(state, path := os.path.join(directory, "last.ckpt"))
        return path
    trainer.model.load_state_dict(state["weights"], strict=False)
    # The caller cannot tell save_model that this is no occasion to publish the model.
    pushes, trainer.args.push_to_hub = trainer.args.push_to_hub, False
    try:
        trainer.save_model(directory)
    finally:
        trainer.args.push_to_hub = pushes
    state["progress"].save_to_json(os.path.join(directory, "trainer_state.json"))
    for name, contents in state["files"].items():
        torch.save(contents, os.path.join(directory, name))
    return directory


def _hugging_face_callback(trainer: Any, offer: Offer) -> Any:
    callbacks = sys.modules["transformers.trainer_callback"]

    class SaveToMemory(callbacks.TrainerCallback):  # type: ignore[misc,name-defined]
        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            # The Trainer's own checkpoint of a step comes after its logging and its evaluation.
            if trainer.is_in_train and not (control.should_log or control.should_evaluate) and self.is_between_steps:
                offer(state.global_step, lambda: _hugging_face_state(trainer, callbacks.ExportableState))

        on_log = on_evaluate = on_step_end

        @property
        def is_between_steps(self) -> bool:
            return bool(0 < trainer.state.global_step < trainer.state.max_steps) and not (
                trainer.control.should_training_stop
            )

    return SaveToMemory()


def _hugging_face_state(trainer: Any, exportable: type) -> State:
    torch, progress = sys.modules["torch"], copy.copy(trainer.state)
    stateful = [each for each in [*trainer.callback_handler.callbacks, trainer.control] if isinstance(each, exportable)]
    progress.stateful_callbacks = type(progress)(stateful_callbacks=stateful).stateful_callbacks
    progress.total_flos += trainer.current_flos
    generators = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        generators["cuda"] = torch.cuda.get_rng_state()
    files = {
        "optimizer.pt": trainer.optimizer.state_dict(),
        "scheduler.pt": trainer.lr_scheduler.state_dict(),
        "rng_state.pth": generators,
    }
    if trainer.accelerator.scaler is not None:
        files["scaler.pt"] = trainer.accelerator.scaler.state_dict()
    frozen = {
        name for name, weight in trainer.model.named_parameters(remove_duplicate=False) if not weight.requires_grad
    }
    weights = {name: tensor for name, tensor in trainer.model.state_dict().items() if name not in frozen}
    return {"weights": weights, "progress": progress, "files": files}


def _lightning_callback(lightning: Any, offer: Offer) -> Any:
    class Collector(lightning.plugins.CheckpointIO):  # type: ignore[misc]
        def save_checkpoint(self, checkpoint: State, path: str, storage_options: object = None) -> None:
            self.checkpoint = checkpoint

        load_checkpoint = remove_checkpoint = None  # It is in place only for the length of one save.

    def state_of(trainer: Any) -> State:
        own, collector = trainer.strategy.checkpoint_io, Collector()
        trainer.strategy.checkpoint_io = collector
        try:
            trainer.save_checkpoint("memory", weights_only=False)
        finally:
            trainer.strategy.checkpoint_io = own
        return collector.checkpoint

    class SaveToMemory(lightning.Callback):  # type: ignore[misc]
        def on_train_batch_start(self, trainer: Any, *others: Any) -> None:
            self.step = trainer.global_step

        def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
            if trainer.global_step != self.step:  # Gradients that are being accumulated are in no checkpoint.
                offer(trainer.global_step, lambda: state_of(trainer))

    return SaveToMemory()
