"""Ranks on NCCL or RCCL, with graphs and overlap. A group of one makes every call that a larger one does."""

import pytest
import torch

from tests.support.checkpoints import M3_FOR_EIGHT_RANKS, m3_config, write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import relative_errors
from tests.support.ranks import SCORED, config_of, run_case, start_group

pytestmark = pytest.mark.gpu

LENGTHS = [2302, SCORED]


@pytest.mark.parametrize("size", [1, 2, 8])
def test_ranks_match_one_process_and_their_replies_do_not_follow_the_batch(size, tmp_path):
    if torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    folder = write_config(tmp_path / "model", M3_FOR_EIGHT_RANKS)
    with start_group(size, tmp_path, "cuda") as group:
        for quantization, expert_parallel in ((None, False), ("mxfp8", True)):
            settings = {"dtype": "bfloat16", "load_format": "dummy", "language_model_only": True}
            settings |= {"quantization": quantization, "enable_expert_parallel": expert_parallel}
            (expected,) = run_case(config_of(folder, device="cuda", **settings), [LENGTHS])["batches"]
            settings["decode_context_parallel_size"] = 2 if expert_parallel and size > 1 else 1
            (together,) = group.run(folder, [LENGTHS], **settings)["batches"]
            solo = group.run(folder, [[it] for it in LENGTHS], max_num_batched_tokens=255, **settings)["batches"]
            assert together == [batch[0] for batch in solo]
            first_rows = [torch.tensor([reply["logits"][0] for reply in batch]) for batch in (together, expected)]
            assert relative_errors(*first_rows).min() < 0.03  # rounding may change a close choice in one of them

        save_draft(tmp_path / "draft", heads=(8, 8))
        drafted = group.run(folder, [LENGTHS], speculative_config=eagle3(tmp_path / "draft"), **settings)
        assert [it["token_ids"] for it in drafted["batches"][0]] == [it["token_ids"] for it in together]


@pytest.mark.parametrize("context_parallel_size", [1, 2])
def test_a_first_start_of_two_ranks_passes_its_self_check(tmp_path, context_parallel_size):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    folder = write_config(tmp_path, m3_config({"sparse_num_index_heads": 1}, num_key_value_heads=1))
    settings = {"load_format": "dummy", "language_model_only": True, "max_num_batched_tokens": 256}
    settings["decode_context_parallel_size"] = context_parallel_size
    with start_group(2, tmp_path, "cuda") as group:
        (reply,) = group.run(folder, [[70]], warm_up=True, dtype="bfloat16", **settings)["batches"][0]
    assert len(reply["token_ids"]) == 5
