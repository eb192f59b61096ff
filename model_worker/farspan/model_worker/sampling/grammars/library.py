"""The compiled grammars of a worker. It lives on the event loop, and compiles on threads so that no step waits."""

import asyncio
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from cachetools import LRUCache

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common import limits
from farspan.common.errors import StartupError
from farspan.model_worker.sampling.grammars.errors import GrammarError

if TYPE_CHECKING:
    from farspan.model_worker.sampling.grammars.compiler import CompiledGrammar, Compiler

MAX_CACHE_BYTES = 256 << 20
_MAX_COMPILERS = 4  # a model has two sets of markers: its dialect's, and none
# A step takes the GIL back after every kernel, and would wait Python's usual 5 ms for it each time during an import.
_IMPORT_SWITCH_INTERVAL_S = 1e-4

_Key = tuple[str, frozenset[int]]


class GrammarLibrary:
    def __init__(
        self, tokenizer: str, vocab_size: int, max_bytes: int = MAX_CACHE_BYTES, revision: str | None = None
    ) -> None:
        """`tokenizer` is a hub name or a folder. Nothing is read or imported before the first grammar."""
        self._tokenizer = tokenizer
        self._revision = revision
        self._vocab_size = vocab_size
        self._cache = LRUCache[_Key, tuple["CompiledGrammar", int]](max_bytes, lambda entry: entry[1])  # with its bytes
        self._compiling: dict[_Key, asyncio.Task[CompiledGrammar]] = {}
        self._threads = ThreadPoolExecutor(2, "grammars")
        self._compilers: dict[frozenset[int], Compiler] = {}
        self._loading = threading.Lock()

    async def get(self, format_json: str, marker_ids: Iterable[int] = ()) -> "CompiledGrammar":
        """Raises `GrammarError`. Requests for the same grammar share one compilation."""
        key = format_json, frozenset(marker_ids)
        if key in self._cache:
            return self._cache[key][0]
        if key not in self._compiling:
            self._compiling[key] = asyncio.create_task(self._add(key))
        return await asyncio.shield(self._compiling[key])

    async def _add(self, key: _Key) -> "CompiledGrammar":
        try:
            async with asyncio.timeout(limits.COMPILE_TIME.maximum):
                grammar = await asyncio.get_running_loop().run_in_executor(self._threads, self._compile, *key)
        except TimeoutError:
            raise GrammarError("grammar", str(limits.OverLimit(limits.COMPILE_TIME)), is_over_limit=True) from None
        finally:
            del self._compiling[key]
        if (size := grammar.num_bytes + len(key[0])) <= self._cache.maxsize:
            self._cache[key] = grammar, size
        return grammar

    def _compile(self, format_json: str, marker_ids: frozenset[int]) -> "CompiledGrammar":
        with self._loading:
            if marker_ids not in self._compilers:
                if len(self._compilers) >= _MAX_COMPILERS:
                    self._compilers.clear()
                self._compilers[marker_ids] = self._new_compiler(marker_ids)
            compiler = self._compilers[marker_ids]
        return compiler.compile(format_json)

    def _new_compiler(self, marker_ids: frozenset[int]) -> "Compiler":
        usual_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_IMPORT_SWITCH_INTERVAL_S)
        try:
            from farspan.model_worker.sampling.grammars.compiler import Compiler

            vocabulary = Vocabulary.load(resolve_checkpoint(self._tokenizer, weights=False, revision=self._revision))
        except StartupError as error:
            raise GrammarError("grammar", f"cannot be enforced: {error}") from None
        finally:
            sys.setswitchinterval(usual_interval_s)
        if not vocabulary.token_bytes:
            raise GrammarError("grammar", "cannot be enforced: the worker has no tokenizer.json (see --tokenizer)")
        return Compiler(vocabulary, self._vocab_size, marker_ids)
