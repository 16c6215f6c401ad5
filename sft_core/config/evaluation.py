"""The settings of an evaluation."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from sft_core.config.metric_names import check_metric
from sft_core.config.settings import Location, Option, Settings
from sft_core.config.training import ConfigOverrides, Precision

UserMetric = Callable[[str, str, dict[str, Any]], float]
_Metric = Annotated[
    str | UserMetric, PlainValidator(lambda value: value if callable(value) else check_metric(str(value)))
]
_TWO_MODELS = "To compare two models, give the second as --against."


class EvaluationSettings(Settings):
    model: Annotated[Location | None, Option("Models", "NAME|URL", if_repeated=_TWO_MODELS)] = None
    """A name on the Hugging Face Hub, a folder or s3://…, of a model, an adapter or a checkpoint."""
    endpoint: Annotated[str | None, Option("Models", "URL", if_repeated=_TWO_MODELS)] = None
    """In place of a model: a server with OpenAI's API, such as http://127.0.0.1:8080/v1."""
    served_model: Annotated[str | None, Option("Models", "NAME")] = None
    """The server's name for the model, if it has several."""
    against: Annotated[Location | None, Option("Models", "NAME|URL", if_repeated="Compare two models at a time.")] = (
        None
    )
    """A second model, which is scored on the same rows."""
    revision: Annotated[str | None, Option("Models")] = None
    """The model's branch, tag or commit on the Hub."""
    against_revision: Annotated[str | None, Option("Models")] = None
    """That of the second model."""
    trust_remote_code: Annotated[bool, Option("Models")] = False
    """Run code that comes with a model."""
    config_overrides: Annotated[ConfigOverrides, Option("Models")] = {}
    """Merged into the config of each model."""
    precision: Annotated[Precision, Option("Models")] = "auto"
    """auto: bf16 on a GPU that has it, else fp32."""
    metric: Annotated[
        list[_Metric],
        BeforeValidator(lambda value: [value] if isinstance(value, str) or callable(value) else value),
        Option("Scores", "NAME|FILE.py:FUNCTION"),
    ] = []
    """A metric, beside those that suit the references."""
    generations: Annotated[int, Option("Scores")] = Field(100, ge=0)
    """The most answers to generate for each source."""
    max_new_tokens: Annotated[int | None, Option("Scores")] = Field(None, ge=1)
    """Where an answer is cut off. Default: by its reference, with room for reasoning."""
    batch_size: Annotated[int | None, Option("Scores")] = Field(None, ge=1)
    """The most answers that are generated together. Default: as many as are of use and fit."""

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if self.model and self.endpoint:
            raise ValueError(
                "give --model or --endpoint. To compare them, give the model as --against. "
                "A server's own name for it is --served-model"
            )
        if not (self.model or self.endpoint):
            raise ValueError("name what to score, with --model or --endpoint")
        if self.served_model and not self.endpoint:
            raise ValueError("served_model names a model on a server. Set endpoint too")
        if self.against_revision and not self.against:
            raise ValueError("against_revision is that of a second model. Set against too")
        if self.endpoint and not self.generations:
            raise ValueError("a server gives no loss, so there would be no score. Raise --generations")
        return self
