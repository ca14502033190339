"""Sentence embeddings from a small BERT, in numpy: importing torch would take longer than a whole report."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

Vectors = NDArray[np.float32]
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
MAX_TOKENS = 128
BATCH_TOKENS = 512


class Encoder:
    """Any mean-pooled sentence-transformers model of the BERT architecture."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("model_type") != "bert":
            raise ValueError("it is not a BERT model")
        self._layers, self._heads = config["num_hidden_layers"], config["num_attention_heads"]
        self._epsilon, self.width = config["layer_norm_eps"], config["hidden_size"]
        self._weights: dict[str, Vectors] = {
            name.removeprefix("bert."): tensor.astype(np.float32, copy=False)
            for name, tensor in load_file(folder / "model.safetensors").items()
        }
        self._tokenizer = _tokenizer(folder / "tokenizer.json")

    def encode(self, texts: Sequence[str], advance: Callable[[int], object] = int) -> Vectors:
        """Unit vectors. A batch holds texts of one length, so nothing is spent on padding."""
        tokens = [self._tokenizer.encode(text).ids for text in texts]
        by_length = defaultdict(list)
        for index, ids in enumerate(tokens):
            by_length[len(ids)].append(index)
        vectors = np.empty((len(texts), self.width), np.float32)
        for length, indices in by_length.items():
            size = BATCH_TOKENS // length
            for first in range(0, len(indices), size):
                batch = indices[first : first + size]
                vectors[batch] = self._forward(np.array([tokens[index] for index in batch]))
                advance(len(batch))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def _forward(self, ids: NDArray[np.int64]) -> Vectors:
        count, length = ids.shape
        x = self._weights["embeddings.word_embeddings.weight"][ids]
        x += self._weights["embeddings.position_embeddings.weight"][:length]
        x += self._weights["embeddings.token_type_embeddings.weight"][0]
        x = self._norm(x.reshape(count * length, -1), "embeddings")
        for layer in (f"encoder.layer.{index}" for index in range(self._layers)):
            x += self._linear(self._attend(x, count, layer), f"{layer}.attention.output.dense")
            x = self._norm(x, f"{layer}.attention.output")
            x += self._linear(_gelu(self._linear(x, f"{layer}.intermediate.dense")), f"{layer}.output.dense")
            x = self._norm(x, f"{layer}.output")
        pooled: Vectors = x.reshape(count, length, -1).mean(axis=1)
        return pooled

    def _attend(self, x: Vectors, count: int, layer: str) -> Vectors:
        size = self.width // self._heads
        query, key, value = (
            self._linear(x, f"{layer}.attention.self.{part}")
            .reshape(count, -1, self._heads, size)
            .swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(2, 3) * size**-0.5
        scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
        mixed: Vectors = (scores @ value).swapaxes(1, 2).reshape(x.shape)
        return mixed

    def _linear(self, x: Vectors, name: str) -> Vectors:
        y = x @ self._weights[f"{name}.weight"].T
        y += self._weights[f"{name}.bias"]
        return y

    def _norm(self, x: Vectors, name: str) -> Vectors:
        x -= x.mean(axis=1, keepdims=True)
        x /= np.sqrt(np.einsum("ij,ij->i", x, x) / self.width + self._epsilon)[:, None]
        x *= self._weights[f"{name}.LayerNorm.weight"]
        x += self._weights[f"{name}.LayerNorm.bias"]
        return x


def _tokenizer(file: Path) -> Any:
    """Beside transformers, tokenizers is 0.x. Alone it is 1.x, which has another interface."""
    tokenizers = import_module("tokenizers")
    tokenizer = tokenizers.Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):
        tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(max_length=MAX_TOKENS)
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    return tokenizer


def _gelu(x: Vectors) -> Vectors:
    """The tanh form, in place: numpy has no fast erf."""
    y = x * x
    y *= 0.0356774
    y += 0.7978846
    y *= x
    np.tanh(y, out=y)
    y += 1
    x *= y
    x *= 0.5
    return x
