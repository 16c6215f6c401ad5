"""Scores a model on the validation split: its loss, and its greedy answers against the references."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import sacrebleu
import torch
from transformers import GenerationConfig

from sft_core import progress
from sft_core.config.training import Precision
from sft_core.data.results import Evaluation, Generation, Scores
from sft_core.errors import SftError
from sft_core.loader.batches import Items
from sft_core.loader.collate import Collator
from sft_core.loader.dataset import Dataset
from sft_core.loader.loader import Loader
from sft_core.store.manifest import read_manifest
from sft_core.store.storage import Store
from sft_core.train.batching import microbatches
from sft_core.train.distributed import Ranks
from sft_core.train.model.build import build_model
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.loss_module import FastPaths
from sft_core.train.model.positions import check_positions, max_positions
from sft_core.train.model.precision import compute_dtype
from sft_core.train.model.spec import ModelSpec
from sft_core.train.model.vocabulary import compare_tokens, size_to_grow_to
from sft_core.train.objectives.sft import SFT
from sft_core.train.validation import losses, summed_loss, validation_loaders

_PASS_TOKENS = 8192


class _Question(NamedTuple):
    origin: str
    prompt: list[int]
    answer: list[int]

    @property
    def room(self) -> int:
        """An answer that runs this long has not stopped."""
        return 2 * len(self.answer) + 32


class Evaluator:
    def __init__(
        self, url: str, version: str | None, base: PretrainedModel, precision: Precision, batch_size: int
    ) -> None:
        store = Store(url)
        self._manifest = manifest = read_manifest(store, version)
        self._ranks = ranks = Ranks()
        self._loaders = validation_loaders(store, manifest, ranks)
        if not self._loaders:
            raise SftError(f"{store.root} has no validation rows. Run `sft prepare` with a higher --val-fraction.")
        self._tokenizer = Dataset(store, manifest).tokenizer()
        dtype = compute_dtype(precision, ranks.device)
        vocabulary = compare_tokens(base, base.skeleton(dtype), manifest, self._tokenizer)
        check_positions(base.name, base.config, manifest.longest_row)
        self._name, self._batch_size = base.name, batch_size
        spec = ModelSpec(
            master_weights="bf16" if dtype == torch.bfloat16 else "fp32",
            vocab_size=size_to_grow_to(vocabulary, store, manifest, ranks),
        )
        self._module = build_model(base, spec, ranks, dtype, frozen=True).module.eval()
        model = self._module.model
        own = model.generation_config.eos_token_id
        self._stops = sorted({*manifest.tokenizer.stop_ids, *(own if isinstance(own, list) else [own])} - {None})
        # A new config, so that none of the model's settings, such as a repetition penalty, bends the greedy choice.
        model.generation_config = GenerationConfig(eos_token_id=self._stops, pad_token_id=manifest.tokenizer.pad_id)

    @torch.no_grad()
    def __call__(self, most_generations: int) -> Evaluation:
        scores, generations = {}, []
        counts = {source: self._manifest.sources[source].splits["val"].rows for source in self._loaders}
        progress.report(progress.Event("eval", message=f"Scoring {sum(counts.values()):,} rows."))
        loss_of = {source: self._loss(loader) for source, loader in self._loaders.items()}
        self._module.use(FastPaths())  # Generating needs the model's own attention, which has a cache.
        for source, loader in self._loaders.items():
            rows, loss = counts[source], loss_of[source]
            questions = sorted(_questions(loader, rows, most_generations), key=lambda question: question.room)
            found = [
                generation
                for start in range(0, len(questions), self._batch_size)
                for generation in self._generate(source, questions[start : start + self._batch_size])
            ]
            scores[source] = Scores(loss=loss, rows=rows, generated=len(found), **_compare(found))
            generations += found
        version = self._manifest.version
        return Evaluation(dataset_version=version, model=self._name, sources=scores, generations=generations)

    def _loss(self, loader: Loader) -> float:
        layout = self._module.layout(pad_id=self._manifest.tokenizer.pad_id)
        layout = dataclasses.replace(layout, tokens=min(layout.tokens, _PASS_TOKENS))

        def losses_of(items: Items) -> torch.Tensor:
            return losses(self._module, SFT, microbatches(items, layout, self._ranks.device))

        total, count = summed_loss(losses_of, SFT, loader, self._ranks)
        return total / count

    def _generate(self, source: str, questions: list[_Question]) -> Iterator[Generation]:
        model, decode = self._module.model, self._tokenizer.decode
        limit = max_positions(model.config)
        width, room = max(len(q.prompt) for q in questions), max(q.room for q in questions)
        if limit and width + room > limit and len(questions) > 1:  # Padding must not use up another row's positions.
            for question in questions:
                yield from self._generate(source, [question])
            return
        collate = Collator(self._manifest.tokenizer.pad_id, padding_side="left")
        batch = collate([{"input_ids": question.prompt, "labels": question.prompt} for question in questions])
        inputs = {name: batch[name].to(self._ranks.device) for name in ("input_ids", "attention_mask")}
        room = min(room, limit - width) if limit and limit > width else room
        with self._module.quick_products():
            outputs = model.generate(**inputs, max_new_tokens=room, do_sample=False, use_cache=True)[:, width:]
        for question, ids in zip(questions, outputs.tolist(), strict=True):
            ids = ids[: question.room]
            end = next((place for place, number in enumerate(ids) if number in self._stops), None)
            reference = question.answer[:-1] if question.answer[-1] in self._stops else question.answer
            yield Generation(
                source=source,
                origin=question.origin,
                prompt=decode(question.prompt),
                reference=decode(reference).strip(),
                generated=decode(ids[:end]).strip(),
                stopped=end is not None,
            )


def _questions(loader: Loader, rows: int, most: int) -> Iterator[_Question]:
    """The last answer of rows that are spread evenly over a source, with all that comes before it."""
    count = min(most, rows)
    wanted, number = {index * rows // count for index in range(count)}, 0
    for step, (examples, _) in enumerate(loader):
        for place in range(len(examples)):
            if number in wanted:
                row = examples.take([place])
                ids, end = row["input_ids"], int(np.flatnonzero(row.is_target)[-1]) + 1
                untrained = np.flatnonzero(~row.is_target[:end]).tolist()
                if untrained and untrained[-1] > 0:  # Plain text has at most its first token untrained.
                    start = untrained[-1] + 1
                    yield _Question(loader.origins(0, step)[place][0], ids[:start].tolist(), ids[start:end].tolist())
            number += 1


def _compare(generations: list[Generation]) -> dict[str, Any]:
    if not generations:
        return {}
    answers, references = [each.generated for each in generations], [each.reference for each in generations]
    return {
        "stop_rate": sum(each.stopped for each in generations) / len(generations),
        "exact_match": sum(each.generated == each.reference for each in generations) / len(generations),
        "chrf": sacrebleu.corpus_chrf(answers, [references]).score,
    }
