"""Four real ranks that split the cache's blocks. M3's two KV heads are each on two of them."""

import shutil
from functools import partial

import pytest
import torch

from farspan.common.errors import StartupError
from farspan.model_worker.tools.plan import make_plan
from tests.support.checkpoints import CONFIGS, m3_config, write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.families import FAMILIES
from tests.support.hybrid import RECURRENT
from tests.support.ranks import SCORED, check_close, config_of, run_case, start_group
from tests.support.tiers import block_files

pytestmark = pytest.mark.slow

DUMMY = {"load_format": "dummy", "language_model_only": True}
LENGTHS = [1022, 510, SCORED, 3]  # the first two replies cross into a block of rank 0's
PAGE = 128 * 128 * 4  # of one head's keys
PAGE_BYTES = 3 * 2 * PAGE // 2 + 2 * PAGE // 4  # on a rank, on average: keys and values, and index keys
SPARSE = {"sparse_topk_blocks": 3}


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with start_group(4, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("m3"), m3_config(SPARSE))


@pytest.fixture(scope="module")
def run(group, m3):
    return partial(group.run, m3, decode_context_parallel_size=2, **DUMMY)


@pytest.fixture(scope="module")
def plain(run):
    return run([LENGTHS, LENGTHS[::-1]], kv_cache_memory_bytes=67 * PAGE_BYTES, probe="count")


@pytest.fixture(scope="module")
def replies(plain):
    return dict(zip(LENGTHS, plain["batches"][0], strict=True))


def without_logits(batch):
    """A step that checks drafts has logits that are not used."""
    return [reply | {"logits": None} for reply in batch]


def test_m3_matches_one_process_and_a_rank_holds_its_part_of_the_cache(m3, plain, replies):
    expected = run_case(config_of(m3, **DUMMY), [LENGTHS])
    check_close(plain, expected)
    assert replies[SCORED]["prompt_logprobs"] == pytest.approx(expected["batches"][0][2]["prompt_logprobs"], abs=1e-3)
    planned = make_plan(config_of(m3, tensor_parallel_size=4, **DUMMY)).layout(4, 2).footprint
    assert (planned.page_bytes, set(plain["weight_bytes"])) == (PAGE_BYTES, {planned.weight_bytes})
    assert {probe["cache_bytes"] for probe in plain["probes"]} == {64 * PAGE_BYTES}


def test_bits_do_not_follow_prefix_hits_batches_chunks_or_graphs(run, plain, replies):
    assert plain["batches"][1][::-1] == plain["batches"][0] and plain["cached_tokens"][-2:] == [384, 896]
    cut = run([[1022], [510, SCORED, 3]], max_num_batched_tokens=200, probe="pad")
    assert cut["batches"][0] + cut["batches"][1] == plain["batches"][0]
    assert 4 in [step["tokens"] for step in cut["probes"][0]["steps"]]  # three decodes and the padding


def test_bits_do_not_follow_preemption(run, replies):
    result = run([[1022, 510]], kv_cache_memory_bytes=12 * PAGE_BYTES)
    assert result["num_preemptions"] > 0 and result["batches"] == [[replies[1022], replies[510]]]


def test_a_rank_scans_a_quarter_of_the_index_and_sends_no_more_for_a_longer_context(run):
    for probe in run([[400], [1500]], probe="count")["probes"]:
        short, *_, long = (step for step in probe["steps"] if step["tokens"] == 1)
        assert (short["index_bytes"], long["index_bytes"]) == (2 * 4 * PAGE // 4, 2 * 12 * PAGE // 4)
        assert short["sent_bytes"] == long["sent_bytes"] > 0


def test_with_only_the_index_keys_split_the_selection_and_so_every_bit_is_as_without(group, tmp_path):
    folder = write_config(tmp_path, m3_config(SPARSE | {"sparse_num_index_heads": 4}, num_key_value_heads=4))
    whole, split = (
        group.run(folder, [[1022]], decode_context_parallel_size=it, probe="count", **DUMMY) for it in (1, 4)
    )
    assert split["batches"] == whole["batches"] and split["identity"] != whole["identity"]
    whole_scan, *_ = (probe["steps"][-1]["index_bytes"] for probe in whole["probes"])
    assert sum(probe["steps"][-1]["index_bytes"] for probe in split["probes"]) == whole_scan


def test_a_ranks_files_hold_only_its_blocks_and_a_lost_one_is_computed_again(run, replies, tmp_path):
    def cached_tokens():
        result = run([[1022]], kv_offload_dir=str(tmp_path))
        assert result["batches"] == [[replies[1022]]]
        return result["cached_tokens"][0]

    assert [cached_tokens(), cached_tokens()] == [0, 896]
    files = block_files(tmp_path)
    assert len(files) == 4 * 8 and sum(path.stat().st_size - 96 for path in files) == 4 * 8 * PAGE_BYTES
    shutil.rmtree(files[0].parents[1])
    assert cached_tokens() == 0


def test_evicted_blocks_come_back_from_host_memory_in_one_restore(run, replies):
    """The device keeps some between them. Steps count as free here, so a second restore would not be made."""
    host_gib = 4 * 12 * PAGE_BYTES / 2**30  # with blocks of full size it would hold five
    result = run([[1022], [510], [640], [1022]], kv_cache_memory_bytes=12 * PAGE_BYTES, kv_offloading_size=host_gib)
    assert result["batches"][3] == [replies[1022]] and result["cached_tokens"][3] == 896


@pytest.mark.parametrize("heads", [(4, 1), (4, 4), (2, 2)], ids=["split", "sharded", "on the leader"])
def test_a_draft_changes_no_reply_and_its_cache_is_stored_with_the_blocks(run, m3, replies, tmp_path, heads):
    save_draft(tmp_path / "draft", heads=heads)
    draft = {"speculative_config": eagle3(tmp_path / "draft", eagle_aux_hidden_state_layer_ids=[0, 1, 2])}
    expected = run_case(config_of(m3, **draft, **DUMMY), [[510]])["draft_logits"]
    for cached in (0, 384):
        result = run([[510]], kv_offload_dir=str(tmp_path / "kv"), probe="pad", **draft)
        assert without_logits(result["batches"][0]) == without_logits([replies[510]])
        assert expected and result["cached_tokens"] == [cached]
        torch.testing.assert_close(result["draft_logits"], expected, rtol=0, atol=1e-3)


def test_sinks_join_the_merge_and_windows_stay_whole(group, tmp_path):
    folder = write_config(tmp_path / "model", FAMILIES["gpt_oss"] | {"num_key_value_heads": 1})
    settings = {"decode_context_parallel_size": 4, "kv_offload_dir": str(tmp_path / "kv"), **DUMMY}
    first, restored = (group.run(folder, [[640, 3]], **settings) for _ in range(2))
    check_close(first, run_case(config_of(folder, **DUMMY), [[640, 3]]))
    assert restored["batches"] == first["batches"] and restored["cached_tokens"] == [512, 0]


def test_a_recurrent_model_drafts_with_its_mtp_head(group, tmp_path):
    config = RECURRENT["qwen3_5_text"] | {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    folder, settings = write_config(tmp_path, config), {"speculative_config": '{"method": "mtp", "adaptive": false}'}
    result = group.run(folder, [[300]], decode_context_parallel_size=2, **settings, **DUMMY)
    expected = run_case(config_of(folder, **settings, **DUMMY), [[300]])
    check_close(result, expected)
    assert expected["draft_logits"]
    torch.testing.assert_close(result["draft_logits"], expected["draft_logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "sizes", "working"),
    [
        (CONFIGS["m3"], (4, 4), "1, 2 with --tensor-parallel-size 2, 2 with --tensor-parallel-size 4"),
        (CONFIGS["qwen3"], (2, 2), "1, 2 with --tensor-parallel-size 4"),
        (FAMILIES["mistral"], (4, 2), "1"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(tmp_path, config, sizes, working):
    settings = dict(zip(("tensor_parallel_size", "decode_context_parallel_size"), sizes, strict=True))
    with pytest.raises(StartupError, match=f"^--decode-context-parallel-size .* the sizes that work are {working}$"):
        make_plan(config_of(write_config(tmp_path, config), **settings, **DUMMY))


def test_a_partly_resident_cache_is_refused(m3):
    with pytest.raises(StartupError, match="--kv-resident-share does not work with --decode-context-parallel-size"):
        config_of(m3, decode_context_parallel_size=2, kv_resident_share=0.5, kv_offloading_size=1)
