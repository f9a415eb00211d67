"""Tells how many cores a rank has to itself."""

import math
import os

from lightning_data.memory.cgroups import cores_in_cgroups


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def share_of_cores(local_ranks: int, by_affinity: float | None = None) -> int:
    """Returns the rank's share, which is at least 1. Without ``by_affinity``, all local ranks have this one's cores."""
    own = len(allowed_cores()) / local_ranks if by_affinity is None else by_affinity
    share = min([own, *(quota / local_ranks for quota in cores_in_cgroups())])
    return max(math.floor(round(share, 3)), 1)
