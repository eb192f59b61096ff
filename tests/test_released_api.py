"""The released flags, routes and Python names. Removing or renaming one fails here; adding one does not.

At a release, add what is new. `make lint` checks the protos' wire format against the same release.
"""

import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import switch
from farspan.services.client import RequestError
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import scripted_stack

# A bare word is positional, `--[no-]name` is a switch, and `--name...` takes several values.
SERVICE = "--service-secret --otlp-traces-endpoint"
MODEL = """model --device --dtype --quantization --kv-cache-dtype --tensor-parallel-size --[no-]enable-expert-parallel
    --[no-]language-model-only --max-model-len --kv-cache-memory-bytes --gpu-memory-utilization"""
MEMORY = f"{MODEL} --speculative-config --kv-offloading-size --kv-offload-dir --kv-offload-dir-size --kv-resident-share"
WORKER = f"""{MEMORY} --load-format --cpu-instruction-set --max-num-seqs --max-num-batched-tokens --[no-]enforce-eager
    --[no-]enable-prefix-caching --redis-url --shutdown-timeout --step-timeout --tokenizer"""
PREPROCESSOR = "model --tokenizer --chat-template --tool-call-parser --allowed-media-domains..."
GATEWAY = """--host --port --grpc-port --served-model-name --api-key --ssl-certfile --ssl-keyfile --redis-url
    --routing-policy --worker-timeout --failover-timeout --max-num-queued-reqs --shutdown-timeout"""
FLAGS = {
    "serve": f"{SERVICE} {GATEWAY} {WORKER} {PREPROCESSOR} --workers",
    "chat": """--host --grpc-port --api-key --[no-]ssl --ssl-ca-certs --quick --attach... --system-prompt --temperature
        --max-tokens --thinking-mode --seed""",
    "bench": """--base-url --api-key --ssl-ca-certs --served-model-name --dataset-name --dataset-path --num-prompts
        --max-concurrency --request-rate --num-warmups --temperature --seed --[no-]json --random-input-len
        --random-output-len --max-turns --sharegpt-output-len --max-model-len --tokenizer --num-shots --shots-path
        --max-tokens --[no-]use-chat-completions""",
    "plan": f"{MEMORY} --device-memory",
    "train-draft": f"""{MODEL} --prompts --output --minutes --max-replies --max-epochs --max-tokens --draft-vocab-size
        --seed --tokenizer""",
    "health": "address --timeout --[no-]ssl --ssl-ca-certs",
    "worker": f"{SERVICE} {WORKER} --listen --advertise-address --memory-share",
    "preprocessor": f"{SERVICE} {PREPROCESSOR} --listen",
    "parser": f"{SERVICE} model --tokenizer --listen",
    "gateway": f"{SERVICE} {GATEWAY} --worker-address... --preprocessor-address --parser-address",
}

# The method, the path, and a body that is served.
ROUTES = [
    ("GET", "/health", None),
    ("GET", "/metrics", None),
    ("GET", "/v1/models", None),
    ("GET", "/v1/models/tiny", None),
    ("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}),
    ("POST", "/v1/completions", {"prompt": "hi", "max_tokens": 1}),
]

# Each lambda has the released parameters. `...` stands for any default.
CLIENT_METHODS = {
    "__init__": lambda self, address=..., timeout_s=..., *, api_key=..., tls=..., ca_certs=...: None,
    "close": lambda self: None,
    "chat": lambda self, messages, **options: None,
    "chat_stream": lambda self, messages, **options: None,
    "generate": lambda self, prompt, **options: None,
    "generate_stream": lambda self, prompt, **options: None,
    "tokenize": lambda self, prompt, **options: None,
    "model_info": lambda self: None,
}
CLIENT, PARSER = "farspan.services.client:", "farspan.parser_service:"
SIGNATURES = {
    **{f"{CLIENT}{kind}.{name}": stub for kind in ("Client", "AsyncClient") for name, stub in CLIENT_METHODS.items()},
    f"{CLIENT}Client.__enter__": lambda self: None,
    f"{CLIENT}AsyncClient.__aenter__": lambda self: None,
    f"{CLIENT}RequestError": lambda status, message, param=..., reason=...: None,
    f"{PARSER}StreamParser": lambda dialect, tools=..., starts_in_reasoning=..., *, calls=...: None,
    f"{PARSER}StreamParser.feed": lambda self, text: None,
    f"{PARSER}StreamParser.finish": lambda self: None,
    f"{PARSER}StreamParser.in_reasoning.fget": lambda self: None,
    f"{PARSER}ReasoningDelta": lambda text: None,
    f"{PARSER}ContentDelta": lambda text: None,
    f"{PARSER}ToolCallStart": lambda index, id, name: None,
    f"{PARSER}ToolCallArguments": lambda index, text: None,
    f"{PARSER}ToolCallEnd": lambda index, complete: None,
    "farspan.kernels.sampling:keep_mask": lambda logits, top_k=..., top_p=..., min_p=...: None,
}

PROTOS = FileDescriptorSet.FromString((Path(__file__).parents[1] / "protos" / "released.binpb").read_bytes()).file


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_keeps_its_flags(name):
    flags = {command.name: command.flags for command in COMMANDS}[name]
    present = {f"--[no-]{it.name[2:]}" if it.convert is switch else it.name + "..." * it.is_list for it in flags}
    assert not set(FLAGS[name].split()) - present


async def test_the_routes_are_served(tmp_path):
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = [*b"ok"]
        for method, path, body in ROUTES:
            async with stack.http.request(method, path, json=body) as response:
                assert response.status == 200, path


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters(name):
    released, present = inspect.signature(SIGNATURES[name]).parameters, inspect.signature(resolve_name(name)).parameters
    for position, old in enumerate(released.values()):
        new = present[old.name]
        assert new.kind == old.kind
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(present).index(old.name) == position
        assert old.default is old.empty or new.default is not new.empty
    for added in (it for it in present.values() if it.name not in released):
        assert added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)


def test_a_request_error_keeps_its_attributes():
    values = {"status": grpc.StatusCode.INTERNAL, "message": "a", "param": "b", "reason": "c"}
    error = RequestError(**values)
    assert {name: getattr(error, name) for name in values} == values


@pytest.mark.parametrize("proto", PROTOS, ids=lambda proto: proto.name)
def test_the_generated_modules_keep_their_names(proto):
    module = proto.name.removesuffix(".proto").replace("/", ".")
    enum_values = [value for enum in proto.enum_type for value in enum.value]
    names = {it.name for it in (*proto.message_type, *proto.enum_type, *enum_values)}
    assert not names - set(dir(import_module(f"{module}_pb2")))
    for service in proto.service:
        names = {f"{service.name}Stub", f"{service.name}Servicer", f"add_{service.name}Servicer_to_server"}
        assert not names - set(dir(import_module(f"{module}_pb2_grpc")))
