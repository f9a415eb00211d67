"""Users' scripts, run as `python -m MODULE {stock,ours} RANKS`. On two ranks Lightning starts the script again."""

import os
import sys

import lightning_data
from tests.kit import note_warnings


def start(**options):
    """Returns the number of ranks, and this one's."""
    kind, ranks = sys.argv[1:]
    if kind == "ours":
        lightning_data.install(lightning_data.DataOptions(**options))
    note_warnings()
    return int(ranks), int(os.environ.get("LOCAL_RANK", 0))
