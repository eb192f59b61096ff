"""Groups of real processes against one process."""

import functools
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from farspan.kernels.cpu.backend import available_instruction_sets
from farspan.model_worker.tools.plan import make_plan
from tests.support import vision_checkpoints
from tests.support.checkpoints import CONFIGS, M3_FOR_EIGHT_RANKS, save_as_mxfp8, save_random_checkpoint, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.engines import relative_errors
from tests.support.quantized_checkpoints import M3_MIXTURE, save_quantized
from tests.support.ranks import SCORED, WITH_IMAGE, check_close, config_of, run_case, start_group

pytestmark = pytest.mark.slow

LONG = [[2302, 70]]  # the first reply chooses among 18 blocks, and crosses into a 19th
SHORT = [[130, 7]]

with_and_without_experts = pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp", "ep"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_random_checkpoint(root / "m3", M3_FOR_EIGHT_RANKS)
    save_as_mxfp8(root / "m3", root / "m3_mxfp8")
    return root


@pytest.fixture(scope="module")
def group_of(tmp_path_factory):
    with ExitStack() as groups:
        yield functools.cache(lambda size: groups.enter_context(start_group(size, tmp_path_factory.mktemp("ranks"))))


@pytest.fixture(params=[2, 4, 8])
def group(request, group_of):
    return group_of(request.param)


@functools.cache
def alone(folder, lengths, **settings):
    return run_case(config_of(folder, **settings), [lengths])


def check_matches_one_process(group, folder, batches, expert_parallel, **settings):
    result = group.run(folder, batches, enable_expert_parallel=expert_parallel, **settings)
    check_close(result, alone(folder, tuple(batches[0]), **settings))
    return result


def m3_bytes(size, expert_parallel, matrix_bytes, value_bytes):
    """One rank's share of `M3_FOR_EIGHT_RANKS`, counted without the loader's tables."""
    hidden, head, kv_heads = 128, 128, max(1, 4 // size)
    attention = 3 * (2 * 8 // size + 2 * kv_heads) * head * hidden
    indexers = 2 * (kv_heads + 1) * head * hidden
    mlps = 3 * hidden * (512 + 2 * (8 + 1) * 256) // size
    vocabulary = 2 * -(-515 // size) * hidden
    in_float32 = 7 * hidden + (2 + 4 + 4) * head + 2 * 8 * (hidden + 1) + (2 * 8 if expert_parallel else 0)
    return (attention + indexers + mlps) * matrix_bytes + vocabulary * value_bytes + 4 * in_float32


def check_weight_bytes(result, folder, unpadded, **settings):
    """The plan is right for a GPU, which pads nothing, and for the CPU. It leaves out the map of held experts."""
    config = config_of(folder, tensor_parallel_size=len(result["weight_bytes"]), language_model_only=True, **settings)
    on_gpu, on_cpu = (
        make_plan(replace(config, device=device), 1 << 34).layout(config.tensor_parallel_size).footprint.weight_bytes
        for device in ("cuda", "cpu")
    )
    held_experts = 64 * config.enable_expert_parallel
    assert on_gpu + held_experts == unpadded
    assert set(result["weight_bytes"]) == {on_cpu + held_experts}


@with_and_without_experts
@pytest.mark.parametrize("isa", available_instruction_sets())
def test_narrow_shards_are_counted_in_every_layout_of_panels(group_of, folders, isa, expert_parallel):
    for quantization, matrix_bytes in ((None, 2), ("mxfp8", 33 / 32)):
        settings = {"dtype": "bfloat16", "quantization": quantization, "enable_expert_parallel": expert_parallel}
        result = group_of(8).run(folders / "m3", [], cpu_instruction_set=isa, **settings)
        unpadded = m3_bytes(8, expert_parallel, matrix_bytes, 2)
        check_weight_bytes(result, folders / "m3", unpadded, cpu_instruction_set=isa, **settings)


@with_and_without_experts
@pytest.mark.parametrize(("name", "matrix_bytes"), [("m3", 4), ("m3_mxfp8", 33 / 32)])
def test_m3_matches_one_process_past_sixteen_blocks(group, folders, name, matrix_bytes, expert_parallel):
    result = check_matches_one_process(group, folders / name, LONG, expert_parallel)
    expected = m3_bytes(group.size, expert_parallel, matrix_bytes, 4)
    check_weight_bytes(result, folders / name, expected, enable_expert_parallel=expert_parallel)


@with_and_without_experts
def test_quantizing_at_load_gives_the_same_model_in_every_layout(group, folders, expert_parallel):
    result = check_matches_one_process(group, folders / "m3", SHORT, expert_parallel, quantization="mxfp8")
    expected = m3_bytes(group.size, expert_parallel, 33 / 32, 4)
    check_weight_bytes(result, folders / "m3", expected, quantization="mxfp8", enable_expert_parallel=expert_parallel)


@with_and_without_experts
def test_mixed_formats_match_one_process_where_slices_cut_blocks(group_of, tmp_path, expert_parallel):
    """On four ranks the widths are 48, 16 and 24, in groups of up to 64."""
    save_random_checkpoint(tmp_path / "original", CONFIGS["m3_short"])
    save_quantized(tmp_path / "original", tmp_path, M3_MIXTURE)
    check_matches_one_process(group_of(4), tmp_path, SHORT, expert_parallel)


def test_bfloat16_stays_as_close_to_float32_as_in_one_process(group, folders):
    result = group.run(folders / "m3", LONG, dtype="bfloat16", enable_expert_parallel=True)
    check_weight_bytes(
        result, folders / "m3", m3_bytes(group.size, True, 2, 2), dtype="bfloat16", enable_expert_parallel=True
    )
    for reply, expected in zip(result["batches"][0], alone(folders / "m3", tuple(LONG[0]))["batches"][0], strict=True):
        assert relative_errors(torch.tensor(reply["logits"]), torch.tensor(expected["logits"])).median() < 0.03


@pytest.mark.parametrize(("size", "expert_parallel"), [(2, False), (4, False), (4, True), (8, True)])
def test_replies_are_bit_identical_whatever_the_batch_and_the_chunks(group_of, folders, size, expert_parallel):
    """Steps of over 512 tokens add their shares by the second method, and the others by the first."""
    group, lengths, settings = group_of(size), [600, 3], {"enable_expert_parallel": expert_parallel}
    together, from_cache = group.run(folders / "m3", [lengths, lengths[::-1]], **settings)["batches"]
    solo = group.run(folders / "m3", [[it] for it in lengths], max_num_batched_tokens=255, **settings)["batches"]
    assert together == from_cache[::-1] == [batch[0] for batch in solo]


def test_eight_ranks_that_split_m3s_cache_match_one_process_past_sixteen_blocks(group_of, folders):
    result = group_of(8).run(folders / "m3", LONG, enable_expert_parallel=True, decode_context_parallel_size=2)
    check_close(result, alone(folders / "m3", tuple(LONG[0])))


def test_the_ranks_score_a_prompt_as_one_process_does(group_of, folders):
    ours, expected = group_of(2).run(folders / "m3", [[SCORED]]), alone(folders / "m3", (SCORED,))
    scores, expected_scores = (it["batches"][0][0]["prompt_logprobs"] for it in (ours, expected))
    assert len(scores) == SCORED - 1 and scores == pytest.approx(expected_scores, abs=1e-3)


def test_the_layout_and_the_cache_dtype_count_in_the_identity(group_of, folders):
    variants = [{}, {}, {"enable_expert_parallel": True}, {"kv_cache_dtype": "fp8"}]
    first, again, *others = (group_of(2).run(folders / "m3", [], **settings)["identity"] for settings in variants)
    assert first == again and len({first, *others}) == 3


@with_and_without_experts
@pytest.mark.parametrize("quantization", [None, "mxfp8"])
def test_stacked_experts_and_a_tied_head_divide(group_of, tmp_path, expert_parallel, quantization):
    config = CONFIGS["granitemoe"] | {"num_attention_heads": 8, "intermediate_size": 256}
    settings = {"load_format": "dummy", "quantization": quantization}
    check_matches_one_process(group_of(4), write_config(tmp_path, config), SHORT, expert_parallel, **settings)


@with_and_without_experts
def test_a_shared_expert_of_another_width_is_added_once(group_of, tmp_path, expert_parallel):
    config = M3_FOR_EIGHT_RANKS | {"text_config": M3_FOR_EIGHT_RANKS["text_config"] | {"shared_intermediate_size": 384}}
    settings = {"load_format": "dummy", "language_model_only": True}
    check_matches_one_process(group_of(2), write_config(tmp_path, config), SHORT, expert_parallel, **settings)


def test_the_leaders_image_embeddings_reach_every_rank(group_of, tmp_path):
    folder, batches = write_config(tmp_path, vision_checkpoints.M3), [[WITH_IMAGE, 7]]
    check_matches_one_process(group_of(2), folder, batches, True, load_format="dummy", max_num_batched_tokens=8)


@pytest.mark.parametrize(
    ("layout", "size", "is_sharded"),
    [("specforge", 2, True), ("torchspec", 4, True), ("speculators", 4, True), ("specforge", 8, False)],
)
def test_a_draft_is_sharded_if_the_ranks_divide_it_and_gives_one_processs_logits(
    group_of, folders, tmp_path, layout, size, is_sharded
):
    """Its 4 heads share 2 KV heads. SpecForge's borrows the embedding, and no vocabulary divides evenly."""
    save_draft(tmp_path, **LAYOUTS[layout] | ({"draft_vocab_size": 201} if layout == "specforge" else {}))
    draft, folder = eagle3(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2]), folders / "m3_mxfp8"
    plain, drafted = (group_of(size).run(folder, SHORT, speculative_config=it) for it in (None, draft))
    assert drafted["identity"] == plain["identity"]
    for reply, expected in zip(drafted["batches"][0], plain["batches"][0], strict=True):
        assert reply["token_ids"] == expected["token_ids"]
    expected = alone(folder, tuple(SHORT[0]), speculative_config=draft)
    assert expected["draft_logits"]
    torch.testing.assert_close(drafted["draft_logits"], expected["draft_logits"], rtol=0, atol=1e-3)
    leaders, *others = (
        now - before for now, before in zip(drafted["weight_bytes"], plain["weight_bytes"], strict=True)
    )
    whole = expected["weight_bytes"][0] - alone(folder, tuple(SHORT[0]))["weight_bytes"][0]
    assert (set(others), leaders < 0.8 * whole) == ({leaders} if is_sharded else {0}, is_sharded)


def test_three_ranks_add_shares_that_do_not_divide_evenly(tmp_path):
    folder = write_config(tmp_path / "model", CONFIGS["qwen3"] | {"num_attention_heads": 6, "num_key_value_heads": 3})
    with start_group(3, tmp_path) as three:
        result = check_matches_one_process(three, folder, [[601]], False, load_format="dummy")
        chunked = three.run(folder, [[601]], load_format="dummy", max_num_batched_tokens=100)
    assert chunked["batches"] == result["batches"]
