"""Compares what a stream gives after a resume with the digests in the checkpoint."""

from typing import Any

from lightning_data.loaders.context import Context
from lightning_data.loaders.streams.item_notes import ItemNotes
from lightning_data.objects.fingerprint import fingerprint, has_unread_parts

_UNREAD = (
    "Its resume was not checked in full, since its data holds objects whose contents cannot be read. Let it yield"
    " tensors, arrays, numbers or strings, also in containers or attributes."
)
_OLDER = "Its resume was not checked in full, since the checkpoint's format has no digest of some of its data."


def batch_digest(context: Context, data: Any, stored: int | None, sampled: bool = False) -> int:
    """Returns a batch's digest. It equals ``stored`` if the release that stored that would have found no change."""
    digest = fingerprint(data, sampled)
    if stored is None:
        return digest
    return _as_stored(context, stored, digest, fingerprint(data, sampled, version=2), has_unread_parts(data))


def first_item_digest(context: Context, notes: ItemNotes, stored: int | None) -> int | None:
    """Does the same for the first item of a stream under `shard`. Returns None if that has not been read."""
    if not (items := notes.first()):
        return None
    digest = fingerprint(items[0])
    if stored is None:
        return digest
    return _as_stored(context, stored, digest, notes.first_in_version_2, notes.has_unread_parts)


def _as_stored(context: Context, stored: int, digest: int, in_version_2: int, unread: bool) -> int:
    if stored not in (digest, in_version_2):
        return digest
    if unread or digest != stored:
        context.stats.notes["unchecked resume"] = _UNREAD if unread else _OLDER
    return stored
