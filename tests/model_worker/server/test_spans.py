import time

import pytest

from farspan import tracing
from farspan.model_worker.engine.request import FinishReason, Output, Timings
from farspan.model_worker.server.spans import RequestSpans
from tests.support.collector import collecting

PARENT = f"00-{'4bf9' * 8}-{'00f0' * 4}-01"


@pytest.mark.parametrize("has_token", [False, True])
@pytest.mark.parametrize("reason", FinishReason)
def test_only_stop_and_length_are_successes_and_every_span_lies_within_the_request(reason, has_token):
    began = time.time_ns()
    with collecting() as collector:
        with tracing.exporting("worker", collector.endpoint):
            spans = RequestSpans(PARENT, "worker", 5, 0)
            timings = Timings(began, time.time_ns(), time.time_ns() * has_token)
            spans.first_output(output := Output(0, finish_reason=reason, timings=timings))
            spans.end(reason.value, has_token, output)
        assert [span.name for span in collector.spans] == (["queue", "prefill", "decode"] if has_token else ["prefill"])
    assert all(began <= span.start_ns <= span.end_ns for span in collector.spans)
    assert collector.spans[-1].failed == (reason not in (FinishReason.STOP, FinishReason.LENGTH))
