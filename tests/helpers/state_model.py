"""What the manual says should happen to entries, as plain data. The state machine holds a real kernel to it."""

from dataclasses import dataclass, field, replace


@dataclass(eq=False)
class Memory:
    is_large: bool
    declared: int
    value: int
    in_object: bool = False
    array: object = field(default_factory=object)  # Which array it is to a checkpoint, also after a restart.

    @property
    def declaration(self):
        return self.is_large, self.declared, self.in_object

    @property
    def is_modified(self):
        return self.value != self.declared


@dataclass
class Entry:
    memory: Memory
    kept: bool
    waiting: bool = False
    rescued: bool = False


class Model:
    def __init__(self):
        self.entries = {}
        self.variables = {}  # Declared names and views alike.
        self.dropped = {}  # Entries whose names are gone. A view may still hold their memory.
        self.checkpoints = []  # Each is a name and a copy of its entry.

    def large_arrays(self):
        reachable = {*self.variables.values(), *(entry.memory for entry in self.entries.values())}
        copied = {copy.memory.value for _, copy in self.checkpoints if copy.memory.is_large}  # Equal copies share.
        return sum(memory.is_large for memory in reachable) + len(copied)

    def declare(self, name, is_large, value, keep, fresh, in_object):
        """Return a word of the status line or of the refusal."""
        old = self.entries.get(name)
        is_same = old and old.memory.declaration == (is_large, value, in_object)
        if old and not fresh and old.memory.is_modified:
            if old.waiting and old.rescued and not old.kept and not old.memory.in_object:
                return "half-written"
            if old.kept and not is_same:
                return "not rebuilt"
        if is_same and not fresh:
            status, old.kept = "reattached" if old.waiting else "reused", old.kept or keep
        else:
            status = "rebuilt" if old and not (old.waiting and fresh) else "created"
            self.dropped.pop(name, None)
            self.entries[name] = Entry(Memory(is_large, value, value, in_object), keep or bool(old and old.kept))
        self.restore(name)
        return status

    def restore(self, name):
        self.entries[name].waiting = False
        self.variables[name] = self.entries[name].memory

    def objects(self):
        return [name for name, entry in self.entries.items() if entry.memory.in_object and name in self.variables]

    def replace_buffer(self, name, value):
        self.variables[name] = self.entries[name].memory = replace(
            self.entries[name].memory, value=value, array=object()
        )

    def checkpoint(self, name):
        entry = self.entries[name]
        self.checkpoints = [*self.checkpoints[-1:], (name, Entry(replace(entry.memory), entry.kept))]

    def roll_back(self):
        name, saved = self.checkpoints[-1]
        old, copy = self.entries.get(name), saved.memory
        if (dropped := self.dropped.pop(name, None)) and not old and not dropped.memory.in_object:
            old = dropped if dropped.memory in self.variables.values() else None
        is_alike = old and (old.memory.is_large, old.memory.in_object) == (copy.is_large, copy.in_object)
        memory = old.memory if is_alike and (not copy.in_object or old.memory.array is copy.array) else replace(copy)
        memory.value, memory.declared = copy.value, copy.declared
        is_same_entry = old and old.memory.in_object == copy.in_object and (is_alike or copy.in_object)
        self.entries[name] = Entry(memory, saved.kept or bool(old and old.kept), rescued=is_same_entry and old.rescued)
        self.restore(name)

    def delete(self, name):
        del self.variables[name]
        if name in self.entries and not self.entries[name].kept:
            self.dropped[name] = self.entries.pop(name)

    def unkeep(self, name):
        self.entries[name].kept = False
        if name not in self.variables and not self.entries[name].waiting:
            self.dropped[name] = self.entries.pop(name)

    def free(self, name):
        del self.entries[name]
        self.variables.pop(name, None)

    def restart(self, crash):
        viewed = {memory for memory in self.variables.values() if not memory.in_object}  # A view is no object.
        self.entries |= {name: entry for name, entry in self.dropped.items() if entry.memory in viewed}
        self.variables.clear()
        self.dropped.clear()
        self.entries = {name: e for name, e in self.entries.items() if crash or e.kept or (e.waiting and e.rescued)}
        for entry in self.entries.values():
            entry.waiting, entry.rescued = True, entry.rescued or not entry.kept
