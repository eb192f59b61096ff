"""`farspan bench`: runs the load generator with a progress bar, and prints its result."""

import json
import math
import sys
from dataclasses import asdict

from rich.console import Console
from rich.progress import Progress

from farspan.services.bench import BenchConfig, BenchError, BenchResult, Percentiles, Score, run_benchmark


def run_bench(config: BenchConfig, as_json: bool) -> None:
    console = Console(stderr=True)
    try:
        # Redrawing on a timer would take time from a server on the same cores.
        with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as progress:
            bar = progress.add_task("requests", total=None)
            result = run_benchmark(
                config, lambda done, total: progress.update(bar, completed=done, total=total, refresh=True)
            )
    except BenchError as error:
        sys.exit(f"farspan: {error}")
    print(json.dumps(asdict(result), indent=2) if as_json else _report(result))
    if result.errors:
        total = result.completed + len(result.errors)
        sys.exit(f"farspan: {len(result.errors)} of {total} requests failed. The first: {result.errors[0]}")


def _report(result: BenchResult) -> str:
    def row(name: str, values: Percentiles | None) -> str:
        return f"{name:<12}" + ("".join(f"{value:>11.1f}" for value in asdict(values).values()) if values else "")

    failed = f", and {len(result.errors)} failed" if result.errors else ""
    drafted, accepted = result.draft_tokens, result.accepted_draft_tokens
    drafts = [f"drafts: {accepted} of {drafted} tokens accepted ({accepted / drafted:.1%})"] if drafted else []
    return "\n".join(
        [
            f"{result.model}: {result.completed} requests in {result.duration_s:.2f} s{failed}",
            *(f"left out: {what} ({_lines(lines)})" for what, lines in result.left_out.items()),
            f"tokens: {result.input_tokens} in ({result.cached_tokens} cached), {result.output_tokens} out",
            *drafts,
            f"throughput: {result.requests_per_s:.2f} requests/s, {result.output_tokens_per_s:.1f} output tokens/s, "
            f"{result.total_tokens_per_s:.1f} total tokens/s",
            f"{'ms':<12}" + "".join(f"{name:>11}" for name in ("mean", "p50", "p90", "p99")),
            row("TTFT", result.ttft_ms),
            row("TPOT", result.tpot_ms),
            row("end to end", result.latency_ms),
            *(_score_report(result.score) if result.score else ()),
        ]
    )


def _lines(lines: list[int]) -> str:
    shown = ", ".join(map(str, lines[:5]))
    return f"line{'s' * (len(lines) > 1)} {shown}" + (f" and {len(lines) - 5} more" if len(lines) > 5 else "")


def _score_report(score: Score) -> list[str]:
    def row(name: str, accuracy: float) -> str:
        error = math.sqrt(accuracy * (1 - accuracy) / max(score.questions - 1, 1))
        return f"{name} match: {accuracy:.1%} ({round(accuracy * score.questions)} right, standard error {error:.1%})"

    cut_off = f"; {score.cut_off} replies were cut off (try a higher --max-tokens)" if score.cut_off else ""
    return [
        f"{score.questions} questions, {score.shots}-shot{cut_off}",
        row("strict", score.strict_match),
        row("flexible", score.flexible_match),
    ]
