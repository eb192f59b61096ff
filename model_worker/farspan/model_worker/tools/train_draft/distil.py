"""The whole of `farspan train-draft`: answer the prompts, fit a draft to the answers, and save it."""

import gc
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from farspan.common.errors import StartupError
from farspan.kernels.backend import resolve_device
from farspan.model_worker.config.speculative import SpeculativeConfig
from farspan.model_worker.config.training import TrainingConfig
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.host.progress import progress
from farspan.model_worker.models.decoder import CausalLM
from farspan.model_worker.models.spec import MlpSpec, ModelSpec
from farspan.model_worker.sampling import SamplingParams
from farspan.model_worker.speculation.eagle3.spec import HEAD, LAYER, OFFSETS, default_aux_layers, draft_spec
from farspan.model_worker.speculation.methods import Speculation
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.tools.train_draft.batches import Batcher, choose_vocabulary
from farspan.model_worker.tools.train_draft.corpus import AuxRecorder, Corpus, replies
from farspan.model_worker.tools.train_draft.fitting import cumulative_acceptance, fit
from farspan.model_worker.tools.train_draft.network import DraftNetwork

_ANSWERING_SHARE = 0.5  # of the time
_FITTING_END = 0.99
_MAX_HELD_OUT = 64  # replies
_MAX_VALUE_WIDTH = 1024  # the newest token must pass through the values, but they also fill the cache


def train_draft(
    worker: WorkerConfig, config: TrainingConfig, prompts: Sequence[Sequence[int]], stop_token_ids: Sequence[int]
) -> list[float]:
    """Returns `cumulative_acceptance` on replies that were held out. Raises `StartupError`."""
    began, seconds = time.monotonic(), 60 * config.minutes
    _claim(config.output)
    corpus, target, tensors = answer(worker, config, prompts, stop_token_ids, began + _ANSWERING_SHARE * seconds)
    gc.collect()  # the model's memory is the draft's now
    if len(corpus.examples) < 2:
        raise StartupError("the model gave too few replies of two tokens or more to train on")
    num_held_out = min(_MAX_HELD_OUT, len(corpus.examples) // 20 + 1)
    examples, held_out = corpus.examples[:-num_held_out], corpus.examples[-num_held_out:]
    num_tokens = sum(len(example.top_token_ids) for example in examples)

    values, device = draft_config(target.spec, config.draft_vocab_size), resolve_device(worker.device)
    spec = draft_spec(values, target.spec)
    target_ids = choose_vocabulary(examples, spec.vocab_size, spec.draft_vocab_size)
    head = tensors[target.embedding.head_name][target_ids]
    final_norm = target.norm.weight_from(tensors[target.norm.name])
    torch.manual_seed(config.seed)
    network = DraftNetwork(spec, tensors[target.embedding.name].to(device), head.to(device), final_norm)
    batcher = Batcher(corpus, target_ids, spec.vocab_size, device)
    with _progress(f"Training on {len(examples):,} replies, {num_tokens:,} tokens") as report:
        fit(network, batcher, examples, config.max_epochs, began + _FITTING_END * seconds, report)
    save(config.output, values, network, head, target_ids, spec.vocab_size)
    return cumulative_acceptance(network, batcher.batches(held_out))


def answer(
    worker: WorkerConfig,
    config: TrainingConfig,
    prompts: Sequence[Sequence[int]],
    stop_token_ids: Sequence[int],
    deadline: float,
) -> tuple[Corpus, CausalLM, dict[str, Tensor]]:
    """The corpus, the model without its weights, and those of its tensors that a draft starts from."""
    found: list[tuple[CausalLM, AuxRecorder]] = []

    def listen(target: CausalLM) -> Speculation:
        borrowed = {target.embedding.name, target.embedding.head_name, target.norm.name}
        found.append((target, AuxRecorder(default_aux_layers(len(target.layers)), borrowed)))
        return Speculation(SpeculativeConfig("eagle3", 0), *found[0])

    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the kernels have threads of their own
    engine = start_engine(replace(worker, enable_prefix_caching=False), warm_up=False, speculation=listen)
    (target, recorder), began = found[0], time.monotonic()
    if (longest := max(map(len, prompts))) + 2 > engine.info.max_model_len:
        raise StartupError(f"a prompt has {longest} tokens, and the context holds {engine.info.max_model_len}")
    corpus = Corpus(config.output, len(recorder.aux_layers) * target.spec.hidden_size)
    stops = tuple(token for token in stop_token_ids if token < target.spec.vocab_size)
    params = SamplingParams(max_tokens=config.max_tokens, stop_token_ids=stops, seed=config.seed << 32)
    with _progress(f"Answering {len(prompts):,} prompts") as report:
        for number, (prompt, reply) in enumerate(replies(engine, prompts, params, config.max_replies, deadline), 1):
            aux_states = recorder.take([*prompt, *reply.token_ids])
            if len(reply.token_ids) > 1:
                corpus.add(prompt, reply, aux_states)
            by_count = number / config.max_replies if config.max_replies else 0
            report(min(1, max(by_count, (time.monotonic() - began) / max(deadline - began, 1e-3))))
    torch.set_num_threads(num_threads)
    return corpus, target, recorder.tensors


def draft_config(target: ModelSpec, draft_vocab_size: int | None) -> dict[str, object]:
    """One Llama layer of the target's width, in SpecForge's layout."""
    attention, mlp = target.layers[0].attention, target.layers[0].mlp
    divisors = [count for count in range(1, attention.num_heads + 1) if attention.num_heads % count == 0]
    num_kv_heads = max((count for count in divisors if count * attention.head_dim <= _MAX_VALUE_WIDTH), default=1)
    usual_vocab_size = min(target.vocab_size, 32768, max(1024, target.vocab_size // 6 // 1024 * 1024))
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": mlp.width if isinstance(mlp, MlpSpec) else 3 * target.hidden_size,
        "num_attention_heads": attention.num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_eps,
        "rope_theta": target.rope.theta,
        "max_position_embeddings": target.max_positions,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": draft_vocab_size or usual_vocab_size,
        "tie_word_embeddings": False,
        "fc_norm": True,
        "norm_output": True,
        "torch_dtype": "bfloat16",
    }


def save(
    folder: Path, values: dict[str, object], network: DraftNetwork, head: Tensor, target_ids: Tensor, vocab_size: int
) -> None:
    """The embedding is left out, which in this layout means the target's."""
    weights: dict[str, Tensor] = {**network.weights, HEAD: head}
    tensors = {name.replace(LAYER, "midlayer."): it.detach().to("cpu", torch.bfloat16) for name, it in weights.items()}
    tensors[OFFSETS] = target_ids - torch.arange(len(target_ids))
    tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, target_ids, True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(values, indent=2) + "\n")


def _claim(folder: Path) -> None:
    """Before an hour's work, see that it can be saved, and that nothing will be overwritten."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise StartupError(f"--output {folder} is not empty")
        Corpus(folder, 0)
    except OSError as error:
        raise StartupError(f"cannot write to --output {folder}: {error.strerror}") from None


@contextmanager
def _progress(task: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the share that is done."""
    shown = 0
    with progress(task, 1000) as advance:

        def report(share: float) -> None:
            nonlocal shown
            advance(round(1000 * share) - shown)
            shown = round(1000 * share)

        yield report
