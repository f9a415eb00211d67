"""Every private name of torch that loading relies on, each with its reason. A test fails if another one is used."""

# ruff: noqa: F401

import torch

try:
    from torch.autograd import _profiler_enabled as profiler_enabled  # a label for no profiler costs as much as a batch
    from torch.utils.data._utils import worker as worker_module  # `get_worker_info` returns its `_worker_info`
    from torch.utils.data._utils.collate import (  # these are documented as the way to extend `default_collate`
        collate,
        collate_numpy_array_fn,
        collate_tensor_fn,
        default_collate_fn_map,
    )
    from torch.utils.data._utils.pin_memory import pin_memory  # pins the tensors in any batch
    from torch.utils.data._utils.signal_handling import _set_worker_signal_handlers as explain_crashes  # as in torch
    from torch.utils.data._utils.worker import WorkerInfo  # what `get_worker_info` returns
    from torch.utils.data._utils.worker import _generate_state as numpy_seed  # derives a worker's seed for NumPy
    from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator  # the type of a loader's iterators
except ImportError as error:
    raise ImportError(
        f"lightning_data does not work with torch {torch.__version__} ({error}). Install an earlier version of torch."
    ) from error

MAKE_ITERATOR = "_get_iterator"  # the one method between a loader's `__iter__` and its workers
CACHED_ITERATOR = "_iterator"  # where a loader keeps the iterator of its persistent workers

# An iterator does not keep its loader, only these settings of it.
ITERATOR_SETTINGS = {
    *("_dataset", "_collate_fn", "_index_sampler", "_auto_collation", "_drop_last", "_pin_memory"),
    *("_num_workers", "_worker_init_fn", "_prefetch_factor", "_persistent_workers", "_timeout"),
}
ITERATOR_MEMBERS = {
    "_reset": "`DataLoader.__iter__` calls it to begin another pass with persistent workers.",
    "_shutdown_workers": "It stops the workers now. Dropping the iterator would wait for the garbage collector.",
    "_shutdown": "It says that they have been stopped, and torchdata's iterator cannot be stopped twice.",
    "_workers": "It lists the processes, and DataLoader subclasses end them through it.",
    "_num_yielded": "It says where an iterator that we replace had got to.",
}
