"""Random EAGLE3 drafts in each layout, and the draft's maths in plain torch."""

import json

import torch
from safetensors.torch import save_file

LAYOUTS = {
    "specforge": {"prefix": "midlayer.", "draft_vocab_size": 200, "embedding": False},
    "torchspec": {"prefix": "layers.0.", "fc_norm": True, "norm_output": True},
    "speculators": {"prefix": "layers.0.", "draft_vocab_size": 300, "norm_before_fc": True, "nested": True},
}


def save_draft(
    folder, prefix="layers.0.", embedding=True, nested=False, hidden=128, vocab=515, heads=(4, 2), **options
):
    """Returns its tensors, named without the layer's prefix. A smaller vocabulary always has tokens 0 to 9."""
    generator = torch.Generator().manual_seed(7)
    draft_vocab, taps = options.setdefault("draft_vocab_size", vocab), 3

    def matrix(rows, columns):
        return (torch.randn(rows, columns, generator=generator) / columns**0.5).bfloat16()

    def norm(width=hidden):
        return (1 + 0.2 * torch.randn(width, generator=generator)).bfloat16()

    queries, keys = (64 * count for count in heads)
    layer = {f"self_attn.{x}_proj": matrix(rows, 2 * hidden) for x, rows in (("q", queries), ("k", keys), ("v", keys))}
    layer |= {"self_attn.o_proj": matrix(hidden, queries), "mlp.down_proj": matrix(hidden, 96)}
    layer |= {"mlp.gate_proj": matrix(96, hidden), "mlp.up_proj": matrix(96, hidden)}
    layer |= {name: norm() for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
    outer = {"fc": matrix(hidden, taps * hidden), "norm": norm(), "lm_head": matrix(draft_vocab, hidden)}
    outer |= {"embed_tokens": matrix(vocab, hidden)} if embedding else {}
    outer |= {f"fc_norm.{tap}": norm() for tap in range(taps) if options.get("fc_norm")}
    outer |= {"input_norm": norm(taps * hidden)} if options.get("norm_before_fc") else {}
    ids = torch.cat([torch.arange(10), 10 + torch.randperm(vocab - 10, generator=generator)])[:draft_vocab].sort()[0]
    maps = {"d2t": ids - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(vocab), ids)}
    tensors = {f"{prefix}{name}.weight": it for name, it in layer.items()} | {
        f"{n}.weight": t for n, t in outer.items()
    }

    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": hidden, "intermediate_size": 96}
    config |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "head_dim": 64, "vocab_size": vocab}
    config |= {"rope_theta": 5e4, "rms_norm_eps": 1e-5, "max_position_embeddings": 2048}
    if nested:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
    else:
        config["architectures"] = ["LlamaForCausalLMEagle3"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | options))
    save_file(tensors | (maps if draft_vocab < vocab else {}), folder / "model.safetensors")
    return {name: it.float() for name, it in (layer | outer).items()} | {"ids": ids}


def eagle3(folder, **settings):
    """A value for `speculative_config`."""
    return json.dumps({"method": "eagle3", "model": str(folder), "adaptive": False, **settings})


def plain_draft_logits(weights, layout, taps, token_ids, guesses):
    """The logits before each of `guesses`. `taps` are those of every token but the last. Nothing is cached."""

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[name]

    def heads(x, part, rotate=True):
        x = (x @ weights[f"self_attn.{part}_proj"].T).view(len(x), -1, 64).transpose(0, 1)
        angles = torch.arange(x.shape[1])[:, None] * 5e4 ** (-torch.arange(32) / 32)
        turned = torch.complex(x[..., :32], x[..., 32:]) * torch.polar(torch.ones_like(angles), angles)
        return (torch.cat([turned.real, turned.imag], -1) if rotate else x).repeat_interleave(4 // len(x), 0)

    if layout.get("fc_norm"):
        taps = [norm(tap, f"fc_norm.{number}") for number, tap in enumerate(taps)]
    joined = torch.cat(taps, 1)
    states = (norm(joined, "input_norm") if layout.get("norm_before_fc") else joined) @ weights["fc"].T
    token_ids, results = list(token_ids[1:]), []
    for guess in guesses:
        x = torch.cat([norm(weights["embed_tokens"][token_ids], "input_layernorm"), norm(states, "hidden_norm")], 1)
        scores = heads(x, "q")[:, -1:] @ heads(x, "k").transpose(1, 2) / 8
        mixed = (scores.softmax(-1) @ heads(x, "v", rotate=False)).flatten()
        stream = norm(states[-1], "hidden_norm") if layout.get("nested") else states[-1]
        stream = stream + weights["self_attn.o_proj"] @ mixed
        inner = norm(stream, "post_attention_layernorm")
        gated = torch.nn.functional.silu(weights["mlp.gate_proj"] @ inner) * (weights["mlp.up_proj"] @ inner)
        stream = stream + weights["mlp.down_proj"] @ gated
        results.append(weights["lm_head"] @ norm(stream, "norm"))
        states = torch.cat([states, (norm(stream, "norm") if layout.get("norm_output") else stream)[None]])
        token_ids.append(guess)
    return torch.stack(results)
