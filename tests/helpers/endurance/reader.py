"""A reader that attaches and drops entries. What it holds must never change, whatever becomes of the owner."""

import gpuws

from .workers import number_in

_MOST_HELD = 8


def work(workspace, wanted, chance, report):
    held = {}  # By number, so that attaching a value again does not push out those that the owner has dropped.
    while True:
        name, checkpoint = chance.choice(wanted)
        report({"begin": {}})
        try:
            value = gpuws.attach(name, workspace, checkpoint)
        except gpuws.Error as error:
            assert isinstance(error, KeyError) or "faster than" in str(error), error
        else:
            held.setdefault(number := number_in(value), value)
            report({"attached": [checkpoint or name, number]})
            del value
        assert list(map(number_in, held.values())) == list(held), "what the reader holds has changed"
        if len(held) > _MOST_HELD:
            del held[chance.choice(list(held))]
        report({"done": True})
