"""`farspan serve` with a prefill and a decode worker: over NIXL if it is installed, or else through a folder."""

import signal
from itertools import count

import pytest

from farspan.services.api.deltas import ReplyJoiner
from farspan.services.client import Client
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import random_tokens
from tests.support.metrics import Samples
from tests.support.server import serve, transport_flags, wait_until, while_crawling

pytestmark = pytest.mark.slow

PROMPT, NUM_BLOCKS = random_tokens(3000), 23
OPTIONS = {"n": 2, "seed": 1, "temperature": 1, "max_tokens": 24, "ignore_eos": True, "logprobs": 3}
PREFILL = "prefill-worker"


class Pools:
    def __init__(self, server, client):
        self.server, self._client, self._salts = server, client, map(str, count())
        self.until_both_are_up()
        self.expected = self.ask_one_worker(PROMPT)

    def stream(self, prompt=PROMPT, **options):
        """With no `cache_salt`, nothing is cached."""
        options = {"cache_salt": next(self._salts), "return_token_ids": True} | OPTIONS | options
        return self._client.generate_stream(prompt, **options)

    def ask(self, prompt=PROMPT, **options):
        return outputs(self.stream(prompt, **options))

    def ask_one_worker(self, prompt):
        """A prompt that is scored never leaves its decode worker."""
        before = self.transfers.num_pulls
        answer = self.ask(prompt, prompt_logprobs=0)
        assert self.transfers.num_pulls == before
        return answer

    @property
    def transfers(self):
        return self.server.worker_stats().transfers

    def num_received(self, name="worker"):
        """From a shared folder, a worker restores what is there already without a pull."""
        stats = self.server.worker_stats(name)
        return max(stats.transfers.num_pulled_blocks, stats.tiers.num_restored_from_disk)

    @property
    def metrics(self):
        return Samples.fetch(self.server.http_url)

    def until_both_are_up(self):
        wait_until(lambda: self.metrics.by("role", "worker_info") == {"decode": 1, "prefill": 1}, 600)

    def until_nothing_is_held(self, *names):
        def is_idle(stats):
            return stats.num_free_blocks == stats.num_blocks and not stats.transfers.num_leases

        wait_until(lambda: all(is_idle(self.server.worker_stats(name)) for name in names))


def outputs(messages):
    joiner = ReplyJoiner()
    for message in messages:
        joiner.add(message)
    return [(choice.token_ids[:], choice.logprobs[:]) for choice in joiner.whole().choices]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = write_byte_tokenizer(write_config(tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"]))
    flags = ["--load-format=dummy", "--kv-cache-memory-bytes=64M", "--max-model-len=4096", "--enforce-eager"]
    flags += ["--prefill-workers=1", "--disaggregation-min-tokens=512", "--max-num-batched-tokens=128"]
    flags += ["--kv-lease-timeout=3", *transport_flags(tmp_path_factory.mktemp("kv"))]
    with serve(folder, *flags) as server, Client(server.grpc_address, 120) as client:
        yield Pools(server, client)
        assert "Traceback" not in server.log


@pytest.fixture
def pools(deployment):
    deployment.until_both_are_up()
    yield deployment
    deployment.until_nothing_is_held("worker")
    assert deployment.metrics.total("request_failovers_total") == 0


def test_pools_give_one_workers_bits_and_move_only_the_blocks_that_are_lacking(pools):
    before = pools.num_received()
    assert pools.ask(cache_salt="chat") == pools.expected and pools.expected[0] != pools.expected[1]
    wait_until(lambda: pools.num_received() == before + NUM_BLOCKS)
    history = PROMPT + pools.expected[0][0]
    for turn, num_moved in ((history + random_tokens(200, 1), 0), (history + random_tokens(900, 2), 7)):
        assert pools.ask(turn, cache_salt="chat") == pools.ask_one_worker(turn)
        assert pools.num_received() == before + NUM_BLOCKS + num_moved
    pools.until_nothing_is_held(PREFILL)
    wait_until(lambda: pools.metrics.total("kv_transfer_pulled_blocks_total") == pools.transfers.num_pulled_blocks > 0)
    assert pools.transfers.num_failed_pulls == 0


def test_a_prefill_worker_pulls_the_history_that_only_the_decode_worker_has(pools):
    pools.ask(PROMPT[: 16 * 128 + 1], cache_salt="history", prompt_logprobs=0, max_tokens=1)
    before = pools.num_received(PREFILL), pools.num_received()
    assert pools.ask(cache_salt="history") == pools.expected
    assert (pools.num_received(PREFILL) - before[0], pools.num_received() - before[1]) == (16, NUM_BLOCKS - 16)
    pools.until_nothing_is_held(PREFILL)


def until_some_blocks_have_moved(pools):
    """Leaves the prefill worker stopped, in the middle of the prompt."""
    prefill, seen = pools.server.services()[PREFILL], {0}

    def has_begun_a_second_read():
        stats = pools.server.worker_stats()
        seen.add(stats.num_blocks - stats.num_free_blocks)
        return len(seen) > 2

    while_crawling([prefill], lambda: wait_until(has_begun_a_second_read))
    return prefill


def test_a_cancelled_request_leaves_nothing_on_either_worker(pools):
    before, stream = pools.transfers.num_pulled_blocks, pools.stream()
    pools.server.services()[PREFILL].send_signal(signal.SIGSTOP)
    next(stream)
    prefill = until_some_blocks_have_moved(pools)
    stream.close()
    prefill.send_signal(signal.SIGCONT)
    pools.until_nothing_is_held(PREFILL, "worker")
    assert 0 < pools.transfers.num_pulled_blocks - before < NUM_BLOCKS


def test_a_prefill_worker_that_is_killed_during_a_transfer_costs_only_time(pools):
    before, stream = pools.transfers, pools.stream()
    pools.server.services()[PREFILL].send_signal(signal.SIGSTOP)
    header = next(stream)
    until_some_blocks_have_moved(pools).kill()
    assert outputs([header, *stream]) == pools.expected
    assert 0 < pools.transfers.num_pulled_blocks - before.num_pulled_blocks < NUM_BLOCKS
    assert pools.transfers.num_failed_pulls == before.num_failed_pulls + 1


def test_nor_does_one_that_is_killed_after_a_transfer_or_before_one_or_is_gone(pools):
    before, num_received = pools.transfers, pools.num_received()
    services, first = pools.server.services(), pools.stream()

    def until_first_token():
        messages = [next(first)]
        while not messages[-1].choices:
            messages.append(next(first))
        return messages

    begun = while_crawling([services["worker"]], until_first_token)
    services[PREFILL].send_signal(signal.SIGSTOP)
    second = pools.stream()
    header = next(second)  # the gateway has sent it to both workers
    services[PREFILL].kill()
    services["worker"].send_signal(signal.SIGCONT)
    assert outputs([*begun, *first]) == outputs([header, *second]) == pools.expected
    after = pools.transfers
    assert pools.num_received() == num_received + NUM_BLOCKS
    assert after.num_failed_pulls == before.num_failed_pulls + 1

    (restarted := wait_until(lambda: pools.server.services().get(PREFILL))).send_signal(signal.SIGSTOP)
    try:
        assert pools.ask() == pools.expected and pools.transfers.num_pulls == after.num_pulls
    finally:
        restarted.send_signal(signal.SIGCONT)
