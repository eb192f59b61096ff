"""One workload, cut in every way that must not change an answer. `new_engine` takes `small_engine`'s settings."""

from dataclasses import replace

from tests.support.engines import answers, random_tokens, seeded

LENGTHS = (1, 127, 128, 129, 255, 256, 257, 383, 384, 385, 511, 513, 639, 900)


def workload(lengths=LENGTHS):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "top_p": 0.9}
    return [seeded(n, random_tokens(length, n), **(penalties if n % 2 else {})) for n, length in enumerate(lengths)]


def solo_answers(engine, requests):
    return {request.id: answers(engine.generate([request]))[request.id] for request in requests}


def check_batches_and_chunks(new_engine, requests, expected, budgets=(2048, 129, 128, 37)):
    for budget in budgets:
        assert answers(new_engine(max_num_batched_tokens=budget).generate(requests)) == expected, budget


def check_prefix_hits(new_engine, requests, expected):
    engine = new_engine(num_pages=256)
    engine.generate(seeded(it.id, it.prompt_ids[: len(it.prompt_ids) // 2 + 1], max_tokens=1) for it in requests)
    lengths = [len(request.prompt_ids) for request in requests]
    whole = [(length - 1) // 128 * 128 for length in lengths]
    partial = [min(most, (length // 2 + 1) // 128 * 128) for most, length in zip(whole, lengths, strict=True)]
    for cached in (partial, whole):
        outputs = engine.generate(requests)
        assert [outputs[request.id].num_cached_tokens for request in requests] == cached
        assert answers(outputs) == expected


def check_preemption(new_engine, length=505):
    """Three requests fill the cache, and each then needs one more page."""
    requests = [replace(it, params=replace(it.params, max_tokens=24)) for it in workload([length, length - 4, length])]
    expected = solo_answers(new_engine(), requests)
    for caching in (True, False):
        engine = new_engine(num_pages=3 * -(-length // 128), enable_prefix_caching=caching)
        outputs = engine.generate(requests)
        assert sum(output.num_preemptions for output in outputs.values()) > 0
        assert answers(outputs) == expected
        assert engine.scheduler.cache.pool.num_free == engine.scheduler.cache.pool.num_pages
