from holdlight.v1 import sweeps_pb2 as _sweeps_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATE_UNRESOLVED: _ClassVar[State]
    STATE_CLEAR: _ClassVar[State]
    STATE_HOLD: _ClassVar[State]
STATE_UNRESOLVED: State
STATE_CLEAR: State
STATE_HOLD: State

class Upload(_message.Message):
    __slots__ = ("number", "hello", "rollouts", "checkpoint", "scores", "resume", "end", "dropped", "round", "attempt")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    number: int
    hello: Hello
    rollouts: Rollouts
    checkpoint: Checkpoint
    scores: Scores
    resume: Resume
    end: End
    dropped: Dropped
    round: _sweeps_pb2.Round
    attempt: Attempt
    def __init__(self, number: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., rollouts: _Optional[_Union[Rollouts, _Mapping]] = ..., checkpoint: _Optional[_Union[Checkpoint, _Mapping]] = ..., scores: _Optional[_Union[Scores, _Mapping]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., dropped: _Optional[_Union[Dropped, _Mapping]] = ..., round: _Optional[_Union[_sweeps_pb2.Round, _Mapping]] = ..., attempt: _Optional[_Union[Attempt, _Mapping]] = ...) -> None: ...

class Attempt(_message.Message):
    __slots__ = ("id", "rollbacks", "step", "connected_at_us", "or_later", "rolled_back_at_us")
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLLBACKS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    CONNECTED_AT_US_FIELD_NUMBER: _ClassVar[int]
    OR_LATER_FIELD_NUMBER: _ClassVar[int]
    ROLLED_BACK_AT_US_FIELD_NUMBER: _ClassVar[int]
    id: str
    rollbacks: int
    step: int
    connected_at_us: int
    or_later: bool
    rolled_back_at_us: int
    def __init__(self, id: _Optional[str] = ..., rollbacks: _Optional[int] = ..., step: _Optional[int] = ..., connected_at_us: _Optional[int] = ..., or_later: bool = ..., rolled_back_at_us: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("sender", "run_id", "run", "acknowledged", "sent_at_us", "from_spool")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    SENT_AT_US_FIELD_NUMBER: _ClassVar[int]
    FROM_SPOOL_FIELD_NUMBER: _ClassVar[int]
    sender: str
    run_id: str
    run: RunInfo
    acknowledged: int
    sent_at_us: int
    from_spool: bool
    def __init__(self, sender: _Optional[str] = ..., run_id: _Optional[str] = ..., run: _Optional[_Union[RunInfo, _Mapping]] = ..., acknowledged: _Optional[int] = ..., sent_at_us: _Optional[int] = ..., from_spool: bool = ...) -> None: ...

class RunInfo(_message.Message):
    __slots__ = ("name", "seed", "sweep", "model", "prompt", "scale", "entry", "group", "config", "planned_reads", "announces_start", "stands_alone", "seeds")
    class ConfigEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SeedsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    PLANNED_READS_FIELD_NUMBER: _ClassVar[int]
    ANNOUNCES_START_FIELD_NUMBER: _ClassVar[int]
    STANDS_ALONE_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    seed: int
    sweep: str
    model: str
    prompt: str
    scale: Scale
    entry: _sweeps_pb2.Entry
    group: str
    config: _containers.ScalarMap[str, str]
    planned_reads: int
    announces_start: bool
    stands_alone: bool
    seeds: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., seed: _Optional[int] = ..., sweep: _Optional[str] = ..., model: _Optional[str] = ..., prompt: _Optional[str] = ..., scale: _Optional[_Union[Scale, _Mapping]] = ..., entry: _Optional[_Union[_sweeps_pb2.Entry, _Mapping]] = ..., group: _Optional[str] = ..., config: _Optional[_Mapping[str, str]] = ..., planned_reads: _Optional[int] = ..., announces_start: bool = ..., stands_alone: bool = ..., seeds: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Scale(_message.Message):
    __slots__ = ("low", "high", "lower_is_better")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    LOWER_IS_BETTER_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    lower_is_better: bool
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ..., lower_is_better: bool = ...) -> None: ...

class Rollouts(_message.Message):
    __slots__ = ("step", "prompts", "completions", "rewards", "parts")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    step: int
    prompts: _containers.RepeatedScalarFieldContainer[str]
    completions: _containers.RepeatedScalarFieldContainer[str]
    rewards: _containers.RepeatedScalarFieldContainer[float]
    parts: _containers.RepeatedCompositeFieldContainer[RewardPart]
    def __init__(self, step: _Optional[int] = ..., prompts: _Optional[_Iterable[str]] = ..., completions: _Optional[_Iterable[str]] = ..., rewards: _Optional[_Iterable[float]] = ..., parts: _Optional[_Iterable[_Union[RewardPart, _Mapping]]] = ...) -> None: ...

class RewardPart(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ("step", "path", "staged_path", "files", "prompt", "winner", "ticket", "failure", "called_at_us")
    STEP_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    STAGED_PATH_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    WINNER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CALLED_AT_US_FIELD_NUMBER: _ClassVar[int]
    step: int
    path: str
    staged_path: str
    files: _containers.RepeatedCompositeFieldContainer[FileIdentity]
    prompt: str
    winner: bool
    ticket: str
    failure: str
    called_at_us: int
    def __init__(self, step: _Optional[int] = ..., path: _Optional[str] = ..., staged_path: _Optional[str] = ..., files: _Optional[_Iterable[_Union[FileIdentity, _Mapping]]] = ..., prompt: _Optional[str] = ..., winner: bool = ..., ticket: _Optional[str] = ..., failure: _Optional[str] = ..., called_at_us: _Optional[int] = ...) -> None: ...

class FileIdentity(_message.Message):
    __slots__ = ("name", "inode", "size", "modified_ns")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INODE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_NS_FIELD_NUMBER: _ClassVar[int]
    name: str
    inode: int
    size: int
    modified_ns: int
    def __init__(self, name: _Optional[str] = ..., inode: _Optional[int] = ..., size: _Optional[int] = ..., modified_ns: _Optional[int] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("step", "case_ids", "scores", "slices", "clusters", "set", "prompts", "completions", "attempt")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CASE_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    CLUSTERS_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    step: int
    case_ids: _containers.RepeatedScalarFieldContainer[str]
    scores: _containers.RepeatedScalarFieldContainer[float]
    slices: _containers.RepeatedScalarFieldContainer[str]
    clusters: _containers.RepeatedScalarFieldContainer[str]
    set: str
    prompts: _containers.RepeatedScalarFieldContainer[str]
    completions: _containers.RepeatedScalarFieldContainer[str]
    attempt: int
    def __init__(self, step: _Optional[int] = ..., case_ids: _Optional[_Iterable[str]] = ..., scores: _Optional[_Iterable[float]] = ..., slices: _Optional[_Iterable[str]] = ..., clusters: _Optional[_Iterable[str]] = ..., set: _Optional[str] = ..., prompts: _Optional[_Iterable[str]] = ..., completions: _Optional[_Iterable[str]] = ..., attempt: _Optional[int] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("step",)
    STEP_FIELD_NUMBER: _ClassVar[int]
    step: int
    def __init__(self, step: _Optional[int] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("failure",)
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    failure: str
    def __init__(self, failure: _Optional[str] = ...) -> None: ...

class Dropped(_message.Message):
    __slots__ = ("rollouts", "reason")
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    rollouts: int
    reason: str
    def __init__(self, rollouts: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Download(_message.Message):
    __slots__ = ("durable_through", "verdict", "notice", "awaited", "unread_steps", "warnings", "attempt")
    DURABLE_THROUGH_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    AWAITED_FIELD_NUMBER: _ClassVar[int]
    UNREAD_STEPS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    durable_through: int
    verdict: Verdict
    notice: str
    awaited: _containers.RepeatedScalarFieldContainer[str]
    unread_steps: _containers.RepeatedScalarFieldContainer[int]
    warnings: _containers.RepeatedCompositeFieldContainer[RolloutWarning]
    attempt: Attempt
    def __init__(self, durable_through: _Optional[int] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., notice: _Optional[str] = ..., awaited: _Optional[_Iterable[str]] = ..., unread_steps: _Optional[_Iterable[int]] = ..., warnings: _Optional[_Iterable[_Union[RolloutWarning, _Mapping]]] = ..., attempt: _Optional[_Union[Attempt, _Mapping]] = ...) -> None: ...

class RolloutWarning(_message.Message):
    __slots__ = ("kind", "text", "since_step")
    KIND_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SINCE_STEP_FIELD_NUMBER: _ClassVar[int]
    kind: str
    text: str
    since_step: int
    def __init__(self, kind: _Optional[str] = ..., text: _Optional[str] = ..., since_step: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("state", "reason", "summary", "step", "attempt", "starting_model", "score", "reference", "versus_reference", "versus_baseline", "gain", "since_step", "last_good", "reward", "texture", "resolvable", "cases_needed", "samples_needed", "leaked_cases", "identical_weights", "rule_version", "fall", "stop", "set", "sets", "role", "slice", "pass_at", "reads_until_stop", "cause", "diagnosis", "headline", "unguarded", "trend", "trend_since_step", "climbing_back", "sustained_gain", "problem", "unread")
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    STARTING_MODEL_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_FIELD_NUMBER: _ClassVar[int]
    VERSUS_REFERENCE_FIELD_NUMBER: _ClassVar[int]
    VERSUS_BASELINE_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    SINCE_STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_GOOD_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    TEXTURE_FIELD_NUMBER: _ClassVar[int]
    RESOLVABLE_FIELD_NUMBER: _ClassVar[int]
    CASES_NEEDED_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_NEEDED_FIELD_NUMBER: _ClassVar[int]
    LEAKED_CASES_FIELD_NUMBER: _ClassVar[int]
    IDENTICAL_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RULE_VERSION_FIELD_NUMBER: _ClassVar[int]
    FALL_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    PASS_AT_FIELD_NUMBER: _ClassVar[int]
    READS_UNTIL_STOP_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSIS_FIELD_NUMBER: _ClassVar[int]
    HEADLINE_FIELD_NUMBER: _ClassVar[int]
    UNGUARDED_FIELD_NUMBER: _ClassVar[int]
    TREND_FIELD_NUMBER: _ClassVar[int]
    TREND_SINCE_STEP_FIELD_NUMBER: _ClassVar[int]
    CLIMBING_BACK_FIELD_NUMBER: _ClassVar[int]
    SUSTAINED_GAIN_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    UNREAD_FIELD_NUMBER: _ClassVar[int]
    state: State
    reason: str
    summary: str
    step: int
    attempt: int
    starting_model: bool
    score: Estimate
    reference: Reference
    versus_reference: Difference
    versus_baseline: Difference
    gain: str
    since_step: int
    last_good: LastGood
    reward: RewardTrend
    texture: Texture
    resolvable: float
    cases_needed: int
    samples_needed: int
    leaked_cases: int
    identical_weights: bool
    rule_version: str
    fall: Difference
    stop: bool
    set: str
    sets: _containers.RepeatedCompositeFieldContainer[Verdict]
    role: str
    slice: str
    pass_at: _containers.RepeatedCompositeFieldContainer[PassAt]
    reads_until_stop: int
    cause: str
    diagnosis: str
    headline: str
    unguarded: bool
    trend: str
    trend_since_step: int
    climbing_back: bool
    sustained_gain: Difference
    problem: str
    unread: str
    def __init__(self, state: _Optional[_Union[State, str]] = ..., reason: _Optional[str] = ..., summary: _Optional[str] = ..., step: _Optional[int] = ..., attempt: _Optional[int] = ..., starting_model: bool = ..., score: _Optional[_Union[Estimate, _Mapping]] = ..., reference: _Optional[_Union[Reference, _Mapping]] = ..., versus_reference: _Optional[_Union[Difference, _Mapping]] = ..., versus_baseline: _Optional[_Union[Difference, _Mapping]] = ..., gain: _Optional[str] = ..., since_step: _Optional[int] = ..., last_good: _Optional[_Union[LastGood, _Mapping]] = ..., reward: _Optional[_Union[RewardTrend, _Mapping]] = ..., texture: _Optional[_Union[Texture, _Mapping]] = ..., resolvable: _Optional[float] = ..., cases_needed: _Optional[int] = ..., samples_needed: _Optional[int] = ..., leaked_cases: _Optional[int] = ..., identical_weights: bool = ..., rule_version: _Optional[str] = ..., fall: _Optional[_Union[Difference, _Mapping]] = ..., stop: bool = ..., set: _Optional[str] = ..., sets: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ..., role: _Optional[str] = ..., slice: _Optional[str] = ..., pass_at: _Optional[_Iterable[_Union[PassAt, _Mapping]]] = ..., reads_until_stop: _Optional[int] = ..., cause: _Optional[str] = ..., diagnosis: _Optional[str] = ..., headline: _Optional[str] = ..., unguarded: bool = ..., trend: _Optional[str] = ..., trend_since_step: _Optional[int] = ..., climbing_back: bool = ..., sustained_gain: _Optional[_Union[Difference, _Mapping]] = ..., problem: _Optional[str] = ..., unread: _Optional[str] = ...) -> None: ...

class PassAt(_message.Message):
    __slots__ = ("k", "score", "versus_baseline")
    K_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    VERSUS_BASELINE_FIELD_NUMBER: _ClassVar[int]
    k: int
    score: Estimate
    versus_baseline: Difference
    def __init__(self, k: _Optional[int] = ..., score: _Optional[_Union[Estimate, _Mapping]] = ..., versus_baseline: _Optional[_Union[Difference, _Mapping]] = ...) -> None: ...

class Estimate(_message.Message):
    __slots__ = ("value", "low", "high")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    value: float
    low: float
    high: float
    def __init__(self, value: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Reference(_message.Message):
    __slots__ = ("level", "first_step", "last_step")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    FIRST_STEP_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    level: float
    first_step: int
    last_step: int
    def __init__(self, level: _Optional[float] = ..., first_step: _Optional[int] = ..., last_step: _Optional[int] = ...) -> None: ...

class Difference(_message.Message):
    __slots__ = ("delta", "low", "high", "cases", "texture_change")
    DELTA_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    CASES_FIELD_NUMBER: _ClassVar[int]
    TEXTURE_CHANGE_FIELD_NUMBER: _ClassVar[int]
    delta: float
    low: float
    high: float
    cases: int
    texture_change: Texture
    def __init__(self, delta: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., cases: _Optional[int] = ..., texture_change: _Optional[_Union[Texture, _Mapping]] = ...) -> None: ...

class Texture(_message.Message):
    __slots__ = ("truncated_share", "mean_tokens", "unscorable_share", "no_answer_share")
    TRUNCATED_SHARE_FIELD_NUMBER: _ClassVar[int]
    MEAN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNSCORABLE_SHARE_FIELD_NUMBER: _ClassVar[int]
    NO_ANSWER_SHARE_FIELD_NUMBER: _ClassVar[int]
    truncated_share: float
    mean_tokens: float
    unscorable_share: float
    no_answer_share: float
    def __init__(self, truncated_share: _Optional[float] = ..., mean_tokens: _Optional[float] = ..., unscorable_share: _Optional[float] = ..., no_answer_share: _Optional[float] = ...) -> None: ...

class LastGood(_message.Message):
    __slots__ = ("step", "checkpoint_id", "path", "starting_model")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    STARTING_MODEL_FIELD_NUMBER: _ClassVar[int]
    step: int
    checkpoint_id: int
    path: str
    starting_model: bool
    def __init__(self, step: _Optional[int] = ..., checkpoint_id: _Optional[int] = ..., path: _Optional[str] = ..., starting_model: bool = ...) -> None: ...

class RewardTrend(_message.Message):
    __slots__ = ("direction", "before", "after", "stayed_high")
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    STAYED_HIGH_FIELD_NUMBER: _ClassVar[int]
    direction: str
    before: float
    after: float
    stayed_high: bool
    def __init__(self, direction: _Optional[str] = ..., before: _Optional[float] = ..., after: _Optional[float] = ..., stayed_high: bool = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("run_id", "checkpoint_id")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    checkpoint_id: int
    def __init__(self, run_id: _Optional[str] = ..., checkpoint_id: _Optional[int] = ...) -> None: ...

class FileChunk(_message.Message):
    __slots__ = ("name", "data", "offset", "sha256")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    offset: int
    sha256: bytes
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ..., offset: _Optional[int] = ..., sha256: _Optional[bytes] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("manifest", "chunk")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    chunk: FileChunk
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., chunk: _Optional[_Union[FileChunk, _Mapping]] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("run_id", "ticket", "sizes", "failure", "skipped")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    ticket: str
    sizes: _containers.ScalarMap[str, int]
    failure: str
    skipped: bool
    def __init__(self, run_id: _Optional[str] = ..., ticket: _Optional[str] = ..., sizes: _Optional[_Mapping[str, int]] = ..., failure: _Optional[str] = ..., skipped: bool = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("done", "held")
    class HeldEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DONE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    done: bool
    held: _containers.ScalarMap[str, int]
    def __init__(self, done: bool = ..., held: _Optional[_Mapping[str, int]] = ...) -> None: ...
