"""Turns a client's token ids back into text."""

from collections import Counter

from farspan.common import limits
from farspan.protos.v1.inference_pb2 import DetokenizeRequest, DetokenizeResponse
from farspan.rpc.errors import check_limit, invalid
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer


def detokenize(request: DetokenizeRequest, tokenizer: PromptTokenizer | None) -> DetokenizeResponse:
    if tokenizer is None:
        raise invalid("token_ids", "cannot be turned into text, since the checkpoint has no tokenizer.json")
    check_limit("token_ids", len(request.token_ids), limits.TOKENIZED)
    token_ids = request.token_ids[:]
    names, num_chars = {}, 0
    for token_id, count in Counter(token_ids).items():
        if (name := tokenizer.token_name(token_id)) is None:
            raise invalid("token_ids", f"has the id {token_id}, which is not in the tokenizer's vocabulary")
        names[token_id] = name
        num_chars += count * len(name)
    check_limit("token_ids", num_chars, limits.PROMPT_CHARS)  # some tokens have hundreds of characters
    token_strs = [names[token_id] for token_id in token_ids] if request.return_token_strs else []
    return DetokenizeResponse(text=tokenizer.decode(token_ids), token_strs=token_strs)
