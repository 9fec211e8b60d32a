"""A reader that attaches and drops entries. What it holds must never change, whatever becomes of the owner."""

import gpuws

from .workers import number_in

_MOST_HELD = 5


def work(workspace, wanted, chance, report):
    held = []
    while True:
        name, checkpoint = chance.choice(wanted)
        report({"begin": {}})
        try:
            value = gpuws.attach(name, workspace, checkpoint)
        except gpuws.Error as error:
            assert isinstance(error, KeyError) or "faster than" in str(error), error
        else:
            held.append((value, number_in(value)))
            report({"attached": [checkpoint or name, held[-1][1]]})
            del value
        assert [number_in(value) for value, _ in held] == [number for _, number in held]
        if len(held) > _MOST_HELD:
            del held[chance.randrange(len(held))]
        report({"done": True})
