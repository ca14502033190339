"""The one error that commands report without a traceback."""


class InputError(ValueError):
    """Bad input. The message names the file, the place and the cure."""
