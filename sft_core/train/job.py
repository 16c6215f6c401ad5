"""What a run will do, found without loading any weights: its data, its model, its memory, and where it resumes."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sft_core.config.training import Training
from sft_core.errors import SftError
from sft_core.loader.dataset import Dataset
from sft_core.loader.loader import differences
from sft_core.store.manifest import list_versions, read_manifest
from sft_core.store.storage import Store
from sft_core.train.checkpoint import resuming
from sft_core.train.checkpoint.formats import find_latest
from sft_core.train.checkpoint.state import BaseWeights, Checkpoint, Choices
from sft_core.train.data import TrainingData, open_data
from sft_core.train.distributed import Ranks
from sft_core.train.frozen import identify
from sft_core.train.locate import locate_model
from sft_core.train.memory import MemoryModel, memory_budget
from sft_core.train.metrics import peak_flops
from sft_core.train.model.blocks import recurrent_mixers
from sft_core.train.model.build import make_trainable, usual_paths
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.loss_module import FastPaths, useful_tokens
from sft_core.train.model.positions import check_positions
from sft_core.train.model.precision import compute_dtype
from sft_core.train.model.size import ModelSize
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.vision import check_takes_images
from sft_core.train.model.vocabulary import (
    Vocabulary,
    compare_tokens,
    has_own_tokenizer,
    rows_for_lora,
    size_to_grow_to,
)
from sft_core.train.objectives.choice import ObjectiveName, objective_name
from sft_core.train.out_folder import check_out
from sft_core.train.teacher import Teacher

_SECONDS_TO_REPAY_COMPILING = 300
"""This assumes that compiling takes a minute and saves a fifth, which has not been measured on a GPU."""
_USUAL_MFU = 0.3
_ROWS_IN_A_TREE = 4
"""A larger tree is cut, though more would fit. Computing its prefix again then costs at most a quarter."""


@dataclass(frozen=True)
class Job:
    """For the trainer and the dry run, which give each part only its own."""

    settings: Training
    ranks: Ranks
    out: Store
    data: TrainingData
    tokenizer: Any
    base: PretrainedModel
    vocabulary: Vocabulary
    spec: ModelSpec
    objective: ObjectiveName
    teacher: Teacher | None
    memory: MemoryModel
    """With the fast paths that the run will try."""
    expected_paths: FastPaths
    """Those that the probes are likely to allow."""
    budget: float
    checkpoint: Checkpoint | None
    notes: list[str]

    @functools.cached_property
    def base_weights(self) -> BaseWeights:
        """This reads a folder's weights, so a dry run asks only if it would resume. All ranks ask together."""
        return identify(self.base, self.ranks)

    @functools.cached_property
    def teacher_weights(self) -> BaseWeights | None:
        return identify(self.teacher.model.base, self.ranks) if self.teacher else None

    @property
    def has_reference(self) -> bool:
        return self.objective in ("dpo", "kto")

    def choose(self, paths: FastPaths) -> tuple[MemoryModel, Choices]:
        """What `auto` comes to with these fast paths. A resumed run keeps what it had."""
        useful = useful_tokens(self.base.config, paths, self.ranks.device)
        in_a_tree = max(useful, _ROWS_IN_A_TREE * self.memory.longest_row) * paths.share_prefixes
        step = self.memory.step_tokens
        memory = dataclasses.replace(
            self.memory, paths=paths, step_tokens=min(step, useful), step_tree_tokens=min(step, in_a_tree)
        )
        kept = _kept_choices(self.checkpoint, self.settings, self.ranks)
        plan = kept.plan if kept else memory.plan(self.budget)
        return memory, Choices(hardware=_hardware(self.ranks), plan=plan, compiled=paths.compiled)

    def chosen(self, choices: Choices) -> dict[str, int | str | bool]:
        """By the names of the settings."""
        recomputed, blocks = choices.plan.recomputed_blocks, self.memory.size.blocks
        return {
            "microbatch_tokens": choices.plan.microbatch_tokens,
            "gradient_checkpointing": f"{recomputed} of {blocks} blocks" if 0 < recomputed < blocks else recomputed > 0,
            "compile": choices.compiled,
            "master_weights": self.spec.master_weights,
        }


def describe_choices(chosen: dict[str, int | str | bool]) -> str:
    return f"Runs with {', '.join(f'{name}: {str(value).lower()}' for name, value in chosen.items())}."


def plan_job(url: str, version: str | None, settings: Training, ranks: Ranks, dry_run: bool = False) -> Job:
    """All ranks call this together. But for a dry run, LoRA's plan looks at the stored output embeddings."""
    out, store = Store(settings.out), Store(url)
    check_out(settings)
    found = find_latest(out)
    # A newer version may have been published since the run began, and the model's branch may have moved.
    started_on = found.version if found and found.version in list_versions(store) else None
    manifest = ranks.from_first(read_manifest(store, version or started_on))
    tokenizer = Dataset(store, manifest).tokenizer()
    named = PretrainedModel(
        settings.model, settings.revision, settings.trust_remote_code, settings.attention, settings.config_overrides
    )
    base = locate_model(named.at(found.commit_of(settings) if found else None), manifest, tokenizer)
    base = base.at(ranks.from_first(base.commit()))

    objective = objective_name(settings, manifest.kind)
    _check_supported(base, settings, ranks.device)
    untouched = base.skeleton(torch.float32)
    check_takes_images(base, untouched, manifest)
    if settings.train_vision and not manifest.processor:
        raise SftError(f"train_vision trains the image tower, and {store.root} has no images. Leave it out.")
    vocabulary = compare_tokens(base, untouched, manifest, tokenizer)
    checkpoint = found.read(vocabulary) if found else None
    steps_done, place = (checkpoint.step, checkpoint.loader) if checkpoint else (0, None)
    data = open_data(store, manifest, settings, ranks, steps_done, place)
    if settings.keep_best and not data.val:
        raise SftError(
            f"keep_best chooses by the validation loss, and {store.root} has no validation rows. "
            "Run `sft prepare` with a higher --val-fraction, or leave keep_best out."
        )
    if checkpoint:
        _check_resumable(checkpoint, settings, data, is_version_named=version is not None)
        spec = checkpoint.model
    else:
        check_positions(base.name, base.config, manifest.longest_row)
        size = size_to_grow_to(vocabulary, store, manifest, ranks)
        rows = rows_for_lora(vocabulary, base, bool(size), read_weights=not dry_run) if settings.lora_rank else []
        spec = ModelSpec.of(settings, rows, size, has_images=manifest.processor is not None)
    base = dataclasses.replace(base, as_causal_lm=spec.as_causal_lm)

    skeleton = make_trainable(base.skeleton(torch.float32), base, spec)
    budget = min(ranks.gather(memory_budget(ranks.device, settings.nproc)))
    memory = _memory_model(
        skeleton.model, base, spec, settings, data, ranks, _kept_choices(checkpoint, settings, ranks)
    )
    may_choose = settings.master_weights == "auto" and memory.dtype == torch.bfloat16 and not (checkpoint or spec.lora)
    if may_choose and not memory.fits(memory.plan(budget), budget):
        spec = spec.model_copy(update={"master_weights": "bf16"})
        memory = dataclasses.replace(memory, master_dtype=spec.master_dtype)
    notes = [*_notes(base, spec, memory), *serving_notes(base, spec, vocabulary), skeleton.describe()]
    teacher = None
    if settings.teacher:
        commit = checkpoint.teacher.commit if checkpoint and checkpoint.teacher else None
        teacher = Teacher.plan(settings, commit, data, tokenizer, vocabulary, memory.dtype, ranks)
        notes.append(
            f"{settings.teacher} first scores the rows that lack its top {teacher.top_k}, and is then unloaded."
        )
    expected = memory.paths
    if recurrent_mixers(skeleton.model.get_decoder()):
        expected = dataclasses.replace(expected, supports_packing=False, varlen_attention=False, share_prefixes=False)
    job = Job(
        settings,
        ranks,
        out,
        data,
        tokenizer,
        base,
        vocabulary,
        spec,
        objective,
        teacher,
        memory,
        expected,
        budget,
        checkpoint,
        notes,
    )
    if checkpoint:
        _check_same_weights(checkpoint.base, job.base_weights, base.name, out)
        _check_same_weights(checkpoint.teacher, job.teacher_weights, str(settings.teacher), out)
    return job


def _check_same_weights(before: BaseWeights | None, now: BaseWeights | None, name: str, out: Store) -> None:
    if before and now and before.fingerprint not in (None, now.fingerprint):
        raise SftError(
            f"The weights in {name} are not those that the run in {out.root} began with. "
            "Restore them, or use a new --out."
        )


def _memory_model(
    skeleton: Any,
    base: PretrainedModel,
    spec: ModelSpec,
    settings: Training,
    data: TrainingData,
    ranks: Ranks,
    kept: Choices | None,
) -> MemoryModel:
    size, manifest, device = ModelSize.of(skeleton, spec.vision != "frozen"), data.manifest, ranks.device
    dtype = torch.bfloat16 if spec.master_weights == "bf16" else compute_dtype(settings.precision, device)
    paths = usual_paths(base, dtype, device)
    if settings.compile != "auto":
        compiled = settings.compile
    elif kept:
        compiled = kept.compiled
    else:
        compiled = device.type == "cuda" and _repays_compiling(size, dtype, data, ranks)
    items = min(settings.batch_size or data.global_batch_size, data.global_batch_size // ranks.count)
    rows = 2 if objective_name(settings, manifest.kind) == "dpo" else 1
    of_an_example = rows * manifest.longest_row
    of_an_item = {"packing": manifest.max_length, "grouped": _ROWS_IN_A_TREE * of_an_example}  # A record has any size.
    return MemoryModel(
        size=size,
        settings=settings,
        device=device,
        processes=ranks.count,
        master_dtype=spec.master_dtype,
        dtype=dtype,
        paths=dataclasses.replace(
            paths,
            share_prefixes=paths.share_prefixes and settings.share_prefixes,
            compiled=compiled,
            can_recompute=bool(settings.gradient_checkpointing),
        ),
        is_quantized=spec.load_in_4bit or bool(base.quantization),
        has_eager_attention=skeleton.config.get_text_config()._attn_implementation == "eager",
        longest_row=manifest.longest_row,
        rows_per_example=rows,
        step_tokens=items * of_an_item.get(settings.batching, of_an_example),
    )


def _repays_compiling(size: ModelSize, dtype: torch.dtype, data: TrainingData, ranks: Ranks) -> bool:
    counts = data.manifest.splits["train"]
    of_a_row = size.flops(np.array([counts.tokens // counts.rows], np.int32), counts.trained_tokens / counts.rows)
    speed = _USUAL_MFU * min(ranks.gather(peak_flops(ranks.device, dtype))) * ranks.count
    return of_a_row * counts.rows * data.epochs / speed > _SECONDS_TO_REPAY_COMPILING


def _kept_choices(checkpoint: Checkpoint | None, settings: Training, ranks: Ranks) -> Choices | None:
    return checkpoint.choices if checkpoint and resuming.keeps_choices(checkpoint, settings, _hardware(ranks)) else None


def _hardware(ranks: Ranks) -> str:
    name = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else "CPU"
    return f"{ranks.count} × {ranks.from_first(name)}"


def _check_resumable(checkpoint: Checkpoint, settings: Training, data: TrainingData, is_version_named: bool) -> None:
    changed = resuming.changed_settings(checkpoint, settings)
    was_sft, is_sft = checkpoint.settings.get("objective") == "sft", settings.objective == "sft"
    if data.manifest.kind == "pairs" and was_sft != is_sft:  # No other kind has a choice.
        changed.append(f"the objective was {'sft' if was_sft else 'dpo'} and is now {'sft' if is_sft else 'dpo'}")
    changed += differences(checkpoint.loader, data.train.state_dict())
    if checkpoint.step > data.steps:
        changed.append(f"it has done {checkpoint.step} steps, and this run has {data.steps}")
    if not is_version_named and checkpoint.step == data.steps:
        latest = read_manifest(data.store).version
        if latest != data.manifest.version:
            changed.append(f"it finished on version {data.manifest.version}, not {latest}")
    if changed:
        where = Store(settings.out).root
        raise SftError(f"{where} holds another run: {'; '.join(changed)}. Restore that, or use a new --out.")


def _check_supported(base: PretrainedModel, settings: Training, device: torch.device) -> None:
    method, is_bf16 = base.quantization, compute_dtype(settings.precision, device) == torch.bfloat16
    if settings.attention.startswith(("flash", "flex")) and device.type == "cpu":
        raise SftError(f"{settings.attention} trains only on a GPU. Use --attention sdpa.")
    if settings.attention.startswith("flash") and not is_bf16:
        raise SftError(f"{settings.attention} needs --precision bf16. Set that, or use --attention sdpa.")
    if method and (method != "bitsandbytes" or not settings.lora_rank or settings.sharding == "fsdp"):
        raise SftError(
            f"The weights of {settings.model} are quantized by {method}, and cannot be trained in this way. "
            "Name a copy in bf16. With --lora-rank it needs little more memory than its weights."
        )


def serving_notes(base: PretrainedModel, spec: ModelSpec, vocabulary: Vocabulary) -> Iterator[str]:
    """Why the base with the adapter would not serve as the merged model does."""
    if spec.lora and spec.vision != "frozen":
        yield "The adapter holds the whole projector too, which only peft loads, so serve the merged model."
    elif spec.lora and (spec.lora.token_ids or spec.vocab_size):
        yield (
            "LoRA also trains the embeddings of special tokens, since the base has not learnt them all. "
            "llama.cpp and vLLM load no such adapter, so serve the merged model."
        )
    elif spec.lora and (base.config_overrides or vocabulary.has_new_template):
        changed = "config_overrides" if base.config_overrides else "the dataset's chat template"
        yield f"An adapter cannot carry {changed} to the base, so serve the merged model."


def _notes(base: PretrainedModel, spec: ModelSpec, memory: MemoryModel) -> Iterator[str]:
    if not has_own_tokenizer(base):
        yield f"{base.name} has no tokenizer, so only its size is checked."
    if spec.vocab_size:
        yield f"The embeddings are resized to {spec.vocab_size:,} tokens."
    if memory.is_quantized and (share := memory.size.quantizable / memory.size.frozen) < 0.5:
        yield f"Only {share:.0%} of the weights are in 4 bits: bitsandbytes leaves fused experts and embeddings whole."
