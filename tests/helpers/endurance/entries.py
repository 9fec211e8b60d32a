"""An owner that declares, records, frees and parks arrays, dicts and objects. It never writes in place."""

import functools

import numpy as np

import gpuws

from .workers import number_in

NAMES = [f"a{number}" for number in range(6)]
TO_ATTACH = [(name, None) for name in NAMES]


class Box:
    def __init__(self, number, arrays):
        self.number, self.arrays = number, arrays


def filled(chance, number, xp=np):
    lengths = [chance.choice([1, 700, 300_000]) for _ in range(chance.choice([1, 1, 3]))]
    return {length: xp.asarray(np.full(length, number, "i4")) for length in lengths}


def new_value(chance, number):
    if chance.random() < 0.4:
        return Box(number, filled(chance, number, chance.choice([np, gpuws.xp])))
    arrays = filled(chance, number)
    return arrays if len(arrays) > 1 else arrays.popitem()[1]


def work(chance, report):
    ws = gpuws.workspace()
    held = {name: ws[name] for name in ws}
    report({"found": dict.fromkeys(NAMES) | {name: number_in(value) for name, value in held.items()}})
    while True:
        name, number, action = chance.choice(NAMES), chance.randrange(1 << 30), chance.random()
        if isinstance(held.get(name), Box) and action < 0.35:
            report({"begin": {name: number}})
            vars(held[name]).update(number=number, arrays=filled(chance, number, gpuws.xp))
            ws.keep(name)  # In a script, this is what records an object.
        elif action < 0.55 or name not in held:
            report({"begin": {name: number}})
            make = functools.partial(new_value, chance, number)
            held[name] = ws.declare(name, make, fresh=True, keep=chance.random() < 0.5)
        elif action < 0.85:
            report({"begin": {name: None}})
            ws.free(name)
            del held[name]
        else:
            report({"begin": {name: number_in(held[name])}})
            (ws.park if action < 0.95 else ws.unpark)(name)
        report({"done": True})
