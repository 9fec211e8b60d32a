"""What the keeper holds for each workspace, and the rules by which it lets go."""

import itertools
import os
from collections.abc import Callable, Iterator

from .overnight import NightDump
from .protocol import NAME_LIMIT, Message, title_of

Tell = Callable[[Message], None]  # Sends an event to one client.

_DUMP_POLL_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 600.0
_MOST_DOUBLINGS = 10


class HeldLoan:
    """Another process has mapped some blocks. It lasts for as long as that reader's connection."""

    def __init__(self, key: str, facts: Message, pid: int, tell_reader: Tell) -> None:
        self.key = key
        self.facts = {**facts, "id": os.urandom(8).hex(), "pid": pid}
        self.block_ids = {block["id"] for block in facts["blocks"]}
        self.has_moved = False  # The owner now has other pages behind one of the blocks.
        self.owner_has_left = False
        self.is_told = False  # One event is enough until the reader has looked, so a stopped reader costs nothing.
        self._tell_reader = tell_reader

    def note_change(self) -> None:
        if not self.is_told:
            self.is_told = True
            self._tell_reader({"loan_changed": True})


class Loans:
    """Those of one workspace. Its client hears of each before the answer to any later commit."""

    def __init__(self) -> None:
        self._loans: list[HeldLoan] = []
        self._tell_owner: Tell | None = None

    def __bool__(self) -> bool:
        return bool(self._loans)

    def facts(self) -> list[Message]:
        return [loan.facts for loan in self._loans]

    def readers_beside(self, loan: HeldLoan) -> list[Message]:
        others = (other.facts for other in self._loans if other.key == loan.key and other is not loan)
        return [{"reader": facts.get("reader"), "pid": facts["pid"], "name": facts.get("name")} for facts in others]

    def begin(self, loan: HeldLoan) -> None:
        self._announce({"lent": loan.facts}, loan)
        self._loans.append(loan)

    def end(self, loan: HeldLoan) -> None:
        self._loans.remove(loan)
        self._announce({"returned": loan.facts["id"]}, loan)

    def _announce(self, event: Message, loan: HeldLoan) -> None:
        if self._tell_owner is not None:
            self._tell_owner(event)
        self.note_commit({loan.key}, set())

    def note_commit(self, keys: set[str], replaced_blocks: set[str]) -> None:
        for loan in self._loans:
            has_moved = not loan.block_ids.isdisjoint(replaced_blocks)
            loan.has_moved |= has_moved
            if has_moved or loan.key in keys:
                loan.note_change()

    def note_arrival(self, tell_owner: Tell) -> None:
        self._tell_owner = tell_owner
        for loan in self._loans:
            tell_owner({"lent": loan.facts})
            loan.note_change()

    def note_departure(self) -> None:
        self._tell_owner = None
        for loan in self._loans:
            loan.owner_has_left = True
            loan.note_change()


class HeldBlock:
    def __init__(self, facts: Message, descriptor: int) -> None:
        self.facts = facts
        self.descriptor = descriptor


class Holding:
    """One workspace. `client` is whoever has it open."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.owner: str | None = None
        self.label: Message | None = None  # Which notebook it belongs to. Only clients read it.
        self.client: object = None
        self.linger = 0.0
        self.dump_plan: Message | None = None
        self.night_dump: NightDump | None = None
        self.unwritten: str | None = None  # Why the last dump left some work in memory.
        self._failed_dumps = 0
        self.arrays: dict[str, Message] = {}
        self.blocks: dict[str, HeldBlock] = {}
        self.loans = Loans()
        self._uses: dict[str, int] = {}

    def commit(self, blocks: list[HeldBlock], put: list[Message], drop: list[str]) -> Message:
        """Apply one whole change. A block with a known id replaces the one held."""
        touched, moved = set(), {block.facts["id"] for block in blocks} & self.blocks.keys()
        for block in blocks:
            replaced = self.blocks.get(block.facts["id"])
            self.blocks[block.facts["id"]] = block
            touched.add(block.facts["id"])
            if replaced is not None:
                os.close(replaced.descriptor)
        for name in drop:
            touched.update(self._remove(name))
        refused = []
        for array in put:
            if all(block_id in self.blocks for block_id in array["blocks"]):
                if (earlier := self.arrays.get(array["name"])) is not None:
                    self._use(earlier, -1)
                    touched.update(earlier["blocks"])
                self.arrays[array["name"]] = array  # It keeps its place, so lists stay in the order of declaration.
                self._use(array, 1)
            else:
                touched.update(self._remove(array["name"]))
                refused.append(array["name"])
        released = sorted(block_id for block_id in touched if not self._uses.get(block_id))
        for block_id in released:
            self._uses.pop(block_id, None)
            os.close(self.blocks.pop(block_id).descriptor)
        self.loans.note_commit({*drop, *(array["name"] for array in put)}, moved)
        return {"released": released, "refused": refused}

    def _use(self, array: Message, change: int) -> None:
        for block_id in array["blocks"]:
            self._uses[block_id] = self._uses.get(block_id, 0) + change

    def _remove(self, name: str) -> list[str]:
        array = self.arrays.pop(name, None)
        if array is None:
            return []
        self._use(array, -1)
        return list(array["blocks"])

    def drop(self, names: list[str]) -> None:
        self.commit([], [], names)

    def enter(self, client: object, owner: str | None, linger: float) -> None:
        self.client, self.owner, self.linger = client, owner, linger
        self.unwritten, self._failed_dumps = None, 0
        if self.night_dump is not None:
            self.night_dump.abandon()
            self.night_dump = None
        for array in self.arrays.values():
            if array["kept"]:
                array["expires"] = None

    def leave(self, deliberate: bool, now: float) -> None:
        """Start the clocks. A rescued array that was never claimed stays on the clock it has."""
        self.client = None
        self.loans.note_departure()
        if deliberate:
            self.drop([n for n, a in self.arrays.items() if not (a["kept"] or (a["waiting"] and a["rescued"]))])
        for array in self.arrays.values():
            array["waiting"] = True
            array.setdefault("left", now)
            array["rescued"] |= not array["kept"]
            if array["expires"] is None:
                array["expires"] = now + self.linger

    def is_being_dumped(self, now: float) -> bool:
        """Starts the dump when the kept entries' time is up. Until it has ended, nothing expires."""
        # Each failure doubles both the pause and the time allowed, in case the disk is only slow.
        patience = 2 ** min(self._failed_dumps, _MOST_DOUBLINGS)
        if self.night_dump is None:
            if self.dump_plan is None or not any(a["kept"] and a["expires"] <= now for a in self.arrays.values()):
                return False
            self.night_dump = NightDump(self.name, self.label, self.dump_plan, self.dump_plan["seconds"] * patience)
        if (outcome := self.night_dump.outcome(self.arrays)) is None:
            return True
        self.night_dump = None
        self.drop(outcome.done)
        if any(array["kept"] for array in self.arrays.values()):
            self.unwritten, self._failed_dumps = outcome.reason[:NAME_LIMIT], self._failed_dumps + 1
            for array in self.arrays.values():
                array["expires"] = now + min(max(self.linger, 1.0) * patience, _LONGEST_RETRY_SECONDS)
        return False

    def items(self) -> Iterator[Message]:
        for block in self.blocks.values():
            yield {"block": block.facts}
        for array in self.arrays.values():
            yield {"array": array}

    def items_of(self, name: str) -> Iterator[Message]:
        if (array := self.arrays.get(name)) is not None:
            yield from ({"block": self.blocks[block_id].facts} for block_id in array["blocks"])
            yield {"array": array}

    def outline(self) -> Iterator[Message]:
        for array in self.arrays.values():
            yield {"array": {"name": title_of(array), "nbytes": array["nbytes"]}}

    def label_field(self) -> Message:
        return {} if self.label is None else {"label": self.label}


class Holdings:
    def __init__(self) -> None:
        self.by_name: dict[str, Holding] = {}

    def is_empty(self) -> bool:
        return not any(holding.arrays or holding.night_dump or holding.loans for holding in self.by_name.values())

    def find(self, name: str, owner: str | None) -> Holding:
        """The workspace that `owner` left, else the one called `name`, else the first free `name#N`."""
        for holding in self.by_name.values():
            if owner is not None and holding.owner == owner and holding.client is None:
                if holding.name.rpartition("#")[0] != name:  # Its notebook may have been renamed.
                    self.rename(holding, name)
                return holding
        numbered = (f"{name[: NAME_LIMIT - 16]}#{number}" for number in itertools.count(2))
        free = next(n for n in itertools.chain([name], numbered) if not self._is_open(n))
        return self.by_name.setdefault(free, Holding(free))

    def rename(self, holding: Holding, name: str) -> None:
        """Nothing happens if the name is taken."""
        if name not in self.by_name:
            self.by_name[name] = self.by_name.pop(holding.name)
            holding.name = name

    def rivals_of(self, holding: Holding, name: str, owner: str | None) -> list[str]:
        """Other workspaces granted for `name`, if nothing shows that `holding` and not one of those is `owner`'s."""
        family = [h for h in self.by_name.values() if h is not holding and name in (h.name, h.name.rpartition("#")[0])]
        if owner is not None and holding.owner == owner:
            family = [other for other in family if other.owner == owner]
        return [other.name for other in family if other.arrays] if holding.arrays else []

    def _is_open(self, name: str) -> bool:
        return name in self.by_name and self.by_name[name].client is not None

    def expire(self, now: float) -> float | None:
        """Drop what has waited too long, and return the next deadline. An open workspace's client does its own."""
        deadlines: list[float] = []
        for holding in [h for h in self.by_name.values() if h.client is None]:
            if holding.is_being_dumped(now):
                deadlines.append(now + _DUMP_POLL_SECONDS)
                continue
            holding.drop([name for name, array in holding.arrays.items() if array["expires"] <= now])
            deadlines += (array["expires"] for array in holding.arrays.values())
            if not holding.arrays and not holding.loans:
                del self.by_name[holding.name]
        return min(deadlines, default=None)
