"""What training, its dry run, scoring and an evaluation return."""

from typing import Literal

from pydantic import BaseModel, Field


class TrainResult(BaseModel):
    steps: int
    val_loss_before: float | None
    """None when the dataset has no validation rows."""
    val_loss: float | None
    """Of the saved model."""
    saved_step: int
    """The step whose model is saved: the last, or under keep_best that of the lowest validation loss."""
    train_loss: float
    """Of the last step."""
    resumed_from: int
    """The step of the checkpoint that this run started from, or 0."""
    dataset: str
    dataset_version: str
    out: str


class Estimate(BaseModel):
    dataset_version: str
    steps: int
    processes: int
    tokens: int
    trained_tokens: int
    device: str
    memory_bytes: int
    """The peak of each process, on the device."""
    memory_parts: dict[str, int]
    chosen: dict[str, int | str | bool]
    """What the settings that may be `auto` come to."""
    notes: list[str]


class ScoreResult(BaseModel):
    scored: int
    """The rows that the model was run on. A pair counts as one."""
    reused: int
    dataset_version: str
    fingerprint: str
    """Of the model's weights and precision."""
    top_k: int
    folder: str


class Suspect(BaseModel):
    """A record that may be wrong. Of one with several answers, this is of the worst."""

    origin: str
    score: float
    """The higher, the likelier it is wrong."""
    reason: str
    prompt: str
    """Its end."""
    reference: str
    """The record's own answer."""
    answer: str
    """What a model would have said that has learnt from the other records."""
    source: str
    split: str
    content: str
    """A hash, by which `exclude` finds the record."""


class Generation(BaseModel):
    source: str
    origin: str
    prompt: str
    reference: str
    generated: str
    stopped: bool
    """False if it was cut off."""
    scores: dict[str, float] = {}
    """This answer's own, by metric."""


class Scores(BaseModel, extra="allow"):
    """Those of one source. Each metric that suits its references, or was asked for, is a further field."""

    loss: float | None = None
    """None for a served model."""
    stop_rate: float | None = None
    """With the next two, None for a source of plain text, which has no prompts."""
    exact_match: float | None = None
    chrf: float | None = None
    rows: int
    generated: int
    cut_off: int = 0
    """The answers that reached the limit on new tokens."""
    left_out: int = 0
    """The rows that a model was trained on. No score counts them, and nor does `rows`."""
    intervals: dict[str, tuple[float, float]] = {}
    """At 95%, for each metric. One group gives none."""

    def by_metric(self) -> dict[str, float]:
        fixed = {name: getattr(self, name) for name in ("loss", "stop_rate", "exact_match", "chrf")}
        return {name: score for name, score in (fixed | (self.model_extra or {})).items() if score is not None}


class Comparison(BaseModel):
    """One metric of two models, on the same rows of all sources."""

    score: float
    against: float
    difference: float
    """The model's score, less that of the one that it is compared against."""
    low: float | None
    """With `high`, the difference's interval at 95%. With `detectable`, None if there is only one group."""
    high: float | None
    verdict: Literal["better", "worse", "unclear"]
    detectable: float | None
    """The smallest true difference that this many rows would show, 4 times in 5."""
    groups: int


class Evaluation(BaseModel):
    dataset_version: str
    model: str
    sources: dict[str, Scores]
    generations: list[Generation]
    notes: list[str] = []
    against: "Evaluation | None" = Field(default=None, exclude_if=lambda value: value is None)
    """The other model's. Its generations answer the same prompts, in the same order."""
    comparison: dict[str, Comparison] | None = Field(default=None, exclude_if=lambda value: value is None)
