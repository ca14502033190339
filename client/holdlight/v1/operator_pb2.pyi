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
    __slots__ = ("engine", "model", "seq", "runs")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SEQ_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    engine: str
    model: str
    seq: int
    runs: _containers.RepeatedCompositeFieldContainer[RunStatus]
    def __init__(self, engine: _Optional[str] = ..., model: _Optional[str] = ..., seq: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[RunStatus, _Mapping]]] = ...) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("id", "label", "info", "attempt", "ended", "step", "rollouts", "dropped_rollouts", "reads", "skipped_reads", "failed_reads", "verdict")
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
    def __init__(self, id: _Optional[str] = ..., label: _Optional[str] = ..., info: _Optional[_Union[_trainer_pb2.RunInfo, _Mapping]] = ..., attempt: _Optional[int] = ..., ended: bool = ..., step: _Optional[int] = ..., rollouts: _Optional[int] = ..., dropped_rollouts: _Optional[int] = ..., reads: _Optional[int] = ..., skipped_reads: _Optional[int] = ..., failed_reads: _Optional[int] = ..., verdict: _Optional[_Union[_trainer_pb2.Verdict, _Mapping]] = ...) -> None: ...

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
