"""A projection gets a bias from one new layer and one line of a model's file. transformers is the oracle."""

import json
from dataclasses import replace

import torch

from farspan.kernels.interface.vision import Affine
from farspan.model_worker.layers.base import Role, TensorEntry
from farspan.model_worker.layers.linear import Linear
from farspan.model_worker.models import registry
from farspan.model_worker.models.decoder import Architecture
from farspan.model_worker.models.llama import LlamaLayer
from tests.support.checkpoints import CONFIGS, save_random_checkpoint
from tests.support.engines import generate_with_logits, random_tokens, relative_errors, seeded, small_engine


class BiasedLinear(Linear):
    def __init__(self, plain):
        super().__init__(plain.tensors())
        self._biases = {
            name.replace(".weight", ".bias"): TensorEntry(entry.shape[:1], Role.BIAS)
            for name, entry in plain.tensors().items()
        }

    def tensors(self):
        return super().tensors() | self._biases

    def load(self, loader):
        super().load(loader)
        self._affine = Affine(self.weights[0], torch.cat([loader.read_float32(name) for name in self._biases]))

    def __call__(self, x):
        return self._ops.vision.affine(x, self._affine)


class BiasedLayer(LlamaLayer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.qkv_proj, self.o_proj = BiasedLinear(self.qkv_proj), BiasedLinear(self.o_proj)


def test_a_bias_is_checked_loaded_and_replayed_in_graphs(tmp_path, monkeypatch):
    oracle = save_random_checkpoint(tmp_path, CONFIGS["llama3"] | {"attention_bias": True})
    assert oracle.model.layers[0].self_attn.q_proj.bias.abs().max() > 0.01
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_bias": False}))
    family = replace(registry._FAMILIES["llama"], architecture=Architecture(BiasedLayer))
    monkeypatch.setitem(registry._FAMILIES, "llama", family)

    request = seeded(0, random_tokens(126))
    outputs, logits = generate_with_logits(small_engine(tmp_path), [request])
    with torch.no_grad():
        expected = oracle(torch.tensor([request.prompt_ids + outputs[0].token_ids[:-1]])).logits[0, 125:]
    assert relative_errors(logits[0], expected).max() < 1e-4
