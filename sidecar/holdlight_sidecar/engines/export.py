"""A checkpoint is written out here as a whole model, in a folder that transformers and vLLM load as it is."""

import json
import shutil
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from holdlight.staging import TOKENIZER_FILES
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.tensors import INDEX_FILE, Tensor, read_json
from holdlight_sidecar.checkpoints.weights import Weights, starting_weights

TEMPLATE_FILE = "chat_template.jinja"
# The starting model's folder may be a trainer's, with files that are no part of a model.
_MODEL_FILES = (
    *TOKENIZER_FILES,
    *("added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
    *("chat_template.json", "*processor_config.json", "LICENSE*", "NOTICE*"),
)
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_DEFAULT_SYSTEM_PROMPT = (
    "{%- if messages[0]['role'] != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': PROMPT}] + messages -%}{%- endif -%}"
)

Progress = Callable[[int, int], object]
"""Is told the bytes written so far, and the bytes in all."""


def write_model(start: StartingModel, weights: Weights, folder: Path, progress: Progress) -> None:
    """Writes the weights in their family's published layout, with any adapter merged, and the tokenizer."""
    saved = weights
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if weights.is_adapter or weights.needs_conversion:
            weights = _converted(start, weights, Path(scratch, "converted"))
        _write_tensors(weights.tensors, folder, progress)
    for pattern in (*_MODEL_FILES, *(["*.py"] if start.with_code else [])):
        for file in start.folder.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    if saved.adds_tokens:
        (folder / "added_tokens.json").unlink(missing_ok=True)
        for name in TOKENIZER_FILES:
            if (saved.folder / name).exists():
                shutil.copyfile(saved.folder / name, folder / name)

    config = read_json(start.folder / "config.json")
    quantization = weights.config_changes.get("quantization_config", config.get("quantization_config"))
    changes = {**weights.config_changes, **({} if quantization else _dtype(weights))}
    for level in filter(None, (config, config.get("text_config"))):
        level.update(changes)
        for key in [key for key, value in changes.items() if value is None]:
            del level[key]
    _write_json(folder / "config.json", config)
    generation = read_json(start.folder / "generation_config.json")
    generation |= read_json(saved.folder / "generation_config.json")
    if saved.stop_token_ids:  # a reply must end where it did in the reads
        generation["eos_token_id"] = sorted(saved.stop_token_ids)
    _write_json(folder / "generation_config.json", generation)


def set_default_prompt(folder: Path, prompt: str) -> bool:
    """Makes the chat template, if there is one, use this system prompt wherever a request has none."""
    file, described = folder / TEMPLATE_FILE, read_json(folder / "tokenizer_config.json")
    template = file.read_text(encoding="utf-8") if file.exists() else described.get("chat_template")
    if not isinstance(template, str):
        return False
    opening = _DEFAULT_SYSTEM_PROMPT.replace("PROMPT", json.dumps(prompt, ensure_ascii=False))
    file.write_text(opening + template, encoding="utf-8")
    if described.pop("chat_template", None):
        _write_json(folder / "tokenizer_config.json", described)
    return True


def _converted(start: StartingModel, weights: Weights, folder: Path) -> Weights:
    # Other checkpoints are copied without torch.
    import transformers

    from holdlight_sidecar.engines.vllm_conversion import Converter

    transformers.logging.disable_progress_bar()
    converter = Converter(starting_weights(start), start.with_code, _dtype(weights).get("dtype", "bfloat16"))
    with warnings.catch_warnings(action="ignore"):  # PEFT remarks on steps that the merge has taken care of
        return converter.write(weights, folder)


def _dtype(weights: Weights) -> dict[str, str]:
    """The type that most of the weights have, under the names that old and new transformers look for."""
    sizes: dict[str, int] = defaultdict(int)
    for tensor in weights.tensors.values():
        sizes[tensor.dtype] += tensor.end - tensor.start
    name = _DTYPES.get(max(sizes, key=sizes.__getitem__))
    return {"dtype": name, "torch_dtype": name} if name else {}


def _write_tensors(tensors: Mapping[str, Tensor], folder: Path, progress: Progress) -> None:
    """Copies the bytes from file to file, so that a model larger than memory can be exported."""
    shards: dict[Path, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        shards[tensor.file][name] = tensor
    written, total = 0, sum(each.end - each.start for each in tensors.values())
    index: dict[str, str] = {}
    for number, shard in enumerate(shards.values(), 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        index |= dict.fromkeys(shard, f"model{part}.safetensors")
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        # The order of the source keeps each tensor aligned, and reads it from front to back.
        in_order, end = sorted(shard.items(), key=lambda item: item[1].start), 0
        for name, tensor in in_order:
            offsets = [end, end := end + tensor.end - tensor.start]
            header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        encoded = json.dumps(header).encode()
        encoded += b" " * (-len(encoded) % 8)
        with (folder / f"model{part}.safetensors").open("wb") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            for _, tensor in in_order:
                for chunk in tensor.chunks():
                    progress(written := written + file.write(chunk), total)
    if len(shards) > 1:
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": index})


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")
