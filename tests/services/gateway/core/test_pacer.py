import asyncio
from functools import partial

from farspan.services.gateway.core.pacer import Pacer


async def test_a_few_readers_wake_at_once():
    pacer, woken = Pacer(), []
    for number in range(8):
        pacer.add(partial(woken.append, number))
    pacer.release()
    assert woken == list(range(8))


async def test_a_crowd_wakes_in_order_and_lets_other_work_run_between():
    pacer, woken, seen = Pacer(), [], [0]
    wakes = [partial(woken.append, number) for number in range(256)]
    for wake in wakes + wakes[::-1]:
        pacer.add(wake)
    pacer.release()
    pacer.release()
    while seen[-1] < 256:
        seen.append(len(woken))
        await asyncio.sleep(0)
    assert woken == list(range(256)) and set(seen) == set(range(0, 257, 8))
