"""What all settings share: strict validation, one readable message when it fails, and how a field becomes an option."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from sft_core.errors import SftError

_OTHER_TRAINERS = {
    theirs: ours
    for ours, names in {
        "model": "base_model model_name_or_path",
        "out": "output_dir",
        "epochs": "num_train_epochs num_epochs",
        "batch_size": "per_device_train_batch_size micro_batch_size",
        "global_batch_size": "gradient_accumulation_steps",
        "batching": "packing sample_packing neat_packing",
        "schedule": "lr_scheduler_type lr_scheduler",
        "warmup_fraction": "warmup_steps warmup_ratio",
        "precision": "bf16 fp16",
        "lora_rank": "r lora_r",
        "lora_targets": "target_modules lora_target_modules",
        "attention": "attn_implementation",
        "sharding": "fsdp deepspeed",
        "eval_every": "eval_steps",
        "checkpoint_every": "save_steps",
        "keep_best": "load_best_model_at_end",
        "max_length": "sequence_len cutoff_len max_seq_length",
        "train_on": "assistant_only_loss completion_only_loss train_on_inputs",
    }.items()
    for theirs in names.split()
}
"""Our setting for one of TRL, axolotl or LLaMA-Factory. By spelling, `warmup_steps` would be `max_steps`."""


@dataclass(frozen=True)
class Option:
    """What a field's type and docstring do not say about its option on the command line.

    It goes in the field's `Annotated`. A field without one has an option too, in the first group.
    """

    group: str | None = None
    """The heading that `--help` lists it under."""
    metavar: str | None = None
    """What `--help` calls its value. Default: from the type."""
    pair_flag: str | None = None
    """The flag that gives one entry of a mapping as NAME=VALUE. Default: the mapping is written in JSON or YAML."""
    if_repeated: str | None = None
    """The remedy, where a second value is a mistake. Default: the last one holds."""


class NoOption:
    """Goes in the `Annotated` of a field that only a recipe sets."""


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,  # A mistyped value may be a secret.
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _explain_unknown_fields(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """The known fields are validated too, so that one error has the problems of every level."""
        unknown = [name for name in values if name not in cls.model_fields] if isinstance(values, dict) else []
        if not unknown:
            return handler(values)
        problems = [_problem("extra_forbidden", (), text) for text in _advice(unknown, list(cls.model_fields))]
        try:
            handler({name: value for name, value in values.items() if name in cls.model_fields})
        except ValidationError as error:
            problems += [_problem(found["type"], found["loc"], found["msg"]) for found in error.errors()]
        raise ValidationError.from_exception_data(cls.__name__, problems, hide_input=True)


def _problem(kind: str, place: tuple[int | str, ...], message: str) -> InitErrorDetails:
    return {"type": PydanticCustomError(kind, message), "loc": place, "input": None}


def _advice(unknown: list[object], fields: list[str]) -> Iterator[str]:
    """A guess for each name that is close to a field. The others share one list of the fields."""
    others = []
    for name in map(str, unknown):
        if (ours := _OTHER_TRAINERS.get(name)) in fields:
            yield f'unknown field "{name}". Use "{ours}", as docs/coming-from.md explains.'
        elif close := difflib.get_close_matches(name, fields, n=1):
            yield f'unknown field "{name}". Did you mean "{close[0]}"?'
        else:
            others.append(f'"{name}"')
    if others:
        yield f"unknown field{'s' * (len(others) > 1)} {', '.join(others)}. The fields are: {', '.join(fields)}."


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(model: type[SettingsT], values: object, where: str) -> SettingsT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            name = ".".join(str(step) for step in problem["loc"] if not str(step).startswith(("<", "function-")))
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing":
                message = f"is required. Set it in the recipe, or pass --{name.replace('_', '-')}"
            problems.append(f"{name}: {message}" if name else message)
        sentences = [problem if problem.endswith((".", "?")) else f"{problem};" for problem in problems]
        raise SftError(f"{where}: {' '.join(sentences).removesuffix(';')}") from None


def expecting(description: str) -> WrapValidator:
    """Gives a union one error, in place of one for each of its members."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {description}") from None

    return WrapValidator(check)


def refuse_credentials(url: str) -> str:
    if re.match(r"\w+://([^/]*@|[^/:]*:.*@|[^?]*\?.*=)", url):
        raise ValueError("a URL must not hold credentials or a query. Use the AWS_* variables, a profile or HF_TOKEN")
    return url


def path_to_text(value: object) -> object:
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if isinstance(text, str) and re.search("[\ud800-\udfff]", text):
        raise ValueError("the path is not UTF-8. Rename it, or name its folder or a glob")
    return text


Location = Annotated[str, BeforeValidator(path_to_text), AfterValidator(refuse_credentials)]
"""A URL, a local path or a name on the Hugging Face Hub."""
