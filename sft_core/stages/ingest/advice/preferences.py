"""Proposes the columns of a rejected answer and of a label, which pairs and labelled answers need besides a chat."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from sft_core.data.advice import Advice
from sft_core.stages.ingest.advice import guesses
from sft_core.stages.ingest.advice.columns import Column, columns_of
from sft_core.stages.ingest.advice.trial import Trial
from sft_core.stages.ingest.schemas.labels import verdict_of

_CHATS_TRIED = 3


def mappings(trial: Trial, is_table: bool) -> Iterator[Advice]:
    """Ways to read objects as the recipe's kind: a way to read their chat, with any further column that it needs."""
    columns = columns_of(trial.sample)
    further = [("rejected", "the rejected answer", column.path) for column in columns if _may_be_rejected(column)]
    if trial.options.kind == "labelled":
        labels = [column for column in columns if all(verdict_of(value) is not None for value in column.values)]
        further += [("desirable", "true for a good answer", column.path) for column in labels]
    as_sft = Trial(replace(trial.options, kind="sft"), trial.sample)
    chats = [Advice("", {})] if as_sft.reads({}) else islice(guesses.mappings(as_sft, is_table), _CHATS_TRIED)
    for chat in chats:
        if chat.settings and trial.reads(chat.settings):
            yield chat
            continue
        for field, meaning, path in further:
            settings = chat.settings | {"columns": chat.settings.get("columns", trial.options.columns) | {field: path}}
            if trial.reads(settings):
                opening = f"{chat.condition}, and" if chat.condition else "If"
                yield Advice(f"{opening} {path} is {meaning}", settings, chat.is_guess)


def as_rejected(trial: Trial, path: str) -> Iterator[Advice]:
    """For a field that plain SFT does not use."""
    is_text = any(column.path == path and _may_be_rejected(column) for column in columns_of(trial.sample))
    settings = {"kind": "pairs", "columns": trial.options.columns | {"rejected": path}}
    if trial.options.kind == "sft" and is_text and trial.reads(settings):
        yield Advice("If it is the rejected answer of a pair", settings)


def _may_be_rejected(column: Column) -> bool:
    return column.may_be("rejected") and column.is_text and not all(verdict_of(v) is not None for v in column.values)
