"""What transformers makes of a checkpoint that is not saved exactly as the starting model is.

A checkpoint whose configuration, tokenizer or chat template has changed is refused: the baseline was read
without the change, so the two scores would not compare. Added tokens and other end tokens are honoured.
"""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import torch
import transformers

from holdlight_sidecar.checkpoints.loading import ModelBuilder, published_tensors
from holdlight_sidecar.checkpoints.tensors import language_part, named_like, read_json
from holdlight_sidecar.checkpoints.weights import Findings, Weights, refuse
from holdlight_sidecar.errors import ReadFailed

# Settings that serve only training or bookkeeping, and those that are read from the tensors themselves.
_FREE_SETTINGS = re.compile(
    r"^_|^output_|^return_|_token_id$|dropout|pdrop|dtype$|loss|jitter|initializer_range|cache|mtp|nextn|label"
    r"|^(architectures|auto_map|transformers_version|problem_type|pretraining_tp|gradient_checkpointing"
    r"|vocab_size|tie_word_embeddings|quantization_config)$"
)
_SAMPLE_TEXT = "Is 1234 + 56 = 1,290?\n\n\tdef f(x):  return x**2  # naïve, 好"
_SYSTEM, _USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
_SAMPLE_CHATS = ([_USER], [_SYSTEM, _USER], [_USER, {"role": "assistant", "content": "Hello"}, _USER])
_CURE = "start a sidecar whose --model is the model that this run starts from, with the run's own {}"


class Inspector:
    """Compares checkpoints with the starting model, without reading their values."""

    def __init__(self, start: Weights, with_code: bool) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        warnings.simplefilter("ignore")
        self._start, self._with_code = start, with_code
        self._builder = ModelBuilder(start.folder, with_code)
        self._config = self._builder.config()

    def inspect(self, weights: Weights, same_layout: bool) -> Findings:
        try:
            self._require_same_config(read_json(weights.folder / "config.json"))
            adds_tokens, stop_token_ids = self._compare_tokenizer(weights.folder)
            needs_conversion = not same_layout and self._needs_conversion(weights)
        except ReadFailed as error:
            return Findings(refusal=(error.reason, str(error)))
        return Findings(None, needs_conversion, adds_tokens, stop_token_ids)

    def _require_same_config(self, saved: dict[str, Any]) -> None:
        if not saved:
            return
        ours = self._config.get_text_config()
        classes = {config.model_type: type(config) for config in (ours, self._config)}
        if (kind := saved.get("model_type", self._config.model_type)) not in classes:
            raise _differs("model_type", kind, self._config.model_type, "config.json")
        # Reading both through their class settles defaults and the spellings of older versions.
        theirs = _settings(classes[kind].from_dict(saved).get_text_config())
        for key, value in sorted(_settings(ours).items()):
            if theirs.get(key, value) != value:
                raise _differs(key, theirs[key], value, "config.json")

    def _compare_tokenizer(self, folder: Path) -> tuple[bool, frozenset[int]]:
        """Whether the checkpoint's tokenizer adds tokens, and its end-of-sequence id."""
        described, template_file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        if not (described or template_file.exists() or (folder / "tokenizer.json").exists()):
            return False, frozenset()
        ours = self._tokenizer(self._start.folder)
        theirs = self._tokenizer(folder if (folder / "tokenizer.json").exists() else self._start.folder)
        if template_file.exists():
            theirs.chat_template = template_file.read_text(encoding="utf-8")
        elif isinstance(described.get("chat_template"), str):
            theirs.chat_template = described["chat_template"]
        elif not described:
            theirs.chat_template = ours.chat_template

        added = ours.get_added_vocab().keys() ^ theirs.get_added_vocab().keys()
        vocabulary = theirs.get_vocab()
        for token, number in ours.get_vocab().items():
            if token not in added and vocabulary.get(token) != number:
                raise _differs(f"id for the token {token!r}", vocabulary.get(token), number, "tokenizer")
        if (ids := theirs.encode(_SAMPLE_TEXT)) != (our_ids := ours.encode(_SAMPLE_TEXT)):
            raise _differs("encoding of a sample text", ids, our_ids, "tokenizer")
        for text, our_text in zip(_rendered(theirs), _rendered(ours), strict=True):
            if text != our_text:
                raise _differs("chat template's prompt", text, our_text, "chat template")
        return bool(added - {theirs.pad_token}), frozenset({theirs.eos_token_id} - {None})

    def _tokenizer(self, folder: Path) -> Any:
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=self._config, trust_remote_code=self._with_code
        )

    def _needs_conversion(self, weights: Weights) -> bool:
        """Raises BadCheckpoint unless transformers finds every tensor of the model, and no others."""
        ours, theirs = self._start.tensors, weights.tensors
        if theirs.keys() <= ours.keys():
            # transformers joins the experts into one tensor, and cannot say which of them is missing.
            blocks = {name.partition(".experts.")[0] for name in theirs if ".experts." in name}
            if "quantization_config" not in weights.config_changes:
                refuse(
                    "lacks", [n for n in ours.keys() - theirs.keys() if n.partition(".experts.")[0] in blocks]
                )
        model = self._builder.build(weights, torch.bfloat16, "meta")
        if weights.is_adapter:
            return False
        if model.unused_tensors:
            usual = self._builder.build(self._start, torch.bfloat16, "meta").unused_tensors
            refuse("has, unlike the starting model,", model.unused_tensors - usual)
        if weights.config_changes.get("quantization_config"):
            return False  # converting would undo the quantization
        published = {(name, tuple(t.shape)) for name, t in named_like(published_tensors(model), ours).items()}
        published |= {(name, tensor.shape) for name, tensor in ours.items()}
        return any((name, tensor.shape) not in published for name, tensor in language_part(theirs).items())


def _settings(config: Any) -> dict[str, Any]:
    settings = {key: value for key, value in config.to_dict().items() if not _FREE_SETTINGS.search(key)}
    if isinstance(rope := settings.get("rope_parameters"), dict):
        # `type` is the older name of `rope_type`, and stays beside it.
        settings["rope_parameters"] = {k: v for k, v in rope.items() if k != "type" and v is not None}
    return settings


def _rendered(tokenizer: Any) -> Iterator[str | None]:
    """A prompt for each sample chat, or None where there is no template or it refuses the chat."""
    for chat in _SAMPLE_CHATS:
        for options in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            try:
                yield tokenizer.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=True, **options
                )
            except (ValueError, jinja2.TemplateError):
                yield None


def _differs(what: str, theirs: object, ours: object, file: str) -> ReadFailed:
    problem = f"the checkpoint's {what} is {theirs!r:.300}, and the starting model's is {ours!r:.300}"
    return ReadFailed("wrong_model", f"{problem}; {_CURE.format(file)}")
