"""Agreement between the ranks of one launch, through torch.distributed's key-value store.

No call is a collective: a rank never waits for another, so none can deadlock here.
"""

import os
import sys
from collections import Counter
from contextlib import suppress
from itertools import count
from typing import Any

_launches: Counter[str] = Counter()


def _group() -> Any:
    """torch.distributed, if this process is one of several that have joined it. Never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    joined = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if distributed and joined and distributed.get_world_size() > 1 else None


def group_is_yet_to_form() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1" and _group() is None


class Ranks:
    """This process's view of the ranks that share its run. Without a name or a group, it is alone and leads.

    The store can outlive a restart of the workers, and each node counts restarts differently. So keys carry
    a generation, and a rank that finds its place in the latest generation taken opens the next one.
    """

    def __init__(self, name: str | None = None) -> None:
        self.leads = True
        self._store: Any = None
        self._generation = -1
        self._polls = count()
        if name and (group := _group()):
            _launches[name] += 1
            self._rank = group.get_rank()
            self.leads = self._rank == 0
            prefix = f"holdlight/{name}/{_launches[name]}"
            self._store = group.PrefixStore(prefix, group.distributed_c10d._get_default_store())
            self._join_latest_generation()

    def agree(self, key: str, proposal: str) -> str:
        """What the first rank to get here proposed."""
        if self._store:
            with suppress(RuntimeError):  # the store's host has left
                return str(self._store.compare_set(f"{self._generation}/{key}", "", proposal).decode())
        return proposal

    def tell_of_rollback(self, attempt: str) -> None:
        if self._store:
            with suppress(RuntimeError):
                self._store.set(f"{self._generation}/rollback", attempt)

    def latest_rollback(self) -> str | None:
        """What the last rank to roll back told the others, if any has."""
        return told if self._store and (told := self.agree("rollback", "none")) != "none" else None

    def publish(self, stop: bool) -> bool:
        """Rank 0's latest word on stopping. Only it knows that a resume has made a verdict obsolete."""
        if self._store and not self.leads:
            return self.agree("stop", str(False)) == str(True)
        if self._store:
            with suppress(RuntimeError):
                self._store.set(f"{self._generation}/stop", str(stop))
        return stop

    def should_stop(self, stop: bool) -> bool:
        """The Nth call gives every rank the same answer."""
        # A rank that died before it connected found its old place free, and has to catch up.
        self._join_latest_generation()
        return self.agree(f"stop/{next(self._polls)}", str(self.publish(stop))) == str(True)

    def _join_latest_generation(self) -> None:
        if not self._store:
            return
        with suppress(RuntimeError):
            latest = int(self._store.compare_set("generation", "", "0"))
            if latest != self._generation:
                while self._store.add(f"{latest}/rank/{self._rank}", 1) > 1:
                    self._store.compare_set("generation", str(latest), str(latest + 1))
                    latest += 1
                self._generation = latest
