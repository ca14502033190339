"""Handing on results in batches, while another thread goes on making them."""

import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def gathered(arrived: SimpleQueue[list[T] | None], seconds: float = 0) -> Iterator[list[T]]:
    """All that has arrived, at most once in `seconds`, until None arrives.

    The slower the consumer, the larger its batches, which keeps a remote judge's lanes full.
    """
    more: list[T] | None = []
    while more is not None:
        due, batch = time.monotonic() + seconds, []
        more = arrived.get()
        with suppress(Empty):
            while more is not None:
                batch += more
                more = arrived.get(timeout=max(0, due - time.monotonic()))
        if batch or more is not None:
            yield batch
