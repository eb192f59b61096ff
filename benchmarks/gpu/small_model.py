"""Trains an M3 of 6 MB on the bytes of this repository: `python -m benchmarks.gpu.small_model FOLDER`.

Random weights give flat attention and flat logits, which hide errors that a real model shows. It is trained with dense
attention, and its indexers are copies of its first head, so they select the blocks that it attends to.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from farspan.kernels.backend import resolve_device
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.models.registry import build_model, model_spec

ROOT = Path(__file__).parents[2]
CONTEXT, HEAD_DIM, ROTARY_DIM, EXPERTS, THETA = 1024, 64, 32, 4, 1e4
_SPARSE_LAYERS = [0, 1, 1]
CONFIG = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "text_config": {
        "vocab_size": 256,
        "hidden_size": 256,
        "num_hidden_layers": len(_SPARSE_LAYERS),
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": HEAD_DIM,
        "rotary_dim": ROTARY_DIM,
        "rope_theta": THETA,
        "max_position_embeddings": CONTEXT,
        "dense_intermediate_size": 512,
        "intermediate_size": 256,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_layer_freq": _SPARSE_LAYERS,
        "sparse_attention_config": {
            "sparse_attention_freq": _SPARSE_LAYERS,
            "sparse_num_index_heads": 1,
            "sparse_index_dim": HEAD_DIM,
            "sparse_topk_blocks": 4,
            "sparse_local_block": 2,
        },
    },
}
_BODY = "language_model.model."


def repository_text() -> str:
    paths = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("*/farspan/**/*.py"))]
    return "\n".join(path.read_text("utf-8") for path in paths)


def forward(weights: dict[str, Tensor], token_ids: Tensor) -> Tensor:
    """Logits [sequences, tokens, 256]."""
    exponents = torch.arange(0, ROTARY_DIM, 2, device=token_ids.device) / ROTARY_DIM
    angles = torch.arange(token_ids.shape[1], device=token_ids.device)[:, None] / THETA**exponents
    cos, sin = angles.cos(), angles.sin()

    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, weights[f"{name}.weight"])

    def norm(x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], 1 + weights[f"{name}.weight"], 1e-6)

    def heads(x: Tensor, name: str) -> Tensor:
        split = torch.unflatten(linear(x, f"{name}_proj"), 2, (-1, HEAD_DIM)).transpose(1, 2)
        if name.endswith("v"):
            return split
        low, high, rest = norm(split, f"{name}_norm").tensor_split([ROTARY_DIM // 2, ROTARY_DIM], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)

    def mlp(x: Tensor, name: str, parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> Tensor:
        gate, up = linear(x, f"{name}.{parts[0]}").clamp(max=7), linear(x, f"{name}.{parts[1]}").clamp(-7, 7)
        return linear(gate * torch.sigmoid(1.702 * gate) * (up + 1), f"{name}.{parts[2]}")

    def moe(x: Tensor, name: str) -> Tensor:
        scores = linear(x, f"{name}.gate").sigmoid()
        chosen = (scores + weights[f"{name}.e_score_correction_bias"]).topk(2).indices
        shares = 2 * functional.normalize(scores * torch.zeros_like(scores).scatter(2, chosen, 1), p=1, dim=2)
        routed = (shares[..., it, None] * mlp(x, f"{name}.experts.{it}", ("w1", "w3", "w2")) for it in range(EXPERTS))
        return sum(routed, mlp(x, f"{name}.shared_experts"))

    stream = functional.embedding(token_ids, weights[_BODY + "embed_tokens.weight"])
    for number, is_moe in enumerate(_SPARSE_LAYERS):
        layer = f"{_BODY}layers.{number}."
        x = norm(stream, layer + "input_layernorm")
        q, k, v = (heads(x, f"{layer}self_attn.{part}") for part in "qkv")
        mixed = functional.scaled_dot_product_attention(q, k.expand_as(q), v.expand_as(q), is_causal=True)
        stream = stream + linear(mixed.transpose(1, 2).flatten(2), layer + "self_attn.o_proj")
        x = norm(stream, layer + "post_attention_layernorm")
        stream = stream + (moe(x, layer + "block_sparse_moe") if is_moe else mlp(x, layer + "mlp"))
    return linear(norm(stream, _BODY + "norm"), "language_model.lm_head")


def train(folder: Path, device: torch.device, steps: int, batch_size: int) -> float:
    """Saves a checkpoint, and returns the last loss in nats a byte."""
    table, random = build_model(model_spec(CONFIG)).tensors(), torch.Generator().manual_seed(0)
    source, text = RandomWeights(table, device), torch.tensor(list(repository_text().encode()))
    weights = {name: source.read(name).float().requires_grad_() for name in table}
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.0)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 20, math.cos(step / steps * math.pi / 2))
        starts = torch.randint(len(text) - CONTEXT, (batch_size, 1), generator=random)
        window = text[starts + torch.arange(CONTEXT + 1)].to(device)
        loss = functional.cross_entropy(forward(weights, window[:, :-1]).flatten(0, 1), window[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    stored = {name: weights[name.replace("index_", "")].detach()[: it.shape[0]] for name, it in table.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: it.to("cpu", torch.bfloat16) for name, it in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--batch-size", type=int, default=16, help=f"sequences of {CONTEXT} bytes")
    args = parser.parse_args()
    print(f"{train(args.folder, resolve_device(args.device), args.steps, args.batch_size):.2f} nats a byte")


if __name__ == "__main__":
    main()
