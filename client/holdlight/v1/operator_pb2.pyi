from holdlight.v1 import events_pb2 as _events_pb2
from holdlight.v1 import trainer_pb2 as _trainer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("engine", "model", "seq", "runs", "sweeps", "checkpoints")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SEQ_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    SWEEPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    engine: str
    model: str
    seq: int
    runs: _containers.RepeatedCompositeFieldContainer[RunStatus]
    sweeps: _containers.RepeatedCompositeFieldContainer[SweepStatus]
    checkpoints: str
    def __init__(self, engine: _Optional[str] = ..., model: _Optional[str] = ..., seq: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[RunStatus, _Mapping]]] = ..., sweeps: _Optional[_Iterable[_Union[SweepStatus, _Mapping]]] = ..., checkpoints: _Optional[str] = ...) -> None: ...

class SweepStatus(_message.Message):
    __slots__ = ("name", "members", "duplicates", "settled", "command_digest", "run_seconds", "cost")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    COMMAND_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    name: str
    members: _containers.RepeatedCompositeFieldContainer[MemberStatus]
    duplicates: _containers.RepeatedScalarFieldContainer[str]
    settled: bool
    command_digest: str
    run_seconds: float
    cost: float
    def __init__(self, name: _Optional[str] = ..., members: _Optional[_Iterable[_Union[MemberStatus, _Mapping]]] = ..., duplicates: _Optional[_Iterable[str]] = ..., settled: bool = ..., command_digest: _Optional[str] = ..., run_seconds: _Optional[float] = ..., cost: _Optional[float] = ...) -> None: ...

class MemberStatus(_message.Message):
    __slots__ = ("name", "seed", "entered", "run_id", "state", "reason", "launches", "exit_code")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ENTERED_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LAUNCHES_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    name: str
    seed: int
    entered: bool
    run_id: str
    state: str
    reason: str
    launches: int
    exit_code: int
    def __init__(self, name: _Optional[str] = ..., seed: _Optional[int] = ..., entered: bool = ..., run_id: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., launches: _Optional[int] = ..., exit_code: _Optional[int] = ...) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("id", "label", "info", "attempt", "ended", "step", "rollouts", "dropped_rollouts", "reads", "skipped_reads", "failed_reads", "verdict", "hidden", "failure", "heard_at_us", "kept_bytes", "warnings", "sets", "kept")
    ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_ROLLOUTS_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_READS_FIELD_NUMBER: _ClassVar[int]
    FAILED_READS_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    HEARD_AT_US_FIELD_NUMBER: _ClassVar[int]
    KEPT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    id: str
    label: str
    info: _trainer_pb2.RunInfo
    attempt: int
    ended: bool
    step: int
    rollouts: int
    dropped_rollouts: int
    reads: int
    skipped_reads: int
    failed_reads: int
    verdict: _trainer_pb2.Verdict
    hidden: bool
    failure: str
    heard_at_us: int
    kept_bytes: int
    warnings: _containers.RepeatedCompositeFieldContainer[_trainer_pb2.RolloutWarning]
    sets: _containers.RepeatedCompositeFieldContainer[SetStatus]
    kept: _containers.RepeatedCompositeFieldContainer[KeptCheckpoint]
    def __init__(self, id: _Optional[str] = ..., label: _Optional[str] = ..., info: _Optional[_Union[_trainer_pb2.RunInfo, _Mapping]] = ..., attempt: _Optional[int] = ..., ended: bool = ..., step: _Optional[int] = ..., rollouts: _Optional[int] = ..., dropped_rollouts: _Optional[int] = ..., reads: _Optional[int] = ..., skipped_reads: _Optional[int] = ..., failed_reads: _Optional[int] = ..., verdict: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ..., hidden: bool = ..., failure: _Optional[str] = ..., heard_at_us: _Optional[int] = ..., kept_bytes: _Optional[int] = ..., warnings: _Optional[_Iterable[_Union[_trainer_pb2.RolloutWarning, _Mapping]]] = ..., sets: _Optional[_Iterable[_Union[SetStatus, _Mapping]]] = ..., kept: _Optional[_Iterable[_Union[KeptCheckpoint, _Mapping]]] = ...) -> None: ...

class SetStatus(_message.Message):
    __slots__ = ("name", "role", "verdict", "read", "leaked_cases", "scale")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    LEAKED_CASES_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    name: str
    role: str
    verdict: _trainer_pb2.Verdict
    read: _trainer_pb2.Verdict
    leaked_cases: int
    scale: _trainer_pb2.Scale
    def __init__(self, name: _Optional[str] = ..., role: _Optional[str] = ..., verdict: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ..., read: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ..., leaked_cases: _Optional[int] = ..., scale: _Optional[_Union[_trainer_pb2.Scale, _Mapping]] = ...) -> None: ...

class KeptCheckpoint(_message.Message):
    __slots__ = ("id", "step", "folder", "bytes", "needed_as")
    ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_AS_FIELD_NUMBER: _ClassVar[int]
    id: int
    step: int
    folder: str
    bytes: int
    needed_as: str
    def __init__(self, id: _Optional[int] = ..., step: _Optional[int] = ..., folder: _Optional[str] = ..., bytes: _Optional[int] = ..., needed_as: _Optional[str] = ...) -> None: ...

class QueryRequest(_message.Message):
    __slots__ = ("sql", "parameters")
    SQL_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    sql: str
    parameters: str
    def __init__(self, sql: _Optional[str] = ..., parameters: _Optional[str] = ...) -> None: ...

class QueryChunk(_message.Message):
    __slots__ = ("arrow",)
    ARROW_FIELD_NUMBER: _ClassVar[int]
    arrow: bytes
    def __init__(self, arrow: _Optional[bytes] = ...) -> None: ...

class SubscribeRequest(_message.Message):
    __slots__ = ("after_seq", "follow")
    AFTER_SEQ_FIELD_NUMBER: _ClassVar[int]
    FOLLOW_FIELD_NUMBER: _ClassVar[int]
    after_seq: int
    follow: bool
    def __init__(self, after_seq: _Optional[int] = ..., follow: bool = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("records",)
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[_events_pb2.Record]
    def __init__(self, records: _Optional[_Iterable[_Union[_events_pb2.Record, _Mapping]]] = ...) -> None: ...

class AcknowledgeRequest(_message.Message):
    __slots__ = ("run", "note", "by")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    run: str
    note: str
    by: str
    def __init__(self, run: _Optional[str] = ..., note: _Optional[str] = ..., by: _Optional[str] = ...) -> None: ...

class AcknowledgeReply(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: RunStatus
    def __init__(self, run: _Optional[_Union[RunStatus, _Mapping]] = ...) -> None: ...

class AppendRequest(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[_events_pb2.Event]
    def __init__(self, events: _Optional[_Iterable[_Union[_events_pb2.Event, _Mapping]]] = ...) -> None: ...

class AppendReply(_message.Message):
    __slots__ = ("stored",)
    STORED_FIELD_NUMBER: _ClassVar[int]
    stored: bool
    def __init__(self, stored: bool = ...) -> None: ...

class DropArchivedTextRequest(_message.Message):
    __slots__ = ("first_seq", "last_seq", "path")
    FIRST_SEQ_FIELD_NUMBER: _ClassVar[int]
    LAST_SEQ_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    first_seq: int
    last_seq: int
    path: str
    def __init__(self, first_seq: _Optional[int] = ..., last_seq: _Optional[int] = ..., path: _Optional[str] = ...) -> None: ...

class DropArchivedTextReply(_message.Message):
    __slots__ = ("log_bytes",)
    LOG_BYTES_FIELD_NUMBER: _ClassVar[int]
    log_bytes: int
    def __init__(self, log_bytes: _Optional[int] = ...) -> None: ...
