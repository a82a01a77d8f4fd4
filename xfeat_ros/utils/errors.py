"""User-facing exceptions, and their formatting."""


class XFeatError(Exception):
    """The base class of errors that the user can fix. The message states the cause."""


class InputError(XFeatError, ValueError):
    """An image, calibration, file or setting that cannot be used."""


USER_FACING_ERRORS = (XFeatError, OSError, MemoryError, ImportError)


def format_error(error: BaseException) -> str:
    """Return a one-line message for `error`, an instance of one of `USER_FACING_ERRORS`."""
    if isinstance(error, MemoryError):
        return "Out of memory. The tracker needs about 500 MB, and more with a raised max_pixels or max_keypoints."
    if isinstance(error, ImportError):
        return f"{error}. `xfeat-ros doctor` checks the installation."
    return escape_unprintable(str(error))


def escape_unprintable(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that input data cannot inject terminal control codes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
