"""A model behind an OpenAI-compatible API."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sft_core import progress
from sft_core.evaluation.answers import Answer, AnswerReader
from sft_core.evaluation.connection import Connection
from sft_core.evaluation.questions import Question


class Endpoint:
    def __init__(self, url: str, served_model: str | None = None) -> None:
        self.connection = Connection(url)
        self.name = served_model or self.connection.root

    def answer(
        self,
        questions: Sequence[Question],
        max_new_tokens: Sequence[int],
        tokenizer: Any,
        concurrency: int,
        recipe: Mapping[str, Any] | None = None,
    ) -> list[Answer]:
        """Greedy answers, in order. Pass the manifest's `recipe`, which has the template's variables and date."""

        def complete(question: Question, room: int) -> Any:
            body = {"prompt": question.prompt, "max_tokens": room, "temperature": 0}
            return self.connection.request("/v1/completions", body)["choices"][0]

        reader, answers = AnswerReader(tokenizer), []
        with ThreadPoolExecutor(concurrency) as pool:
            for question, choice in zip(questions, pool.map(complete, questions, max_new_tokens), strict=True):
                stopped = choice["finish_reason"] != "length"
                answers.append(reader.read(choice["text"], tokenizer.decode(question.prompt), stopped))
                progress.report(progress.Event("generate", 1))
        return answers
