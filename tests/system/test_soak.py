"""The short soak: 256 clients against `farspan serve`, while each service is killed once. See `benchmarks.soak`."""

import grpc
import pytest

from benchmarks.soak.crowd import SIGHTS
from benchmarks.soak.faults import KILLS
from benchmarks.soak.run import Plan, soak
from benchmarks.soak.transcript import Answer, Transcript
from tests.support.programs import require


@pytest.mark.alone
async def test_every_request_ends_once_as_it_does_alone_and_leaves_nothing():
    require("redis-server")
    report = await soak(Plan(seed=1, flags=["--worker-timeout=120"]))  # a starved machine is not a frozen service
    assert not report.problems, "\n".join(report.problems)
    assert report.crowd.peak_open == 256 and report.num_preemptions and len(report.rests) == 2
    assert all(report.crowd.seen[sight] for sight in SIGHTS)
    assert {blow.fault for blow in report.blows if blow.num_witnesses} == set(KILLS)


STEPS = {
    "a": lambda transcript: transcript.accept(),
    "t": lambda transcript: transcript.add(0, Answer([7])),
    "f": lambda transcript: transcript.add(0, Answer(finish="stop")),
    "u": lambda transcript: transcript.complete(1, 0),
    "e": lambda transcript: transcript.fail(grpc.StatusCode.UNAVAILABLE, "gone"),
}


@pytest.mark.parametrize("steps", ["atfu", "ate", "e", "tfu", "aatfu", "atffu", "atfuu", "atfue", "atet", "atu", "afu"])
def test_the_soak_passes_only_a_reply_that_ends_once(steps):
    transcript = Transcript(num_choices=1)
    for step in steps:
        STEPS[step](transcript)
    assert (not transcript.violations) == (steps in ("atfu", "ate", "e"))


def test_only_an_unfinished_answer_may_be_a_prefix():
    whole = Answer([1, 2], [-0.5, -0.25], content="ab", finish="length")
    assert not whole.departures(whole) and not Answer([1], [-0.5], content="a").departures(whole)
    assert Answer([1], [-0.5], content="ab", finish="length").departures(whole) == ["token_ids", "logprobs"]
    assert Answer([1], [-0.5000001], content="b").departures(whole) == ["logprobs", "content"]
