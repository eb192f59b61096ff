"""Drafting and checking on the Triton back end. With no GPU it is interpreted."""

import pytest
import torch

from tests.support.checkpoints import m3_config, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.engines import answers, random_tokens, seeded, small_engine

pytestmark = pytest.mark.triton


def test_eagle3_changes_no_bit_across_a_page_edge(tmp_path, triton_device):
    from farspan.kernels.triton.backend import TritonOps

    sparse = {"sparse_topk_blocks": 2, "sparse_num_index_heads": 1, "sparse_index_dim": 32}
    sparse |= {"sparse_attention_freq": [1], "sparse_disable_index_value": [1]}
    sizes = {"hidden_size": 64, "head_dim": 32, "rotary_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = m3_config(sparse, **sizes, num_local_experts=4, num_hidden_layers=1, moe_layer_freq=[1])
    folder, ops = write_config(tmp_path / "model", config), TritonOps(triton_device, torch.float32)
    save_draft(tmp_path / "draft", hidden=64, **LAYOUTS["specforge"])
    requests = [seeded(3, random_tokens(253), max_tokens=7, logit_bias={3: 100.0, 4: 100.0}, temperature=0.5)]

    engine = small_engine(folder, ops, speculative_config=eagle3(tmp_path / "draft", num_speculative_tokens=3))
    assert answers(engine.generate(requests)) == answers(small_engine(folder, ops).generate(requests))
    assert 0 < engine.speculation_counts.num_accepted_tokens < engine.speculation_counts.num_draft_tokens
