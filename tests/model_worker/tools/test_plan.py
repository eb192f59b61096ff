import pytest

from farspan.common.errors import StartupError
from farspan.kernels.cpu.backend import available_instruction_sets
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.models.registry import build_model, model_spec
from farspan.model_worker.speculation.eagle3.loading import Eagle3
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.load_rank import check_rank, load_rank, rank_backend
from farspan.model_worker.startup.memory import GIB
from farspan.model_worker.tools.plan import make_plan
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
from tests.support import vision_checkpoints
from tests.support.checkpoints import CONFIGS, FULL_M3, MXFP8_CONFIG, held_weight_bytes, write_config
from tests.support.drafts import LAYOUTS, eagle3, save_draft
from tests.support.families import FAMILIES

H200 = 140 * GIB
LAYOUT = "--tensor-parallel-size 8 --decode-context-parallel-size 2"
ALONE = RankInfo(0, 1, 0, 1)


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("m3"), FULL_M3))


def run_plan(*argv):
    command, args = parse_command_line(COMMANDS, ["plan", *argv], {})
    command.run(args)


def released(family, vocab, hidden, width, layers, heads, kv_heads, head_dim, **settings):
    config = FAMILIES[family].get("text_config", FAMILIES[family])
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return config | sizes | dict.fromkeys(("layer_types", "hybrid_layer_pattern", "moe_layer_freq")) | settings


GEMMA4 = {"global_head_dim": 512, "attention_k_eq_v": True}
MIMO = {"v_head_dim": 128, "swa_num_key_value_heads": 8, "n_routed_experts": 256, "moe_intermediate_size": 2048}
GPT_OSS_20B = released("gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, num_local_experts=32)
BILLIONS = {  # as published, without towers and MTP heads
    "7.62": released("qwen2", 152064, 3584, 18944, 28, 28, 4, 128),
    "46.7": released("mixtral", 32000, 4096, 14336, 32, 32, 8, 128),
    "229": released("minimax_m2", 200064, 3072, 1536, 62, 48, 8, 128, num_local_experts=256),
    "20.9": GPT_OSS_20B,
    "117": GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128},
    "30.7": released("gemma4_text", 262144, 5376, 21504, 60, 32, 16, 256, **GEMMA4, num_global_key_value_heads=4),
    "25.2": released("gemma4_moe", 262144, 2816, 2112, 30, 16, 8, 256, **GEMMA4, num_global_key_value_heads=2)
    | {"num_experts": 128, "moe_intermediate_size": 704},
    "309": released("mimo_v2", 152576, 4096, 16384, 48, 64, 4, 192, **MIMO),
    "107": released("glm4_moe", 151552, 4096, 10944, 46, 96, 8, 128, n_routed_experts=128, moe_intermediate_size=1408),
    "295": released("hy3", 120832, 4096, 13312, 80, 64, 8, 128, num_experts=192, moe_intermediate_size=1536),
}


@pytest.mark.parametrize("billions", BILLIONS)
def test_a_released_config_gives_its_parameter_count(billions):
    table = build_model(model_spec(BILLIONS[billions])).tensors()
    assert f"{sum(entry.size for entry in table.values()) / 1e9:.3g}" == billions


def test_gpt_oss_is_planned_with_its_windows_and_with_only_its_experts_in_mxfp4(tmp_path):
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    config = GPT_OSS_20B | {"num_hidden_layers": 2, "quantization_config": quantization}
    plan = make_plan(WorkerConfig(str(write_config(tmp_path, config)), tensor_parallel_size=8), H200)
    assert len(plan.kept.formats) == 2 * 32 * 3 and not list(plan.kept.notes())  # 8 ranks do not divide 90 blocks
    assert plan.layout(1).footprint.page_bytes == 128 * 2 * 8 * 64 * 2  # of the full layer alone
    assert "Windows a sequence" in plan.describe()


@pytest.mark.slow
def test_the_sums_give_m3s_published_sizes(m3, tmp_path):
    plain = make_plan(WorkerConfig(m3), H200).layout
    assert round(plain(1).footprint.weight_bytes / 1e9) == 854
    per_token = [plain(*sizes).footprint.page_bytes // 128 for sizes in ((1, 1), (4, 1), (8, 1), (4, 4), (8, 2))]
    assert per_token == [137_472, 45_312, 45_312, 34_368, 17_184]
    assert [plain(8, size).longest_context for size in (1, 2)] == [483_840, 1_048_576]

    published = write_config(tmp_path, FULL_M3 | {"quantization_config": MXFP8_CONFIG})
    mxfp8 = make_plan(WorkerConfig(str(published), kv_cache_dtype="fp8"), H200).layout
    assert round(mxfp8(1).footprint.weight_bytes / 1e9) == 444
    assert mxfp8(8).footprint.page_bytes // 128 == 45_312 // 2
    assert [mxfp8(size).longest_context for size in (2, 8)] == [0, 1_048_576]


@pytest.mark.parametrize("isa", available_instruction_sets())
@pytest.mark.parametrize("settings", [{}, {"dtype": "float32"}, {"quantization": "mxfp8", "kv_cache_dtype": "fp8"}])
def test_the_sums_are_the_bytes_that_an_engine_holds(tmp_path, settings, isa):
    settings = settings | {"load_format": "dummy", "language_model_only": True, "kv_cache_memory_bytes": 5_000_000}
    config = WorkerConfig(str(write_config(tmp_path, CONFIGS["m3"])), "cpu", isa, **settings)
    planned, engine = make_plan(config).layout(1), start_engine(config, warm_up=False)
    decoder, num_pages = engine.runner.executor.model, engine.scheduler.cache.pool.num_pages
    assert planned.footprint.weight_bytes == held_weight_bytes(decoder)
    assert planned.footprint.page_bytes * num_pages == held_weight_bytes(decoder.new_caches(num_pages))
    assert planned.longest_context == engine.info.max_model_len


@pytest.mark.parametrize("model", [vision_checkpoints.M3, vision_checkpoints.IDEFICS3], ids=["m3", "idefics3"])
def test_a_tower_is_counted_with_its_padding(tmp_path, model):
    config = WorkerConfig(str(write_config(tmp_path, model)), "cpu", "avx512-bf16-emulated", load_format="dummy")
    loaded = load_rank(check_rank(config, rank_backend(config, ALONE), ALONE), None)
    assert make_plan(config).layout(1).footprint.weight_bytes == held_weight_bytes([loaded.model, loaded.tower])


def test_a_draft_is_counted_with_its_padding(tmp_path):
    save_draft(tmp_path / "draft", **LAYOUTS["torchspec"])
    draft = eagle3(tmp_path / "draft", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    settings = {"load_format": "dummy", "language_model_only": True, "speculative_config": draft}
    config = WorkerConfig(str(write_config(tmp_path, CONFIGS["m3"])), "cpu", "avx512-bf16-emulated", **settings)
    runner = start_engine(config, warm_up=False).runner
    draft = runner.executor.draft_model
    held = held_weight_bytes([runner.executor.model, draft]) - held_weight_bytes(draft.target_ids)
    assert make_plan(config).layout(1).footprint.weight_bytes == held


def test_a_plan_may_name_the_instruction_set_of_another_machine(tmp_path):
    folder = str(write_config(tmp_path, CONFIGS["m3"]))
    plans = [make_plan(WorkerConfig(folder, "cpu", isa), H200) for isa in ("neon", "amx-bf16", "avx512-bf16")]
    neon, amx, wide = (plan.layout(1).footprint.weight_bytes for plan in plans)
    assert neon < amx < wide
    with pytest.raises(StartupError, match="unknown instruction set 'sse9'"):
        make_plan(WorkerConfig(folder, "cpu", "sse9"))


@pytest.mark.slow
def test_the_command_marks_the_layout_and_lists_the_others(m3, capsys):
    run_plan(
        m3, "--device-memory=140G", "--quantization=mxfp8", "--enable-expert-parallel", *LAYOUT.split(), "--num-gpus=16"
    )
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "minimax_m3: 427.04 billion parameters, 1,048,576 positions"
    (marked,) = (line.replace(",", "").split() for line in lines if "* 8" in line)
    assert (marked[2], marked[-1]) == ("2", "1048576") and int(marked[-2]) > 4 << 20
    assert sum(line.endswith("does not fit") for line in lines) == 3
    assert "computed, not measured" in lines[-2] and lines[-1] == f"  --workers 2 {LAYOUT}"


def test_the_recommendation_is_the_smallest_worker_that_caches_enough_and_a_refusal_lists_what_fits(tmp_path):
    """It has 15.2 GB of weights, and 57,344 bytes a token."""
    folder = str(write_config(tmp_path, BILLIONS["7.62"] | {"use_sliding_window": False}))

    def plan(gib, length, num_gpus, **settings):
        return make_plan(WorkerConfig(folder, max_model_len=length, **settings), gib * GIB, num_gpus)

    for arguments, expected in (((80, 8192, 8), (8, 1)), ((80, 2_000_000, 8), (4, 2)), ((20, 8192, 9), (4, 2))):
        (fitting := plan(*arguments)).check()
        assert (fitting.recommendation().num_workers, fitting.recommendation().layout.sizes[0]) == expected
        assert "* " not in "".join(fitting.describe().split("\n\n")[1])
    with pytest.raises(StartupError, match=r"no layout holds 3,000,000 tokens on 2 GPUs; .* are \S+ 4$"):
        plan(80, 3_000_000, 2).check()
    with pytest.raises(StartupError, match=r"4 needs more than --num-gpus 2; .* are --tensor-parallel-size 1, .* 2$"):
        plan(80, 8192, 2, tensor_parallel_size=4).check()
    with pytest.raises(StartupError, match="no number of ranks fits"):
        plan(1, 8192, 8).check()
    with pytest.raises(StartupError, match="--num-gpus plans for GPUs"):
        plan(80, 8192, 8, device="cpu")


@pytest.mark.slow
def test_what_does_not_fit_is_refused_as_at_start_up(m3, capsys):
    with pytest.raises(
        StartupError,
        match=r"weights need 10.* each rank has 72\.0 GiB available; .* are \S+ 16,",
    ):
        run_plan(m3, "--device-memory=80G", "--tensor-parallel-size=8")
    assert "   16 " in capsys.readouterr().out
    with pytest.raises(StartupError, match="the sizes that work are"):
        run_plan(m3, "--device-memory=80G", "--tensor-parallel-size=3")


@pytest.mark.slow
def test_m3s_published_draft_leaves_room_for_a_million_tokens_on_eight_gpus(m3, tmp_path, monkeypatch):
    sizes = {"hidden_size": 6144, "intermediate_size": 18432, "num_attention_heads": 64, "head_dim": 128}
    sizes |= {"vocab_size": 200_064, "draft_vocab_size": 200_064, "max_position_embeddings": 1 << 20}
    write_config(tmp_path, sizes | {"model_type": "llama", "num_hidden_layers": 1, "fc_norm": True})
    monkeypatch.setattr(Eagle3, "_check_tensors", lambda self, folder: None)  # they would take 6.5 GB
    config = WorkerConfig(m3, quantization="mxfp8", speculative_config=eagle3(tmp_path))
    layout = make_plan(config, H200).layout
    assert [layout(8, size).cached_tokens // 100_000 for size in (1, 2)] == [14, 33]
