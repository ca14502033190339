"""The hold rule and its read planner, derived in docs/statistics.md.

Start at `monitor`. It keeps a `history` of scores and takes one `look` at each read: `paired` comparisons of
windows of reads, against the `boundary` and a healthy run's `wobble`. `curve` finds the reference and the
start of a fall, `stop` says whether a hold should end the run, and `trend` where the run is going.
"""

from holdlight_sidecar.stats.hold.monitor import RULE_VERSION, Monitor, backtest
from holdlight_sidecar.stats.hold.paired import difference, level
from holdlight_sidecar.stats.hold.several import (
    Recorded,
    allowances,
    backtest_sets,
    pooled_design,
    pooled_read,
    run_state,
)
from holdlight_sidecar.stats.hold.values import (
    Design,
    Difference,
    Gain,
    Judgement,
    Read,
    Reason,
    SliceDifference,
    State,
)

__all__ = [
    "RULE_VERSION",
    "Design",
    "Difference",
    "Gain",
    "Judgement",
    "Monitor",
    "Read",
    "Reason",
    "Recorded",
    "SliceDifference",
    "State",
    "allowances",
    "backtest",
    "backtest_sets",
    "difference",
    "level",
    "pooled_design",
    "pooled_read",
    "run_state",
]
