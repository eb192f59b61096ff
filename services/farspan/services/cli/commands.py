"""Each command's flags, and what it runs. Commands import late, so that each process loads only its own code."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from farspan.model_worker.config import DTYPES, LOAD_FORMATS, WorkerConfig
from farspan.rpc.addresses import join_address, require_free
from farspan.rpc.startup import StartupError
from farspan.services.cli.flags import Command, Flag, dialect, port, size, switch, to_argv

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

_INNER_ADDRESSES = {"worker": "127.0.0.1:50052", "preprocessor": "127.0.0.1:50053", "parser": "127.0.0.1:50054"}
_WORKER_DEFAULTS = WorkerConfig(DEFAULT_MODEL)

MODEL = Flag("model", "a Hugging Face hub name or a folder", default=DEFAULT_MODEL)
HOST = Flag("--host", "the server's address", default="127.0.0.1")
GRPC_PORT = Flag("--grpc-port", "the gRPC port", port, 50051)
TOKENIZER = Flag("--tokenizer", "a hub name or folder to take the tokenizer and chat template from, in place of MODEL")
CHAT_TEMPLATE = Flag("--chat-template", "a Jinja file to use in place of the checkpoint's chat template")
TOOL_CALL_PARSER = Flag(
    "--tool-call-parser", "the dialect of reasoning and tool calls; unset finds it from the model", dialect
)
PROMPT_FLAGS = (TOKENIZER, CHAT_TEMPLATE, TOOL_CALL_PARSER)
PARSER_MODEL = Flag("model", "a hub name or folder with the tokenizer for token ids; unset takes only text")

GATEWAY_FLAGS = (
    HOST,
    Flag("--port", "the HTTP port", port, 8000),
    GRPC_PORT,
    Flag("--served-model-name", "what requests call the model, in place of MODEL"),
)
ADDRESS_FLAGS = tuple(
    Flag(f"--{name}-address", f"where the {name} listens", default=address)
    for name, address in _INNER_ADDRESSES.items()
)
WORKER_FLAGS = (
    Flag("--device", "auto, cpu or cuda", default=_WORKER_DEFAULTS.device),
    Flag("--dtype", " or ".join(DTYPES), default=_WORKER_DEFAULTS.dtype),
    Flag("--load-format", " or ".join(LOAD_FORMATS) + " (random weights)", default=_WORKER_DEFAULTS.load_format),
    Flag("--max-model-len", "the most tokens in a prompt and its output together", size),
    Flag("--max-num-seqs", "the most requests in one step", size),
    Flag("--max-num-batched-tokens", "the most tokens in one step", size),
    Flag("--kv-cache-memory-bytes", "the size of the KV cache", size),
    Flag(
        "--gpu-memory-utilization", "the share of a GPU's memory to use", float, _WORKER_DEFAULTS.gpu_memory_utilization
    ),
    Flag("--enforce-eager", "do not use CUDA graphs", switch, _WORKER_DEFAULTS.enforce_eager),
    Flag("--enable-prefix-caching", "reuse the KV of earlier prompts", switch, _WORKER_DEFAULTS.enable_prefix_caching),
)
CHAT_FLAGS = (
    HOST,
    GRPC_PORT,
    Flag("--quick", "send this one message, print the reply and exit"),
    Flag("--system-prompt", "a system message to begin with"),
    Flag("--temperature", "0 is greedy; unset takes the model's default", float),
    Flag("--max-tokens", "the most tokens in a reply", size),
    Flag("--thinking-mode", "enabled, disabled or adaptive; unset takes the model's default"),
    Flag("--seed", "makes the replies repeatable", int),
)
BENCH_FLAGS = (
    Flag("--base-url", "grpc://HOST:PORT, or the URL of an OpenAI-compatible server", default="grpc://127.0.0.1:50051"),
    Flag("--served-model-name", "the model to ask for; unset takes the first that the server lists"),
    Flag("--num-prompts", "requests to measure", size, 16),
    Flag("--max-concurrency", "the most requests open at once", size, 1),
    Flag("--request-rate", "mean requests a second, at Poisson times; unset sends each as soon as it may", float),
    Flag("--random-input-len", "tokens in each prompt", size, 128),
    Flag("--random-output-len", "tokens in each reply", size, 64),
    Flag("--num-warmups", "short requests to send first and not measure", size, 1),
    Flag("--temperature", "0 is greedy", float, 0.0),
    Flag("--seed", "repeats the prompts of an earlier run, which the server may have cached", int),
    Flag("--json", "print the result as JSON", switch, False),
)


def _listen(name: str) -> Flag:
    return Flag("--listen", "HOST:PORT or unix:PATH", default=_INNER_ADDRESSES[name])


def _values(flags: Iterable[Flag], args: Namespace) -> dict[str, Any]:
    return {flag.dest: getattr(args, flag.dest) for flag in flags}


def _serve(args: Namespace) -> None:
    from farspan.services.cli.supervisor import Supervisor

    # Refuse what can be refused before anything is downloaded or loaded.
    WorkerConfig(**_values((MODEL, *WORKER_FLAGS), args))
    if args.port == args.grpc_port != 0:
        raise StartupError(f"--port and --grpc-port are both {args.port}")
    for number in (args.port, args.grpc_port):
        require_free(join_address(args.host, number))
    with Supervisor() as supervisor:
        addresses = {f"{name}_address": supervisor.address_of(name) for name in _INNER_ADDRESSES}
        for service in _SERVICES:
            values = vars(args) | addresses | {"listen": supervisor.address_of(service.name)}
            supervisor.start(service.name, to_argv(service.flags, values))
        supervisor.wait()


def _worker(args: Namespace) -> None:
    config = WorkerConfig(**_values((MODEL, *WORKER_FLAGS, TOKENIZER), args))
    require_free(args.listen)
    from farspan.model_worker.service import run_worker

    run_worker(config, args.listen)


def _preprocessor(args: Namespace) -> None:
    from farspan.services.preprocessor.service import run_preprocessor

    run_preprocessor(args.model, args.tokenizer, args.chat_template, args.tool_call_parser, args.listen)


def _parser(args: Namespace) -> None:
    from farspan.parser_service.service import run_parser

    run_parser(args.tokenizer or args.model, args.listen)


def _gateway(args: Namespace) -> None:
    from farspan.services.gateway.config import GatewayConfig
    from farspan.services.gateway.service import run_gateway

    run_gateway(GatewayConfig(**_values((*GATEWAY_FLAGS, *ADDRESS_FLAGS), args)))


def _chat(args: Namespace) -> None:
    from farspan.services.cli.chat import run_chat

    options = {name: getattr(args, name) for name in ("temperature", "max_tokens", "seed", "thinking_mode")}
    run_chat(join_address(args.host, args.grpc_port), args.system_prompt, args.quick, options)


def _bench(args: Namespace) -> None:
    from farspan.services.bench import BenchConfig
    from farspan.services.cli.bench import run_bench

    values = _values(BENCH_FLAGS, args)
    as_json = values.pop("json")
    run_bench(BenchConfig(**values), as_json)


_SERVICES = (
    Command("worker", "Run the model worker alone.", (MODEL, _listen("worker"), *WORKER_FLAGS, TOKENIZER), _worker),
    Command(
        "preprocessor",
        "Run the preprocessor alone.",
        (MODEL, _listen("preprocessor"), *PROMPT_FLAGS),
        _preprocessor,
    ),
    Command("parser", "Run the parser alone.", (PARSER_MODEL, _listen("parser"), TOKENIZER), _parser),
    Command("gateway", "Run the gateway alone.", (*GATEWAY_FLAGS, *ADDRESS_FLAGS), _gateway),
)
COMMANDS = (
    Command("serve", "Serve a model.", (MODEL, *GATEWAY_FLAGS, *WORKER_FLAGS, *PROMPT_FLAGS), _serve),
    Command("chat", "Talk to a running server.", CHAT_FLAGS, _chat),
    Command("bench", "Measure a running server's throughput and latency.", BENCH_FLAGS, _bench),
    *_SERVICES,
)
