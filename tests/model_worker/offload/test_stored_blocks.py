"""Blocks that a release stored must open in every later one.

`stored_v1/` holds one block for each of these back ends. If this test fails, the model's identity, the block hash, the
file format or a page layout has changed: migrate the old blocks. Never write these files again.
"""

import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from farspan.kernels.cpu.backend import CpuOps, available_instruction_sets
from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.models.registry import build_model, model_spec
from tests.support.checkpoints import write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import generate_with_logits, relative_errors, seeded, small_engine
from tests.support.ranks import start_group
from tests.support.tiers import block_files

STORED = Path(__file__).with_name("stored_v1")
CONFIG = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "text_config": {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 32,
        "dense_intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "rotary_dim": 16,
        "max_position_embeddings": 1024,
        "moe_layer_freq": [0, 0],
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1],
            "sparse_num_index_heads": 1,
            "sparse_index_dim": 16,
        },
    },
}
REQUEST = seeded(0, [number * number % 61 for number in range(130)], max_tokens=1)


def write_model(folder, **changes):
    """Python's generator gives the same numbers everywhere, and BF16 holds these exactly."""
    rng, tensors, config = random.Random(0), {}, CONFIG | {"text_config": CONFIG["text_config"] | changes}
    for name, entry in sorted(build_model(model_spec(config)).tensors().items()):
        values = [(int(rng.random() * 64) - 32) / 128 for _ in range(entry.size)]
        tensors[name] = torch.tensor(values, dtype=torch.bfloat16).view(entry.shape)
    save_file(tensors, write_config(folder, config) / "model.safetensors")
    return folder


def backend(name):
    if name == "row-major":  # which is the GPU's layout too
        return ReferenceOps(torch.device("cpu"), torch.bfloat16)
    if name not in available_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    return CpuOps(torch.bfloat16, name)


@pytest.mark.parametrize("name", ["row-major", "avx2", "avx2-int16", "avx512", "portable", "avx512-bf16-emulated"])
def test_a_block_of_the_first_release_is_restored_and_gives_the_logits_of_a_computed_one(tmp_path, name):
    ops, folder = backend(name), write_model(tmp_path / "model")
    shutil.copytree(STORED, tmp_path / "kv" / f"farspan-kv-{os.geteuid()}")
    outputs, logits = generate_with_logits(small_engine(folder, ops, kv_offload_dir=str(tmp_path / "kv")), [REQUEST])
    assert outputs[0].num_cached_tokens == 128
    _, expected = generate_with_logits(small_engine(folder, ops), [REQUEST])
    assert relative_errors(logits[0], expected[0]).max() < 0.01


def write_draft(folder):
    save_draft(folder, hidden=32, vocab=512)
    rng, tensors = random.Random(1), load_file(folder / "model.safetensors")
    for name, tensor in sorted(tensors.items()):
        values = [(int(rng.random() * 64) - 32) / 128 for _ in range(tensor.numel())]
        tensors[name] = torch.tensor(values, dtype=torch.bfloat16).view(tensor.shape)
    save_file(tensors, folder / "model.safetensors")
    return eagle3(folder)


@pytest.mark.slow
def test_blocks_of_two_ranks_and_an_unsharded_draft_are_migrated(tmp_path):
    """`stored_v1_ranks/` has one block, in which the leader's file holds both of the draft's KV heads."""
    folder = write_model(tmp_path / "model", vocab_size=512)
    settings = {"dtype": "bfloat16", "cpu_instruction_set": "portable", "kv_cache_memory_bytes": 1 << 22}
    settings["speculative_config"] = write_draft(tmp_path / "draft")
    stored = shutil.copytree(STORED.with_name("stored_v1_ranks"), tmp_path / "kv" / f"farspan-kv-{os.geteuid()}")
    old_files = set(block_files(tmp_path / "kv"))
    with start_group(2, tmp_path) as group:
        computed = group.run(folder, [[130]], **settings)
        migrated, again = (group.run(folder, [[130]], kv_offload_dir=str(stored.parent), **settings) for _ in range(2))
    assert migrated["cached_tokens"] == again["cached_tokens"] == [128]
    assert (
        len(old_files) == len(set(block_files(tmp_path / "kv")) - old_files) == len(block_files(tmp_path / "kv")) == 2
    )
    logits, expected = (torch.tensor(it["draft_logits"]) for it in (migrated, computed))
    assert relative_errors(logits, expected).max() < 0.001
