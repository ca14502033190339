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
    """Without a name, or outside a process group, this process is alone and leads."""

    def __init__(self, name: str | None = None) -> None:
        self.leads = True
        self._store: Any = None
        self._published = False
        self._polls = count()
        if name and (group := _group()):
            _launches[name] += 1
            self.leads = group.get_rank() == 0
            # The store can outlive a restart of the workers.
            prefix = f"holdlight/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}/{_launches[name]}"
            self._store = group.PrefixStore(prefix, group.distributed_c10d._get_default_store())

    def agree(self, key: str, proposal: str) -> str:
        """What the first rank to get here proposed."""
        if self._store:
            with suppress(RuntimeError):  # the store's host has left
                return str(self._store.compare_set(key, "", proposal).decode())
        return proposal

    def publish(self, hold: bool) -> bool:
        """Rank 0's latest word on the hold. Only it knows that a resume has made a verdict obsolete."""
        if self._store:
            with suppress(RuntimeError):
                change = hold - self._published if self.leads else 0
                self._published = hold
                return bool(self._store.add("hold", change))
        return hold

    def should_stop(self, hold: bool) -> bool:
        """The Nth call gives every rank the same answer."""
        return self.agree(f"stop/{next(self._polls)}", str(self.publish(hold))) == str(True)
