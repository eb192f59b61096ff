"""llguidance, as the worker, the preprocessor and the parser all set it up."""

import json
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# The defaults deny valid output under a few thousand optional keys or branches. Errors must not quote the output.
_limits = partial(
    LLParserLimits,
    max_items_in_row=10_000,
    step_max_items=2_000_000,
    step_lexer_fuel=1_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
# Our own grammars hold at most a few hundred costly terminals, each of which has passed `probe`.
_FUEL, _USER_FUEL = 64_000_000, 8_000_000
_PROBE_LIMITS = LLParserLimits(initial_lexer_fuel=200_000, precompute_large_lexemes=False, verbose_errors=False)
# llguidance recurses along a grammar's references, and a chain of some thousands overflows a usual stack.
_COMPILER_STACK_BYTES = 256 << 20
_STACK_SIZE_LOCK = threading.Lock()
# Forcing would allow only one way to split a fixed text into tokens, and need a tokenizer to find it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_POSITION = re.compile(r"^(?:at )?(\d+)\((\d+)\): ")


class _Tokens:
    """A vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.tokens = [*token_bytes, b"\xff<end>"]
        self.eos_token_id = len(token_bytes)

    def __call__(self, text: bytes) -> list[int]:
        return []


def new_tokenizer(token_bytes: Sequence[bytes]) -> LLTokenizer:
    """A tokenizer in which empty tokens are never allowed, and one more id is allowed wherever the output may end."""
    return LLTokenizer(TokenizerWrapper(_Tokens(token_bytes)))


def new_matcher(tokenizer: LLTokenizer, lark: str, user_lark: str = "") -> LLMatcher:
    """Compiles a grammar, without the GIL. `lark` may refer to `user_lark` as @user. Raises `ValueError`."""
    grammars = [{"lark_grammar": _OPTIONS + lark}]
    if user_lark:
        grammars.append({"name": "user", "lark_grammar": user_lark})
    limits = _limits(initial_lexer_fuel=_USER_FUEL if user_lark else _FUEL)
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                compiling = thread.submit(
                    LLMatcher, tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=limits
                )
            finally:
                threading.stack_size(usual)
        matcher = compiling.result()
    if matcher.is_error():
        lines = matcher.get_error().splitlines()
        cause = next((line.removeprefix("error") for line in lines if line.startswith("error: ")), "")
        raise ValueError(_POSITION.sub(r"at line \1, column \2: ", lines[0][:300].removesuffix(":")) + cause)
    return matcher


def text_matcher(user_lark: str) -> LLMatcher:
    """A matcher of a client's grammar whose tokens are bytes. Raises `ValueError`."""
    return new_matcher(_byte_tokenizer(), "start: @user", user_lark)


def accepts(matcher: LLMatcher, text: str) -> bool:
    """Whether a matcher of bytes allows `text` as a whole. The matcher is left as it is."""
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def probe(lark: str) -> LLMatcher | None:
    """A matcher of bytes for a shallow grammar, or None if it is refused, allows nothing, or is costly to compile."""
    matcher = LLMatcher(_byte_tokenizer(), _OPTIONS + lark, log_level=0, limits=_PROBE_LIMITS)
    matcher.compute_bitmask()
    return None if matcher.is_error() else matcher


@cache
def _byte_tokenizer() -> LLTokenizer:
    return new_tokenizer([bytes([byte]) for byte in range(255)])  # 255 is never in UTF-8
