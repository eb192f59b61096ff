"""Draws the trace of one real request, from the spans that `farspan serve` exports for it.

The request is a chat with a system prompt of a few hundred tokens, sent after another that warms the server up.

python -m benchmarks.services.trace_picture [--model NAME] [--plot docs/img/trace.svg]
"""

import argparse
import json
import secrets
import urllib.request
from pathlib import Path

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks.harness.otlp_sink import receiving
from benchmarks.harness.servers import farspan_command, running

_SERVICES = ("gateway", "preprocessor", "worker", "parser")


def _chat(url: str, trace_id: str) -> None:
    messages = [
        {"role": "system", "content": "Answer in one short sentence. " * 40},
        {"role": "user", "content": "Why is the sky blue?"},
    ]
    body = {"messages": messages, "max_tokens": 24, "temperature": 0, "cache_salt": trace_id}
    headers = {"traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-01"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        response.read()


def _draw(spans: list[tuple[str, Span]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    spans = sorted(spans, key=lambda pair: pair[1].start_time_unix_nano)
    origin = spans[0][1].start_time_unix_nano
    colors = {f"farspan-{name}": f"C{index}" for index, name in enumerate(_SERVICES)}
    figure = Figure(figsize=(9, 1.1 + 0.3 * len(spans)), layout="constrained")
    axes = figure.subplots()
    for row, (service, span) in enumerate(spans):
        start_ms, end_ms = ((time - origin) / 1e6 for time in (span.start_time_unix_nano, span.end_time_unix_nano))
        color = colors[service]
        bars = axes.barh(row, end_ms - start_ms, 0.6, start_ms, color=color, edgecolor=color, linewidth=2)
        axes.bar_label(bars, [f"{end_ms - start_ms:.1f} ms"], padding=4, fontsize="small")
    axes.set_yticks(range(len(spans)), [span.name for _, span in spans])
    axes.invert_yaxis()
    axes.set(xlabel="ms", xlim=[share * axes.get_xlim()[1] for share in (-0.01, 1.08)])
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Patch(color=color, label=service) for service, color in colors.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "farspan"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[2] / "docs" / "img" / "trace.svg")
    options = parser.parse_args()
    trace_id = secrets.token_hex(16)
    with receiving() as sink:
        flags = ["--otlp-traces-endpoint", sink.endpoint, "--served-model-name", Path(options.model).name]
        with running(farspan_command(options.model, *flags)) as server:  # services send their spans as they stop
            _chat(server.url, secrets.token_hex(16))
            _chat(server.url, trace_id)
        spans = [(service, span) for service, span in sink.spans() if span.trace_id.hex() == trace_id]
    _draw(spans, options.plot)
    print(f"{options.plot}: {len(spans)} spans from {len({service for service, _ in spans})} services")


if __name__ == "__main__":
    main()
