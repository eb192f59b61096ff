"""The compiled grammars of a worker. It lives on the event loop, and compiles on threads so that no step waits."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from cachetools import LRUCache

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common.errors import StartupError
from farspan.model_worker.sampling.grammars.compiler import CompiledGrammar, Compiler
from farspan.model_worker.sampling.grammars.errors import GrammarError
from farspan.model_worker.sampling.grammars.source import GrammarSource
from farspan.model_worker.sampling.grammars.thinking import BudgetedGrammar
from farspan.model_worker.sampling.params import Grammar

MAX_CACHE_BYTES = 256 << 20
_MAX_COMPILERS = 4  # a model has two sets of markers: its dialect's, and none
_MAX_COMPILATIONS = 16  # at once, so that a few large grammars keep no small one waiting


def estimated_bytes(source: GrammarSource) -> int:
    """What the compiled grammar takes, which llguidance does not report."""
    return (256 << 10) + 50 * (len(source.lark) + len(source.user_lark) + len(source.format_json))


class GrammarLibrary:
    def __init__(
        self, tokenizer: str, vocab_size: int, max_bytes: int = MAX_CACHE_BYTES, revision: str | None = None
    ) -> None:
        """`tokenizer` is a hub name or a folder. Nothing is read before the first grammar."""
        self._tokenizer = tokenizer
        self._revision = revision
        self._vocab_size = vocab_size
        self._cache = LRUCache[GrammarSource, tuple[CompiledGrammar, int]](max_bytes, lambda entry: entry[1])
        self._compiling: dict[GrammarSource, asyncio.Task[CompiledGrammar]] = {}
        self._threads = ThreadPoolExecutor(_MAX_COMPILATIONS, "grammars")
        self._compilers = LRUCache[frozenset[int], Compiler](_MAX_COMPILERS)
        self._loading = threading.Lock()

    def vocabulary_id(self) -> str:
        """The tokenizer's, or "" if there is none."""
        try:
            return self._load_vocabulary("").id
        except GrammarError:
            return ""

    async def get(self, source: GrammarSource) -> Grammar:
        """Raises `GrammarError`. Requests for the same grammar share one compilation."""
        if source.thinking_budget is None:
            return await self._compiled(source)
        grammar = await self._compiled(source) if source.lark or source.format_json else None
        compiler = await asyncio.get_running_loop().run_in_executor(self._threads, self._compiler, source)
        return BudgetedGrammar(grammar, source.thinking_budget, compiler)

    async def _compiled(self, source: GrammarSource) -> CompiledGrammar:
        if source in self._cache:
            return self._cache[source][0]
        if source not in self._compiling:
            self._compiling[source] = asyncio.create_task(self._add(source))
            # If every request has left, asyncio would log a refusal that nobody read, and that quotes the grammar.
            self._compiling[source].add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._compiling[source])

    async def _add(self, source: GrammarSource) -> CompiledGrammar:
        try:
            grammar = await asyncio.get_running_loop().run_in_executor(
                self._threads, lambda: self._compiler(source).compile(source)
            )
        finally:
            del self._compiling[source]
        if (size := estimated_bytes(source)) <= self._cache.maxsize:
            self._cache[source] = grammar, size
        return grammar

    def _compiler(self, source: GrammarSource) -> Compiler:
        with self._loading:
            if source.marker_ids not in self._compilers:
                self._compilers[source.marker_ids] = Compiler(
                    self._load_vocabulary(source.param), self._vocab_size, source.marker_ids
                )
            return self._compilers[source.marker_ids]

    def _load_vocabulary(self, param: str) -> Vocabulary:
        try:
            vocabulary = Vocabulary.load(resolve_checkpoint(self._tokenizer, weights=False, revision=self._revision))
        except StartupError as error:
            raise GrammarError(param, f"cannot be enforced: {error}") from None
        if not vocabulary.token_bytes:
            raise GrammarError(param, "cannot be enforced: the worker has no tokenizer.json (see --tokenizer)")
        return vocabulary
