"""Why a read failed."""


class ReadFailed(Exception):
    """The message reaches the trainer in a verdict, so it never quotes a frozen case."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(problem)
        self.reason = reason


class BadCheckpoint(ReadFailed):
    def __init__(self, problem: str) -> None:
        super().__init__("bad_checkpoint", problem)
