"""The bytes behind each token id.

With these, detokenizing is a table look-up and a UTF-8 decoder, and never looks back at earlier tokens.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from farspan.checkpoint.files import is_present, read_json
from farspan.checkpoint.tokenizer_config import TokenizerConfig
from farspan.common.errors import StartupError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, slots=True)
class Vocabulary:
    token_bytes: list[bytes]  # by id; a model may have more ids than its tokenizer
    special_ids: frozenset[int]
    id: str = ""  # see `vocabulary_id`

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The vocabulary in `folder`, which is empty if there is no tokenizer.json."""
        path = folder / "tokenizer.json"
        if not is_present(path):
            return cls([], frozenset())
        tokenizer = read_json(path)
        also_special = TokenizerConfig.load(folder).special_tokens
        try:
            vocab = tokenizer["model"]["vocab"]
            ids = vocab if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}
            to_bytes = _piece_decoder(tokenizer["decoder"], path)
            table = {index: to_bytes(piece) for piece, index in ids.items()}
            special = {ids[piece] for piece in also_special if piece in ids}
            added = tokenizer.get("added_tokens") or ()
            ordinary = sorted(table.keys() - {token["id"] for token in added})
            digest = sha256(b"\0".join([b"%d %b" % (index, table[index]) for index in ordinary]))
            for token in added:
                table[token["id"]] = token["content"].encode()
                if token["special"] or token["content"] in also_special:
                    special.add(token["id"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise StartupError(f"cannot read {path}: it is not a tokenizer ({error!r})") from None
        token_bytes = [table.get(index, b"") for index in range(max(table, default=-1) + 1)]
        return cls(token_bytes, frozenset(special), digest.hexdigest()[:16])


def vocabulary_id(folder: Path) -> str:
    """A digest of the vocabulary in `folder`, or "" if none can be read.

    It leaves out added tokens, in which the tokenizers of one model's base and chat versions may differ.
    """
    try:
        return Vocabulary.load(folder).id
    except StartupError:
        return ""


def _piece_decoder(decoder: dict[str, Any] | None, path: Path) -> Callable[[str], bytes]:
    if decoder is None:
        return lambda piece: f" {piece}".encode()  # with no decoder, tokens are words
    steps = decoder["decoders"] if decoder["type"] == "Sequence" else [decoder]
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return _byte_level_decoder()
    # Strip removes the space before a document's first word. Output continues a prompt, so it keeps that space.
    if unknown := kinds - {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}:
        raise StartupError(f"{path} has a {min(unknown)} decoder; byte-level and SentencePiece ones are supported")
    replacements = [(step["pattern"]["String"], step["content"]) for step in steps if step["type"] == "Replace"]
    replacements += [(step["replacement"], " ") for step in steps if step["type"] == "Metaspace"]

    def decode(piece: str) -> bytes:
        if "ByteFallback" in kinds and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        for old, new in replacements:
            piece = piece.replace(old, new)
        return piece.encode()

    return decode


def _byte_level_decoder() -> Callable[[str], bytes]:
    """The decoder of byte-level BPE, which writes visible Latin-1 bytes as themselves and the rest from U+0100."""
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    table = {0x100 + rank: byte for rank, byte in enumerate(invisible)}

    def decode(piece: str) -> bytes:
        try:
            return piece.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return piece.encode()

    return decode
