"""llama.cpp as a peer: its server, its own benchmark tool, which leaves out HTTP and sampling, and its outputs."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.host import usable_cores
from farspan.services.bench import BenchError

SAVED_NATS = 16


@dataclass(frozen=True, slots=True)
class ToolRun:
    prefill_rate: float  # tokens a second, over all streams
    decode_rate: float
    output_rate: float  # output tokens over the whole time


@dataclass(frozen=True, slots=True)
class LlamaCpp:
    folder: Path  # holds llama-server, llama-batched-bench and llama-perplexity
    gguf: Path
    flags: tuple[str, ...]  # for every program

    def server_command(self, streams: int, tokens_a_stream: int) -> list[str]:
        # Saving each finished prompt to its host cache would only cost time, since no prompt comes twice.
        sizes = ["--parallel", str(streams), "--ctx-size", str(streams * tokens_a_stream), "--cache-ram", "0"]
        return [*self._command("llama-server"), *sizes]

    def bench(self, tokens_in: int, tokens_out: int, streams: int = 1, repeats: int = 1) -> list[ToolRun]:
        """Each run prefills once, then decodes at that depth."""
        context = streams * -(-(tokens_in + tokens_out) // 256) * 256
        sizes = ["-c", str(context), "-npp", str(tokens_in), "-ntg", str(tokens_out)]
        command = [*self._command("llama-batched-bench"), *sizes, "-npl", ",".join([str(streams)] * repeats)]
        lines = _run([*command, "--output-format", "jsonl"]).splitlines()
        rows = [json.loads(line) for line in lines if line.startswith("{")]
        if len(rows) != repeats:
            raise BenchError(f"{' '.join(command)} reported {len(rows)} of {repeats} runs")
        return [ToolRun(row["speed_pp"], row["speed_tg"], streams * tokens_out / row["t"]) for row in rows]

    def logprobs(self, text: str, context: int, count: int) -> tuple[Tensor, Tensor]:
        """The text's first `count` contexts, and the distributions in their second halves, but for the last token's.

        The tool saves them as 16-bit levels, and raises what is over `SAVED_NATS` below the likeliest token to that.
        """
        with tempfile.TemporaryDirectory() as folder:
            source, saved = Path(folder, "text"), Path(folder, "logits")
            source.write_text(text)
            sizes = ["-c", str(context), "-b", str(context), "--chunks", str(count), "--no-escape"]
            _run([*self._command("llama-perplexity"), *sizes, "-f", str(source), "--save-all-logits", str(saved)])
            words = torch.from_numpy(np.fromfile(saved, np.int32, offset=len("_logits_")))
        header, tokens, rows = words.tensor_split([3, 3 + count * context])
        vocabulary = int(header[1])
        steps, floors, levels = rows.view(-1, 2 + (vocabulary + 1) // 2).tensor_split([1, 2], dim=1)
        logprobs = levels.view(torch.uint16)[:, :vocabulary].float().mul_(steps.view(torch.float32))
        return tokens.view(count, context).clone(), logprobs.add_(floors.view(torch.float32))

    def _command(self, program: str) -> list[str]:
        return [str(self.folder / program), "--model", str(self.gguf), "--threads", str(usable_cores()), *self.flags]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise BenchError(f"{' '.join(command)} failed. Its log ends:\n{done.stderr[-2000:]}")
    return done.stdout
