"""llama.cpp as a peer: its server, and its own benchmark tool, which leaves out HTTP and sampling."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from farspan.kernels.host import usable_cores
from farspan.services.bench import BenchError


@dataclass(frozen=True, slots=True)
class ToolRun:
    prefill_rate: float  # tokens a second, over all streams
    decode_rate: float
    output_rate: float  # output tokens over the whole time


@dataclass(frozen=True, slots=True)
class LlamaCpp:
    folder: Path  # holds llama-server and llama-batched-bench
    gguf: Path
    flags: tuple[str, ...]  # for both programs

    def server_command(self, streams: int, tokens_a_stream: int) -> list[str]:
        # Saving each finished prompt to its host cache would only cost time, since no prompt comes twice.
        sizes = ["--parallel", str(streams), "--ctx-size", str(streams * tokens_a_stream), "--cache-ram", "0"]
        return [*self._command("llama-server"), *sizes]

    def bench(self, tokens_in: int, tokens_out: int, streams: int = 1, repeats: int = 1) -> list[ToolRun]:
        """Each run prefills once, then decodes at that depth."""
        context = streams * -(-(tokens_in + tokens_out) // 256) * 256
        sizes = ["-c", str(context), "-npp", str(tokens_in), "-ntg", str(tokens_out)]
        command = [*self._command("llama-batched-bench"), *sizes, "-npl", ",".join([str(streams)] * repeats)]
        try:
            done = subprocess.run([*command, "--output-format", "jsonl"], capture_output=True, text=True, check=False)
        except OSError as error:
            raise BenchError(f"cannot run {command[0]}: {error.strerror}") from None
        rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or len(rows) != repeats:
            raise BenchError(f"{' '.join(command)} failed. Its log ends:\n{done.stderr[-2000:]}")
        return [ToolRun(row["speed_pp"], row["speed_tg"], streams * tokens_out / row["t"]) for row in rows]

    def _command(self, program: str) -> list[str]:
        return [str(self.folder / program), "--model", str(self.gguf), "--threads", str(usable_cores()), *self.flags]
