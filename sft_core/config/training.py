"""The settings of a training run."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from sft_core.config.settings import Location, Settings

Batching = Literal["padding", "bucketing", "packing"]
Precision = Literal["auto", "bf16", "fp32"]
MasterWeights = Literal["auto", "fp32", "bf16"]
Schedule = Literal["cosine", "linear", "constant"]
Sharding = Literal["none", "fsdp"]
Attention = Literal["auto", "eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"]
Tracker = Literal["tensorboard", "mlflow", "wandb"]


def _split_names(value: object) -> object:
    """Other trainers take "q_proj,v_proj" for a list."""
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return [part.strip() for name in names for part in name.split(",")]
    return value


class Training(Settings):
    model: Location
    """A causal language model: a name on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    config_overrides: dict[str, JsonValue] = {}
    """Merged into the model's config and saved with it, such as {rope_parameters: {rope_type: yarn, factor: 4}}."""
    out: Location
    """Where the model, checkpoints and metrics go: a local folder or s3://bucket/prefix."""
    epochs: int | None = Field(None, ge=1)
    """Default: 1, or as many as max_steps needs."""
    max_steps: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)
    """The most rows in one forward pass of one process. Default: as many as microbatch_tokens allows."""
    global_batch_size: int | None = Field(None, ge=1)
    """Rows in one optimizer step, reached by accumulating gradients. Default: batch_size, or 8, a process."""
    batching: Batching = "padding"
    microbatch_tokens: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """The tokens of one forward pass. auto: as many as fit."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak rate. Default: 2e-5, or 2e-4 with LoRA."""
    schedule: Schedule = "cosine"
    warmup_fraction: float = Field(0.03, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    max_grad_norm: float = Field(1.0, ge=0)
    """0: no clipping."""
    lora_rank: int | None = Field(None, ge=1)
    """Trains a LoRA adapter of this rank. Default: full fine-tuning."""
    lora_alpha: float | None = Field(None, gt=0)
    """Default: twice the rank."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    lora_targets: Annotated[list[str], BeforeValidator(_split_names)] = []
    """The layers to adapt, by the ends of their names. Default: every linear layer and expert."""
    load_in_4bit: bool = False
    """Keep the frozen weights in NF4, through bitsandbytes."""
    sharding: Sharding = "none"
    """fsdp divides the weights, gradients and optimizer among the processes."""
    attention: Attention = "auto"
    """auto: variable-length flash attention where the model allows it, else the one that transformers chooses."""
    precision: Precision = "auto"
    """auto: bf16 on a GPU that has it, else fp32."""
    master_weights: MasterWeights = "auto"
    """The type of trained weights and their moments. bf16 rounds stochastically. auto: fp32 where it fits."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recomputes activations to save memory. auto: only as many as the memory demands."""
    compile: bool | Literal["auto"] = "auto"
    """Compiles the blocks and the loss. auto: on a GPU, where the run is long enough to repay it."""
    seed: int = Field(0, ge=0, lt=2**31)
    eval_every: int = Field(200, ge=1)
    max_loss_increase: float = Field(0.5, ge=0)
    """A run fails if its validation loss ends over this fraction above its start, and by over 0.1."""
    checkpoint_every: int = Field(200, ge=1)
    keep_checkpoints: int = Field(2, ge=1)
    loader_workers: int = Field(0, ge=0)
    nproc: int = Field(1, ge=1)
    """Processes on this machine, one a GPU."""
    report_to: Annotated[list[Tracker], BeforeValidator(_split_names)] = []

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "load_in_4bit"):
            if getattr(self, name) and not self.lora_rank:
                raise ValueError(f"{name} is a setting of LoRA. Set lora_rank too")
        if self.load_in_4bit and self.sharding == "fsdp":
            raise ValueError("4-bit weights cannot be sharded. Leave out load_in_4bit or sharding")
        return self

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.master_weights == "bf16" and self.precision == "fp32":
            raise ValueError("weights in bf16 are computed in bf16. Leave out precision, or master_weights")
        return self
