from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Round(_message.Message):
    __slots__ = ("step", "sampled", "proposed", "cost")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SAMPLED_FIELD_NUMBER: _ClassVar[int]
    PROPOSED_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    step: int
    sampled: int
    proposed: int
    cost: float
    def __init__(self, step: _Optional[int] = ..., sampled: _Optional[int] = ..., proposed: _Optional[int] = ..., cost: _Optional[float] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("author", "ablation_of", "removed")
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    ABLATION_OF_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    author: str
    ablation_of: str
    removed: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, author: _Optional[str] = ..., ablation_of: _Optional[str] = ..., removed: _Optional[_Iterable[str]] = ...) -> None: ...

class SweepStarted(_message.Message):
    __slots__ = ("sweep", "seeds", "command_digest")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    COMMAND_DIGEST_FIELD_NUMBER: _ClassVar[int]
    sweep: str
    seeds: _containers.RepeatedScalarFieldContainer[int]
    command_digest: str
    def __init__(self, sweep: _Optional[str] = ..., seeds: _Optional[_Iterable[int]] = ..., command_digest: _Optional[str] = ...) -> None: ...

class SeedLaunched(_message.Message):
    __slots__ = ("sweep", "seed")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    sweep: str
    seed: int
    def __init__(self, sweep: _Optional[str] = ..., seed: _Optional[int] = ...) -> None: ...

class SeedExited(_message.Message):
    __slots__ = ("sweep", "seed", "code", "seconds", "cost", "reason")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    sweep: str
    seed: int
    code: int
    seconds: float
    cost: float
    reason: str
    def __init__(self, sweep: _Optional[str] = ..., seed: _Optional[int] = ..., code: _Optional[int] = ..., seconds: _Optional[float] = ..., cost: _Optional[float] = ..., reason: _Optional[str] = ...) -> None: ...

class RequestsTimed(_message.Message):
    __slots__ = ("sweep", "protocol", "checkpoint_id", "seconds")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    sweep: str
    protocol: str
    checkpoint_id: int
    seconds: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, sweep: _Optional[str] = ..., protocol: _Optional[str] = ..., checkpoint_id: _Optional[int] = ..., seconds: _Optional[_Iterable[float]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("kind", "sweep", "chosen", "options", "noise", "frozen_set", "read_id")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SET_FIELD_NUMBER: _ClassVar[int]
    READ_ID_FIELD_NUMBER: _ClassVar[int]
    kind: str
    sweep: str
    chosen: str
    options: _containers.RepeatedScalarFieldContainer[str]
    noise: float
    frozen_set: str
    read_id: int
    def __init__(self, kind: _Optional[str] = ..., sweep: _Optional[str] = ..., chosen: _Optional[str] = ..., options: _Optional[_Iterable[str]] = ..., noise: _Optional[float] = ..., frozen_set: _Optional[str] = ..., read_id: _Optional[int] = ...) -> None: ...

class Rating(_message.Message):
    __slots__ = ("sweep", "candidate", "run_id", "editability", "author")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EDITABILITY_FIELD_NUMBER: _ClassVar[int]
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    sweep: str
    candidate: str
    run_id: str
    editability: int
    author: str
    def __init__(self, sweep: _Optional[str] = ..., candidate: _Optional[str] = ..., run_id: _Optional[str] = ..., editability: _Optional[int] = ..., author: _Optional[str] = ...) -> None: ...

class Shipment(_message.Message):
    __slots__ = ("sweep", "candidate", "run_id", "checkpoint_id", "axis", "owner", "note", "override", "flags")
    SWEEP_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_ID_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    OVERRIDE_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    sweep: str
    candidate: str
    run_id: str
    checkpoint_id: int
    axis: str
    owner: str
    note: str
    override: bool
    flags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, sweep: _Optional[str] = ..., candidate: _Optional[str] = ..., run_id: _Optional[str] = ..., checkpoint_id: _Optional[int] = ..., axis: _Optional[str] = ..., owner: _Optional[str] = ..., note: _Optional[str] = ..., override: bool = ..., flags: _Optional[_Iterable[str]] = ...) -> None: ...
