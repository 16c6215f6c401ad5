"""Checks that a server gives a model the ids that it was trained on.

Each prompt is read back into its chat, and the server makes ids of that. Where they are not the trained ones, they are
compared with what any faithful server would make of the chat. That tells the server's faults from the dataset's, and
from the differences that are by design.
"""

import datetime
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from sft_core import progress
from sft_core.data.secrets import masked
from sft_core.errors import SftError
from sft_core.evaluation.questions import Question
from sft_core.evaluation.serving.chats import ChatPrompt, ChatTemplate
from sft_core.evaluation.serving.connection import RefusedError
from sft_core.evaluation.serving.endpoint import Endpoint
from sft_core.evaluation.serving.prompt_sample import sample_prompts
from sft_core.evaluation.serving.served_ids import GREETING, ServedTokenizer, find_tokenizer
from sft_core.evaluation.serving.stop_check import Stopping, check_stopping
from sft_core.loader.dataset import Dataset, in_use
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store

DOUBLED_BOS, ADDED_BOS, MISSING_BOS = "a doubled BOS", "an added BOS", "a missing BOS"
TEMPLATE, TOKENIZER, REFUSED, LAYOUT = "another template", "another tokenizer", "a refusal", "the dataset's layout"
EITHER = "another template or tokenizer"
_NO_SECOND_BOS = (
    "Serve the tuned folder's own chat_template.jinja, and let the server add none to it. In llama.cpp that is "
    "--override-kv tokenizer.ggml.add_bos_token=bool:false."
)
_REMEDIES = {
    DOUBLED_BOS: f"The server adds a BOS to the template's. {_NO_SECOND_BOS}",
    ADDED_BOS: f"The server starts with a BOS that training did not have. {_NO_SECOND_BOS}",
    MISSING_BOS: "The server's template writes none, or its model names another token as BOS. Serve the tuned folder's "
    "own chat_template.jinja and tokenizer.",
    TEMPLATE: "Serve the tuned folder's chat_template.jinja: --jinja --chat-template-file FILE in llama.cpp, or "
    "--chat-template FILE in vLLM. If it is that one, look for a default of the server's, such as enable_thinking.",
    TOKENIZER: "Serve the tuned folder's tokenizer, with any tokens that were added. For llama.cpp, convert that "
    "folder again, and check tokenizer.ggml.pre.",
    EITHER: "Counts cannot tell which. Serve the tuned folder's own chat_template.jinja and tokenizer.",
    REFUSED: "Its template may have no place for these messages. Serve the tuned folder's chat_template.jinja.",
    LAYOUT: "The server is faithful, but the template's served prompt, tokenized whole, is not what the rows have. "
    "Send ids to /v1/completions, or prepare with the model's own template or chatml, and mend what that warns of.",
}
_BY_DESIGN = {
    "typed_control_tokens": "spell out a control token. It was trained as text, and the server takes it for the token",
    "date": "have today's date on the server, and the recipe's template_date in training",
    "seams": "end in white space that was tokenized together with the answer's start in training",
}
_EXAMPLES_A_CAUSE = 3
_TOKENS_BEFORE, _TOKENS_AFTER = 12, 6


class Token(BaseModel):
    id: int
    text: str | None
    """None if the server does not decode its ids."""


class Difference(BaseModel):
    origin: str
    split: str
    cause: str
    remedy: str
    trained_length: int
    served_length: int | None = None
    """None if the server refused the chat."""
    position: int | None = None
    """Of the first token that differs, from 0. None where there are no ids to compare."""
    before: str = ""
    trained: list[Token] = []
    served: list[Token] = []
    """With `trained`: a few tokens, from that position on."""


class ServingCheck(BaseModel):
    dataset_version: str
    model: str
    compared: Literal["ids", "counts"]
    checked: int
    different: int
    causes: dict[str, int]
    examples: list[Difference]
    by_design: dict[str, int]
    """Checked prompts that differ only in a way that no server can avoid. They are not `different`."""
    unrecovered: int
    """Prompts of the sample that could not be read back into messages. They are not `checked`."""
    stops: bool | None
    stopping: str
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not self.different and self.stops is not False


@dataclass(frozen=True)
class _Outcome:
    """Of a prompt that is not served as it was trained."""

    question: Question
    cause: str
    """A key of _REMEDIES or of _BY_DESIGN."""
    expected: list[int]
    served: list[int] | int | RefusedError


class _Faithful(NamedTuple):
    """What a server with the dataset's template and tokenizer makes of a chat."""

    text: str
    ids: list[int]


def check_serving(url: str, version: str | None, endpoint: Endpoint, most_prompts: int) -> ServingCheck:
    store = Store(url)
    manifest = read_manifest(store, version)
    dataset, model = Dataset(store, manifest), endpoint.name
    with in_use(dataset):
        questions, tokenizer = sample_prompts(store, manifest, most_prompts), dataset.tokenizer()
    with_images = sum(bool(question.images) for question in questions)
    if questions and with_images == len(questions):
        raise SftError(f"Only text can be compared, and these prompts have images. Try `sft eval {url} --endpoint`.")
    template, questions = ChatTemplate(tokenizer, manifest.recipe), [each for each in questions if not each.images]
    chats = [(question, template.recover(question.prompt)) for question in questions]
    prompts = [(question, chat) for question, chat in chats if chat]
    lost = [question.row["origin"] for question, chat in chats if not chat]
    if not prompts:
        raise _nothing_to_check(store.root, lost)

    served, notes = _way_to_compare(endpoint)
    notes += [f"{with_images:,} prompt(s) have images, and were not compared."] * bool(with_images)
    comparer = _Comparer(endpoint, served, template, set(tokenizer.added_tokens_decoder))
    outcomes = comparer.outcomes(prompts)
    counts = Counter(outcome.cause for outcome in outcomes)
    causes = {cause: count for cause, count in counts.most_common() if cause in _REMEDIES}
    if TOKENIZER in causes:
        stopping = Stopping(None, "Stopping is not checked, since the stop token may have another id there.")
    else:
        stopping = check_stopping(endpoint, template, prompts, manifest.tokenizer.stop_ids)
    by_cause = ([outcome for outcome in outcomes if outcome.cause == cause] for cause in causes)
    return ServingCheck(
        dataset_version=manifest.version,
        model=model,
        compared="ids" if served else "counts",
        checked=len(prompts),
        different=sum(causes.values()),
        causes=causes,
        examples=[comparer.difference(outcome) for alike in by_cause for outcome in alike[:_EXAMPLES_A_CAUSE]],
        by_design={cause: counts[cause] for cause in _BY_DESIGN if cause in counts},
        unrecovered=len(lost),
        stops=stopping.stops,
        stopping=stopping.detail,
        notes=[*notes, *_notes(prompts, lost, outcomes)],
    )


def _nothing_to_check(url: str, lost: list[str]) -> SftError:
    if lost:
        return SftError(
            f"Nothing could be checked: none of {len(lost):,} prompt(s), such as that of {lost[0]}, could be read back "
            "into messages. Check a dataset of plain chats that has the same tokenizer and template."
        )
    return SftError(
        f"Nothing could be checked: {url} has no prompts, as plain text and `train_on: everything` have none. "
        "Check a dataset of chats that has the same tokenizer and template."
    )


def _way_to_compare(endpoint: Endpoint) -> tuple[ServedTokenizer | None, list[str]]:
    """Ids count only if they are as many as the chat route uses."""
    served, used = find_tokenizer(endpoint), endpoint.chat(GREETING, 1).prompt_tokens
    if served and (not used or used == len(served.of_chat(GREETING))):
        return served, []
    reason = "The server's /tokenize does not agree with its chat route" if served else "The server gives no ids"
    return None, [f"{reason}, so only the counts of tokens were compared. Equal counts do not prove equal ids."]


def _notes(prompts: list[tuple[Question, ChatPrompt]], lost: list[str], outcomes: list[_Outcome]) -> Iterator[str]:
    for cause, description in _BY_DESIGN.items():
        if origins := [outcome.question.row["origin"] for outcome in outcomes if outcome.cause == cause]:
            yield f"By design: {len(origins):,} prompt(s), such as that of {origins[0]}, {description}."
    if lost:
        yield f"Not checked: {len(lost):,} prompt(s), such as that of {lost[0]}, could not be read back into messages."
    if count := sum(chat.has_tools_as_text for _, chat in prompts):
        yield f"The tools of {count:,} prompt(s) were sent as text, so how the server writes `tools` is not checked."
    for variables, count in Counter(json.dumps(chat.variables) for _, chat in prompts if chat.variables).items():
        yield f"{count:,} prompt(s) were sent with chat_template_kwargs {variables}. Your clients must send those too."


@dataclass(frozen=True)
class _Comparer:
    endpoint: Endpoint
    served: ServedTokenizer | None
    template: ChatTemplate
    added_ids: set[int]

    def outcomes(self, prompts: list[tuple[Question, ChatPrompt]]) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        progress.report(progress.Event("check", total=len(prompts)))
        for question, chat in prompts:
            outcomes += filter(None, [self._outcome(question, chat)])
            progress.report(progress.Event("check", 1))
        if 2 * sum(outcome.cause == "seams" for outcome in outcomes) > len(prompts):
            # Then the model has hardly seen a prompt that ends as every served one does.
            outcomes = [replace(each, cause=LAYOUT) if each.cause == "seams" else each for each in outcomes]
        return _with_causes_of_counts(outcomes, len(prompts))

    def _outcome(self, question: Question, chat: ChatPrompt) -> _Outcome | None:
        trained, request = question.prompt, chat.request()
        try:
            served = self.served.of_chat(request) if self.served else self._count(request)
        except RefusedError as error:
            return _Outcome(question, REFUSED, trained, error)
        if served in (trained, len(trained)):
            return None
        ways = list(self._faithful(chat))
        if any(served in (way.ids, len(way.ids)) for way in ways):
            shown = served if isinstance(served, int) else ways[0].ids  # Without the date, which is no fault.
            return _Outcome(question, self._unavoidable(trained, ways[0].ids), trained, shown)
        if isinstance(served, int):
            return _Outcome(question, EITHER, ways[0].ids, served)
        nearest = max(ways, key=lambda way: _shared(way.ids, served))
        return _Outcome(question, self._fault(nearest, served), nearest.ids, served)

    def _count(self, request: dict[str, Any]) -> int:
        if count := self.endpoint.chat(request, 1).prompt_tokens:
            return count
        raise SftError(
            f"Nothing can be compared: {self.endpoint.name} gives neither ids nor usage.prompt_tokens. "
            "Give the address of the server itself, and not of a proxy."
        )

    def _faithful(self, chat: ChatPrompt) -> Iterator[_Faithful]:
        """First on the dataset's date. A server may be in any time zone, and llama.cpp also sets `date_string`."""
        texts = [self.template.served_text(chat)]
        for days in (0, -1, 1):
            today = datetime.date.today() + datetime.timedelta(days)
            told = replace(chat, variables={"date_string": today.strftime("%d %b %Y")} | chat.variables)
            texts += [self.template.served_text(each, today) for each in (chat, told)]
        for text in dict.fromkeys(texts):
            yield _Faithful(text, self.template.encode(text))

    def _unavoidable(self, trained: list[int], faithful: list[int]) -> str:
        """Why a faithful server differs, given its ids on the dataset's date."""
        if faithful == trained:
            return "date"
        if self.template.has_typed_tokens(trained):
            return "typed_control_tokens"
        position = _shared(trained, faithful)
        return "seams" if self.template.decode(trained[position:] + faithful[position:]).isspace() else LAYOUT

    def _fault(self, faithful: _Faithful, served: list[int]) -> str:
        """The server's tokenizer is tried on our text, which takes its template out of the question."""
        ids = faithful.ids
        if served[1:4] == ids[:3] and served[0] in self.added_ids:
            return DOUBLED_BOS if served[0] == ids[0] else ADDED_BOS
        if served[:3] == ids[1:4] and ids[0] in self.added_ids:
            return MISSING_BOS
        assert self.served
        return TEMPLATE if self.served.of_text(faithful.text) == ids else TOKENIZER

    def difference(self, outcome: _Outcome) -> Difference:
        row, expected, served = outcome.question.row, outcome.expected, outcome.served
        found: dict[str, Any] = {"cause": outcome.cause, "remedy": _REMEDIES[outcome.cause]}
        if isinstance(served, RefusedError):
            found["remedy"] = f"{served} {found['remedy']}"
        elif isinstance(served, int):
            found["served_length"] = served
        else:
            assert self.served
            position = _shared(expected, served)
            shown = slice(position, position + _TOKENS_AFTER)
            found |= {"served_length": len(served), "position": position}
            text = self.template.decode(expected)
            if masked(text) == text:  # A few tokens of a secret could not be masked.
                found["before"] = self.template.decode(expected[max(0, position - _TOKENS_BEFORE) : position])
                found["trained"] = [Token(id=each, text=self.template.decode([each])) for each in expected[shown]]
                found["served"] = [Token(id=each, text=self.served.decode([each])) for each in served[shown]]
        return Difference(
            origin=row["origin"], split=row["split"], trained_length=len(outcome.question.prompt), **found
        )


def _with_causes_of_counts(outcomes: list[_Outcome], checked: int) -> list[_Outcome]:
    """Counts show a cause only together: a BOS is one token, in every prompt."""
    counted = [each for each in outcomes if each.cause == EITHER]
    gaps = {each.served - len(each.expected) for each in counted if isinstance(each.served, int)}
    if len(outcomes) < checked or gaps not in ({1}, {-1}):
        return outcomes
    cause = DOUBLED_BOS if gaps == {1} else MISSING_BOS
    return [replace(each, cause=cause) if each.cause == EITHER else each for each in outcomes]


def _shared(first: list[int], second: list[int]) -> int:
    """The number of ids with which both start."""
    return len(commonprefix([first, second]))
