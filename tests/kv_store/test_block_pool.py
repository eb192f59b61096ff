from farspan.kv_store.block_pool import BlockPool


def fill(pool, *hashes):
    pages = [pool.allocate(0) for _ in hashes]
    for page, block_hash in zip(pages, hashes, strict=True):
        pool.cache_block(page, block_hash)
    return pages


def test_used_pages_are_taken_before_untouched_ones():
    pool = BlockPool(100)
    seen = set()
    for _ in range(20):
        pages = [pool.allocate(0) for _ in range(3)]
        seen.update(pages)
        pool.release(pages)
    assert seen == {0, 1, 2}


def test_nothing_is_evicted_while_a_page_is_empty():
    pool = BlockPool(3)
    cached = fill(pool, b"a", b"b")
    pool.release(cached)
    assert pool.allocate(0) not in cached
    assert [pool.acquire(b"a"), pool.acquire(b"b")] == cached
    assert pool.num_free == 0


def test_eviction_takes_the_least_recent_sequence_tail_first():
    pool = BlockPool(4)
    first, second = fill(pool, b"a", b"b"), fill(pool, b"c", b"d")
    pool.release(first)
    pool.release(second)
    pool.release([pool.acquire(b"a"), pool.acquire(b"b")])
    assert [pool.allocate(0) for _ in range(3)] == [second[1], second[0], first[1]]
    assert [pool.acquire(name) for name in (b"a", b"b", b"c", b"d")] == [first[0], None, None, None]


def test_a_shared_page_is_free_only_after_its_last_holder():
    pool = BlockPool(1)
    pages = fill(pool, b"a")
    pool.acquire(b"a")
    pool.release(pages)
    assert (pool.num_free, pool.is_referenced(b"a")) == (0, True)
    pool.release(pages)
    assert (pool.num_free, pool.is_referenced(b"a")) == (1, False)


def test_a_block_that_was_computed_twice_is_kept_once():
    pool = BlockPool(2)
    held, copy = fill(pool, b"a", b"a")
    pool.release([copy, held])
    assert fill(pool, b"a") == [copy]
    assert pool.allocate(0) == held
    assert pool.acquire(b"a") == copy


def test_with_a_stride_a_block_gets_a_page_of_its_own_residue_and_evicts_only_there():
    pool = BlockPool(6, stride=3)
    pages = [pool.allocate(block) for block in (0, 3, 4)]
    assert pages == [0, 3, 1]
    assert (pool.num_free, [pool.can_allocate(block) for block in (6, 7, 8)]) == (0, [False, True, True])
    for page, name in zip(pages, (b"a", b"b", b"c"), strict=True):
        pool.cache_block(page, name)
    pool.release(pages)
    assert (pool.num_free, pool.allocate(9), pool.num_free) == (6, 3, 3)
    assert [pool.has(name) for name in (b"a", b"b", b"c")] == [True, False, True]
