"""`sft train` and `sft eval`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sft_core.cli.options import Direct, Json, Url, Version, setting
from sft_core.config.recipe_file import read_recipe_file
from sft_core.config.settings import validate
from sft_core.config.training import Attention, Batching, Precision, Schedule, Sharding, Training
from sft_core.errors import SftError, require_extra
from sft_core.loader.dataset import in_use, open_dataset
from sft_core.store.outputs import claim
from sft_core.store.storage import Store
from sft_core.train import launch
from sft_core.train.out_folder import check_out

_EVALUATION_FILE, _EVALUATION_START = "eval.json", b'{\n  "dataset_version": "'


def _option(name: str, help: str = "", *flags: str, metavar: str | None = None) -> Any:
    return setting(Training, name, help, *flags, metavar=metavar)


def train(
    url: Url,
    model: Annotated[str | None, _option("model", metavar="NAME|DIR")] = None,
    out: Annotated[str | None, _option("out", metavar="URL")] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Its `train` section; options override it.")
    ] = None,
    version: Version = None,
    revision: Annotated[str | None, _option("revision")] = None,
    trust_remote_code: Annotated[bool | None, _option("trust_remote_code", "", "--trust-remote-code")] = None,
    epochs: Annotated[int | None, _option("epochs")] = None,
    max_steps: Annotated[int | None, _option("max_steps", "Stop after this many optimizer steps.")] = None,
    batch_size: Annotated[int | None, _option("batch_size")] = None,
    global_batch_size: Annotated[int | None, _option("global_batch_size")] = None,
    batching: Annotated[Batching | None, _option("batching", "How rows make a batch.")] = None,
    learning_rate: Annotated[float | None, _option("learning_rate")] = None,
    schedule: Annotated[Schedule | None, _option("schedule", "How the rate decays.")] = None,
    warmup_fraction: Annotated[float | None, _option("warmup_fraction", "The share of steps that warm up.")] = None,
    weight_decay: Annotated[float | None, _option("weight_decay", "For AdamW.")] = None,
    max_grad_norm: Annotated[float | None, _option("max_grad_norm")] = None,
    lora_rank: Annotated[int | None, _option("lora_rank")] = None,
    lora_alpha: Annotated[float | None, _option("lora_alpha")] = None,
    lora_dropout: Annotated[float | None, _option("lora_dropout", "On the adapter's input.")] = None,
    lora_targets: Annotated[list[str] | None, _option("lora_targets", metavar="NAME,…")] = None,
    load_in_4bit: Annotated[bool | None, _option("load_in_4bit", "", "--load-in-4bit")] = None,
    sharding: Annotated[Sharding | None, _option("sharding")] = None,
    attention: Annotated[Attention | None, _option("attention")] = None,
    precision: Annotated[Precision | None, _option("precision")] = None,
    gradient_checkpointing: Annotated[
        bool | None, _option("gradient_checkpointing", "Trade time for memory.", "--gradient-checkpointing")
    ] = None,
    seed: Annotated[int | None, _option("seed", "For the order of batches and for the model.")] = None,
    eval_every: Annotated[int | None, _option("eval_every", "Steps between evaluations.")] = None,
    checkpoint_every: Annotated[int | None, _option("checkpoint_every", "Steps between checkpoints.")] = None,
    keep_checkpoints: Annotated[int | None, _option("keep_checkpoints", "Older ones are removed.")] = None,
    loader_workers: Annotated[int | None, _option("loader_workers", "DataLoader workers a process.")] = None,
    nproc: Annotated[int | None, _option("nproc")] = None,
    report_to: Annotated[
        list[str] | None, _option("report_to", "tensorboard, mlflow or wandb.", metavar="NAME,…")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the steps, tokens and memory, and load no weights.")
    ] = False,
    direct: Direct = False,
    json: Json = False,
) -> None:
    """Fine-tune a model on a dataset. The same command again resumes from the last checkpoint."""
    given = {name: value for name, value in locals().items() if value is not None and name in Training.model_fields}
    section = (read_recipe_file(recipe).get("train") if recipe else None) or {}
    if not isinstance(section, dict):
        raise SftError(f"{recipe}: train is a mapping of settings. Start it with the fields model and out.")
    settings = validate(Training, section | given, str(recipe or "Bad settings"))
    launch.check_installed()
    check_out(settings)
    from sft_core.report import terminal, training

    if dry_run:
        from sft_core.train.estimate import estimate

        found = estimate(url, version, settings)
        if json:
            print(found.model_dump_json(indent=2))
        else:
            training.show_estimate(terminal.make_console(), found)
        return
    if "LOCAL_RANK" in os.environ and not direct:
        raise SftError("Under torchrun or accelerate launch, every rank would start a flow of its own. Add --direct.")
    open_dataset(url, version)
    from sft_core.cli.bars import showing_progress
    from sft_core.cli.prefect_setup import flow_runner

    with showing_progress(terminal.make_console(stderr=True), "start"):
        if direct:
            result = launch.train(url, version, settings)
        else:
            run = flow_runner()
            from sft_core.flows import train_flow

            result = run(train_flow, url, settings, version)
    if os.environ.get("RANK", "0") != "0":
        return
    if json:
        print(result.model_dump_json(indent=2))
    else:
        training.show_result(terminal.make_console(), result, settings.out, has_adapter=bool(settings.lora_rank))


def evaluate(
    url: Url,
    model: Annotated[str, _option("model", metavar="NAME|DIR")],
    version: Version = None,
    revision: Annotated[str | None, _option("revision")] = None,
    trust_remote_code: Annotated[bool, _option("trust_remote_code", "", "--trust-remote-code")] = False,
    generations: Annotated[int, Option(min=0, help="The most rows of each source to generate answers for.")] = 100,
    batch_size: Annotated[int, Option(min=1, help="Rows that are generated together.")] = 8,
    precision: Annotated[Precision, _option("precision")] = "auto",
    out: Annotated[
        str | None, Option(metavar="URL", help="A folder for eval.json, which has every generation and its reference.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite an eval.json that this command did not write.")] = False,
    json: Json = False,
) -> None:
    """Score a model on the validation split: its loss, and how its greedy answers compare with the references."""
    require_extra("train", "torch", "accelerate", "sacrebleu")
    dataset = open_dataset(url, version)
    store = Store(out) if out else None
    if store and not force:
        claim(store, [_EVALUATION_FILE], signature=_EVALUATION_START)
    import transformers

    from sft_core.cli.bars import showing_progress
    from sft_core.report import terminal, training
    from sft_core.train.evaluation import Evaluator
    from sft_core.train.model import PretrainedModel

    transformers.logging.disable_progress_bar()
    with showing_progress(terminal.make_console(stderr=True), "eval"), in_use(dataset):
        base = PretrainedModel(model, revision, trust_remote_code)
        result = Evaluator(url, dataset.version, base, precision, batch_size)(generations)
    if store:
        store.write(_EVALUATION_FILE, result.model_dump_json(indent=2).encode())
    if json:
        print(result.model_dump_json(indent=2))
    else:
        training.show_evaluation(terminal.make_console(), result)
