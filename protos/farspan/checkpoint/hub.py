"""Fetches a checkpoint's files from the Hugging Face hub by name, all from one commit, into the hub's own cache.

Nothing here asks for a listing, which some mirrors do not serve.
"""

import json
import logging
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from farspan.checkpoint.tokenizer_config import TOOL_TEMPLATE_FILE
from farspan.common.errors import StartupError, one_line

logger = logging.getLogger(__name__)

# Any of these may be absent. Whoever reads the folder says which it cannot do without.
_SMALL_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# These too. Earlier releases did not ask for them, and their caches must still work without the hub.
_LATER_FILES = (TOOL_TEMPLATE_FILE, "hf_quant_config.json", "quantize_config.json")
_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SHARD = re.compile(r"[^/\\\x00-\x1f]+\.safetensors")
_MAX_DOWNLOADS = 8


def find_commit(name: str, revision: str | None, weights: bool) -> str:
    """The commit that a branch, tag or commit stands for. Raises `StartupError`.

    The cache's answer comes first, so that services that share a cache agree. It is dropped only when files are
    missing and the hub no longer has that commit.
    """
    revision = revision or "main"
    if not revision.isprintable() or not {"", ".", ".."}.isdisjoint(revision.split("/")):
        raise StartupError(f"the revision {revision!r} is not the name of a branch, tag or commit")
    ref = _cache_of(name) / "refs" / revision
    known = revision
    if not _COMMIT.fullmatch(revision):
        with suppress(OSError, ValueError):
            known = ref.read_text().strip()
    if _COMMIT.fullmatch(known):
        snapshot = _Snapshot(name, known)
        if not (missing := snapshot.missing(weights)):
            return known
        with _downloading(name, missing[0], snapshot.advice(missing)):
            if _ask_for_commit(name, known):
                return known
    with _downloading(name, _SMALL_FILES[0]):
        commit = _ask_for_commit(name, revision)
        if commit is None:
            raise StartupError(f"{name} is not a folder, and the hub has no such model or no revision {revision!r}")
        if commit != revision:
            ref.parent.mkdir(parents=True, exist_ok=True)
            (scratch := ref.with_name(f"{ref.name}.{secrets.token_hex(4)}.tmp")).write_text(commit)
            scratch.replace(ref)
    return commit


def fetch(name: str, revision: str | None, weights: bool) -> Path:
    """The folder of a complete snapshot. One that is already cached costs no request. Raises `StartupError`."""
    snapshot = _Snapshot(name, find_commit(name, revision, weights))
    if snapshot.missing(weights):
        level = logging.INFO if weights else logging.DEBUG
        logger.log(level, "fetching %s at commit %s from the Hugging Face hub", name, snapshot.commit)
        snapshot.complete(weights)
    elif snapshot.missing_later_files:
        try:
            snapshot.add_later_files()
        except StartupError as error:
            logger.info("using the cached copy as it is: %s", error)
    return snapshot.folder


class _Snapshot:
    """One commit's files in the cache, and those that the commit is known to lack."""

    def __init__(self, name: str, commit: str) -> None:
        self.name, self.commit = name, commit
        self.folder = _cache_of(name) / "snapshots" / commit
        self._absent_markers = _cache_of(name) / ".no_exist" / commit
        self._listing = _cached_listing(name, commit)
        self._not_found: set[str] = set()

    def missing(self, weights: bool) -> list[str]:
        """The files to ask for next. The weights' names follow from earlier answers."""
        files = [file for file in _SMALL_FILES if not self._is_absent(file)]
        if weights and self._has(_INDEX_FILE):
            files += self._shards()
        elif weights:
            files += [file for file in (_INDEX_FILE, _SINGLE_FILE) if not self._is_absent(file)][:1]
        return [file for file in files if not self._has(file)]

    @property
    def missing_later_files(self) -> list[str]:
        return [file for file in _LATER_FILES if not (self._has(file) or self._is_absent(file))]

    def add_later_files(self) -> None:
        with _downloading(self.name, self.missing_later_files[0]):
            _ask_for_commit(self.name, self.commit)  # with no hub this fails at once, where a download would retry
        for file in self.missing_later_files:
            self._download(file)
        self._mark_absent()

    def complete(self, weights: bool) -> None:
        for file in self.missing_later_files:  # first, so that a failure leaves a copy that `missing` knows is partial
            self._download(file)
        with ThreadPoolExecutor(_MAX_DOWNLOADS, "downloads") as threads:
            while files := self.missing(weights):
                list(threads.map(self._download, files))
        self._mark_absent()

    def advice(self, missing: Sequence[str]) -> str:
        if not self.folder.is_dir() or not {*_SMALL_FILES[2:], _INDEX_FILE}.issuperset(missing):
            return ""
        return f". The cached copy may be partial; to use it as it is, name its folder: {self.folder}"

    def _has(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)

    def _is_absent(self, file: str) -> bool:
        if self._listing is not None:
            return file not in self._listing
        return file in self._not_found or os.path.isfile(self._absent_markers / file)

    def _shards(self) -> list[str]:
        try:
            shards = sorted(set(json.loads((self.folder / _INDEX_FILE).read_bytes())["weight_map"].values()))
            refused = [shard for shard in shards if not _SHARD.fullmatch(shard)]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []  # the loader says what is wrong with it
        if refused:
            raise StartupError(f"{self.name}'s {_INDEX_FILE} names {refused[0]!r}, not a safetensors file beside it")
        return shards

    def _download(self, file: str) -> None:
        may_be_absent = self._listing is None and file in (*_SMALL_FILES, *_LATER_FILES, _INDEX_FILE, _SINGLE_FILE)
        with _downloading(self.name, file):
            try:
                huggingface_hub.hf_hub_download(self.name, file, revision=self.commit)
            except Exception as error:
                if not may_be_absent or not _is_no_such_file(error) or file in self._shards():
                    raise
                self._not_found.add(file)
                return
            if not self._has(file):
                raise OSError(f"the hub sent it from another commit than {self.commit}")

    def _mark_absent(self) -> None:
        """Writes the .no_exist markers that huggingface_hub omits when a mirror's 404 does not name the commit."""
        if not (
            unmarked := sorted(file for file in self._not_found if not os.path.isfile(self._absent_markers / file))
        ):
            return
        with _downloading(self.name, unmarked[0]):
            if _ask_for_commit(self.name, self.commit) != self.commit:  # or the 404s may have been about the commit
                raise OSError(f"the hub no longer has commit {self.commit}")
            for file in unmarked:
                # A mirror that has no weights at all may get them later.
                if file not in (_INDEX_FILE, _SINGLE_FILE) or self._has(_SINGLE_FILE):
                    (self._absent_markers / file).parent.mkdir(parents=True, exist_ok=True)
                    (self._absent_markers / file).touch()


def _cache_of(name: str) -> Path:
    try:
        return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(repo_id=name, repo_type="model")
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is neither a folder nor a valid hub name") from None


def _cached_listing(name: str, commit: str) -> set[str] | None:
    """A commit's files, if a download by listing left them in the cache. Older huggingface_hubs keep none."""
    if hasattr(huggingface_hub, "get_cached_repo_tree"):
        with suppress(errors.CachedRepoTreeNotFoundError):
            return {file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)}
    return None


def _ask_for_commit(name: str, revision: str) -> str | None:
    """The commit that the hub names for config.json, or for the first other file it has. None if there is none."""
    for file in _SMALL_FILES:
        url = huggingface_hub.hf_hub_url(name, file, revision=revision)
        try:
            commit = huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
        except errors.RevisionNotFoundError:
            return None
        except Exception as error:
            if _is_no_such_file(error):
                continue
            raise
        if commit is None or not _COMMIT.fullmatch(commit):
            raise OSError("the answer names no commit; check HF_ENDPOINT and any proxy")
        if _COMMIT.fullmatch(revision) and commit != revision:
            raise OSError(f"the hub answered from another commit than {revision}")
        return commit
    return None


def _cause_of(error: BaseException) -> BaseException:
    """The underlying error, which huggingface_hub may wrap as a cache miss."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _is_no_such_file(error: BaseException) -> bool:
    """Whether the error is the hub's answer that a file does not exist. Mirrors send a 404 with no error code."""
    response: Any = getattr(_cause_of(error), "response", None)
    return (
        response is not None
        and (response.request.method, response.status_code) == ("HEAD", HTTPStatus.NOT_FOUND)
        and response.headers.get("X-Error-Code") in (None, "EntryNotFound")
    )


@contextmanager
def _downloading(name: str, file: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise StartupError(f"the download of {file} from {name} failed: {_explain(error)}{advice}") from None


def _explain(error: BaseException) -> str:
    error = _cause_of(error)
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated, so accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "it is not a folder, and the hub has no such model (or it needs HF_TOKEN)"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if (response := getattr(error, "response", None)) is not None:
        hint = "; check HF_TOKEN" if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) else ""
        return f"the hub answered with HTTP status {response.status_code}{hint}"
    return one_line(error)
