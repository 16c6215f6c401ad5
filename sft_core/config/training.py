"""The settings of a training run."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveInt, model_validator

from sft_core.config.metric_names import MetricName
from sft_core.config.settings import Location, Option, Settings, expecting

Batching = Literal["padding", "bucketing", "packing", "grouped"]
Precision = Literal["auto", "bf16", "fp32"]
MasterWeights = Literal["auto", "fp32", "bf16"]
Schedule = Literal["cosine", "linear", "constant"]
Sharding = Literal["none", "fsdp"]
Attention = Literal["auto", "eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"]
Tracker = Literal["tensorboard", "mlflow", "wandb"]
_BoolOrAuto = Annotated[bool | Literal["auto"], expecting("true, false or auto")]
_CountOrAuto = Annotated[PositiveInt | Literal["auto"], expecting("a whole number from 1 up, or auto")]
_ROWS_PER_PROCESS = 8
_TOP_K, _TEACHER_WEIGHT = 16, 0.9


def _split_names(value: object) -> object:
    """Other trainers take "q_proj,v_proj" for a list."""
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return [part.strip() for name in names for part in name.split(",")]
    return value


def _read_exponents(value: JsonValue) -> JsonValue:
    """YAML takes 1e6 and 1e-5 for text, and a model's config has no type that would convert them."""
    if isinstance(value, dict):
        return {key: _read_exponents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_read_exponents(item) for item in value]
    is_number = isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,2}", value)
    return float(str(value)) if is_number else value


ConfigOverrides = Annotated[dict[str, JsonValue], AfterValidator(_read_exponents)]


class Training(Settings):
    model: Annotated[Location, Option(metavar="NAME|URL", if_repeated="A run trains one model.")]
    """A causal language model, an adapter or a checkpoint: a name on the Hugging Face Hub, a folder or s3://…"""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    config_overrides: ConfigOverrides = {}
    """Merged into the model's config and saved with it, such as {rope_parameters: {rope_type: yarn, factor: 4}}."""
    out: Annotated[Location, Option(metavar="URL")]
    """Where the model, checkpoints and metrics go: a local folder or s3://bucket/prefix."""
    objective: Annotated[Literal["auto", "sft", "dpo", "kto", "distill"], Option("Objective")] = "auto"
    """auto: dpo for pairs, kto for labelled answers, distill with a teacher, and else sft. On pairs, sft learns the
    chosen answers."""
    beta: Annotated[float, Option("Objective")] = Field(0.1, gt=0, allow_inf_nan=False)
    """For DPO and KTO: the higher, the nearer the model stays to its start."""
    sft_weight: Annotated[float, Option("Objective")] = Field(0.0, ge=0, allow_inf_nan=False)
    """For DPO and KTO: adds this much of the SFT loss of the good answers."""
    length_normalized: Annotated[bool, Option("Objective")] = False
    """For DPO and KTO: an answer's reward is a mean over its tokens, and not their sum."""
    teacher: Annotated[Location | None, Option("Objective", "NAME|URL", if_repeated="A run has one teacher.")] = None
    """A model to distil, with the same vocabulary. Its scores are stored, so it is never in memory with the student."""
    teacher_top_k: Annotated[int, Option("Objective")] = Field(_TOP_K, ge=1)
    """How many of the teacher's likeliest tokens are kept for each trained one. The rest count as one."""
    teacher_weight: Annotated[float, Option("Objective")] = Field(_TEACHER_WEIGHT, ge=0, le=1)
    """The teacher's part of the loss. The labels have the rest."""
    epochs: Annotated[int | None, Option("Steps")] = Field(None, ge=1)
    """Passes over the training set. Default: 1, or as many as max_steps needs."""
    max_steps: Annotated[int | None, Option("Steps")] = Field(None, ge=1)
    """Stop after this many optimizer steps."""
    batch_size: Annotated[int | None, Option("Steps")] = Field(None, ge=1)
    """The most rows in one forward pass of one process. Default: as many as microbatch_tokens allows."""
    global_batch_size: Annotated[int | None, Option("Steps")] = Field(None, ge=1)
    """Rows in one optimizer step, reached by accumulating gradients. Default: batch_size, or 8, a process."""
    batching: Annotated[Batching, Option("Steps")] = "padding"
    """How rows make a batch."""
    microbatch_tokens: Annotated[_CountOrAuto, Option("Memory and speed")] = "auto"
    """The tokens of one forward pass. auto: as many as fit."""
    learning_rate: Annotated[float | None, Option("Optimizer")] = Field(None, gt=0)
    """The peak rate. Default: 2e-5, or 2e-4 with LoRA. For DPO and KTO: 1e-6, or 1e-5 with LoRA."""
    schedule: Annotated[Schedule, Option("Optimizer")] = "cosine"
    """How the rate decays."""
    warmup_fraction: Annotated[float, Option("Optimizer")] = Field(0.03, ge=0, lt=1)
    """The share of steps that warm up."""
    weight_decay: Annotated[float, Option("Optimizer")] = Field(0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: Annotated[float, Option("Optimizer")] = Field(1.0, ge=0)
    """Gradients are clipped to this norm. 0: no clipping."""
    lora_rank: Annotated[int | None, Option("LoRA")] = Field(None, ge=1)
    """Trains a LoRA adapter of this rank. Default: full fine-tuning."""
    lora_alpha: Annotated[float | None, Option("LoRA")] = Field(None, gt=0)
    """The adapter is scaled by this over its rank. Default: twice the rank."""
    lora_dropout: Annotated[float, Option("LoRA")] = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    lora_targets: Annotated[list[str], BeforeValidator(_split_names), Option("LoRA", "NAME,…")] = []
    """The layers to adapt, by the ends of their names. Default: every linear layer and expert."""
    load_in_4bit: Annotated[bool, Option("LoRA")] = False
    """Keep the frozen weights in NF4, through bitsandbytes."""
    train_vision: Annotated[bool, Option("Objective")] = False
    """Also trains the image tower. The projector is trained whenever there are images."""
    sharding: Annotated[Sharding, Option("Memory and speed")] = "none"
    """fsdp divides the weights, gradients and optimizer among the processes."""
    attention: Annotated[Attention, Option("Memory and speed")] = "auto"
    """auto: variable-length flash attention where the model allows it, else the one that transformers chooses."""
    precision: Annotated[Precision, Option("Memory and speed")] = "auto"
    """auto: bf16 on a GPU that has it, else fp32."""
    master_weights: Annotated[MasterWeights, Option("Memory and speed")] = "auto"
    """The type of trained weights and their moments. bf16 rounds stochastically. auto: fp32 where it fits."""
    gradient_checkpointing: Annotated[_BoolOrAuto, Option("Memory and speed")] = "auto"
    """Recomputes activations to save memory. auto: only as many as the memory demands."""
    compile: Annotated[_BoolOrAuto, Option("Memory and speed")] = "auto"
    """Compiles the blocks and the loss. auto: on a GPU, where the run is long enough to repay it."""
    share_prefixes: Annotated[bool, Option("Memory and speed")] = True
    """Computes once what the rows of a step have in common."""
    seed: int = Field(0, ge=0, lt=2**31)
    """For the order of batches and for the model."""
    eval_every: Annotated[int, Option("Validation")] = Field(200, ge=1)
    """Steps between evaluations."""
    max_loss_increase: Annotated[float, Option("Validation")] = Field(0.5, ge=0)
    """A run fails if its validation loss ends over this fraction above its start, and by over 0.1."""
    keep_best: Annotated[bool, Option("Validation")] = False
    """Save the model of the lowest validation loss, in place of the last."""
    promote_on: Annotated[MetricName, Option("Validation", "NAME|FILE.py:FUNCTION")] = "loss"
    """The score by which a deployment's new model must be no worse than the current one."""
    checkpoint_every: Annotated[int, Option("Checkpoints and tracking")] = Field(200, ge=1)
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[int, Option("Checkpoints and tracking")] = Field(2, ge=1)
    """How many checkpoints to keep. Older ones are removed."""
    loader_workers: Annotated[int, Option("Memory and speed")] = Field(0, ge=0)
    """DataLoader workers a process."""
    nproc: Annotated[int, Option("Memory and speed")] = Field(1, ge=1)
    """Processes on this machine, one a GPU."""
    report_to: Annotated[list[Tracker], BeforeValidator(_split_names), Option("Checkpoints and tracking")] = []
    """The trackers that get the metrics too."""

    def rows_per_step(self, processes: int) -> int:
        return self.global_batch_size or (self.batch_size or _ROWS_PER_PROCESS) * processes

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "load_in_4bit"):
            if getattr(self, name) and not self.lora_rank:
                raise ValueError(f"{name} is a setting of LoRA. Set lora_rank too")
        if self.load_in_4bit and self.sharding == "fsdp":
            raise ValueError("4-bit weights cannot be sharded. Leave out load_in_4bit or sharding")
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.teacher and self.objective not in ("auto", "distill"):
            raise ValueError(f"the objective {self.objective} has no teacher. Leave out one of them")
        is_set = self.objective == "distill" or (self.teacher_top_k, self.teacher_weight) != (_TOP_K, _TEACHER_WEIGHT)
        if is_set and not self.teacher:
            raise ValueError("there is no model to distil. Set teacher too")
        return self

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.master_weights == "bf16" and self.precision == "fp32":
            raise ValueError("weights in bf16 are computed in bf16. Leave out precision, or master_weights")
        return self
