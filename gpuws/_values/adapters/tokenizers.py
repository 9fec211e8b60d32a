"""Hugging Face's fast tokenizers, which take tenths of a second to write out their vocabulary and merges."""

import contextlib
import importlib
import marshal
from typing import Any

import xxhash

from ..._process import identity, once
from ..pickling import PROTOCOL, Reduction, Traversal, own_attributes, rebuilder, set_attributes

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MODEL_OPTIONS = (
    "byte_fallback",
    "continuing_subword_prefix",
    "dropout",
    "end_of_word_suffix",
    "fuse_unk",
    "ignore_merges",
    "max_input_chars_per_word",
    "unk_token",
)
_TABLES = ("_vocab", "_merges")  # Transformers keeps its own copies of these, as Python objects.
_MOST_REMEMBERED = 8


def _summary(tokenizer: Any) -> bytes:
    """A digest of every token and setting. Merges and scores are not in it, but change only with the tokens."""
    model = tokenizer.model
    stages = [getattr(tokenizer, name) for name in _STAGES]
    parts = (
        type(model).__name__,
        [getattr(model, option, None) for option in _MODEL_OPTIONS],
        list(map(model.id_to_token, range(tokenizer.get_vocab_size(False)))),
        tokenizer.get_vocab_size(False),
        repr(sorted(tokenizer.get_added_tokens_decoder().items())),
        [None if stage is None else stage.__getstate__() for stage in stages],
    )
    return xxhash.xxh3_128_digest(marshal.dumps(parts, 2))


def definition_of(tokenizer: Any) -> str:
    """The tokenizer as JSON, without its truncation and padding, which a call may change."""
    remembered: dict[tuple[int, bytes], str] = once("tokenizer definitions", dict)
    key = (identity(tokenizer), _summary(tokenizer))
    text = remembered.pop(key, None)
    if text is None:
        text = tokenizer.to_str()
        start, end = text.find('"truncation":'), text.find('"added_tokens":')
        if 0 <= start < end:
            text = text[:start] + '"truncation":null,"padding":null,' + text[end:]
    remembered[key] = text
    for oldest in list(remembered)[:-_MOST_REMEMBERED]:
        remembered.pop(oldest, None)
    return text


def reduce_tokenizer(tokenizer: Any, traversal: Traversal) -> Reduction:
    settings = (tokenizer.truncation, tokenizer.padding, tokenizer.encode_special_tokens)
    attributes = own_attributes(tokenizer) or None
    return _tokenizer, (definition_of(tokenizer), *settings), attributes, None, None, set_attributes


@rebuilder("tokenizer")
def _tokenizer(definition: str, truncation: Any, padding: Any, encode_special_tokens: bool) -> Any:
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_str(definition)
    if truncation:
        tokenizer.enable_truncation(**truncation)
    if padding:
        tokenizer.enable_padding(**padding)
    tokenizer.encode_special_tokens = encode_special_tokens
    return tokenizer


class _Packed:
    """A table of text and numbers in one piece, so that a traversal need not visit each entry."""

    __slots__ = ("marshalled",)

    def __init__(self, table: Any) -> None:
        self.marshalled = marshal.dumps(table, 2)

    def __reduce__(self) -> Reduction:
        return _unpack, (self.marshalled,)


@rebuilder("packed table")
def _unpack(marshalled: bytes) -> Any:
    return marshal.loads(marshalled)


def packed(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of one of Transformers' tokenizers, with its large tables packed."""
    result = dict(attributes)
    for name in _TABLES:
        if type(result.get(name)) in (dict, list):
            with contextlib.suppress(ValueError):  # It holds other objects.
                result[name] = _Packed(result[name])
    return result


def reduce_wrapper(tokenizer: Any, traversal: Traversal) -> Reduction:
    reduction = tokenizer.__reduce_ex__(PROTOCOL)
    has_attributes = len(reduction) > 2 and type(reduction[2]) is dict
    return (*reduction[:2], packed(reduction[2]), *reduction[3:]) if has_attributes else tuple(reduction)
