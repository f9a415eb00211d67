from functools import partial

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader, DynamicBatchSampler

from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, N

MAX_NODES = 14


def graphs():
    return [Data(x=torch.ones(2 + i % 4, 1), edge_index=torch.tensor([[0], [1]]), id=i) for i in range(N)]


def fixed(workers=0):
    return DataLoader(graphs(), BATCH, shuffle=True, follow_batch=["x"], num_workers=workers)


def dynamic(num_steps=None):
    data = graphs()
    sampler = DynamicBatchSampler(data, MAX_NODES, shuffle=True, num_steps=num_steps)
    return DataLoader(data, batch_sampler=sampler, follow_batch=["x"])


class GraphModel(promises.Model):
    def ids(self, batch):
        assert isinstance(batch, Batch)
        assert batch.x_batch.bincount().tolist() == (2 + batch.id % 4).tolist()
        return batch.id


class BoundedModel(GraphModel):
    def ids(self, batch):
        assert batch.num_nodes <= MAX_NODES
        return super().ids(batch)


@pytest.mark.parametrize("workers", [0, 2])
def test_graphs_train_and_resume(workers):
    promises.assert_trains_and_resumes(partial(fixed, workers), GraphModel, padding=1)


def test_graphs_evaluate():
    promises.assert_evaluates(fixed, model=GraphModel)


@pytest.mark.parametrize("num_steps", [None, N], ids=["no length", "length is a bound"])
class TestDynamicBatches:
    def test_train_and_resume(self, num_steps):
        promises.assert_trains_and_resumes(partial(dynamic, num_steps), BoundedModel, padding=MAX_NODES // 2)

    def test_evaluate(self, num_steps):
        promises.assert_evaluates(partial(dynamic, num_steps), model=BoundedModel)
