"""The settings of `sft score` and `sft suspects`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from sft_core.config.settings import Location, Option, Settings
from sft_core.config.training import ConfigOverrides, Precision, Sharding


class _Model(Settings):
    model: Annotated[Location, Option(metavar="NAME|URL", if_repeated="Name one model at a time.")]
    """A causal language model, an adapter or a checkpoint: a name on the Hugging Face Hub, a folder or s3://…"""
    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    config_overrides: ConfigOverrides = {}
    """Merged into the model's config."""
    precision: Precision = "auto"
    """auto: bf16 on a GPU that has it, else fp32."""
    load_in_4bit: bool = False
    """Keep the weights in NF4, through bitsandbytes."""


class Scoring(_Model):
    top_k: int = Field(0, ge=0)
    """Also store this many of the likeliest tokens for each trained one, as a teacher's."""
    nproc: int = Field(1, ge=1)
    """Processes on this machine, one a GPU."""
    sharding: Sharding = "none"
    """fsdp divides the weights among the processes."""

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.load_in_4bit and self.sharding == "fsdp":
            raise ValueError("4-bit weights cannot be sharded. Leave out load_in_4bit or sharding")
        return self


class SuspectSearch(_Model):
    top: int | None = Field(None, ge=1)
    """How many records to list. Default: one for every 20 rows, from 10 to 1,000."""
    folds: int = Field(3, ge=2, le=100)
    """An adapter is trained for each, on the others, and then judges it."""
    epochs: int = Field(2, ge=1)
    """How often an adapter reads its rows."""
    max_rows: int = Field(10_000, ge=1)
    """The most rows that the adapters learn from. All rows are judged."""
    learning_rate: float = Field(5e-4, gt=0)
    """The adapters' peak rate."""
    seed: int = Field(0, ge=0, lt=2**31)
    """For the folds and the adapters."""
