"""A tiny M3 generates through the whole Triton back end, sampler included. With no GPU it is interpreted."""

import pytest
import torch

from farspan.kernels.reference.backend import ReferenceOps
from tests.support.checkpoints import m3_config, write_config
from tests.support.engines import generate_with_logits, random_tokens, relative_errors, seeded, small_engine

pytestmark = pytest.mark.triton


def test_a_tiny_m3_generates_what_the_reference_does(tmp_path, triton_device):
    from farspan.kernels.triton.backend import TritonOps

    sparse = {"sparse_topk_blocks": 2, "sparse_num_index_heads": 1, "sparse_index_dim": 32}
    sizes = {"hidden_size": 64, "head_dim": 32, "rotary_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    folder = write_config(tmp_path, m3_config(sparse, **sizes, num_local_experts=4))
    requests = [seeded(1, random_tokens(383), max_tokens=3, top_p=0.9), seeded(2, random_tokens(5), max_tokens=2)]

    engine = small_engine(folder, TritonOps(triton_device, torch.float32), max_num_batched_tokens=300)
    outputs, logits = generate_with_logits(engine, requests)
    oracle = small_engine(folder, ReferenceOps(triton_device, torch.float32), enforce_eager=True)
    expected, expected_logits = generate_with_logits(oracle, requests)
    for request in requests:
        assert outputs[request.id].token_ids == expected[request.id].token_ids
        assert relative_errors(logits[request.id], expected_logits[request.id]).max() < 1e-4
