"""Puts batches into pinned memory, for loaders with ``pin_memory``."""

import queue
import threading
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightning_data.workers.processes.starting import drawing_on_cpu
from lightning_data.workers.torch_names import pin_memory

_LOOK_EVERY = 0.05  # seconds


def can_pin() -> bool:
    """Asks torch whether it pins batches on this machine. If it does not, it gives its own warning."""
    with drawing_on_cpu():
        return bool(iter(DataLoader(Dataset(), sampler=[], pin_memory=True, generator=torch.Generator()))._pin_memory)


class PinningThread(threading.Thread):
    """Takes the workers' answers from their queue and pins them, until ``done`` is set."""

    def __init__(self, answers: Any) -> None:
        super().__init__(name="lightning_data pin", daemon=True)
        self.done = threading.Event()
        self._answers, self._pinned = answers, queue.SimpleQueue[Any]()
        if hasattr(torch, "accelerator"):  # from torch 2.6 on
            self._device, self._set_device = (
                torch.accelerator.current_device_index(),
                torch.accelerator.set_device_index,
            )
        else:
            self._device, self._set_device = torch.cuda.current_device(), torch.cuda.set_device
        self.start()

    def run(self) -> None:
        try:
            torch.set_num_threads(1)  # for this thread alone, whose copies would otherwise take all cores
            self._set_device(self._device)
            while not self.done.is_set():
                self._pin_next()
        except Exception as error:
            self._pinned.put(error)

    def _pin_next(self) -> None:
        try:
            ticket, result, load = self._answers.get(timeout=_LOOK_EVERY)
        except queue.Empty:
            return
        self._pinned.put((ticket, pin_memory(result), load))

    def get(self, timeout: float) -> Any:
        """Returns the next pinned answer, as the workers' queue would, or raises what has ended the thread."""
        if isinstance(answer := self._pinned.get(timeout=timeout), Exception):
            raise answer
        return answer
