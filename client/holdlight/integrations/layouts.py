"""Where each trainer puts a checkpoint's Hugging Face weights, and how to tell that it has finished."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from holdlight.integrations.weight_files import are_whole, extract_adapter, find_weights

# With no marker to go by, files that have been left alone this long count as finished.
QUIET_SECONDS = 5.0
# The longest pause within one save.
PAUSE_SECONDS = 60.0
VERL_MARKER = "../latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Layout:
    """How one trainer names a checkpoint's folder and marks it as finished."""

    trainer: str
    name: str
    """Matches the folder's name and captures the step."""
    advice: str
    """What to change where a checkpoint has no weights that can be read."""
    markers: tuple[str, ...] = ()
    """One of them is written after the weights."""
    homes: tuple[str, ...] = (".",)
    signs: tuple[str, ...] = (".",)
    """One of them exists, which tells apart the trainers that share a name."""
    renamed: bool = False
    """The folder gets its name only once it is complete."""
    foreign_lora: str = ""
    """A file with the settings of a LoRA whose tensors are not saved as PEFT would."""

    @property
    def problem(self) -> str:
        return f"it has no Hugging Face weights; {self.advice}"


TRANSFORMERS = Layout(
    "transformers",
    r"checkpoint-(\d+)",
    "with FSDP set state_dict_type to FULL_STATE_DICT, and with DeepSpeed ZeRO-3 set"
    " stage3_gather_16bit_weights_on_model_save",
    markers=("trainer_state.json",),
)
VERL = Layout(
    "verl",
    r"global_step_(\d+)",
    "add hf_model to actor_rollout_ref.actor.checkpoint.save_contents",
    markers=(VERL_MARKER,),
    homes=("actor/model/huggingface/adapter", "actor/model/huggingface", "actor/huggingface"),
    # Rotation takes this and leaves the rest of the folder.
    signs=("actor",),
    foreign_lora="actor/lora_train_meta.json",
)
OPENRLHF = Layout(
    "OpenRLHF",
    r"global_step(\d+)_hf",
    "a LoRA is saved as safetensors only with --ds.zero_stage 2 or lower and no tensor parallelism",
    markers=("tokenizer_config.json",),
)
NEMO_RL = Layout(
    "NeMo-RL",
    r"step_(\d+)",
    'use the Automodel backend, and set policy.automodel_cfg.checkpoint.save_consolidated to "every"',
    homes=("policy/weights/model/consolidated", "policy/weights/model"),
    signs=("training_info.json",),
    renamed=True,
)
PRIME_RL = Layout(
    "prime-rl",
    r"step_(\d+)",
    'set weight_broadcast.type to "filesystem"',
    markers=(".finished", "STABLE"),
    signs=(".sender_ready", "STABLE", "../../broadcasts"),
    foreign_lora="adapter_config.json",
)
PLAIN = Layout("save_pretrained", r"step[-_](\d+)", "save it with save_pretrained")
LAYOUTS = (TRANSFORMERS, VERL, OPENRLHF, NEMO_RL, PRIME_RL, PLAIN)


@dataclass(frozen=True)
class Saved:
    """A checkpoint's folder as it is now, finished or not."""

    layout: Layout
    step: int
    folder: Path
    home: Path
    """The folder of the weights."""
    weights: tuple[Path, ...]

    def readable(self, scratch: Path) -> Path:
        """The folder to announce. It is `scratch` where an adapter has to be taken out of the weights."""
        settings = self.folder / self.layout.foreign_lora
        if settings.is_file():
            return extract_adapter(self.weights, json.loads(settings.read_bytes()), scratch)
        return self.home

    def is_complete(self, *, trainer_gone: bool = False) -> bool:
        try:
            return self._is_complete(trainer_gone)
        except (OSError, ValueError):  # it is being written, or rotated away
            return False

    def _is_complete(self, trainer_gone: bool) -> bool:
        marked_at = self._marked_at()
        if (self.layout.markers and marked_at is None) or (self.weights and not are_whole(self.weights)):
            return False
        times = [each.stat().st_mtime for each in self.weights or (self.folder, *self.folder.rglob("*"))]
        if self.layout.renamed or (marked_at is not None and marked_at >= max(times)):
            return True
        # A marker older than the files was copied along with them, or is left from before a resume.
        # In that case the shards on its two sides belong to different saves.
        if self.weights and marked_at is not None and min(times) <= marked_at < max(times) - PAUSE_SECONDS:
            return False
        quiet = QUIET_SECONDS if self.weights else PAUSE_SECONDS
        return trainer_gone or abs(time.time() - max(times)) > quiet

    def _marked_at(self) -> float | None:
        # save_pretrained writes its index last, which is all the marker that a plain folder has.
        for name in self.layout.markers or ("model.safetensors.index.json",):
            marker = self.folder / name
            if marker.exists() and (name != VERL_MARKER or int(marker.read_text()) >= self.step):
                return marker.stat().st_mtime
        return None


def recognise(folder: Path) -> Saved | None:
    """Lists folders and opens no file, so it is cheap enough to poll."""
    for layout in LAYOUTS:
        named = re.fullmatch(layout.name, folder.name)
        if named and int(named[1]) < 2**63 and any((folder / sign).exists() for sign in layout.signs):
            for home in layout.homes:
                if weights := find_weights(folder / home):
                    return Saved(layout, int(named[1]), folder, folder / home, weights)
            return Saved(layout, int(named[1]), folder, folder, ())
    return None
