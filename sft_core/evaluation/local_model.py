"""A model that is loaded here, to give the loss of rows and greedy answers to questions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from sft_core import progress
from sft_core.data.examples import Examples
from sft_core.data.model_rows import rows_of, sum_by_row, target_weights
from sft_core.data.rows import Int64
from sft_core.evaluation import decoding
from sft_core.evaluation.answers import Answer, AnswerReader
from sft_core.evaluation.decoding import GenerationRequest
from sft_core.evaluation.likelihood import Scored
from sft_core.evaluation.questions import Question
from sft_core.images.inputs import inputs_by_token, joined
from sft_core.store.manifest import Manifest
from sft_core.train.distributed import Ranks
from sft_core.train.memory import free_memory
from sft_core.train.model.loss_module import FastPaths, LossModule
from sft_core.train.model.positions import length_class, max_positions
from sft_core.train.model.precision import autocast
from sft_core.train.model.vision import on_device
from sft_core.train.scorer import Scorer, chunks

_USEFUL_SLOTS = {"cpu": 64, "cuda": 256}
_PROMPTS_WITH_IMAGES = 8
_PADDED_TOKENS = 32768
"""The most in a batch of transformers' `generate`, whose cache has a size that we cannot ask for."""


class LocalModel:
    def __init__(
        self, module: LossModule, name: str, manifest: Manifest, tokenizer: Any, batch_size: int | None = None
    ) -> None:
        self._module, self._name, self._batch_size = module.eval(), name, batch_size
        self._tokenizer, self._reader, self._pad_id = tokenizer, AnswerReader(tokenizer), manifest.tokenizer.pad_id
        self._model, self._paths = self._module.model, self._module.paths
        self._model.config.get_text_config().output_router_logits = False  # They serve only a loss of training's.
        own = self._model.generation_config.eos_token_id
        self._stops = {*manifest.tokenizer.stop_ids, *(own if isinstance(own, list) else [own])} - {None}
        # A new config, so that none of the model's settings, such as a repetition penalty, bends the greedy choice.
        self._model.generation_config = GenerationConfig(eos_token_id=sorted(self._stops), pad_token_id=self._pad_id)

    def score(self, examples: Examples) -> Scored:
        """By the trainer's fast paths."""
        self._module.use(self._paths)
        ranks, rows, found = Ranks(), rows_of(examples), [np.zeros(0, np.float32)]
        scorer, sides = Scorer(self._module, self._name, ranks, self._pad_id), 1 + examples.are_pairs
        for chunk in chunks(rows, ranks):
            found.append(scorer.score(chunk).log_probs)
            progress.report(progress.Event("loss", len(chunk) // sides))
        log_probs = np.concatenate(found)
        return Scored(sum_by_row(rows, log_probs), -sum_by_row(rows, log_probs * target_weights(rows))[::sides])

    def answer(self, questions: Sequence[Question], max_new_tokens: Sequence[int]) -> list[Answer]:
        limit = max_positions(self._model.config)
        requests = [
            GenerationRequest(
                question.prompt, min(room, limit - len(question.prompt)) if limit else room, question.images
            )
            for question, room in zip(questions, max_new_tokens, strict=True)
        ]
        answers, decode = {}, self._tokenizer.decode
        self._module.use(FastPaths(grouped_experts=self._paths.grouped_experts))
        with torch.no_grad(), self._module.quick_products(), autocast(self._module.dtype, self._module.device):
            for number, ids in self._generate(requests):
                stopped = ids[-1] in self._stops
                text, prompt = decode(ids[:-1] if stopped else ids), decode(requests[number].prompt)
                answers[number] = self._reader.read(text, prompt, stopped)
                progress.report(progress.Event("generate", 1))
        return [answers[number] for number in range(len(requests))]

    def _generate(self, requests: list[GenerationRequest]) -> Iterator[tuple[int, list[int]]]:
        if any(request.images for request in requests):  # Each family has its own way to put an image into a prompt.
            return self._in_padded_batches(requests, self._batch_size or _PROMPTS_WITH_IMAGES)
        longest = max(request.longest for request in requests)
        if length_class(self._model.config, np.array([longest], np.int32)).any():
            return self._in_padded_batches(requests, 1)  # The longest row of a batch would set the RoPE of all.
        # The trainer's probe has shown whether the model's attention is plain, and all that it has of a state.
        if not self._paths.varlen_attention:
            return self._in_padded_batches(requests, self._batch_size)
        if problem := decoding.find_problem(self._model, self._module.dtype):
            progress.report(progress.Event("generate", message=f"Continuous batching is off: {problem}."))
            return self._in_padded_batches(requests, self._batch_size)
        device = self._module.device
        fitting = free_memory(device) // 2 // (longest * decoding.bytes_for_a_token(self._model))
        slots = min(self._batch_size or _USEFUL_SLOTS[device.type], max(fitting, 1))
        return decoding.decode(self._model, requests, self._stops, slots)

    def _in_padded_batches(
        self, requests: list[GenerationRequest], most: int | None
    ) -> Iterator[tuple[int, list[int]]]:
        """The plain path, through the model's own `generate` and cache."""
        for numbers in _padded_batches(requests, most or len(requests), max_positions(self._model.config)):
            prompts = [requests[number].prompt for number in numbers]
            width, room = max(map(len, prompts)), max(requests[number].room for number in numbers)
            ids = [[self._pad_id] * (width - len(prompt)) + prompt for prompt in prompts]
            mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
            inputs = {"input_ids": ids, "attention_mask": mask}
            tensors = {name: torch.tensor(values, device=self._module.device) for name, values in inputs.items()}
            tensors |= self._image_inputs([requests[number] for number in numbers], np.array(ids))
            outputs = self._model.generate(**tensors, max_new_tokens=room, do_sample=False, use_cache=True)
            for number, answer in zip(numbers, outputs[:, width:].tolist(), strict=True):
                ends = [place + 1 for place, token in enumerate(answer) if token in self._stops]
                yield number, answer[: min([*ends, requests[number].room])]

    def _image_inputs(self, requests: list[GenerationRequest], ids: Int64) -> dict[str, torch.Tensor]:
        if (reader := self._module.images) is None:
            return {}
        pixels = joined([reader.pixels(request.images) for request in requests if request.images])
        return on_device(pixels | inputs_by_token(reader.processor, pixels, ids, None), self._module.device)


def _padded_batches(requests: list[GenerationRequest], most: int, positions: int | None) -> list[list[int]]:
    """Requests of like room. Padding must not use up another row's positions."""
    batches: list[list[int]] = []
    for number in sorted(range(len(requests)), key=lambda number: requests[number].room):
        joined = [*batches[-1], number] if batches else []
        length = max((len(requests[each].prompt) for each in joined), default=0) + requests[number].room
        if joined and len(joined) <= min(most, _PADDED_TOKENS // length) and length <= (positions or length):
            batches[-1] = joined
        else:
            batches.append([number])
    return batches
