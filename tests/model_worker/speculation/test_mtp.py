"""The MTP head of Qwen3.5. transformers drops it, so the oracle is a plain torch form around its decoder layer."""

import copy
import json

import pytest
import torch

from farspan.common.errors import StartupError
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import answers, pad_as_cuda_graphs_do, random_tokens, seeded, small_engine
from tests.support.hybrid import RECURRENT, hybrid_engine, save_recurrent
from tests.support.quantized_checkpoints import edit_tensors
from tests.support.ranks import config_of, run_case, start_group

MTP = json.dumps({"method": "mtp", "adaptive": False})
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


class Saved:
    """A checkpoint without the head and one with it. Its layer's experts are stacked, unlike the model's."""

    def __init__(self, plain, folder):
        generator = torch.Generator().manual_seed(1)

        def random(*shape):
            return (torch.randn(shape, generator=generator) * max(shape[-1], 25) ** -0.5).bfloat16()

        self.plain, self.model = plain, save_recurrent(plain, "qwen3_5_moe_text")
        self.layer = copy.deepcopy(self.model.model.layers[-1])
        own = {name: random(*it.shape) for name, it in self.layer.state_dict().items()}
        self.layer.load_state_dict(own)
        self.weights = {name: random(128) for name in NORMS} | {"fc": random(128, 256)}
        head = {f"mtp.{name}.weight": it for name, it in self.weights.items()}
        head |= {f"mtp.layers.0.{name}": it for name, it in own.items()}
        self.folder = edit_tensors(plain, folder, lambda tensors: tensors.update(head))

    @torch.no_grad()
    def draft_logits(self, token_ids, guesses):
        """The logits before each of `guesses`. Nothing is cached."""

        def norm(x, name):
            return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + self.weights[name].float())

        body, results = self.model.model, []
        states, token_ids = body(torch.tensor([token_ids[:-1]])).last_hidden_state, list(token_ids[1:])
        for guess in guesses:
            embeddings, count = body.embed_tokens(torch.tensor([token_ids])), len(token_ids)
            x = torch.cat([norm(embeddings, NORMS[0]), norm(states, NORMS[1])], -1) @ self.weights["fc"].float().T
            angles = body.rotary_emb(x, torch.arange(count).expand(3, 1, count))
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            final = norm(self.layer(x, position_embeddings=angles, attention_mask=mask)[:, -1:], "norm")
            results.append(self.model.lm_head(final)[0, 0])
            states, token_ids = torch.cat([states, final], 1), [*token_ids, guess]
        return torch.stack(results)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("plain"), tmp_path_factory.mktemp("mtp"))


def test_the_heads_logits_are_those_of_a_plain_form(saved):
    engine = hybrid_engine(saved.folder, speculative_config=MTP, max_num_batched_tokens=100)
    drafter, seen = engine.runner.drafter, {}
    sample = drafter._sample

    def recording(drafts, logits):
        token_ids, probabilities = sample(drafts, logits)
        known = tuple(drafts[0].chunk.sequence.token_ids)
        seen.setdefault(known, []).append((int(token_ids[0]), logits[0].clone()))
        return token_ids, probabilities

    drafter._sample = recording
    engine.generate([seeded(0, random_tokens(140), max_tokens=7)])
    assert sum(len(steps) == 3 for steps in seen.values()) >= 2
    for known, steps in seen.items():
        guesses, logits = zip(*steps, strict=True)
        torch.testing.assert_close(torch.stack(logits), saved.draft_logits(known, guesses), rtol=0, atol=2e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_the_head_changes_neither_a_reply_nor_the_models_identity(saved, padded, tmp_path):
    settings = {"max_tokens": 16, "logit_bias": {3: 100.0, 4: 100.0}}  # so that a random head is often right
    requests = [seeded(number, random_tokens(length), **settings) for number, length in enumerate((3, 121, 250))]
    plain = hybrid_engine(saved.plain)
    expected = answers(plain.generate(requests))
    for cached in (0, 128):
        engine = hybrid_engine(saved.folder, speculative_config=MTP, disk=tmp_path)
        if padded:
            pad_as_cuda_graphs_do(engine, 16)
        outputs = engine.generate(requests)
        assert answers(outputs) == expected and outputs[2].num_cached_tokens == cached
        assert 0 < engine.speculation_counts.num_accepted_tokens < engine.speculation_counts.num_draft_tokens
    assert engine.info.model_identity == plain.info.model_identity


@pytest.mark.slow
def test_two_ranks_draft_as_one_does(saved, tmp_path):
    expected = run_case(config_of(saved.folder, speculative_config=MTP), [[40]])["draft_logits"]
    with start_group(2, tmp_path) as group:
        logits = group.run(saved.folder, [[40]], speculative_config=MTP, enable_expert_parallel=True)["draft_logits"]
    assert expected
    torch.testing.assert_close(torch.tensor(logits), torch.tensor(expected), rtol=0, atol=2e-4)


def test_a_model_or_a_checkpoint_without_the_head_is_refused(saved, tmp_path):
    with pytest.raises(StartupError, match="the checkpoint has no MTP head"):
        hybrid_engine(saved.plain, speculative_config=MTP)
    with pytest.raises(StartupError, match=r"lacks tensor mtp\.fc\.weight"):
        hybrid_engine(
            edit_tensors(saved.folder, tmp_path / "cut", lambda it: it.pop("mtp.fc.weight")), speculative_config=MTP
        )
    with pytest.raises(StartupError, match='cannot use "mtp" with qwen3:'):
        small_engine(write_config(tmp_path, CONFIGS["qwen3"]), speculative_config=MTP)
    dummy = hybrid_engine(write_config(tmp_path, RECURRENT["qwen3_next"]), speculative_config=MTP)
    assert dummy.generate([seeded(0, [1, 2, 3])])[0].num_draft_tokens > 0
