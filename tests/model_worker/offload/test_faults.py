"""Whatever happens to the files costs time, and never changes an answer or stops the engine."""

import errno
import logging
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

from farspan.kernels.reference.backend import ReferenceOps
from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.kv_store.tiers import disk as disk_tier
from farspan.model_worker.engine.request import FinishReason
from farspan.model_worker.rank import tiers as coordinator
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import answers, random_tokens, seeded, small_engine
from tests.support.tiers import DAMAGES, block_files, count_computed, flip, is_at_rest, tiered_engine

LONG = seeded(0, random_tokens(1285), max_tokens=12, repetition_penalty=1.3)
SHORT = seeded(1, random_tokens(120, 1), max_tokens=40, frequency_penalty=0.5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"])


@pytest.fixture(scope="module")
def expected(folder):
    return answers(small_engine(folder).generate([LONG, SHORT]))


@pytest.fixture(scope="module")
def original(folder, tmp_path_factory):
    tiered_engine(folder, disk=(disk := tmp_path_factory.mktemp("kv"))).generate([LONG])
    return disk


@pytest.fixture
def disk(original, tmp_path):
    """It holds the ten blocks of `LONG`."""
    return shutil.copytree(original, tmp_path / "kv")


def files_of(engine):
    hashes = hash_blocks(root_hash(engine.info.model_identity), LONG.prompt_ids)
    return [Path(engine.scheduler.connector.tiers.own.disk.path(block_hash)) for block_hash in hashes]


def run_with(engine, requests, after_output):
    """As `generate`, calling `after_output` with each request's id and the number of its tokens."""
    step, counts = engine.step, dict.fromkeys((it.id for it in requests), 0)

    def watched():
        outputs = step()
        for output in outputs:
            counts[output.request_id] += len(output.token_ids)
            after_output(output.request_id, counts[output.request_id])
        return outputs

    engine.step = watched
    return engine.generate(requests)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_block_is_computed_alone_and_stored_again(folder, disk, expected, damage):
    engine = tiered_engine(folder, disk=disk, overlap=True)
    path, steps = files_of(engine)[4], count_computed(engine)
    good = path.read_bytes()
    DAMAGES[damage](path)
    outputs = engine.generate([LONG])
    assert answers(outputs) == {0: expected[0]} and outputs[0].num_cached_tokens == 9 * 128
    assert steps[:2] == [128, 5] and path.read_bytes() == good and is_at_rest(engine)


@pytest.mark.parametrize(
    ("mode", "damage"), [("plain", "zeroed"), ("overlap", "deleted"), ("overlap", "flipped"), ("drafts", "zeroed")]
)
def test_blocks_that_go_bad_under_a_running_request(folder, tmp_path, expected, damage, mode):
    save_draft(tmp_path / "draft")
    settings = (
        {"speculative_config": eagle3(tmp_path / "draft")} if mode == "drafts" else {"overlap": mode == "overlap"}
    )
    engine = tiered_engine(folder, disk=tmp_path / "kv", share=0.01, **settings)
    engine.generate([LONG])

    def spoil(request_id, count):
        if request_id == 0 and count >= 3 and not spoiled:
            spoiled.extend(map(DAMAGES[damage], files_of(engine)))

    spoiled = []
    outputs = run_with(engine, [LONG, SHORT], spoil)
    assert answers(outputs) == expected and is_at_rest(engine)
    assert outputs[0].num_preemptions > 0 and outputs[1].num_preemptions == 0


def test_the_folder_may_vanish_under_a_running_request(folder, disk, expected):
    engine = tiered_engine(folder, disk=disk, share=0.01)
    outputs = run_with(engine, [LONG], lambda _, count: count == 4 and shutil.rmtree(disk, ignore_errors=True))
    assert answers(outputs) == {0: expected[0]} and outputs[0].num_preemptions >= 1 and block_files(disk)


def test_a_damaged_index_key_is_found_before_any_step(folder, disk, expected):
    engine = tiered_engine(folder, disk=disk, share=0.01)
    flip(files_of(engine)[0], 80 + engine.scheduler.connector.tiers.own.form.section_bytes[0] - 1)
    outputs = engine.generate([LONG])
    assert answers(outputs) == {0: expected[0]} and outputs[0].num_preemptions == 0
    assert engine.scheduler.connector.stats().num_disk_errors == 1


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(descriptor, size):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "ftruncate", refuse)


def test_a_full_disk_is_logged_once_and_serving_goes_on(folder, tmp_path, expected, full_disk, caplog):
    engine = tiered_engine(folder, disk=tmp_path)
    assert answers(engine.generate([LONG, SHORT])) == expected
    (warning,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "No space left" in warning and engine.scheduler.connector.stats().num_disk_errors == 11
    assert not list(tmp_path.glob("*/*/*/*"))


def test_with_a_full_disk_only_what_outgrows_the_device_fails(folder, tmp_path, expected, full_disk, caplog):
    engine = tiered_engine(folder, disk=tmp_path, share=0.05, max_num_batched_tokens=256)
    outputs = engine.generate([seeded(0, random_tokens(4000)), SHORT])
    assert answers(outputs) == {0: ([], [], FinishReason.KV_LOAD_FAILED), 1: expected[1]} and is_at_rest(engine)
    assert "A request has failed" in caplog.text
    wire = pytest.importorskip("farspan.model_worker.server.codec")  # `make gpu-check` runs without gRPC
    wire.encode_output(message := wire.worker_pb2.WorkerOutput(), 0, outputs[0], None)
    (failure,) = [end.failure for end in message.ends]
    assert failure.code == wire.grpc.StatusCode.UNAVAILABLE.value[0]
    assert failure.message.endswith("its disk tier is failing: No space left on device")


@pytest.fixture
def stall():
    """`stall(engine, name)` makes that method of its disk tier hang until the event that it returns is set."""
    released = threading.Event()

    def stall(engine, name):
        disk = engine.scheduler.connector.tiers.own.disk
        method = getattr(disk, name)
        setattr(disk, name, lambda *arguments: released.wait() and method(*arguments))
        return released

    yield stall
    released.set()


def step_until_end(engine, request):
    engine.add(request)
    outputs = []
    while not (outputs and outputs[-1].finish_reason):
        outputs += [output for output in engine.step() if output.request_id == request.id]
    return [token_id for output in outputs for token_id in output.token_ids]


def test_a_stuck_writer_holds_up_no_step_and_its_queue_is_bounded(folder, tmp_path, expected, stall):
    engine = tiered_engine(folder, disk=tmp_path, max_num_batched_tokens=128)
    released = stall(engine, "write")
    assert step_until_end(engine, LONG) == expected[0][0]
    assert len(engine.scheduler.connector.tiers.own.host.buffer_of) == 5 and not block_files(tmp_path)
    released.set()
    engine.generate([])
    assert len(block_files(tmp_path)) == 10 and is_at_rest(engine)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(disk_tier, "HUNG_AFTER_S", 0.1)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("hung", [["write"], ["read_sections"], ["has", "touch", "read", "read_sections"]], ids=str)
def test_with_a_hung_disk_only_what_outgrows_the_device_fails_until_it_answers(
    folder, tmp_path, expected, stall, impatient, monkeypatch, hung
):
    engine = tiered_engine(folder, disk=tmp_path, share=0.05, max_num_batched_tokens=256)
    for name in hung:
        released = stall(engine, name)
    outputs = engine.generate([seeded(0, random_tokens(4000, 2))])
    assert outputs[0].finish_reason is FinishReason.KV_LOAD_FAILED and "has not answered" in outputs[0].failure
    monkeypatch.setattr(disk_tier, "HUNG_AFTER_S", 3600)  # so that waiting for the disk again would fail the test
    if "has" in hung:
        assert engine.scheduler.connector.tiers.locate([bytes(32)])() == bytes(1)
    assert step_until_end(engine, SHORT) == expected[1][0]
    released.set()
    while not is_answering(engine):
        engine.scheduler.connector.wait()
    assert answers(engine.generate([LONG])) == {0: expected[0]} and is_at_rest(engine)


def is_answering(engine):
    own = engine.scheduler.connector.tiers.own
    overdue = own._step_reader._overdue
    return not own.poll()[1] and (overdue is None or overdue.done())


def test_a_read_that_returns_late_writes_to_no_slot(folder, disk, stall, impatient):
    engine = tiered_engine(folder, disk=disk, share=0.01)
    own, released = engine.scheduler.connector.tiers.own, stall(engine, "read_sections")
    block_hash = bytes.fromhex(files_of(engine)[0].name)
    own.slots.keys[1] = 7
    assert own.slots.source(0, [block_hash], [1]) == [False]
    released.set()
    assert own._step_reader._overdue.result() == [True] and (own.slots.keys[1] == 7).all()


def test_a_stuck_restore_holds_up_nobody_else_and_never_writes_once_cancelled(folder, disk, expected, stall):
    engine = tiered_engine(folder, disk=disk, num_pages=12)
    released = stall(engine, "read")
    engine.add(LONG)
    while not engine.scheduler.connector.tiers.own.jobs:
        engine.step()
    (job,) = engine.scheduler.connector.tiers.own.jobs.values()
    engine.cancel(LONG.id)
    assert step_until_end(engine, SHORT) == expected[1][0]
    released.set()
    job.future.result()
    assert job.num_done == 0


def test_a_stuck_restore_is_given_up_for_computing(folder, disk, expected, stall, monkeypatch):
    monkeypatch.setattr(coordinator, "_MIN_RESTORE_TIMEOUT_S", 0.05)
    engine = tiered_engine(folder, disk=disk)
    engine.scheduler.budget.cost_per_second = 1e6
    stall(engine, "read")
    assert step_until_end(engine, LONG) == expected[0][0]


@pytest.mark.parametrize(("seconds_per_block", "hits"), [(0.1, 1280), (0.2, 0)])
def test_a_prefix_is_restored_only_if_that_beats_computing_it(folder, disk, seconds_per_block, hits):
    engine = tiered_engine(folder, disk=disk)
    engine.scheduler.budget.cost_per_second = 1000
    engine.scheduler.connector.tiers.read_rate.record(seconds_per_block, 1)
    assert engine.generate([LONG])[0].num_cached_tokens == hits


def test_another_back_end_or_cache_type_takes_nothing(folder, disk):
    request = seeded(0, LONG.prompt_ids[:130], max_tokens=1)
    others = [{"ops": ReferenceOps(torch.device("cpu"), torch.float32)}, {"kv_cache_dtype": "fp8"}, {}]
    hits = [tiered_engine(folder, disk=disk, **it).generate([request])[0].num_cached_tokens for it in others]
    assert hits == [0, 0, 128]


def test_the_index_is_told_each_blocks_tiers(folder, disk):
    engine = tiered_engine(folder, disk=disk, num_pages=11, host_blocks=40)
    hashes, index = hash_blocks(root_hash(engine.info.model_identity), LONG.prompt_ids), {}

    def tiers_after(*requests):
        engine.generate(requests)
        index.update(engine.scheduler.cache.pool.take_changes())
        return [index[block_hash] for block_hash in hashes]

    assert tiers_after() == [4] * 10
    assert tiers_after(LONG) == [5] * 10
    assert tiers_after(seeded(1, random_tokens(500, 1))) == [5] * 7 + [6] * 3
