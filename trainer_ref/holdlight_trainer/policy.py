"""The model being trained: its tokenizer, its weights and the starting model beside it."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from holdlight_trainer.data import Prompt
from holdlight_trainer.decoding import Decoder, Tokens
from holdlight_trainer.errors import InputError, first_line
from holdlight_trainer.settings import Settings


class Policy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.device = _device(settings.device)
        # cuDNN plans its attention anew for every shape, and no two steps have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if self.device.index:
            torch.cuda.set_device(self.device)
        self.bfloat16 = settings.dtype == "bfloat16" or (settings.dtype == "auto" and _has_bf16(self.device))
        # Trained weights stay in float32: a small update rounds to nothing in bfloat16.
        frozen_dtype = torch.bfloat16 if self.bfloat16 else torch.float32
        base = _load_model(settings.model, frozen_dtype if settings.lora_rank else torch.float32)
        self.tokenizer = _load_tokenizer(settings.model)
        self.stop_tokens = _stop_tokens(base, self.tokenizer, settings.model)
        self.model = base.to(self.device)
        self._decoder = self._reference = Decoder(base, self.stop_tokens, settings.temperature)
        if settings.lora_rank:
            self._add_adapter()
        elif settings.kl:
            self._reference = Decoder(copy.deepcopy(base), self.stop_tokens, settings.temperature)
        # Dropout stays off, so that the policy which is scored is the one that was sampled.
        self.model.eval()

    @property
    def trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def encode(self, prompt: Prompt) -> Tokens:
        """Raises ValueError, with the cure, if the model cannot take the prompt."""
        if isinstance(prompt, str):
            tokens = self.tokenizer(prompt)["input_ids"]
        elif self.tokenizer.chat_template is None:
            raise ValueError(f"{self._settings.model} has no chat template; give the prompt as text")
        else:
            try:
                tokens = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
            except (TemplateError, TypeError) as error:
                raise ValueError(f"the chat template refuses it ({first_line(error)}); mend it") from None
        if not tokens:
            raise ValueError(f"it gives no tokens; check that {self._settings.model} has its tokenizer files")
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context and len(tokens) + self._settings.max_new_tokens > context:
            raise ValueError(
                f"{len(tokens)} prompt tokens and {self._settings.max_new_tokens} new ones pass the "
                f"model's context of {context}; shorten the prompt or lower --max-new-tokens"
            )
        return tuple(tokens)

    def decode(self, completion: Tokens) -> str:
        return str(self.tokenizer.decode(list(completion), skip_special_tokens=True))

    def sample(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        with self._autocast():
            return self._decoder.sample(prompts, self._settings.max_new_tokens)

    def log_probs(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        with self._autocast():
            return self._decoder.log_probs(prompts, completions)

    def reference_log_probs(self, prompts: Sequence[Tokens], completions: Sequence[Tokens]) -> Tensor:
        as_it_started = self.model.disable_adapter() if self._settings.lora_rank else nullcontext()
        with as_it_started, torch.no_grad(), self._autocast():
            return self._reference.log_probs(prompts, completions)[0]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def load(self, folder: Path | None) -> None:
        """Take the weights saved in `folder`, or with None those of the starting model."""
        if not self._settings.lora_rank:
            saved = _load_model(str(folder or self._settings.model), torch.float32)
            self.model.load_state_dict(saved.state_dict())
        elif folder is None:
            self.model.load_state_dict(self._first_adapter, strict=False)
        else:
            from peft import set_peft_model_state_dict

            set_peft_model_state_dict(self.model, read_tensors(folder / "adapter_model.safetensors"))

    def _add_adapter(self) -> None:
        from peft import LoraConfig, get_peft_model

        rank, alpha = self._settings.lora_rank, self._settings.lora_alpha
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
        self.model = get_peft_model(self.model, config)
        self._first_adapter = {name: weight.detach().clone() for name, weight in self.trainable.items()}

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read ({first_line(error)}); remove its checkpoint") from None


def _load_model(source: str, dtype: torch.dtype) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{source}: cannot be loaded ({first_line(error)}); "
            "name a causal language model with safetensors weights"
        ) from None
    if getattr(model, "peft_config", None):
        raise InputError(
            f"{source}: is an adapter; merge it into its base model, or continue it with --resume"
        )
    if report["missing_keys"]:
        raise InputError(f"{source}: lacks the tensor {min(report['missing_keys'])}; use a whole checkpoint")
    return model


def _load_tokenizer(source: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{source}: no tokenizer ({first_line(error)}); save one with the model") from None


def _stop_tokens(model: Any, tokenizer: Any, source: str) -> set[int]:
    declared = model.generation_config.eos_token_id
    tokens = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None}
    if not tokens:
        raise InputError(f"{source}: names no end-of-sequence token; set eos_token in its tokenizer")
    return tokens


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch sees {torch.cuda.device_count()} GPUs; use --device cpu")
    return torch.device(name)


def _has_bf16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Where it is emulated, float32 is much faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
