import asyncio
import json

import pytest

from farspan.services.bench import BenchConfig, run_benchmark
from tests.support.byte_tokenizer import END, write_byte_tokenizer
from tests.support.scripted import scripted_stack


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("bytes"), generation_config={"eos_token_id": END})


@pytest.fixture
async def stack(folder):
    async with scripted_stack(folder, max_model_len=512, served_model_name=str(folder)) as stack:
        yield stack


@pytest.fixture(params=["http", "grpc"])
def bench(request, stack, tmp_path):
    """Runs a file of records against the stack, over each API."""
    url = stack.gateway.http_url if request.param == "http" else f"grpc://{stack.gateway.grpc_address}"

    async def run(dataset_name, records, **settings):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        settings = {"dataset_name": dataset_name, "dataset_path": tmp_path / "data.jsonl", "num_warmups": 0} | settings
        stack.worker.requests.clear()
        return await asyncio.to_thread(run_benchmark, BenchConfig(url, **settings))

    return run
