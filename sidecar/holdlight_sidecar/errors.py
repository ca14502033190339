"""These errors are reported without a traceback: to a command's user, or to a trainer in a verdict."""


class InputError(ValueError):
    """Bad input. The message names the file, the place and the cure."""


class ReadFailed(Exception):
    """The message reaches the trainer in a verdict, so it never quotes a frozen case."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(problem)
        self.reason = reason


class BadCheckpoint(ReadFailed):
    def __init__(self, problem: str) -> None:
        super().__init__("bad_checkpoint", problem)
