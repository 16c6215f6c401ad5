"""What a training run, its dry run and an evaluation return."""

from pydantic import BaseModel


class TrainResult(BaseModel):
    steps: int
    val_loss_before: float | None
    """None when the dataset has no validation rows."""
    val_loss: float | None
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


class Generation(BaseModel):
    source: str
    origin: str
    prompt: str
    reference: str
    generated: str
    stopped: bool


class Scores(BaseModel):
    loss: float
    stop_rate: float | None = None
    """With the next two, None for a source of plain text, which has no prompts."""
    exact_match: float | None = None
    chrf: float | None = None
    rows: int
    generated: int


class Evaluation(BaseModel):
    dataset_version: str
    model: str
    sources: dict[str, Scores]
    generations: list[Generation]
