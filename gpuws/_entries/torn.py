"""What is said of an entry whose kernel died in a cell that used it."""

import time

from .._units import as_word, format_age
from .entry import Entry
from .store import Store

TORN = "possibly torn: the kernel died in a cell that used it, and what that cell added is lost"


def notice(store: Store, entry: Entry) -> str:
    copies = (each.checkpoint for each in reversed(store.users_checkpoints()) if each.checkpoint)
    newest = next((copy for copy in copies if any(saved.name == entry.name for saved in copy.entries)), None)
    if newest is None:
        return f"{TORN}; it has no checkpoint, and %gpu restore {as_word(entry.name)} accepts it as it is"
    age = format_age(time.time() - newest.moment)
    return f"{TORN}; %gpu rollback goes back to checkpoint {newest.label}, taken {age} ago"
