"""A checkpoint's tokenizer, changed so that text cannot spell a special token.

Each special token gets a stand-in: a string of random digits that no request can guess. Trusted text, which is the chat
template's own, is written with stand-ins. The tokenizer turns those into the special ids, and reads the special tokens'
usual spellings as ordinary text. However a conversation's pieces are cut or joined, they cannot make a role marker.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from farspan.checkpoint.files import read_checkpoint_text
from farspan.checkpoint.tokenizer_config import TokenizerConfig
from farspan.common.errors import StartupError, one_line
from farspan.services.preprocessor.time_slice import check_time

_SECONDS_PER_CHAR = 4e-7  # to tokenize, roughly
_SLICE_CHARS = 1 << 16
_MAX_EXTRA_TOKENS_PER_CUT = 64  # what cutting a word, a run of spaces or a stand-in can add to a count


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `strings` at the leftmost place."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


class TooManyTokens(Exception):
    """Raised instead of finishing the work on a text that is far over its limit."""

    def __init__(self, count: int, is_estimate: bool) -> None:
        self.count, self.is_estimate = count, is_estimate


class PromptTokenizer:
    def __init__(
        self, path: Path, config: TokenizerConfig, eos_ids: Collection[int] = (), reserved: Collection[str] = ()
    ) -> None:
        """`eos_ids` and the tokens in `reserved` are special whatever the files say."""
        text = read_checkpoint_text(path)
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises plain Exception
            raise StartupError(f"cannot read {path}: it is cut off or not a tokenizer: {one_line(error)}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        _follow_tokenizer_class(tokenizer, config.tokenizer_class)
        added = tokenizer.get_added_tokens_decoder()
        ids = {index for index, token in added.items() if token.special or index in eos_ids}
        named = (*config.special_tokens, *reserved)
        ids |= {index for text in named if (index := tokenizer.token_to_id(text)) is not None}
        special = {
            index: added.get(index) or AddedToken(tokenizer.id_to_token(index), normalized=False) for index in ids
        }

        nonce = str(secrets.randbelow(9 * 10**23) + 10**23)  # digits survive tojson, trim and changes of case
        self.special_ids = {token.content: index for index, token in special.items()}
        self._stand_ins = {text: f"{nonce}{index:08}" for text, index in self.special_ids.items()}
        self._spellings = {stand_in: text for text, stand_in in self._stand_ins.items()}
        self._special_pattern = any_of(self._stand_ins)
        self._stand_in_pattern = re.compile(nonce + "[0-9]{8}")

        tokenizer.add_special_tokens([_with_content(token, token.content, special=True) for token in special.values()])
        tokenizer.add_tokens([_with_content(token, self._stand_ins[token.content]) for token in special.values()])
        tokenizer.encode_special_tokens = True
        added_ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        stand_in_ids = [added_ids[stand_in] for stand_in in self._stand_ins.values()]
        self._true_ids = np.arange(max([tokenizer.get_vocab_size(), *added, *stand_in_ids]) + 1, dtype="<i4")
        self._true_ids[stand_in_ids] = list(self.special_ids.values())

        # The tokenizer first cuts at its added tokens, and reads the parts alone. A cut before a stand-in is therefore
        # exact, unless some added token looks across it.
        every = (*added.values(), *special.values())
        looks_across = any(token.single_word or token.content[-1:].isdigit() for token in every)
        plain = (self._stand_ins[token.content] for token in special.values() if not (token.lstrip or token.normalized))
        self._cut_marks = frozenset(() if looks_across else plain)

    def trust(self, text: str) -> str:
        """`text` with its special tokens as stand-ins, so that they count as special."""
        return self._special_pattern.sub(lambda match: self._stand_ins[match[0]], text)

    def spell_out(self, text: str) -> str:
        """Undo `trust`. Text that is shown to anyone goes through this."""
        return self._stand_in_pattern.sub(lambda match: self._spellings.get(match[0], ""), text)

    def find_special(self, text: str) -> list[str]:
        """The special tokens that `text` spells out."""
        return self._special_pattern.findall(text)

    def encode(self, text: str, *, add_bos: bool = False) -> NDArray[np.int32]:
        """Token ids. `add_bos` adds whatever the tokenizer puts around a document, which may be nothing."""
        check_time(len(text) * _SECONDS_PER_CHAR)
        # The batch form releases the GIL and skips the offsets.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)
        return self._true_ids[np.array(encoding.ids, dtype=np.intp)]

    def encode_each(self, texts: list[str]) -> list[NDArray[np.int32]]:
        check_time(sum(map(len, texts)) * _SECONDS_PER_CHAR)
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [self._true_ids[np.array(encoding.ids, dtype=np.intp)] for encoding in encodings]

    def next_cut(self, text: str, start: int) -> int | None:
        """The first place from `start` on at which the ids of the two sides join to those of the whole."""
        matches = self._stand_in_pattern.finditer(text, start)
        return next((match.start() for match in matches if match[0] in self._cut_marks), None)

    def tokens_per_char(self, text: str) -> float:
        """The rate at the start of `text`, for a quick estimate of its length."""
        sample = text[:_SLICE_CHARS]
        return len(self.encode(sample)) / max(1, len(sample))

    def estimate_if_over(self, text: str, max_tokens: int) -> int | None:
        """About how many tokens a very long `text` has, if it is surely over the limit. Not much more is tokenized."""
        # Prose has about four bytes a token, so a prompt that fits is seldom tokenized twice.
        if len(text.encode()) < max(6 * max_tokens, 2 * _SLICE_CHARS):
            return None
        count = 0
        for num_slices, start in enumerate(range(0, len(text), _SLICE_CHARS), 1):
            count += len(self.encode(text[start : start + _SLICE_CHARS]))
            if count - num_slices * _MAX_EXTRA_TOKENS_PER_CUT > max_tokens:
                return count * len(text) // min(len(text), start + _SLICE_CHARS)
        return None

    def token_name(self, token_id: int) -> str | None:
        """A token as the vocabulary spells it, or None if the checkpoint's tokenizer has no such id."""
        is_ours = token_id < len(self._true_ids) and self._true_ids[token_id] != token_id  # a stand-in
        return None if is_ours else self._tokenizer.id_to_token(token_id)

    def decode(self, token_ids: list[int]) -> str:
        """The text of ids that all have a `token_name`, with special tokens kept."""
        (text,) = self._tokenizer.decode_batch([token_ids], skip_special_tokens=False)  # it releases the GIL
        return str(text)


def _follow_tokenizer_class(tokenizer: Tokenizer, name: str) -> None:
    """Drops a Digits step before GPT-2's split (SmolLM2 has one), as transformers 5 does, to give the same ids.

    The two differ only where several white-space characters come before a digit, or at numerals outside ASCII.
    """
    if name.startswith("GPT2Tokenizer") and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        steps = list(tokenizer.pre_tokenizer)  # type: ignore[call-overload]  # it can be indexed
        if [type(step) for step in steps] == [pre_tokenizers.Digits, pre_tokenizers.ByteLevel]:
            tokenizer.pre_tokenizer = steps[1]


def _with_content(token: AddedToken, content: str, special: bool = False) -> AddedToken:
    rules = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return AddedToken(content, special=special, **rules)
