"""Stream a trainer's rollouts and checkpoints to a Holdlight sidecar, and hear its verdicts."""

import os

# gRPC reads this once, at its first use. Its fork handlers stall or print at every data loader's fork,
# and a forked child never touches our channel.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from holdlight.fetch import FetchError
from holdlight.run import Run, connect
from holdlight.verdict import Difference, PassAt, RolloutWarning, Verdict

__all__ = ["Difference", "FetchError", "PassAt", "RolloutWarning", "Run", "Verdict", "connect"]
