"""The work of `sft init`: reads the files, and follows the advice that a build would give until there is none."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sft_core.config.recipe import Recipe, Source
from sft_core.config.settings import validate
from sft_core.data.advice import Advice, AmbiguousError
from sft_core.data.ledger import Ledger, Loss
from sft_core.errors import SftError
from sft_core.pipeline.setup import SourceSetup, set_up
from sft_core.pipeline.stage_list import STAGES
from sft_core.pipeline.survey import survey
from sft_core.stages.encode.tokens.pretrained import Pretrained
from sft_core.store.storage import Store

Choose = Callable[[str, list[Advice]], Advice | None]
"""Gets a question and its answers, the likeliest first. None takes the likeliest."""
MOST_RECORDS = 50_000
"""That are read of a source."""
_MOST_ROUNDS = 8
_SHORTEST_LIMIT, _LONGEST_LIMIT = 256, 32768
_UNLIMITED = 2**24
_KINDS = [
    Advice("To learn the chosen answers, by SFT", {"kind": "sft"}),
    Advice("To prefer them to the rejected ones, by DPO", {"kind": "pairs"}),
]


@dataclass(frozen=True)
class Choice:
    question: str
    chosen: Advice
    others: list[Advice]
    is_asked: bool


@dataclass
class DraftSource:
    settings: dict[str, Any]
    decisions: list[Choice] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    """The unused fields that would get a warning."""
    lengths: list[int] = field(default_factory=list)
    """Of its chats' rows, with no limit. Other text is cut to any length without loss."""
    has_pairs: bool = False


@dataclass
class FirstRecipe:
    settings: dict[str, Any]
    """All but the sources."""
    sources: list[DraftSource]
    about_length: str = ""

    def recipe(self, **overrides: Any) -> Recipe:
        values = self.settings | {"sources": [source.settings for source in self.sources]} | overrides
        return validate(Recipe, values, "Bad settings")


def draft_recipe(values: dict[str, Any], choose: Choose) -> FirstRecipe:
    """`values` are those of a recipe, with what the user has set."""
    given = validate(Recipe, values, "Bad settings")
    sources = [DraftSource(source.model_dump(mode="json", exclude_unset=True)) for source in given.sources]
    draft = FirstRecipe(given.model_dump(mode="json", exclude_unset=True, exclude={"sources"}), sources)
    with tempfile.TemporaryDirectory() as folder:
        for source in sources:
            _settle(source, draft, Store(folder), choose)
    if "kind" not in values and all(source.has_pairs for source in sources):
        answer = choose("Each record has a chosen and a rejected answer.", _KINDS)
        if answer and answer is not _KINDS[0]:
            return draft_recipe(values | answer.settings, choose)
    if "max_length" not in draft.settings:
        positions = Pretrained(given.tokenizer, given.revision, given.trust_remote_code).positions()
        _fit_max_length(draft, min(positions or _LONGEST_LIMIT, _LONGEST_LIMIT))
    return draft


def _settle(source: DraftSource, draft: FirstRecipe, store: Store, choose: Choose) -> None:
    for _ in range(_MOST_ROUNDS):
        recipe = draft.recipe(sources=[source.settings], decontaminate=[], out=os.devnull, max_length=_UNLIMITED)
        (setup,) = set_up(recipe, store, STAGES).sources
        try:
            _, totals, lengths = survey(setup, MOST_RECORDS)
            _check_rejects(setup, totals, recipe.max_reject_fraction)
        except AmbiguousError as error:
            _decide(error, source, draft, choose)
        else:
            source.lengths = lengths if totals.schemas.keys() - {"text", "parallel"} else []
            source.has_pairs = totals.schemas.keys() == {"preference"}
            source.ignored = [path for path, unused in totals.unused_fields.items() if unused.is_warned]
            if source.ignored:
                source.settings["ignore"] = [*(setup.settings.ignore or ()), *source.ignored]
            return
    raise SftError(f"No settings were found that read {source.settings['path']}. See what `sft preview` says of it.")


def _check_rejects(setup: SourceSetup, totals: Ledger, limit: float) -> None:
    """Raises what the commonest reject advises, if a build would stop. Or if an encoding would save a record."""
    expected = {reason for stage in setup.stages for reason in stage.expected_reasons}
    rejects = [loss for loss in totals.losses if loss.whole and loss.reason not in expected]
    if not totals.read:
        raise SftError(f"{setup.settings.path} is empty: it holds no records. Check the path.")
    curable = [loss for loss in rejects if totals.advice.get(loss.detail)]
    if len(rejects) <= limit * totals.read:
        curable = [loss for loss in curable if loss.reason == "invalid_encoding"]
        if not curable:
            return
    is_mostly_curable = 2 * len(curable) >= len(rejects) or len(rejects) <= limit * totals.read
    worst = _commonest(curable if is_mostly_curable else rejects)
    advice = totals.advice.get(worst.detail, [])
    problem = worst.detail.partition(f" {advice[0]}")[0] if advice else worst.detail
    counts = f"{len(rejects):,} of {totals.read:,} records cannot be read"
    raise AmbiguousError(f"{setup.settings.path}: {counts}. At {worst.line}, {problem}", advice)


def _commonest(rejects: list[Loss]) -> Loss:
    counts = Counter(loss.detail for loss in rejects)
    return max(rejects, key=lambda loss: counts[loss.detail])


def _decide(error: AmbiguousError, source: DraftSource, draft: FirstRecipe, choose: Choose) -> None:
    taken = [decision.chosen for decision in source.decisions]
    ways = [way for way in error.advice if way not in taken]
    answer = choose(error.problem, ways) if len(ways) > 1 or (ways and not ways[0].is_guess) else None
    if answer is None and not (ways and ways[0].is_guess):
        raise error
    chosen = answer or ways[0]
    source.decisions.append(Choice(error.problem, chosen, [way for way in ways if way != chosen], answer is not None))
    for name, value in chosen.settings.items():
        (source.settings if name in Source.model_fields else draft.settings)[name] = value


def _fit_max_length(draft: FirstRecipe, most: int) -> None:
    lengths = [length for source in draft.sources for length in source.lengths]
    limit = Recipe.model_fields["max_length"].default if not all(source.lengths for source in draft.sources) else 0
    limit = min(most, max(limit, _SHORTEST_LIMIT, 1 << (max(lengths, default=1) - 1).bit_length()))
    draft.settings["max_length"] = limit
    draft.about_length = "Longer text is cut into several rows."
    if lengths:
        longer = sum(length > limit for length in lengths)
        draft.about_length = f"The longest of {len(lengths):,} rows has {max(lengths):,} tokens."
        draft.about_length += f" {longer:,} are over the limit, and are cut between turns or rejected." * bool(longer)
