from holdlight.v1 import sweeps_pb2 as _sweeps_pb2
from holdlight.v1 import trainer_pb2 as _trainer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("seq", "logged_at_us", "event")
    SEQ_FIELD_NUMBER: _ClassVar[int]
    LOGGED_AT_US_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    seq: int
    logged_at_us: int
    event: Event
    def __init__(self, seq: _Optional[int] = ..., logged_at_us: _Optional[int] = ..., event: _Optional[_Union[Event, _Mapping]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("run_id", "step", "sender", "number", "attempt", "sidecar_started", "frozen_set_stored", "protocol_declared", "run_started", "attempt_started", "run_ended", "rollouts_logged", "rollouts_dropped", "upload_rejected", "leak_found", "checkpoint_announced", "checkpoint_skipped", "checkpoint_released", "scores_submitted", "read_started", "samples_graded", "read_finished", "verdict_issued", "hold_acknowledged", "round_logged", "sweep_started", "seed_launched", "seed_exited", "requests_timed", "selection_made", "candidate_rated", "candidate_shipped", "checkpoint_arrived", "run_continued", "history_lost", "run_hidden", "warning_changed", "checkpoint_secured", "attempt_joined", "verdict_revised")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SENDER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SIDECAR_STARTED_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SET_STORED_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_DECLARED_FIELD_NUMBER: _ClassVar[int]
    RUN_STARTED_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_STARTED_FIELD_NUMBER: _ClassVar[int]
    RUN_ENDED_FIELD_NUMBER: _ClassVar[int]
    ROLLOUTS_LOGGED_FIELD_NUMBER: _ClassVar[int]
    ROLLOUTS_DROPPED_FIELD_NUMBER: _ClassVar[int]
    UPLOAD_REJECTED_FIELD_NUMBER: _ClassVar[int]
    LEAK_FOUND_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ANNOUNCED_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_SKIPPED_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_RELEASED_FIELD_NUMBER: _ClassVar[int]
    SCORES_SUBMITTED_FIELD_NUMBER: _ClassVar[int]
    READ_STARTED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_GRADED_FIELD_NUMBER: _ClassVar[int]
    READ_FINISHED_FIELD_NUMBER: _ClassVar[int]
    VERDICT_ISSUED_FIELD_NUMBER: _ClassVar[int]
    HOLD_ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    ROUND_LOGGED_FIELD_NUMBER: _ClassVar[int]
    SWEEP_STARTED_FIELD_NUMBER: _ClassVar[int]
    SEED_LAUNCHED_FIELD_NUMBER: _ClassVar[int]
    SEED_EXITED_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_TIMED_FIELD_NUMBER: _ClassVar[int]
    SELECTION_MADE_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_RATED_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_SHIPPED_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ARRIVED_FIELD_NUMBER: _ClassVar[int]
    RUN_CONTINUED_FIELD_NUMBER: _ClassVar[int]
    HISTORY_LOST_FIELD_NUMBER: _ClassVar[int]
    RUN_HIDDEN_FIELD_NUMBER: _ClassVar[int]
    WARNING_CHANGED_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_SECURED_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_JOINED_FIELD_NUMBER: _ClassVar[int]
    VERDICT_REVISED_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    step: int
    sender: str
    number: int
    attempt: int
    sidecar_started: SidecarStarted
    frozen_set_stored: FrozenSetStored
    protocol_declared: ProtocolDeclared
    run_started: _trainer_pb2.RunInfo
    attempt_started: AttemptStarted
    run_ended: RunEnded
    rollouts_logged: RolloutsLogged
    rollouts_dropped: _trainer_pb2.Dropped
    upload_rejected: UploadRejected
    leak_found: LeakFound
    checkpoint_announced: CheckpointAnnounced
    checkpoint_skipped: CheckpointSkipped
    checkpoint_released: CheckpointReleased
    scores_submitted: ScoresSubmitted
    read_started: ReadStarted
    samples_graded: SamplesGraded
    read_finished: ReadFinished
    verdict_issued: VerdictIssued
    hold_acknowledged: HoldAcknowledged
    round_logged: _sweeps_pb2.Round
    sweep_started: _sweeps_pb2.SweepStarted
    seed_launched: _sweeps_pb2.SeedLaunched
    seed_exited: _sweeps_pb2.SeedExited
    requests_timed: _sweeps_pb2.RequestsTimed
    selection_made: _sweeps_pb2.Selection
    candidate_rated: _sweeps_pb2.Rating
    candidate_shipped: _sweeps_pb2.Shipment
    checkpoint_arrived: CheckpointArrived
    run_continued: RunContinued
    history_lost: HistoryLost
    run_hidden: RunHidden
    warning_changed: WarningChanged
    checkpoint_secured: CheckpointSecured
    attempt_joined: AttemptJoined
    verdict_revised: VerdictRevised
    def __init__(self, run_id: _Optional[str] = ..., step: _Optional[int] = ..., sender: _Optional[str] = ..., number: _Optional[int] = ..., attempt: _Optional[int] = ..., sidecar_started: _Optional[_Union[SidecarStarted, _Mapping]] = ..., frozen_set_stored: _Optional[_Union[FrozenSetStored, _Mapping]] = ..., protocol_declared: _Optional[_Union[ProtocolDeclared, _Mapping]] = ..., run_started: _Optional[_Union[_trainer_pb2.RunInfo, _Mapping]] = ..., attempt_started: _Optional[_Union[AttemptStarted, _Mapping]] = ..., run_ended: _Optional[_Union[RunEnded, _Mapping]] = ..., rollouts_logged: _Optional[_Union[RolloutsLogged, _Mapping]] = ..., rollouts_dropped: _Optional[_Union[_trainer_pb2.Dropped, _Mapping]] = ..., upload_rejected: _Optional[_Union[UploadRejected, _Mapping]] = ..., leak_found: _Optional[_Union[LeakFound, _Mapping]] = ..., checkpoint_announced: _Optional[_Union[CheckpointAnnounced, _Mapping]] = ..., checkpoint_skipped: _Optional[_Union[CheckpointSkipped, _Mapping]] = ..., checkpoint_released: _Optional[_Union[CheckpointReleased, _Mapping]] = ..., scores_submitted: _Optional[_Union[ScoresSubmitted, _Mapping]] = ..., read_started: _Optional[_Union[ReadStarted, _Mapping]] = ..., samples_graded: _Optional[_Union[SamplesGraded, _Mapping]] = ..., read_finished: _Optional[_Union[ReadFinished, _Mapping]] = ..., verdict_issued: _Optional[_Union[VerdictIssued, _Mapping]] = ..., hold_acknowledged: _Optional[_Union[HoldAcknowledged, _Mapping]] = ..., round_logged: _Optional[_Union[_sweeps_pb2.Round, _Mapping]] = ..., sweep_started: _Optional[_Union[_sweeps_pb2.SweepStarted, _Mapping]] = ..., seed_launched: _Optional[_Union[_sweeps_pb2.SeedLaunched, _Mapping]] = ..., seed_exited: _Optional[_Union[_sweeps_pb2.SeedExited, _Mapping]] = ..., requests_timed: _Optional[_Union[_sweeps_pb2.RequestsTimed, _Mapping]] = ..., selection_made: _Optional[_Union[_sweeps_pb2.Selection, _Mapping]] = ..., candidate_rated: _Optional[_Union[_sweeps_pb2.Rating, _Mapping]] = ..., candidate_shipped: _Optional[_Union[_sweeps_pb2.Shipment, _Mapping]] = ..., checkpoint_arrived: _Optional[_Union[CheckpointArrived, _Mapping]] = ..., run_continued: _Optional[_Union[RunContinued, _Mapping]] = ..., history_lost: _Optional[_Union[HistoryLost, _Mapping]] = ..., run_hidden: _Optional[_Union[RunHidden, _Mapping]] = ..., warning_changed: _Optional[_Union[WarningChanged, _Mapping]] = ..., checkpoint_secured: _Optional[_Union[CheckpointSecured, _Mapping]] = ..., attempt_joined: _Optional[_Union[AttemptJoined, _Mapping]] = ..., verdict_revised: _Optional[_Union[VerdictRevised, _Mapping]] = ...) -> None: ...

class SidecarStarted(_message.Message):
    __slots__ = ("version", "engine", "model", "sets", "other_sets")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    OTHER_SETS_FIELD_NUMBER: _ClassVar[int]
    version: str
    engine: str
    model: str
    sets: _containers.RepeatedCompositeFieldContainer[SetDeclared]
    other_sets: SetDeclared
    def __init__(self, version: _Optional[str] = ..., engine: _Optional[str] = ..., model: _Optional[str] = ..., sets: _Optional[_Iterable[_Union[SetDeclared, _Mapping]]] = ..., other_sets: _Optional[_Union[SetDeclared, _Mapping]] = ...) -> None: ...

class SetDeclared(_message.Message):
    __slots__ = ("name", "role", "every", "tolerance", "budget", "pass_at", "source", "frozen_set", "patience")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    EVERY_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    PASS_AT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SET_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    role: str
    every: int
    tolerance: float
    budget: float
    pass_at: _containers.RepeatedScalarFieldContainer[int]
    source: str
    frozen_set: str
    patience: int
    def __init__(self, name: _Optional[str] = ..., role: _Optional[str] = ..., every: _Optional[int] = ..., tolerance: _Optional[float] = ..., budget: _Optional[float] = ..., pass_at: _Optional[_Iterable[int]] = ..., source: _Optional[str] = ..., frozen_set: _Optional[str] = ..., patience: _Optional[int] = ...) -> None: ...

class FrozenSetStored(_message.Message):
    __slots__ = ("fingerprint", "source", "cases")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    source: str
    cases: int
    def __init__(self, fingerprint: _Optional[str] = ..., source: _Optional[str] = ..., cases: _Optional[int] = ...) -> None: ...

class ProtocolDeclared(_message.Message):
    __slots__ = ("id", "frozen_set", "model_digest", "prompts_digest", "sampling", "grader", "engine", "dtype", "scale", "harness")
    ID_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SET_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    GRADER_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    HARNESS_FIELD_NUMBER: _ClassVar[int]
    id: str
    frozen_set: str
    model_digest: str
    prompts_digest: str
    sampling: Sampling
    grader: str
    engine: str
    dtype: str
    scale: _trainer_pb2.Scale
    harness: str
    def __init__(self, id: _Optional[str] = ..., frozen_set: _Optional[str] = ..., model_digest: _Optional[str] = ..., prompts_digest: _Optional[str] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., grader: _Optional[str] = ..., engine: _Optional[str] = ..., dtype: _Optional[str] = ..., scale: _Optional[_Union[_trainer_pb2.Scale, _Mapping]] = ..., harness: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_p", "samples", "seed", "fresh_seeds", "stop")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FRESH_SEEDS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_p: float
    samples: int
    seed: int
    fresh_seeds: bool
    stop: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., samples: _Optional[int] = ..., seed: _Optional[int] = ..., fresh_seeds: bool = ..., stop: _Optional[_Iterable[str]] = ...) -> None: ...

class AttemptStarted(_message.Message):
    __slots__ = ("attempt", "run", "superseded")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SUPERSEDED_FIELD_NUMBER: _ClassVar[int]
    attempt: _trainer_pb2.Attempt
    run: _trainer_pb2.RunInfo
    superseded: bool
    def __init__(self, attempt: _Optional[_Union[_trainer_pb2.Attempt, _Mapping]] = ..., run: _Optional[_Union[_trainer_pb2.RunInfo, _Mapping]] = ..., superseded: bool = ...) -> None: ...

class AttemptJoined(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RunEnded(_message.Message):
    __slots__ = ("failure", "by", "silent")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    failure: str
    by: str
    silent: bool
    def __init__(self, failure: _Optional[str] = ..., by: _Optional[str] = ..., silent: bool = ...) -> None: ...

class RunContinued(_message.Message):
    __slots__ = ("earlier_run_id",)
    EARLIER_RUN_ID_FIELD_NUMBER: _ClassVar[int]
    earlier_run_id: str
    def __init__(self, earlier_run_id: _Optional[str] = ...) -> None: ...

class HistoryLost(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RunHidden(_message.Message):
    __slots__ = ("hidden",)
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    hidden: bool
    def __init__(self, hidden: bool = ...) -> None: ...

class WarningChanged(_message.Message):
    __slots__ = ("warning", "active")
    WARNING_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_FIELD_NUMBER: _ClassVar[int]
    warning: _trainer_pb2.RolloutWarning
    active: bool
    def __init__(self, warning: _Optional[_Union[_trainer_pb2.RolloutWarning, _Mapping]] = ..., active: bool = ...) -> None: ...

class RolloutsLogged(_message.Message):
    __slots__ = ("count", "rewarded", "reward_sum", "reward_square_sum", "sampled", "proposed", "signs", "attempt")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    REWARDED_FIELD_NUMBER: _ClassVar[int]
    REWARD_SUM_FIELD_NUMBER: _ClassVar[int]
    REWARD_SQUARE_SUM_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_FIELD_NUMBER: _ClassVar[int]
    SIGNS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    count: int
    rewarded: int
    reward_sum: float
    reward_square_sum: float
    sampled: int
    proposed: int
    signs: RolloutSigns
    attempt: int
    def __init__(self, count: _Optional[int] = ..., rewarded: _Optional[int] = ..., reward_sum: _Optional[float] = ..., reward_square_sum: _Optional[float] = ..., sampled: _Optional[int] = ..., proposed: _Optional[int] = ..., signs: _Optional[_Union[RolloutSigns, _Mapping]] = ..., attempt: _Optional[int] = ...) -> None: ...

class RolloutSigns(_message.Message):
    __slots__ = ("groups", "texts", "looping", "cut_off", "rewarded_groups", "flat_groups", "mixed_groups", "overturned_groups", "overturning_part", "lowest_reward")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    LOOPING_FIELD_NUMBER: _ClassVar[int]
    CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    REWARDED_GROUPS_FIELD_NUMBER: _ClassVar[int]
    FLAT_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MIXED_GROUPS_FIELD_NUMBER: _ClassVar[int]
    OVERTURNED_GROUPS_FIELD_NUMBER: _ClassVar[int]
    OVERTURNING_PART_FIELD_NUMBER: _ClassVar[int]
    LOWEST_REWARD_FIELD_NUMBER: _ClassVar[int]
    groups: int
    texts: int
    looping: int
    cut_off: int
    rewarded_groups: int
    flat_groups: int
    mixed_groups: int
    overturned_groups: int
    overturning_part: str
    lowest_reward: float
    def __init__(self, groups: _Optional[int] = ..., texts: _Optional[int] = ..., looping: _Optional[int] = ..., cut_off: _Optional[int] = ..., rewarded_groups: _Optional[int] = ..., flat_groups: _Optional[int] = ..., mixed_groups: _Optional[int] = ..., overturned_groups: _Optional[int] = ..., overturning_part: _Optional[str] = ..., lowest_reward: _Optional[float] = ...) -> None: ...

class UploadRejected(_message.Message):
    __slots__ = ("reason",)
    REASON_FIELD_NUMBER: _ClassVar[int]
    reason: str
    def __init__(self, reason: _Optional[str] = ...) -> None: ...

class LeakFound(_message.Message):
    __slots__ = ("frozen_set", "case_ids")
    FROZEN_SET_FIELD_NUMBER: _ClassVar[int]
    CASE_IDS_FIELD_NUMBER: _ClassVar[int]
    frozen_set: str
    case_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, frozen_set: _Optional[str] = ..., case_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class CheckpointAnnounced(_message.Message):
    __slots__ = ("path", "folder", "files", "prompt", "failure", "winner", "awaited", "called_at_us", "linked", "staged_path")
    PATH_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WINNER_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    CALLED_AT_US_FIELD_NUMBER: _ClassVar[int]
    LINKED_FIELD_NUMBER: _ClassVar[int]
    STAGED_PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    folder: str
    files: _containers.RepeatedCompositeFieldContainer[_trainer_pb2.FileIdentity]
    prompt: str
    failure: str
    winner: bool
    awaited: str
    called_at_us: int
    linked: bool
    staged_path: str
    def __init__(self, path: _Optional[str] = ..., folder: _Optional[str] = ..., files: _Optional[_Iterable[_Union[_trainer_pb2.FileIdentity, _Mapping]]] = ..., prompt: _Optional[str] = ..., failure: _Optional[str] = ..., winner: bool = ..., awaited: _Optional[str] = ..., called_at_us: _Optional[int] = ..., linked: bool = ..., staged_path: _Optional[str] = ...) -> None: ...

class CheckpointSecured(_message.Message):
    __slots__ = ("checkpoint_id", "lost", "weights_digest")
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    checkpoint_id: int
    lost: bool
    weights_digest: str
    def __init__(self, checkpoint_id: _Optional[int] = ..., lost: bool = ..., weights_digest: _Optional[str] = ...) -> None: ...

class CheckpointArrived(_message.Message):
    __slots__ = ("checkpoint_id", "checkpoint")
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    checkpoint_id: int
    checkpoint: CheckpointAnnounced
    def __init__(self, checkpoint_id: _Optional[int] = ..., checkpoint: _Optional[_Union[CheckpointAnnounced, _Mapping]] = ...) -> None: ...

class CheckpointSkipped(_message.Message):
    __slots__ = ("checkpoint_id",)
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    checkpoint_id: int
    def __init__(self, checkpoint_id: _Optional[int] = ...) -> None: ...

class CheckpointReleased(_message.Message):
    __slots__ = ("checkpoint_id", "folder", "by", "despite", "for_budget")
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    DESPITE_FIELD_NUMBER: _ClassVar[int]
    FOR_BUDGET_FIELD_NUMBER: _ClassVar[int]
    checkpoint_id: int
    folder: str
    by: str
    despite: str
    for_budget: bool
    def __init__(self, checkpoint_id: _Optional[int] = ..., folder: _Optional[str] = ..., by: _Optional[str] = ..., despite: _Optional[str] = ..., for_budget: bool = ...) -> None: ...

class ScoresSubmitted(_message.Message):
    __slots__ = ("count", "scale", "set", "attempt", "digest", "turns_engine_off")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TURNS_ENGINE_OFF_FIELD_NUMBER: _ClassVar[int]
    count: int
    scale: _trainer_pb2.Scale
    set: str
    attempt: int
    digest: int
    turns_engine_off: bool
    def __init__(self, count: _Optional[int] = ..., scale: _Optional[_Union[_trainer_pb2.Scale, _Mapping]] = ..., set: _Optional[str] = ..., attempt: _Optional[int] = ..., digest: _Optional[int] = ..., turns_engine_off: bool = ...) -> None: ...

class ReadStarted(_message.Message):
    __slots__ = ("protocol", "checkpoint_id", "prompt", "aside", "extends", "set", "regrades")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    EXTENDS_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    REGRADES_FIELD_NUMBER: _ClassVar[int]
    protocol: str
    checkpoint_id: int
    prompt: str
    aside: bool
    extends: int
    set: str
    regrades: int
    def __init__(self, protocol: _Optional[str] = ..., checkpoint_id: _Optional[int] = ..., prompt: _Optional[str] = ..., aside: bool = ..., extends: _Optional[int] = ..., set: _Optional[str] = ..., regrades: _Optional[int] = ...) -> None: ...

class SamplesGraded(_message.Message):
    __slots__ = ("read_id", "count", "tokens", "planned")
    READ_ID_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PLANNED_FIELD_NUMBER: _ClassVar[int]
    read_id: int
    count: int
    tokens: int
    planned: int
    def __init__(self, read_id: _Optional[int] = ..., count: _Optional[int] = ..., tokens: _Optional[int] = ..., planned: _Optional[int] = ...) -> None: ...

class ReadFinished(_message.Message):
    __slots__ = ("read_id", "protocol", "checkpoint_id", "failure_reason", "failure", "weights_digest", "swap_seconds", "seconds", "files_lost", "aside", "set", "groups", "distance_from_start")
    READ_ID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_REASON_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SWAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FILES_LOST_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    DISTANCE_FROM_START_FIELD_NUMBER: _ClassVar[int]
    read_id: int
    protocol: str
    checkpoint_id: int
    failure_reason: str
    failure: str
    weights_digest: str
    swap_seconds: float
    seconds: float
    files_lost: bool
    aside: bool
    set: str
    groups: _containers.RepeatedCompositeFieldContainer[CaseGroup]
    distance_from_start: float
    def __init__(self, read_id: _Optional[int] = ..., protocol: _Optional[str] = ..., checkpoint_id: _Optional[int] = ..., failure_reason: _Optional[str] = ..., failure: _Optional[str] = ..., weights_digest: _Optional[str] = ..., swap_seconds: _Optional[float] = ..., seconds: _Optional[float] = ..., files_lost: bool = ..., aside: bool = ..., set: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[CaseGroup, _Mapping]]] = ..., distance_from_start: _Optional[float] = ...) -> None: ...

class CaseGroup(_message.Message):
    __slots__ = ("sampled", "skipped")
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    sampled: str
    skipped: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sampled: _Optional[str] = ..., skipped: _Optional[_Iterable[str]] = ...) -> None: ...

class VerdictIssued(_message.Message):
    __slots__ = ("verdict", "answers", "read_id", "checkpoint_id", "protocol", "since_read_id", "reference_read_ids", "last_good_read_id", "slice", "slices", "tolerance", "budget", "selection", "run_verdict", "interim", "cause_since_step", "replaces", "rescored")
    class RescoredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    READ_ID_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    SINCE_READ_ID_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_READ_IDS_FIELD_NUMBER: _ClassVar[int]
    LAST_GOOD_READ_ID_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    RUN_VERDICT_FIELD_NUMBER: _ClassVar[int]
    INTERIM_FIELD_NUMBER: _ClassVar[int]
    CAUSE_SINCE_STEP_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    RESCORED_FIELD_NUMBER: _ClassVar[int]
    verdict: _trainer_pb2.Verdict
    answers: int
    read_id: int
    checkpoint_id: int
    protocol: str
    since_read_id: int
    reference_read_ids: _containers.RepeatedScalarFieldContainer[int]
    last_good_read_id: int
    slice: str
    slices: _containers.RepeatedCompositeFieldContainer[SliceDifference]
    tolerance: float
    budget: float
    selection: _sweeps_pb2.Selection
    run_verdict: _trainer_pb2.Verdict
    interim: bool
    cause_since_step: int
    replaces: int
    rescored: _containers.ScalarMap[int, float]
    def __init__(self, verdict: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ..., answers: _Optional[int] = ..., read_id: _Optional[int] = ..., checkpoint_id: _Optional[int] = ..., protocol: _Optional[str] = ..., since_read_id: _Optional[int] = ..., reference_read_ids: _Optional[_Iterable[int]] = ..., last_good_read_id: _Optional[int] = ..., slice: _Optional[str] = ..., slices: _Optional[_Iterable[_Union[SliceDifference, _Mapping]]] = ..., tolerance: _Optional[float] = ..., budget: _Optional[float] = ..., selection: _Optional[_Union[_sweeps_pb2.Selection, _Mapping]] = ..., run_verdict: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ..., interim: bool = ..., cause_since_step: _Optional[int] = ..., replaces: _Optional[int] = ..., rescored: _Optional[_Mapping[int, float]] = ...) -> None: ...

class VerdictRevised(_message.Message):
    __slots__ = ("verdict",)
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    verdict: _trainer_pb2.Verdict
    def __init__(self, verdict: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ...) -> None: ...

class SliceDifference(_message.Message):
    __slots__ = ("name", "difference", "level")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    name: str
    difference: _trainer_pb2.Difference
    level: float
    def __init__(self, name: _Optional[str] = ..., difference: _Optional[_Union[_trainer_pb2.Difference, _Mapping]] = ..., level: _Optional[float] = ...) -> None: ...

class HoldAcknowledged(_message.Message):
    __slots__ = ("note", "by")
    NOTE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    note: str
    by: str
    def __init__(self, note: _Optional[str] = ..., by: _Optional[str] = ...) -> None: ...
