"""`evaluate`: scores one model or two on the same validation rows, with one in memory at a time."""

import functools
import gc
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sft_core import progress
from sft_core.config.evaluation import EvaluationSettings
from sft_core.config.settings import validate
from sft_core.data.results import Evaluation
from sft_core.errors import SftError, require_extra
from sft_core.evaluation.exam import Contestant, Exam
from sft_core.evaluation.metrics import check_metrics
from sft_core.evaluation.rows import read_validation
from sft_core.evaluation.scoring import Sheet, compare_sheets, evaluation_of
from sft_core.evaluation.serving.endpoint import Endpoint
from sft_core.images.reader import ImageReader
from sft_core.loader.dataset import Dataset
from sft_core.report.evaluation import claim_evaluation_report, write_evaluation_report
from sft_core.store import scores
from sft_core.store.lease import reading
from sft_core.store.manifest import Manifest, read_manifest
from sft_core.store.outputs import claim
from sft_core.store.row_hashes import NONE, Hashes
from sft_core.store.storage import Store

_FILE, _SIGNATURE = "eval.json", b'{\n  "dataset_version": "'
_CONCURRENCY = 8
_Path = str | os.PathLike[str]


def evaluate(
    dataset: _Path,
    model: _Path | None = None,
    *,
    version: str | None = None,
    out: _Path | None = None,
    report: _Path | None = None,
    force: bool = False,
    **settings: Any,
) -> Evaluation:
    """Score a model on a dataset's validation rows, as `sft eval` does. Each of its options is a keyword.

    `out` is a folder for eval.json, and `report` an HTML file. `force` overwrites them even if they are not ours.
    """
    checked = validate(EvaluationSettings, settings | {"model": model}, "Bad settings")
    if checked.model or checked.against:
        require_extra("train", "torch", "accelerate", "peft")
    check_metrics(checked.metric)
    store = Store(dataset)
    manifest = read_manifest(store, version)
    if out and not force:
        claim(Store(out), [_FILE], signature=_SIGNATURE)
    if report and not force:
        claim_evaluation_report(os.fspath(report))
    with reading(store, manifest.version):
        result = _evaluate(store, manifest, checked)
    if out:
        Store(out).write(_FILE, result.model_dump_json(indent=2).encode())
    if report:
        write_evaluation_report(result, os.fspath(report))
    return result


class _Entry(NamedTuple):
    """A model that has been checked, and is not loaded yet."""

    name: str
    trained: Hashes
    reference: dict[int, float]
    """The scores that its run kept of its own reference."""
    load: Callable[[], Contestant]


def _evaluate(store: Store, manifest: Manifest, settings: EvaluationSettings) -> Evaluation:
    if not manifest.splits["val"].rows:
        raise SftError(f"{store.root} has no validation rows. Run `sft prepare` with a higher --val-fraction.")
    tokenizer, notes = Dataset(store, manifest).tokenizer(), list[str]()
    local = functools.partial(_local_entry, store, manifest, tokenizer, settings, notes)
    entries = [
        local(settings.model, settings.revision)
        if settings.model
        else _served_entry(store, manifest, tokenizer, settings)
    ]
    entries += [local(settings.against, settings.against_revision)] if settings.against else []

    rows = read_validation(store, manifest, np.concatenate([entry.trained for entry in entries]))
    if not any(rows.values()):
        names = " or ".join(entry.name for entry in entries if len(entry.trained))
        raise SftError(
            f"Every validation row of version {manifest.version} was trained on by {names}, so none can judge it. "
            "Name rows that it has not seen, such as those of its own version, with --version."
        )
    exam = Exam(rows, tokenizer, manifest.tokenizer.stop_ids, settings)
    sheets: list[Sheet] = []
    for entry in entries:
        progress.report(progress.Event("eval", message=f"Scoring {entry.name} on {exam.row_count:,} rows."))
        sheets.append(exam.give_to(entry.load()))
        gc.collect()  # A model is held in reference cycles.
    exam.add_rewards(sheets[0], sheets[1] if settings.against else None, entries[0].reference)

    result, *other = (
        evaluation_of(sheet, entry.name, manifest.version) for sheet, entry in zip(sheets, entries, strict=True)
    )
    if other:
        result.against, result.comparison = other[0], compare_sheets(*sheets)
    result.notes = [*notes, *exam.notes(sheets)]
    return result


def _served_entry(store: Store, manifest: Manifest, tokenizer: Any, settings: EvaluationSettings) -> _Entry:
    endpoint = Endpoint(str(settings.endpoint), settings.served_model)
    concurrency = settings.batch_size or _CONCURRENCY
    answer = functools.partial(
        endpoint.answer,
        tokenizer=tokenizer,
        concurrency=concurrency,
        recipe=manifest.recipe,
        images=ImageReader.of(store, manifest),
    )
    return _Entry(endpoint.name, NONE, {}, lambda: Contestant(answer, score=None))


def _local_entry(
    store: Store,
    manifest: Manifest,
    tokenizer: Any,
    settings: EvaluationSettings,
    notes: list[str],
    name: str,
    revision: str | None,
) -> _Entry:
    import transformers

    from sft_core.evaluation.local_model import LocalModel
    from sft_core.train.distributed import Ranks
    from sft_core.train.frozen import FrozenModel
    from sft_core.train.locate import locate_model
    from sft_core.train.model.load import PretrainedModel
    from sft_core.train.model.precision import compute_dtype
    from sft_core.train.record import REFERENCE_SCORES
    from sft_core.train.trained_rows import read_trained_rows

    transformers.logging.disable_progress_bar()
    named = PretrainedModel(name, revision, settings.trust_remote_code, config_overrides=settings.config_overrides)
    base = locate_model(named, manifest, tokenizer)
    ranks = Ranks()
    frozen = FrozenModel.plan(base, store, manifest, tokenizer, compute_dtype(settings.precision, ranks.device), ranks)

    def load() -> Contestant:
        model = LocalModel(frozen.load(), name, manifest, tokenizer, settings.batch_size)
        return Contestant(model.answer, model.score)

    reference = {}
    if manifest.kind != "sft" and (path := base.find_file(REFERENCE_SCORES)):
        remedy = "Copy it again, or remove it and name the reference with --against."
        table = scores.parse(path, f"{name}/{REFERENCE_SCORES}", remedy)
        reference = dict(zip(table["hash"].to_pylist(), scores.log_probs_of(table).tolist(), strict=True))
    return _Entry(name, read_trained_rows(base, store, notes.append), reference, load)
