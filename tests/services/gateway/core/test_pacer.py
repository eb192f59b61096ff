import asyncio
from functools import partial
from itertools import pairwise

from farspan.services.gateway.core.pacer import Pacer


async def test_a_lone_reader_wakes_at_once():
    pacer, woken = Pacer(), []
    pacer.add(partial(woken.append, 0))
    pacer.release()
    assert woken == [0]


async def test_many_readers_wake_once_each_in_order_and_let_other_work_run_between():
    pacer, woken, seen = Pacer(), [], [0]
    wakes = [partial(woken.append, number) for number in range(256)]
    for wake in wakes + wakes[::-1]:
        pacer.add(wake)
    pacer.release()
    pacer.release()
    while seen[-1] < 256:
        seen.append(len(woken))
        await asyncio.sleep(0)
    assert woken == list(range(256))
    assert max(after - before for before, after in pairwise(seen)) <= len(wakes) / 4
