"""A worker that blocked in writing a batch could not be asked to stop."""

import multiprocessing
import os
import pickle

import pytest

from lightning_data.workers.processes.queues import direct_queue


@pytest.mark.parametrize("messages", [4, 16, 17, 24, 42, 160])
def test_the_longest_direct_messages_fit_in_the_pipe(messages):
    queue = direct_queue(multiprocessing.get_context("fork"), messages)
    os.set_blocking(queue._writer.fileno(), False)
    message = next(bytes(size) for size in range(4096, 0, -1) if len(pickle.dumps(bytes(size))) <= queue._limit)
    for _ in range(messages):
        queue.put(message)
    assert queue._thread is None and [queue.get() for _ in range(messages)] == [message] * messages
