"""Datasets under real templates, with tokenizers that load at once."""

from itertools import groupby

from sft_core.evaluation.questions import Question
from tests.stages.encode.templates.audit import tokenizer_for
from tests.support import trl_template


def small_tokenizer(template, folder):
    """A folder with a tokenizer that has one of TRL's templates, and its control tokens."""
    tokenizer_for(trl_template(template).read_text("utf-8")).save_pretrained(folder / template)
    return folder / template


def questions_in(built):
    """Each trained answer, in the order of the input."""
    found = []
    for row in built.rows:
        start = 0
        for is_trained, run in groupby(row["labels"], key=lambda label: label != -100):
            end = start + len(list(run))
            if is_trained:
                found.append(Question(row["input_ids"][:start], row["input_ids"][start:end], row))
            start = end
    return found
