import asyncio

from farspan.services.bench import BenchConfig
from farspan.services.cli.bench import run_bench
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import scripted_stack


async def test_bench_tells_how_many_draft_tokens_were_accepted(tmp_path, capsys):
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script, stack.worker.tokens_per_step = [*b"abcd"], 2
        for url in (stack.gateway.http_url, f"grpc://{stack.gateway.grpc_address}"):
            config = BenchConfig(url, num_prompts=2, random_input_len=4)
            stack.worker.num_drafts_per_step = 0
            await asyncio.to_thread(run_bench, config, False)
            assert "drafts" not in capsys.readouterr().out
            stack.worker.num_drafts_per_step = 4
            await asyncio.to_thread(run_bench, config, False)
            assert "drafts: 4 of 16 tokens accepted (25.0%)" in capsys.readouterr().out
