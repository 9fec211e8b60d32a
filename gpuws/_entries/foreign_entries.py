"""Reading and mapping the entries of a workspace that this process has not opened."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .._keeper.protocol import Message
from .._memory.backend import HOST_CARD, RAM_CARD, Backend, Block
from . import descriptions
from .entry import Entry


class Found(NamedTuple):
    entries: list[Entry]  # They are in no ledger, and their blocks are not mapped.
    unreadable: list[str]  # Entries of a later release.
    keys: dict[Entry, str]  # What the keeper calls each.


def attachment_ids(records: Iterable[Message], blocks: Mapping[str, Message]) -> set[str]:
    return {block_id for record in records for block_id in record["blocks"] if blocks[block_id].get("attachment")}


def read_entries(records: Iterable[Message], blocks: Mapping[str, Message], attachments: Mapping[str, bytes]) -> Found:
    found = Found([], [], {})
    spans = descriptions.SpanTable({block_id: descriptions.block_from(facts) for block_id, facts in blocks.items()})
    for record in records:
        try:
            found.entries.append(entry := descriptions.from_record(record, spans, attachments))
            found.keys[entry] = record["name"]
        except descriptions.Unreadable:
            found.unreadable.append(record["name"])
    return found


def card_here(backend: Backend, card: str) -> str | None:
    """What this process calls another's card. None if it cannot see that card."""
    if card in (HOST_CARD, RAM_CARD):
        return HOST_CARD if backend.name == "host" else RAM_CARD
    card = card if card in backend.cards else backend.earlier_cards.get(card, card)
    return card if card in backend.cards else None


def map_block(backend: Backend, block: Block, borrow: Callable[[], int]) -> None:
    """`borrow` gives its descriptor. The mapping holds the memory, so that is closed again at once."""
    card = card_here(backend, block.card) or block.card
    serving = backend.serving(card)
    block.device = serving.cards.index(card) if card in serving.cards else 0
    block.descriptor = borrow()
    try:
        serving.attach(block)
    finally:
        block.close_descriptor()
