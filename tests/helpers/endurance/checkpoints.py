"""An owner that takes checkpoints, rolls back and dumps. Each copy must be whole, and from one step."""

import os
import random

import internals
import numpy as np

import gpuws

from .workers import number_in

TO_ATTACH = [("trainer", "latest"), ("array", "latest")]


class Trainer:
    def __init__(self):
        self.step, self.weights, self.on_host = 0, gpuws.xp.zeros(300_000, "f4"), np.zeros(1000)


def move_to(values, step):
    values["trainer"].step = step
    values["trainer"].weights[...] = values["trainer"].on_host[...] = values["array"][...] = step
    random.seed(step)


def roll_back(ws):
    step = number_in(values := ws.rollback())
    assert random.getstate() == random.Random(step).getstate()
    return values, step


def work(chance, report):
    ws, folder = gpuws.workspace(), f"dump of {os.environ['GPUWS_WORKSPACE']}"
    if not os.path.exists(folder):
        report({"begin": {"latest": 0, "dump": 0}})
        values = {"trainer": ws.declare("trainer", Trainer, keep=True)}
        values["array"] = ws.declare("array", lambda: gpuws.xp.zeros(700_000, "i4"), keep=True)
        move_to(values, 0)
        ws.checkpoint()
        ws.dump(folder)
        report({"done": True})
    dumped = number_in(ws.restore("trainer", "array", source=folder))
    values, step = roll_back(ws)
    internals.settle()
    state = ws.snapshot()
    assert [each.label for each in state.checkpoints] in (["latest"], ["latest~1", "latest"])
    assert state.device_bytes + state.parked_bytes < 32 << 20
    report({"found": {"latest": step, "dump": dumped}})
    while True:
        move_to(values, step := chance.randrange(1 << 20))
        if (action := chance.random()) < 0.5:
            report({"begin": {"latest": step}})
            ws.checkpoint()
        elif action < 0.75:
            report({"begin": {"dump": step}})
            ws.dump(folder)
            assert len(os.listdir(folder)) == 4, os.listdir(folder)  # The files of killed dumps have gone.
        else:
            report({"begin": {}})
            values, step = roll_back(ws)
            report({"found": {"latest": step}})
        report({"done": True})
