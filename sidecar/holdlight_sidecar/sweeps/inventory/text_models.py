"""The two small models that compare rules: a sentence encoder and an entailment model.

They run on the CPU, since the sidecar may hold the GPU. Their results are cached, so an inventory that was
taken before does not import torch.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from holdlight_sidecar.config import PREFIX
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.inventory.cache import entry, recall, remember
from holdlight_sidecar.sweeps.inventory.model import Progress, Relation, Vectors

HUB_SECONDS = 5
MAX_TOKENS = 192
BATCH_SIZE = 16


class ModelUnavailable(Exception):
    """A default model cannot be run here. The message says why, and what would cure it."""


@dataclass(frozen=True)
class TextModel:
    """A model, and the environment variable that can name another in its place."""

    variable: str
    default: str
    auto_class: str

    @property
    def name(self) -> str:
        return os.environ.get(self.variable) or self.default


ENCODER = TextModel(f"{PREFIX}EMBEDDING_MODEL", "sentence-transformers/all-mpnet-base-v2", "AutoModel")
ENTAILMENT = TextModel(
    f"{PREFIX}ENTAILMENT_MODEL", "cross-encoder/nli-deberta-v3-xsmall", "AutoModelForSequenceClassification"
)


def embed(groups: Sequence[Sequence[str]], progress: Progress) -> dict[str, Vectors]:
    """A unit vector for each text. Each group is cached on its own, so a new prompt costs only its rules."""
    if ENCODER.name == "none":
        raise ModelUnavailable(f"{ENCODER.variable} is none")
    known: dict[str, Vectors] = {}
    unsaved = {}
    for texts in filter(None, groups):
        path = entry("embeddings", ENCODER.name, texts)
        if saved := recall(path):
            known.update(zip(texts, np.frombuffer(saved, np.float32).reshape(len(texts), -1), strict=True))
        else:
            unsaved[path] = texts
    new = {(text,) for texts in unsaved.values() for text in texts if text not in known}
    for (text,), tokens in _run(ENCODER, new, progress):
        mean = tokens.mean(axis=0)
        known[text] = mean / np.linalg.norm(mean)
    for path, texts in unsaved.items():
        remember(path, b"".join(known[text].tobytes() for text in texts))
    return known


class Entailment:
    """Says how pairs of rules bear on each other. What it finds for one list of rules is cached together."""

    def __init__(self, texts: Sequence[str], progress: Progress) -> None:
        self._texts, self._progress = texts, progress
        self._path = entry("relations", ENTAILMENT.name, texts)
        saved = json.loads(recall(self._path) or "[]")
        self._known = {(left, right): Relation(*relation) for left, right, relation in saved}

    def relate(self, pairs: Sequence[tuple[int, int]]) -> list[Relation]:
        """Each pair holds two indices into the list of rules. The model reads it in both orders."""
        new = {
            pair: (self._texts[pair[0]], self._texts[pair[1]]) for pair in pairs if pair not in self._known
        }
        inputs = {ordered for a, b in new.values() for ordered in ((a, b), (b, a))}
        logits = dict(_run(ENTAILMENT, inputs, self._progress))
        for pair, (a, b) in new.items():
            odds = np.exp([logits[a, b], logits[b, a]])
            contradicts, entails = (odds / odds.sum(axis=1, keepdims=True)).T[_label_columns()]
            self._known[pair] = Relation(float(contradicts.min()), float(entails.max()))
        return [self._known[pair] for pair in pairs]

    def save(self) -> None:
        remember(self._path, json.dumps([[*pair, each] for pair, each in self._known.items()]).encode())


def _label_columns() -> list[int]:
    """Where the entailment model's output has contradiction, and where entailment."""
    labels = _load(ENTAILMENT, ENTAILMENT.name)[1].config.id2label
    columns = {label.lower(): column for column, label in labels.items()}
    if not columns.keys() >= {"contradiction", "entailment"}:
        raise InputError(
            f"{ENTAILMENT.variable}={ENTAILMENT.name}: it has no labels for contradiction and entailment; "
            f"give a model like {ENTAILMENT.default}"
        )
    return [columns["contradiction"], columns["entailment"]]


def _run(
    model: TextModel, inputs: set[tuple[str]] | set[tuple[str, str]], progress: Progress
) -> Iterator[tuple[Any, Vectors]]:
    """Each input with the model's output: a row for each token from the encoder, else the logits."""
    ordered = sorted(inputs, key=lambda texts: (sum(map(len, texts)), texts))  # Like lengths pad least.
    for first in range(0, len(ordered), BATCH_SIZE):
        tokenizer, network = _load(model, model.name)
        batch = ordered[first : first + BATCH_SIZE]
        columns = map(list, zip(*batch, strict=True))
        tokens = tokenizer(
            *columns, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        outputs, masks = network(**tokens)[0].numpy(), tokens["attention_mask"].numpy() > 0
        for texts, output, mask in zip(batch, outputs, masks, strict=True):
            yield texts, output[mask] if output.ndim == 2 else output
        progress(first + len(batch), len(ordered))


@cache
def _load(model: TextModel, name: str) -> tuple[Callable[..., Any], Any]:
    """The model's tokenizer and network."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise ModelUnavailable("matching by meaning needs `pip install 'holdlight[engine]'`")
    try:
        folder = Path(name).expanduser() if Path(name).expanduser().is_dir() else _download(name)
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        network = getattr(transformers, model.auto_class).from_pretrained(folder, dtype="float32")
        return transformers.AutoTokenizer.from_pretrained(folder), network.requires_grad_(False)
    except Exception as error:  # The hub's client and the loaders have no common error type.
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if name == model.default:
            raise ModelUnavailable(
                f"{name} could not be loaded: {reason}; {model.variable} can name a copy of it"
            ) from None
        raise InputError(
            f"{model.variable}={name}: {reason}; give the name or folder of a model like {model.default}"
        ) from None


def _download(name: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download, try_to_load_from_cache

    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    cached = [try_to_load_from_cache(name, file) for file in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    # A training node's firewall often drops packets, and a download would wait on it for ever.
    get_hf_file_metadata(hf_hub_url(name, files[0]), timeout=HUB_SECONDS)
    return Path(snapshot_download(name, allow_patterns=files))
