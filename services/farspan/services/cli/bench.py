"""`farspan bench`: runs the load generator with a progress bar, and prints its result."""

import json
import sys
from dataclasses import asdict

from rich.console import Console
from rich.progress import Progress

from farspan.services.bench import BenchConfig, BenchError, BenchResult, Percentiles, run_benchmark


def run_bench(config: BenchConfig, as_json: bool) -> None:
    console = Console(stderr=True)
    try:
        # Redrawing on a timer would take time from a server on the same cores.
        with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as progress:
            bar = progress.add_task("requests", total=config.num_prompts)
            result = run_benchmark(config, lambda: progress.update(bar, advance=1, refresh=True))
    except BenchError as error:
        sys.exit(f"farspan: {error}")
    print(json.dumps(asdict(result), indent=2) if as_json else _report(result))
    if result.errors:
        sys.exit(f"farspan: {len(result.errors)} requests failed, the first with: {result.errors[0]}")


def _report(result: BenchResult) -> str:
    def row(name: str, values: Percentiles | None) -> str:
        return f"{name:<12}" + ("".join(f"{value:>11.1f}" for value in asdict(values).values()) if values else "")

    drafted, accepted = result.draft_tokens, result.accepted_draft_tokens
    drafts = [f"drafts: {accepted} of {drafted} tokens accepted ({accepted / drafted:.1%})"] if drafted else []
    return "\n".join(
        [
            f"{result.model}: {result.completed} requests in {result.duration_s:.2f} s",
            f"tokens: {result.input_tokens} in ({result.cached_tokens} cached), {result.output_tokens} out",
            *drafts,
            f"a second: {result.requests_per_s:.2f} requests, {result.output_tokens_per_s:.1f} output tokens, "
            f"{result.total_tokens_per_s:.1f} tokens in all",
            f"{'ms':<12}" + "".join(f"{name:>11}" for name in ("mean", "p50", "p90", "p99")),
            row("TTFT", result.ttft_ms),
            row("TPOT", result.tpot_ms),
            row("end to end", result.latency_ms),
        ]
    )
