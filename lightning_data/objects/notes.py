"""Says where an exception came from, and leaves its type and message as they are."""

import sys

if sys.version_info < (3, 11):
    import exceptiongroup  # noqa: F401  # makes tracebacks show notes


def add_note(error: BaseException, text: str) -> None:
    vars(error).setdefault("__notes__", []).append(text)
