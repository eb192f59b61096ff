import codecs
import json
import os
import subprocess
import sys

import pytest
import torch

from farspan.common.errors import StartupError
from farspan.model_worker.models.registry import model_spec
from farspan.model_worker.speculation.eagle3.spec import LAYER, draft_spec
from farspan.model_worker.tools.train_draft.network import Batch, DraftNetwork
from farspan.services.cli.prompt_file import read_prompts
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.checkpoints import CONFIGS, save_random_checkpoint
from tests.support.drafts import LAYOUTS, eagle3, plain_draft_logits, save_draft
from tests.support.engines import answers, seeded, small_engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_random_checkpoint(folder, CONFIGS["llama3"])
    write_byte_tokenizer(folder)
    return folder


def train(folder, *flags):
    command = [sys.executable, "-m", "farspan", "train-draft", folder, *flags]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


@pytest.mark.slow
def test_a_trained_draft_is_accepted_on_new_prompts_and_changes_no_reply(folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"Question {number * 7919}\n" for number in range(130)))
    (tmp_path / "new.txt").write_text("Question 11\nQuestion 2222\nQuestion 333333\n")
    flags = ["--prompts", tmp_path / "prompts.txt", "--output", tmp_path / "draft", "--draft-vocab-size=400"]
    done = train(folder, *flags, "--max-replies=130", "--max-tokens=48", "--max-epochs=8")
    assert done.returncode == 0 and "--speculative-config" in done.stdout, done.stderr
    assert sorted(path.name for path in (tmp_path / "draft").iterdir()) == ["config.json", "model.safetensors"]
    assert "is not empty" in train(folder, *flags).stderr

    prompts, _ = read_prompts(tmp_path / "new.txt", str(folder), None)
    requests = [seeded(number, prompt, max_tokens=48, temperature=0) for number, prompt in enumerate(prompts)]
    engine = small_engine(folder, speculative_config=eagle3(tmp_path / "draft", num_speculative_tokens=1))
    assert answers(engine.generate(requests)) == answers(small_engine(folder).generate(requests))
    assert engine.speculation_counts.num_accepted_tokens > 0.2 * engine.speculation_counts.num_draft_tokens  # not 1/515


def test_the_network_that_is_trained_is_the_draft_that_is_served(tmp_path):
    """Two sequences in a batch, whose tokens are the draft's own guesses so that it unrolls to the end."""
    weights, layout = save_draft(tmp_path, **LAYOUTS["torchspec"]), LAYOUTS["torchspec"]
    spec = draft_spec(json.loads((tmp_path / "config.json").read_text()), model_spec(CONFIGS["llama3"]))
    network = DraftNetwork(spec, weights["embed_tokens"], weights["lm_head"], weights["norm"])
    for name, weight in network.weights.items():
        weight.data = weights[name.removeprefix(LAYER).removesuffix(".weight")]
    torch.manual_seed(0)
    rows, expected = [], []
    for length in (9, 5):
        aux_states, known, guesses = torch.randn(length + 2, 384), torch.randint(515, (length,)).tolist(), []
        for _ in range(3):
            logits = plain_draft_logits(weights, layout, aux_states[: length - 1].chunk(3, 1), known, [*guesses, 0])
            guesses.append(int(logits[-1].argmax()))
        expected.append(logits)
        whole, positions = torch.tensor(known + guesses), torch.arange(length + 2)
        scored = (positions >= length - 2) & (positions <= length)
        rows.append((aux_states, whole[1:], positions, scored, whole.roll(-2)[:-1]))
    aux_states, token_ids, positions, scored, labels = map(torch.cat, zip(*rows, strict=True))
    steps = list(network.unroll(Batch(aux_states, token_ids, positions, [11, 7], scored, labels, None, None), 3))
    assert len(steps) == 3
    for step, (entries, logits) in enumerate(steps):
        places = [entries.tolist().index(origin + step) for origin in (7, 11 + 3)]
        torch.testing.assert_close(logits[places], torch.stack([it[step] for it in expected]), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", codecs.BOM_UTF8 + "Café?\r\n\r\n  {x}\r\n".encode()),
        ("a.txt", "Café?\r\n{x}".encode("utf-16")),
        (
            "a.JSONL",
            b'{"prompt": "Caf\\u00e9?"}\n\n{"messages": [{"role": "user", "content": "{x}"}], "tools": null}\n',
        ),
        ("a.jsonl", '"Café?"\n"{x}"'.encode()),
    ],
)
def test_prompt_files_as_people_save_them(folder, tmp_path, name, data):
    (tmp_path / "plain").write_text("Café?\n{x}\n", encoding="utf-8")
    (tmp_path / name).write_bytes(data)
    prompts, _ = read_prompts(tmp_path / name, str(folder), None)
    assert prompts == read_prompts(tmp_path / "plain", str(folder), None)[0] and len(prompts) == 2


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n \n", "has no prompts"),
        (b'"Caf\xe9"', "not UTF-8"),
        (b'"fine"\n\n{"prompt": ', "line 3"),
        (b'{"text": "hi"}', 'line 1: expected a string, or an object with "messages"'),
        (b'{"messages": [{"role": "king", "content": "hi"}]}', "line 1: messages[0].role"),
    ],
)
def test_a_bad_prompt_file_is_refused_with_its_line(folder, tmp_path, data, words):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(StartupError) as caught:
        read_prompts(tmp_path / "a.jsonl", str(folder), None)
    assert words in str(caught.value)
