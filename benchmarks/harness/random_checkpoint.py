"""Writes a BF16 checkpoint with random weights, for comparing servers on a model that need not be downloaded.

    python -m benchmarks.harness.random_checkpoint benchmarks/models/gpt-oss-mini FOLDER

It takes any architecture that Farspan serves, and writes the language model's tensors with the values of
`--load-format dummy`. Experts are stacked where the family's releases stack them, since other loaders expect that.
"""

import argparse
import re
import shutil
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from farspan.checkpoint.files import read_json, resolve_checkpoint
from farspan.model_worker.loading.sources import RandomWeights
from farspan.model_worker.models.registry import build_model, model_spec

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_STACKING = ("gpt_oss", "gemma4", "gemma4_text")
_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")


def write_random_checkpoint(config_folder: Path, tokenizer_folder: Path, output: Path) -> None:
    model = build_model(model_spec(read_json(config_folder / "config.json")))
    table = model.tensors()
    source = RandomWeights(table, torch.device("cpu"))
    tensors = {name: source.read(name).bfloat16() for name in table}
    if model.spec.architecture in _STACKING:
        _stack_experts(tensors, model.architecture.interleaves_experts)
    output.mkdir(parents=True, exist_ok=True)
    save_file(tensors, output / "model.safetensors", {"format": "pt"})
    for path in (config_folder / "config.json", *(tokenizer_folder / name for name in _TOKENIZER_FILES)):
        if path.exists():
            shutil.copyfile(path, output / path.name)


def _stack_experts(tensors: dict[str, Tensor], interleaved: bool) -> None:
    groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(_EXPERT.fullmatch, tensors)):
        groups[match[1], match[3]][match[2]].append(match[0])
    for (parent, kind), names in groups.items():
        gate, up, down = (torch.stack([tensors.pop(name) for name in names[it]]) for it in ("gate", "up", "down"))
        gate_up = torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1, 2)
        for part, stack in (("gate_up_proj", gate_up), ("down_proj", down)):
            if kind == "bias":
                tensors[f"{parent}.{part}_bias"] = stack
            else:
                tensors[f"{parent}.{part}"] = stack.mT.contiguous() if interleaved else stack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a folder with a config.json")
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder")
    args = parser.parse_args()
    write_random_checkpoint(args.config, resolve_checkpoint(args.tokenizer, weights=False), args.output)


if __name__ == "__main__":
    main()
