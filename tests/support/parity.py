"""Compares an engine's logits with those of a transformers model in float32."""

from functools import lru_cache

import torch

from tests.support.engines import generate_with_logits, relative_errors, seeded

FLOAT32_TOLERANCE = 1e-4  # on every logit, as a share of the logits' spread
# On a position's RMS error, which is 1.4 for unrelated logits. Rounding may flip a close choice of expert, and in these
# small models one expert is a large part of a layer.
BFLOAT16_MEDIAN, BFLOAT16_WORST, BFLOAT16_WORST_WITH_EXPERTS = 0.03, 0.1, 0.7


def run(engine, prompts, max_tokens=8, **sampling):
    """For each prompt, the tokens that the model saw, and our logits for the last `max_tokens` of them."""
    requests = [seeded(number, prompt, max_tokens=max_tokens, **sampling) for number, prompt in enumerate(prompts)]
    outputs, logits = generate_with_logits(engine, requests)
    return [((*prompt, *outputs[number].token_ids[:-1]), logits[number]) for number, prompt in enumerate(prompts)]


@lru_cache(maxsize=1)
@torch.no_grad()
def oracle_logits(model, token_ids, count):
    return model(input_ids=torch.tensor([token_ids]), logits_to_keep=count).logits[0]


def worst_error(model, results):
    pairs = [(logits, oracle_logits(model, token_ids, len(logits))) for token_ids, logits in results]
    return max(((logits - expected).abs().max() / expected.std()).item() for logits, expected in pairs)


def assert_close_in_bfloat16(model, results):
    errors = [relative_errors(logits, oracle_logits(model, token_ids, len(logits))) for token_ids, logits in results]
    has_experts = any("expert" in name or "moe" in name for name in model.state_dict())
    assert torch.cat(errors).median() < BFLOAT16_MEDIAN
    assert torch.cat(errors).max() < (BFLOAT16_WORST_WITH_EXPERTS if has_experts else BFLOAT16_WORST)
