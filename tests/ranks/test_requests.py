"""Ranks that are threads over one store act on a request at the same point, however they are scheduled."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch.distributed as dist

from lightning_data.ranks import requests
from lightning_data.ranks.base import Ranks
from lightning_data.ranks.requests import Request, Requests
from lightning_data.ranks.store_exchange import StoreExchange


class CountingStore:
    def __init__(self, store):
        self.store, self.calls, self.longest = store, 0, 0

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self.store, name)(*args)
            self.calls, self.longest = self.calls + 1, max(self.longest, len(str(result)))
            return result

        return call


def connected(size):
    shared, ranks = dist.HashStore(), Ranks()
    ranks.size = size
    stores = [CountingStore(shared) for _ in range(size)]
    return [Requests(ranks, StoreExchange(each, at, size, 10, lambda: None)) for at, each in enumerate(stores)], stores


@pytest.mark.parametrize("seed", range(10))
def test_all_act_at_one_point_though_none_waits(seed, monkeypatch):
    monkeypatch.setattr(requests, "_PATIENCE", -1)
    everyone, _ = connected(5)
    collective = Barrier(5, timeout=20)

    def run(rank):
        own, chance, acted = everyone[rank], random.Random(seed * 5 + rank), []
        for point in range(200):
            if point % 3 == 0:  # so that ranks are up to three points apart
                collective.wait()
            if (rank, point) in ((1, 4), (3, 100)):
                own.ask(Request.REQUEUE if rank == 1 else Request.TERMINATE)
            if chance.random() < 0.3:
                time.sleep(0)
                own.answer_others()
            if due := own.passing():
                acted.append((point, due))
        return acted

    with ThreadPoolExecutor(5) as pool:
        first, *others = pool.map(run, range(5))
    assert [due for _, due in first] == [Request.REQUEUE, Request.TERMINATE] and others == [first] * 4


def test_what_a_rank_asks_of_the_store_does_not_grow_with_the_ranks():
    def load(size):
        everyone, stores = connected(size)
        everyone[-1].ask(Request.TERMINATE)
        for each in reversed(everyone):
            each.answer_others()
        assert {each.passing() for each in everyone} == {Request.TERMINATE}
        return max(each.calls for each in stores), max(each.longest for each in stores)

    assert load(8192) == load(4)
