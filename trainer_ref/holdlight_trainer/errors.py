"""The one error that the trainer reports without a traceback."""


class InputError(ValueError):
    """Something the user must put right. The message names the place and the cure."""


def first_line(error: BaseException) -> str:
    """A library's reason, short enough to sit inside our own message."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
