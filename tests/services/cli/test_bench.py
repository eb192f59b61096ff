import asyncio
import json

import pytest

from farspan.services.bench import BenchConfig
from farspan.services.cli.bench_report import run_bench
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.prompts import prompt_text
from tests.support.scripted import FAIL, scripted_stack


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


async def test_a_score_is_printed_as_text_or_json_even_if_a_request_failed(tmp_path, capsys):
    path = tmp_path / "questions.json"
    path.write_text(json.dumps([{"question": name, "answer": "#### 4"} for name in ("a", "b", "fails", "example")]))
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = lambda request: [FAIL] if "fails" in prompt_text(request) else [*b"4 Question:"]
        argv = ["bench", f"--base-url={stack.gateway.http_url}", "--dataset-name=gsm8k", f"--dataset-path={path}"]

        def output(*flags):
            command, args = parse_command_line(COMMANDS, [*argv, "--num-shots=1", *flags], {})
            with pytest.raises(SystemExit, match=r"1 of 3 requests failed.*questions.json, line 1"):
                command.run(args)
            return capsys.readouterr().out

        text = await asyncio.to_thread(output)
        assert all(it in text for it in ("and 1 failed", "strict match: 0.0%", "flexible match: 66.7% (2 right"))
        assert json.loads(await asyncio.to_thread(output, "--json"))["score"]["flexible_match"] == 2 / 3
