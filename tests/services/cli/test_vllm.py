"""vLLM's command lines and config files."""

import json
import os
import shlex

import pytest
from huggingface_hub import constants

from farspan.model_worker.config.speculative import parse_speculative_config
from farspan.services.cli.commands import COMMANDS, serve, worker
from farspan.services.cli.flags import parse_command_line, to_environ, without_secrets
from farspan.services.cli.revisions import settle_revisions
from farspan.services.cli.vllm_flags import VLLM_FLAGS
from farspan.services.gateway import service as gateway_service

M3 = """org/m3 --block-size 128 --tensor-parallel-size 8 --enable-expert-parallel --tool-call-parser minimax_m3
    --enable-auto-tool-choice --reasoning-parser minimax_m3 --mm-encoder-attn-backend FLASHINFER
    --mm-processor-cache-type shm --mm-encoder-tp-mode data --speculative-config
    '{"method": "eagle3", "model": "org/draft", "num_speculative_tokens": 3, "attention_backend": "FLASH_ATTN"}'"""


def parse(line, **environ):
    return parse_command_line(COMMANDS, ["serve", *shlex.split(line)], environ)[1]


def refusal(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        parse(line)
    (message,) = capsys.readouterr().err.splitlines()
    assert "hidden" not in message
    return message


def child(args, name, **environ):
    service = next(it for it in serve.services_of(args, lambda name: f"unix:{name}") if it.name == name)
    assert "hidden" not in str(service.argv)
    return parse_command_line(COMMANDS, [service.command, *service.argv], environ | dict(service.environ))


def test_the_line_for_m3_reaches_the_worker():
    args = parse(M3, FARSPAN_DEVICE="cpu")
    config = worker.config_of(child(args, "worker")[1])
    assert (config.model, config.tensor_parallel_size, config.enable_expert_parallel) == ("org/m3", 8, True)
    assert parse_speculative_config(config.speculative_config).num_speculative_tokens == 3
    assert args.ignored_flags[:3] == ("--block-size", "--enable-auto-tool-choice", "--reasoning-parser")
    assert len(args.ignored_flags) == 6


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--model a_b/c -tp 2 -ep -q=int8",
            "a_b/c --tensor-parallel-size 2 --enable-expert-parallel --quantization int8",
        ),
        ("--max_num_seqs=3 --no_enable_prefix_caching", "--max-num-seqs 3 --no-enable-prefix-caching"),
        ("--dtype auto --kv-cache-dtype fp8_e4m3 --load-format safetensors", "--kv-cache-dtype fp8"),
        ("--max-model-len -1", "--max-model-len auto"),
        ("--hf_overrides.a_b.c 4 --hf-overrides.d=e", """--hf-overrides '{"a_b": {"c": 4}, "d": "e"}'"""),
        ("""--allowed-origins '["*", "http://a"]'""", "--allowed-origins * http://a"),
        ("--trust-remote-code m -O3 -cc.mode=3 -pp 1 --no-enable-lora --cudagraph-capture-sizes 1 2", "m"),
        ("--api-key hidden org/m", "org/m --api-key=hidden"),
        ("--served-model-name n m --port 1", "m --served-model-name=n --port=1"),
        ("--chat-template '-x=1 y'", "'--chat-template=-x=1 y'"),
        ("--api-key old --api-key new", "--api-key new"),
    ],
)
def test_spellings(theirs, ours):
    assert vars(parse(theirs)) | {"ignored_flags": ()} == vars(parse(ours))


def test_auto_overrides_a_variable_in_the_worker_too():
    environ = {"FARSPAN_MAX_MODEL_LEN": "99", "FARSPAN_DEVICE": "cpu"}
    args = child(parse("--max-model-len auto", **environ), "worker", **environ)[1]
    assert worker.config_of(args).max_model_len is None


def test_no_foreign_flag_is_one_of_ours():
    assert not VLLM_FLAGS.keys() & {name for flag in serve.COMMAND.flags for name in (flag.name, *flag.aliases)}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--enable-lora", "merge the adapter"),
        ("--lora-modules a=b c=d", "merge the adapter"),
        ("-dp 2", "--workers"),
        ("--hf-token hidden", "HF_TOKEN"),
        ("--limit-mm-per-prompt.image 1", "--language-model-only"),
        ("--reasoning-parser minimax_m2_append_think", "leave it out"),
        ("-q awq_marlin", "leave it out"),
        ("--block-size", "takes a value"),
        ("--api-kye hidden", "did you mean --api-key?"),
        ("--api-key hidden1 hidden2", "put MODEL before"),
        ("--served-model-name a b org/m", "put MODEL before"),
        ("m --api-key=hidden1 hidden2", "too many arguments"),
        ("a --model b", "too many arguments"),
        ("--override-generation-config [1]", "JSON object"),
        ("--hf-overrides {} --hf-overrides.a 1", "one form"),
    ],
)
def test_a_refusal_says_what_to_do(capsys, line, advice):
    assert advice in refusal(capsys, line)


def test_keys_and_names_reach_the_gateway(monkeypatch):
    configs = []
    monkeypatch.setattr(gateway_service, "run_gateway", configs.append)
    args = parse("m --device cpu --api_key hidden,1 hidden2 --served-model-name a,b c c --root-path llm/")
    command, args = child(args, "gateway")
    command.run(args)
    (config,) = configs
    assert (config.api_keys, config.root_path) == (("hidden,1", "hidden2"), "/llm")
    assert (config.served_model_name, config.other_model_names) == ("a,b", ("c",))
    assert "hidden" not in repr(config)


@pytest.mark.parametrize(
    "line", ["m --api_key hidden1 hidden2 -O3 --block-size 1", "--allowed-origins * --api-key hidden org/m"]
)
def test_hiding_the_keys_keeps_the_meaning(line):
    args, flags = parse(line), serve.COMMAND.flags
    public = without_secrets(flags, ["serve", *shlex.split(line)], VLLM_FLAGS)
    assert "hidden" not in str(public)
    assert parse_command_line(COMMANDS, public, to_environ(flags, vars(args)))[1] == args


YAML = """---
# A comment
model: org/m
max_model_len: 4K  # another
tp: 2
port: 1
host: h
api-key:
  - 007
  - "a#b"
served-model-name: 1.10
speculative-config: off
enable-prefix-caching: No
trust-remote-code: true
chat-template:
hf-overrides:
  rope_theta: 1e6
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_is_read_as_typed_and_comes_last(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_text(YAML, encoding, newline="\r\n")
    args = parse(f"--config {path} --port 2", FARSPAN_HOST="g")
    assert (args.model, args.max_model_len, args.tensor_parallel_size) == ("org/m", 4096, 2)
    assert (args.api_key, args.served_model_name, args.speculative_config) == ("007\na#b", "1.10", "off")
    assert (args.port, args.host, args.enable_prefix_caching, args.chat_template) == (2, "g", False, None)
    assert (json.loads(args.hf_overrides), args.ignored_flags) == ({"rope_theta": 1e6}, ("--trust-remote-code",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port: 2", "already set on line 1"),
        ("max-model-length: 2", "did you mean --max-model-len"),
        ("enable-lora: true", "merge the adapter"),
        ("grpc-port: [1]", "plain value"),
        ("\tapi-key: hidden", "tabs"),
        ("api-key: 'hidden", "quotes"),
        ("api-key:hidden", "not YAML"),
        *((f"api-key: {start}hidden", "quote") for start in "#&*!\u201c"),
        ("api-key: []", "1 to 1024"),
    ],
)
def test_a_bad_config_file_is_refused_by_line(tmp_path, capsys, text, cause):
    (path := tmp_path / "c.yaml").write_text(f"port: 1\n{text}\n", "utf-8")
    message = refusal(capsys, f"--config {path}")
    assert "line 2" in message and cause in message


def test_the_download_dir_is_the_cache_of_this_process_and_its_children(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", "before")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "before")
    monkeypatch.chdir(tmp_path)
    settle_revisions(parse("org/m --download-dir models"))
    assert os.environ["HF_HUB_CACHE"] == constants.HF_HUB_CACHE == str(tmp_path / "models")
