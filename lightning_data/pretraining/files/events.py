"""Says what a reader does about a file or an item that fails, and about other things that the user must hear of."""

import warnings
from collections.abc import Callable
from typing import Any

from lightning_data.objects.notes import add_note


class ReaderEvents:
    """Lets errors pass and warns at once. Under our own loader, a subclass takes both to the rank."""

    def transform(self, function: Callable[[Any], Any], item: Any) -> Any:
        return function(item)

    def failed(self, error: Exception, sample: tuple[Any, ...], doing: str) -> None:
        """Raises the error, or returns if the reader is to go on without what has failed."""
        add_note(error, f"While {doing}.")
        raise error

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)

    def shared_file_began(self, name: Any, digest: int) -> None:
        """Takes the digest of the first item of a file that other readers read too."""
