"""The hold rule and its read planner, derived in docs/statistics.md."""

from holdlight_sidecar.stats.hold.monitor import RULE_VERSION, Monitor, backtest
from holdlight_sidecar.stats.hold.paired import difference, level
from holdlight_sidecar.stats.hold.several import (
    POOLED,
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
    "POOLED",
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
