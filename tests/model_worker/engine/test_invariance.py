"""The same request gets the same bits, wherever the work is cut."""

from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from tests.support import invariance
from tests.support.checkpoints import CONFIGS, save_random_checkpoint, write_config
from tests.support.engines import small_engine


def tie_all_block_scores(folder):
    """With index queries of zero, every block scores zero."""
    save_random_checkpoint(folder, CONFIGS["m3_short"])
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    assert [tensor.zero_() for name, tensor in tensors.items() if "index_q_proj" in name]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(
    scope="module",
    params=["granitemoe-bfloat16", "qwen3-float32", "m3_short-bfloat16", "m3_short-float32", "tied-bfloat16"],
)
def case(request, tmp_path_factory):
    name, dtype = request.param.split("-")
    folder = tmp_path_factory.mktemp(name)
    folder = tie_all_block_scores(folder) if name == "tied" else write_config(folder, CONFIGS[name])
    new_engine, requests = partial(small_engine, folder, dtype=dtype), invariance.workload()
    return new_engine, requests, invariance.solo_answers(new_engine(), requests)


def test_batch_mates_and_chunk_sizes_change_nothing(case):
    invariance.check_batches_and_chunks(*case)


def test_prefix_hits_change_nothing(case):
    invariance.check_prefix_hits(*case)


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_nothing(case, overlap):
    invariance.check_preemption(partial(case[0], overlap=overlap))


def test_m3_is_invariant_where_sixteen_blocks_stop_being_all(tmp_path):
    new_engine = partial(small_engine, write_config(tmp_path, CONFIGS["m3"]), dtype="bfloat16")
    requests = invariance.workload([2045, 2049, 2175, 3000])
    expected = invariance.solo_answers(new_engine(), requests)
    invariance.check_batches_and_chunks(new_engine, requests, expected, budgets=(1000, 191))
    invariance.check_prefix_hits(new_engine, requests, expected)
