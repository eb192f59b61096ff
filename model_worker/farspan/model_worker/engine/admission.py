"""Checks a request, and turns it into the scheduler's sequence."""

from array import array

import numpy as np
from numpy.typing import ArrayLike

from farspan.kv_store.block_hash import BLOCK_SIZE, root_hash
from farspan.model_worker.engine.request import EngineInfo, Request
from farspan.model_worker.multimodal.encoder_cache import MediaEmbedder
from farspan.model_worker.scheduling.sequence import Sequence


def new_sequence(request: Request, info: EngineInfo, media: MediaEmbedder | None) -> Sequence:
    """Raises `ValueError`, naming what is wrong with the request."""
    request.params.check(info.vocab_size)
    token_ids = _checked_token_ids("prompt_token_ids", request.prompt_ids, info.vocab_size)
    num_prompt_tokens = len(token_ids)
    if num_prompt_tokens == 0:
        raise ValueError("prompt_token_ids is empty")
    if num_prompt_tokens >= info.max_model_len:
        raise ValueError(
            f"This model's maximum context length is {info.max_model_len} tokens. "
            f"The prompt has {num_prompt_tokens}, which leaves no room for output."
        )
    if len(request.block_hashes) not in (0, num_prompt_tokens // BLOCK_SIZE):
        raise ValueError(
            f"block_hashes has {len(request.block_hashes)} hashes for {num_prompt_tokens // BLOCK_SIZE} blocks"
        )
    token_ids += _checked_token_ids("generated_token_ids", request.generated_ids, info.vocab_size)
    for fork in request.forks:
        _checked_token_ids("generated_token_ids", fork.generated_ids, info.vocab_size)
    max_len = min(num_prompt_tokens + request.params.max_tokens, info.max_model_len)
    root = root_hash(info.model_identity, request.cache_salt)
    sequence = Sequence(token_ids, num_prompt_tokens, max_len, root, list(request.block_hashes))
    sequence.priority, sequence.queued_at = request.priority, request.queued_at
    if request.params.num_prompt_logprobs is not None and len(token_ids) == num_prompt_tokens:
        sequence.unscored = range(request.num_scored_tokens, num_prompt_tokens - 1)
        sequence.num_top_logprobs = request.params.num_prompt_logprobs
    if request.media:
        if media is None:
            raise ValueError("this model takes only text, and the prompt has an image or a video")
        sequence.media = media.place(request.media, num_prompt_tokens, root)
        sequence.media_spans = [span for item in request.media for span in item.spans()]
    return sequence


def _checked_token_ids(name: str, token_ids: ArrayLike, vocab_size: int) -> "array[int]":
    values = np.asarray(token_ids)
    if values.size and (values.ndim != 1 or values.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integers")
    outside = values[(values < 0) | (values >= vocab_size)]
    if outside.size:
        raise ValueError(f"{name} holds token {outside[0]}, outside the vocabulary of {vocab_size}")
    return array("i", values.astype(np.intc).tobytes())
