from collections import Counter

from farspan.kv_store.block_hash import BLOCK_SIZE, hash_blocks, root_hash
from farspan.kv_store.index.memory import Match
from farspan.services.gateway.routing.policy import (
    Candidate,
    PrefixPolicy,
    RoundRobin,
    explain_misses,
    num_shared_blocks,
)


def chain(*blocks):
    return b"".join(hash_blocks(root_hash("model"), [token for token in blocks for _ in range(BLOCK_SIZE)]))


class Model:
    """Workers that keep every prompt, and whose requests stay open until they are cleared."""

    def __init__(self, names="abc"):
        self.policy = PrefixPolicy()
        self.prompts = {name: [] for name in names}
        self.running = Counter()

    def send(self, *blocks):
        hashes = chain(*blocks)
        candidates = [
            Candidate(name, max((num_shared_blocks(hashes, it) for it in held), default=0), self.running[name])
            for name, held in self.prompts.items()
        ]
        name = candidates[self.policy.choose(hashes, len(blocks) * BLOCK_SIZE + 5, candidates)].name
        self.prompts[name].append(hashes)
        self.running[name] += 1
        return name


def test_a_conversation_stays_with_its_history_until_the_load_there_costs_more():
    fleet, history = Model(), list(range(40))
    home = fleet.send(*history)
    for turn in range(20):
        history += [turn] * (1 + 100 * (turn == 0))
        assert fleet.send(*history) == home
    fleet.running[home] = 1000
    assert fleet.send(*history, 7) != home


def test_a_hot_prefix_spreads_evenly():
    fleet = Model()
    homes = [fleet.send(*range(100), 1000 + number) for number in range(90)]
    assert len(set(homes[:4])) == 1
    assert max(fleet.running.values()) - min(fleet.running.values()) <= 3


def test_conversations_with_one_system_prompt_fill_an_idle_fleet_evenly():
    fleet, homes = Model(), Counter()
    for number in range(60):
        homes[fleet.send(*range(16), *[1000 + number] * 8)] += 1
        fleet.running.clear()
    assert all(15 <= homes[name] <= 25 for name in "abc")


def test_repeating_a_prompt_on_an_idle_fleet_never_misses():
    fleet, homes = Model(), set()
    for _ in range(100):
        homes.add(fleet.send(1, 2))
        fleet.running.clear()
    assert len(homes) == 1


def test_a_new_prompt_avoids_requests_and_queued_prefills():
    candidates = [Candidate("a", 0, 1, 100_000), Candidate("b", 0, 9), Candidate("c", 0, 3, 200)]
    assert PrefixPolicy().choose(b"", 10, candidates) == 2


def test_the_device_beats_a_lower_tier_which_beats_nothing():
    nothing, offloaded, resident = Candidate("a"), Candidate("b", 9, num_offloaded_blocks=9), Candidate("c", 9)
    assert PrefixPolicy().choose(chain(*range(9)), 1200, [nothing, offloaded, resident]) == 2
    assert PrefixPolicy().choose(chain(*range(9)), 1200, [nothing, offloaded]) == 1


def test_round_robin_ignores_the_cache():
    policy = RoundRobin()
    assert [policy.choose(chain(1), 200, [Candidate("a", 1), Candidate("b")]) for _ in range(4)] == [0, 1, 0, 1]


def misses(held_elsewhere, evicted, new):
    return {"held_elsewhere": held_elsewhere, "evicted": evicted, "new": new}


def test_every_missed_token_has_one_cause():
    assert explain_misses(1000, 128, Match(1, 5), [Match(3, 3), Match()]) == misses(256, 256, 360)
    assert explain_misses(1000, 128, Match(4, 4), []) == misses(0, 384, 488)  # evicted while it was queued
    assert explain_misses(1000, 896, Match(), [Match(2, 2)]) == misses(0, 0, 104)  # the index was behind
    assert explain_misses(256, 128, Match(2, 2), [Match(2, 2)]) == misses(0, 0, 128)
