"""The parts of `make gpu-check`, in the order in which to run them. docs/gpu.md says what each shows."""

from dataclasses import dataclass

_KERNELS, _WORKER = "tests/kernels/", "tests/model_worker/"


@dataclass(frozen=True)
class Part:
    tests: tuple[str, ...] = ()  # of which those marked `gpu` or `triton` run
    table: str = ""  # of `benchmarks.gpu.tables`, in place of tests
    limit_s: int = 360
    interprets: bool = False  # in a rehearsal: whether `--device cuda` runs the interpreter, or the CPU's kernels
    needs: str = ""  # a module that only `make setup` installs


PARTS = {
    "smoke": Part(("tests/gpu/test_smoke.py",), limit_s=180, interprets=True),
    "weights": Part(("tests/gpu/test_real_weights.py",), interprets=True),
    "invariance": Part(
        (
            _WORKER + "engine/test_gpu_engine.py",
            _WORKER + "engine/test_triton_engine.py",
            _WORKER + "engine/test_hybrid.py",
            _KERNELS + "triton/test_full_size.py",
            _KERNELS + "triton/test_seams.py",
        )
    ),
    "kernels": Part(
        tuple(
            f"{_KERNELS}test_{op}.py"
            for op in (
                "attention",
                "attention_variants",
                "context_parallel",
                "delta_rule",
                "elementwise",
                "linear",
                "moe",
                "msa",
                "norm",
                "rope",
            )
        )
    ),
    "sampling": Part(
        (_KERNELS + "sampling", _WORKER + "sampling/test_distribution.py", _WORKER + "sampling/test_sampler.py")
    ),
    "quantized": Part(
        (
            "tests/gpu/test_quantized_full_size.py",
            _KERNELS + "triton/test_quantized.py",
            _KERNELS + "test_mxfp8_ops.py",
            _KERNELS + "test_fp8_cache.py",
        )
    ),
    "families": Part(
        ("tests/gpu/test_families_full_size.py", _KERNELS + "triton/test_state_tiles.py"), interprets=True
    ),
    "towers": Part((_KERNELS + "vision", _WORKER + "multimodal/vision/test_triton_tower.py")),
    "speculation": Part((_WORKER + "speculation/test_triton.py", _WORKER + "speculation/test_gpu.py")),
    "tiers": Part((_WORKER + "offload/test_same_reply.py",)),
    "ranks": Part((_WORKER + "distributed/test_gpu_ranks.py",)),
    "serving": Part(("tests/system/test_gpu_serving.py",), needs="av"),
    "bench-kernels": Part(table="kernels", interprets=True),
    "bench-engine": Part(table="engine"),
    "bench-offload": Part(table="offload"),
}
