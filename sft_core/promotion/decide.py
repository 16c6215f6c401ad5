"""Whether a new model takes the place of the current one.

The two are compared on the validation rows of the current model's version, since spoiled input spoils its own
validation. The new one is promoted unless it is worse, or there is too little to judge by.
"""

import functools
import math
import shlex
import time
from dataclasses import dataclass

from sft_core.config.metric_names import OF_LIKELIHOODS, result_name
from sft_core.config.training import Training
from sft_core.data.results import Comparison
from sft_core.errors import SftError, TransientError, first_line
from sft_core.promotion.models import Base, Model, last_unjudged, list_models
from sft_core.promotion.tags import find_version
from sft_core.store import holds
from sft_core.store.current import Current, Decision, read_current, replace_current, write_decision
from sft_core.store.lease import lease
from sft_core.store.manifest import read_latest, read_manifest
from sft_core.store.storage import Store
from sft_core.train.record import RECORD

LEAST_GROUPS = 20
GENERATIONS = 400
"""Of each source, for a metric of answers. They give a rate to about ±5 points."""


class _NotComparedError(SftError):
    pass


def check_replaceable(out: Store, version: str) -> None:
    """Stop a run that would train the current model further, since nothing would judge what is then served."""
    if (current := read_current(out)) and current.version == version:
        raise SftError(
            f"{out.url(version)} is the current model, and this run has other settings than it had, so it would "
            "replace what is being served. Wait for a new version, use a new `out`, or first make another model "
            f"current with `sft rollback {shlex.quote(out.root)} VERSION`."
        )


def left_unjudged(out: Store, dataset: str) -> str | None:
    """The version of a model that an earlier run trained, and never judged."""
    current = read_current(out)
    model = last_unjudged(list_models(out, current, dataset))
    return model.version if model and not (current and current.version == model.version) else None


def decide(dataset: str, version: str, training: Training) -> Decision | None:
    """Judge a finished model in `training.out`, and move `current.json` if it wins. Runs must take turns at this.

    A repeat gives the decision that was made. There is none for a model that a user made current unjudged.
    """
    out = Store(training.out)
    while True:
        seen = read_current(out)
        base = Base(model=training.model, revision=training.revision)
        current = seen or base.as_current("It is the base. No tuned model has been promoted yet.")
        with lease(out, "read", version), lease(out, "read", current.version):
            models = list_models(out, seen, dataset)
            _check_whole(out, version, version in models)
            if version == current.version:
                return models[version].decision
            decision = _Contest(dataset, training, current, models[version], models.get(current.version or "")).decide()
            if _carry_out(out, seen, current, models[version], decision):
                return decision
        # A rollback came between, so there is another model to be compared with, or this one is held.


def _carry_out(out: Store, seen: Current | None, current: Current, model: Model, decision: Decision) -> bool:
    """False if `current.json` is no longer as it was `seen`."""

    def check() -> None:
        _check_whole(out, model.version, out.read_if_present(f"{model.version}/{RECORD}") is not None)

    if decision == model.decision and seen:
        return True
    if decision.promoted:
        write_decision(out, decision)
        moved = current.moved_to(model.url, model.version, model.record.dataset, decision.reason, decision.time)
        return replace_current(out, seen, moved, check)
    if not replace_current(out, seen, current, check):
        return False
    write_decision(out, decision)
    return True


def _check_whole(out: Store, version: str, is_whole: bool) -> None:
    if not is_whole:
        raise SftError(f"{out.url(version)} holds no finished model. Run the training of that version again.")


@dataclass(frozen=True)
class _Contest:
    dataset: str
    training: Training
    current: Current
    model: Model
    incumbent: Model | None
    """The current model, unless that is the base."""

    def decide(self) -> Decision:
        earlier, obstacle = self.model.decision, self._obstacle()
        if earlier and (obstacle or self._is_final(earlier)):
            return earlier
        decision = self._refusal(obstacle) if obstacle else self._judge()
        if earlier and not decision.promoted and decision.reason == earlier.reason:  # There is nothing new to announce.
            return earlier.model_copy(update={"published": decision.published})
        return decision

    def _is_final(self, decision: Decision) -> bool:
        """A model gets another chance if it could not be compared, under a new metric, or if its version is back."""
        is_compared = decision.comparison is not None and decision.metric == self._metric
        return decision.published == self.model.published and (decision.promoted or is_compared)

    def _obstacle(self) -> str | None:
        """What rules the model out, however good it is."""
        version = self.model.version
        if version in self.current.held:
            return "A rollback of the models holds this version back."
        if not (dataset := self._dataset_of(self.model)):
            return "Its version is no longer in the dataset, so no later model could be judged on it."
        if (latest := read_latest(dataset)) and version in latest.rolled_back:
            return "Its version was rolled back in the dataset."
        if self.incumbent and self.model.published < self.incumbent.published:
            return f"Its version was not published after {self.incumbent.version}, that of the current model."
        manifest = read_manifest(dataset, version)
        for held, rows in self.current.held_rows.items():
            if rows.splits == manifest.splits and rows == holds.rows_of_version(dataset, manifest):
                return f"Its version has the rows of {held}, which a rollback of the models holds back."
        return None

    def _judge(self) -> Decision:
        rows_of = self.current.version or self.model.version
        try:
            comparison = self._compare(rows_of)
        except _NotComparedError as error:
            return self._refusal(f"It cannot be compared with {self._rival}. {error}")
        if comparison.groups < LEAST_GROUPS:
            return self._refusal(
                f"Version {rows_of} has {comparison.groups} validation groups that neither model trained on, and a "
                f"promotion needs {LEAST_GROUPS}. Give the dataset more validation rows.",
                comparison,
            )
        outcome = {"better": "better than", "unclear": "not clearly different from", "worse": "worse than"}
        reason = (
            f"It is {outcome[comparison.verdict]} {self._rival} by {result_name(self._metric)}: "
            f"{comparison.score:.4g} against {comparison.against:.4g}, a difference of {comparison.difference:+.3g} "
            f"(95%: {comparison.low:+.3g} to {comparison.high:+.3g}), on {comparison.groups:,} validation groups of "
            f"version {rows_of}."
        )
        if comparison.verdict == "worse":
            return self._refusal(reason, comparison)
        return self._decision(True, reason, comparison).model_copy(update={"drift": self._drift(comparison)})

    def _compare(self, version: str) -> Comparison:
        from sft_core.evaluation.evaluator import evaluate  # Here, so that a build's flow starts without it.

        settings, name = self.training, result_name(self._metric)
        if self.current.version and not self.incumbent:
            raise _NotComparedError(f"That model is no longer whole in {settings.out}.")
        if not (dataset := self._dataset_of(self.incumbent or self.model)):
            raise _NotComparedError(f"Version {version}, whose rows would judge it, is gone. Prepare it again.")
        is_own_base = not self.incumbent and self.current.model == self.model.record.settings.location
        try:
            evaluation = evaluate(
                dataset.root,
                model=self.model.url,
                against=self._against,
                version=version,
                metric=[self._metric],
                generations=0 if name in OF_LIKELIHOODS else GENERATIONS,
                precision=settings.precision,
                trust_remote_code=settings.trust_remote_code,
                against_revision=self.current.revision,
                config_overrides=settings.config_overrides if is_own_base else {},  # A tuned model has its own.
            )
        except TransientError:
            raise
        except Exception as error:  # Or one model that cannot be scored would fail each later run, before it trains.
            problem = str(error) if isinstance(error, SftError) else f"{type(error).__name__}: {first_line(error)}."
            raise _NotComparedError(f"On version {version}: {problem}") from error
        comparison = (evaluation.comparison or {}).get(name)
        if comparison is None:
            raise _NotComparedError(
                f"{name} scores no validation row of version {version} that neither model trained on. "
                "Set another promote_on, or keep the validation rows out of training."
            )
        if not math.isfinite(comparison.difference):
            raise _NotComparedError(f"Its {name} is {comparison.score}, against {comparison.against}.")
        return comparison

    def _drift(self, comparison: Comparison) -> float:
        if comparison.verdict != "unclear":
            return 0.0
        last = self.incumbent.decision if self.incumbent else None
        is_in_a_row = last and last.promoted and last.metric == self._metric
        return comparison.difference + (last.drift if last and is_in_a_row else 0.0)

    def _refusal(self, reason: str, comparison: Comparison | None = None) -> Decision:
        command = f"sft rollback {shlex.quote(Store(self.training.out).root)} {self.model.version}"
        return self._decision(False, f"{reason} To serve it all the same, run `{command}`.", comparison)

    def _decision(self, promoted: bool, reason: str, comparison: Comparison | None) -> Decision:
        return Decision(
            version=self.model.version,
            promoted=promoted,
            reason=reason,
            time=max(time.time(), self.current.promoted.get(self.model.version, 0) + 1),
            published=self.model.published,
            record=self.model.checksum,
            metric=self._metric,
            against=self._against,
            comparison=comparison,
        )

    def _dataset_of(self, model: Model) -> Store | None:
        return find_version(model.version, [self.dataset, model.record.dataset])

    @functools.cached_property
    def _metric(self) -> str:
        """DPO and KTO may well raise the loss of good answers, so theirs is the margin over the bad ones."""
        dataset = self._dataset_of(self.model)
        has_preferences = dataset and read_manifest(dataset, self.model.version).kind != "sft"
        is_margin = has_preferences and self.training.objective != "sft" and self.training.promote_on == "loss"
        return "margin" if is_margin else self.training.promote_on

    @property
    def _against(self) -> str:
        return self.incumbent.url if self.incumbent else self.current.model

    @property
    def _rival(self) -> str:
        return f"the model of {self.current.version}" if self.current.version else f"the base, {self.current.model},"
