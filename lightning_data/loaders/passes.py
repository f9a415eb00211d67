"""Tells a rank's copy of a loader which pass to serve when it is iterated."""

from typing import Any

from lightning_data.loaders.epoch_calls import EpochListeners
from lightning_data.loaders.seeds import LoaderSeeds
from lightning_data.workers.config import LoaderPass
from lightning_data.workers.mix_passes import MixPlan


class Passes:
    """Hands the pass that a reader has armed to the next iterator. The user's own iteration gets an extra pass."""

    def __init__(self, listeners: EpochListeners) -> None:
        self.listeners = listeners
        self.armed: LoaderPass | None = None
        self.latest = LoaderPass()

    def arm(self, loader_pass: LoaderPass) -> None:
        self.armed = self.latest = loader_pass

    def disarm(self) -> None:
        self.armed = None

    def take(self) -> LoaderPass:
        armed, self.armed = self.armed, None
        return armed or self.extra_pass()

    def extra_pass(self) -> LoaderPass:
        settings = self.latest.settings._replace(epoch_calls=self.listeners.calls(), keeps_states=False, start=None)
        return LoaderPass(settings._replace(mixes=[MixPlan()] * len(settings.mixes)), self.listeners.parts)

    def model_extra_passes_on(self, loader_pass: LoaderPass) -> None:
        self.latest = loader_pass

    def read_seeds(self, seeds: LoaderSeeds) -> None:
        """Gives the loader's samplers the seeds of an epoch that starts now. A stream has no samplers."""

    def start_epoch(self, epoch: int) -> None:
        """Tells the loader's samplers the epoch."""

    def release(self) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "armed": None, "latest": LoaderPass(self.latest.settings, self.latest.listeners)}
