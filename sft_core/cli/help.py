"""`--help`, with the options in groups."""

import re
from typing import Any

from typer.core import TyperCommand

_GROUPS = {
    "Tokens": "tokenizer template control_tokens text_tokens max_length overlong max_history train_on max_chars",
    "Reading": "format encoding columns roles system prompt records config header ignore pretemplated",
    "S3": "anonymous profile",
    "Parallel text": "src_lang trg_lang realign both_directions chunk_lines chunk_margin",
    "Shaping": "transform transform_cache where keep",
    "Filtering": "reject_on keep_secrets dedup near_dedup decontaminate max_reject_fraction",
    "Mixing": "tokens mix_by",
    "Validation": "val_fraction max_val eval_every",
    "Steps": "epochs max_steps batch_size global_batch_size batching",
    "Optimizer": "learning_rate schedule warmup_fraction weight_decay max_grad_norm",
    "LoRA": "lora_rank lora_alpha lora_dropout lora_targets load_in_4bit",
    "Memory and speed": "nproc sharding precision attention gradient_checkpointing loader_workers",
    "Checkpoints and tracking": "checkpoint_every keep_checkpoints report_to",
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names.split()}
_TYPES = {"<str>": "TEXT", "<int>": "N", "<int range>": "N", "<float>": "X"}
_FEW = 15


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {name: [] for name in ("Arguments", "Options", *_GROUPS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usage, text = record
                if parameter.param_type_name == "argument":
                    sections["Arguments"].append((usage.split()[0].upper(), text))
                    continue
                group = _GROUP_OF.get(str(parameter.name), "Options") if len(self.params) > _FEW else "Options"
                sections[group].append((re.sub("<.*>", lambda m: _TYPES.get(m[0], m[0][1:-1]), usage), text))
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
