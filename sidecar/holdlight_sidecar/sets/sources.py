"""A frozen set's rows, from a file or through Hugging Face `datasets`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.chunk import Chunk
from holdlight_sidecar.inputs.table import arrow_chunk, read_table
from holdlight_sidecar.sets.columns import known_names
from holdlight_sidecar.sets.options import FrozenOptions

MAX_FILE_BYTES = 256 << 20
_DATASET_NAME = re.compile(
    r"\w[\w.-]*/[\w.-]+(?<!\.jsonl)(?<!\.json)(?<!\.[ct]sv)(?<!\.parquet)", re.IGNORECASE
)


def read_source(source: str, options: FrozenOptions) -> Iterator[Chunk]:
    path = Path(source).expanduser()
    # A mistyped name in a folder that exists is not sent to the hub.
    if path.is_dir() or (_DATASET_NAME.fullmatch(source) and not path.parent.exists()):
        return _read_dataset(str(path), options)
    if path.is_file() and (options.split or options.dataset_config):
        raise InputError(f"{source}: is a file, and --split and --dataset-config are for datasets; drop them")
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{source}: past the limit of {MAX_FILE_BYTES >> 20} MiB; save a part of it")
    return read_table(path, known_names(options))


def _read_dataset(name: str, options: FrozenOptions) -> Iterator[Chunk]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name}: is not a file, and reading a Hugging Face dataset needs Holdlight's [datasets] extra"
        ) from None
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A usage ping.
    try:
        saved = any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))
        loaded = (
            datasets.load_from_disk(name) if saved else datasets.load_dataset(name, options.dataset_config)
        )
    except Exception as error:  # The hub, the network and each file format have errors of their own.
        raise InputError(
            f"{name}: is not a file, nor a Hugging Face dataset that loads ({error}); "
            "check the name and --dataset-config"
        ) from None
    splits: dict[str, Any] = loaded if isinstance(loaded, dict) else {options.split or "only": loaded}
    split = options.split or (next(iter(splits)) if len(splits) == 1 else "test")
    if split not in splits:
        raise InputError(f"{name}: has no {split} split; choose {' or '.join(splits)} with --split")
    first = 1
    for batch in splits[split].with_format("arrow").iter(4096):
        yield arrow_chunk(batch, first, f"a Hugging Face dataset, split {split}")
        first += len(batch)
