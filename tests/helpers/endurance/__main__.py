"""Kills an owner, or its reader, at random moments. Run as: python -m endurance OWNER alone|read SEED KILLS.

The other one lives on, and a new process takes the victim's place. It prints its counts as JSON.
"""

import collections
import functools
import json
import os
import random
import sys
import time

from gpuws._keeper import client

from . import checkpoints, entries, reader
from .workers import Gate, Worker

_OWNERS = {"entries": entries, "checkpoints": checkpoints}
_SET_UP_REPORTS = 3  # The first owner makes what all the others expect to find.


class History:
    """What the workers have reported. A change that was cut short may have happened or not, but none other may."""

    def __init__(self):
        self.counts = collections.Counter()
        self._allowed = collections.defaultdict(lambda: {None})
        self._ever_made = set()
        self._change = {}

    def hear_owner(self, reports):
        for report in reports:
            for name, number in report.get("found", {}).items():
                assert number in self._allowed[name], (self.counts, name, number, self._allowed[name])
                self._allowed[name] = {number}
            if "begin" in report:
                self._change = report["begin"]
                self._ever_made.update(self._change.items())
                for name, number in self._change.items():
                    self._allowed[name].add(number)
            elif "done" in report:
                self._allowed.update((name, {number}) for name, number in self._change.items())
                self.counts["steps by owners"] += 1

    def hear_reader(self, reports):
        for report in reports:
            if "attached" in report:
                assert tuple(report["attached"]) in self._ever_made, (self.counts, report)
                self.counts["attachments"] += 1


class Lane:
    def __init__(self, owner, has_reader, seed):
        self.history = History()
        self._chance = random.Random(seed)
        self._gate = Gate()
        self._workspace = os.environ["GPUWS_WORKSPACE"]
        self._works = {"owner": owner.work}
        if has_reader:
            self._works["reader"] = functools.partial(reader.work, self._workspace, owner.TO_ATTACH)
        self._workers = {}

    def run(self, kills):
        try:
            for number in range(kills):
                self._round(fewest_reports=0 if number else _SET_UP_REPORTS)
            with self._all_at_work():  # The last victim's successor checks what it left.
                for worker in self._workers.values():
                    worker.await_reports(_SET_UP_REPORTS)
            self._hear()
        finally:
            for worker in self._workers.values():
                worker.kill()

    def _all_at_work(self):
        absent = [role for role in self._works if role not in self._workers]
        for role in absent:
            work = functools.partial(self._works[role], random.Random(self._chance.random()))
            self._workers[role] = Worker(work, self._workspace if role == "owner" else "", self._gate)
        for role in absent:
            self._workers[role].await_reports(1)
            self._workers[role].take_reports()
        return self._gate.opened()

    def _round(self, fewest_reports):
        chance = self._chance
        role = chance.choice(list(self._works))
        # Only an owner that lives for a while comes to use again the memory that it has freed.
        most_reports = 60 if "reader" in self._works and chance.random() < 0.2 else 12
        with self._all_at_work():
            for worker in self._workers.values():  # After no report, it may still be reattaching.
                worker.await_reports(chance.randrange(fewest_reports, most_reports))
            time.sleep(chance.uniform(0, 0.02) * chance.random())
            victim = self._workers.pop(role)
            victim.kill()
        last_reports = self._hear(**{role: victim})[role]
        self.history.counts[f"{role}s killed"] += 1
        self.history.counts["in mid-step"] += not last_reports or "done" not in last_reports[-1]

    def _hear(self, **killed):
        # The reader's are taken first, so that the owner's include the making of all that it attached.
        workers = self._workers | killed
        reports = {role: workers[role].take_reports() if role in workers else [] for role in ("reader", "owner")}
        self.history.hear_owner(reports["owner"])
        self.history.hear_reader(reports["reader"])
        return reports


def assert_no_stray_blocks():
    for workspace in client.survey(os.environ["GPUWS_RUNTIME_DIR"])[1]:
        assert set(workspace.blocks) == {block for array in workspace.arrays for block in array["blocks"]}


def main(owner, company, seed, kills):
    if os.environ["GPUWS_BACKEND"] == "cuda":
        import gpuws._memory.cuda  # noqa: F401 (Workers are forked with it imported, which makes a round quick.)
    lane = Lane(_OWNERS[owner], company == "read", int(seed))
    lane.run(int(kills))
    assert_no_stray_blocks()
    print(json.dumps(lane.history.counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
