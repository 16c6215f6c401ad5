"""Checks that a model suits a dataset's tokens, and gives each token that is used an embedding."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from sft_core.errors import SftError
from sft_core.stages.encode.tokens.pretrained import Pretrained, has_tokenizer
from sft_core.store import remote
from sft_core.store.manifest import Manifest, TokenizerInfo
from sft_core.store.shards import read_block, read_footer
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.stored_weights import StoredWeights

_LEAST_DISTANCE = 0.03


@dataclass(frozen=True)
class Vocabulary:
    """A dataset's tokens, beside a model's."""

    size: int
    own_size: int
    """That of the model's own tokenizer, or 0."""
    template_ids: list[int]
    special_ids: list[int]
    """Those that the model may never have seen: the template's, the control tokens, and any that it lacks."""
    added_ids: list[int]
    """Those that the model's own tokenizer lacks, or names otherwise."""
    new_ids: list[int]
    """Those in use that the model has not learnt, by what its tokenizer and configs show."""
    stop_ids: list[int]
    has_new_template: bool
    embedding_rows: int
    head_rows: int


def has_own_tokenizer(base: PretrainedModel) -> bool:
    return not os.path.isdir(base.path) or has_tokenizer(base.path)


def compare_tokens(base: PretrainedModel, skeleton: Any, manifest: Manifest, tokenizer: Any) -> Vocabulary:
    """Any difference other than added tokens is refused."""
    remedy = (
        f"The dataset was made for {manifest.recipe['tokenizer']}. Train a model with that tokenizer, "
        f"or run `sft prepare` again with --tokenizer {base.name}."
    )
    ours = {number: token for token, number in tokenizer.get_vocab().items()}
    beyond = range(base.config.get_text_config().vocab_size, len(ours))
    files = Pretrained(base.path, base.revision, base.trust_remote_code)
    own = remote.retrying(files.tokenizer) if has_own_tokenizer(base) else None
    added = [] if own is None else _added_ids(base, own, ours, set(tokenizer.added_tokens_decoder), remedy)
    if own is None and not set(beyond) <= tokenizer.added_tokens_decoder.keys():
        raise SftError(f"{base.name} has {beyond.start:,} tokens, and the dataset uses {len(ours):,}. {remedy}")
    template = manifest.tokenizer.template_ids
    named = tokenizer.convert_tokens_to_ids(manifest.recipe.get("control_tokens", []))
    learnt = _learnt_ids(own, files.stop_ids() or [], tokenizer, manifest.tokenizer)
    return Vocabulary(
        size=len(tokenizer),
        own_size=0 if own is None else len(own),
        template_ids=template,
        special_ids=sorted({*template, *named, *added, *beyond}),
        added_ids=added,
        new_ids=sorted({*template, *named}.difference(learnt).union(added)),
        stop_ids=manifest.tokenizer.stop_ids,
        has_new_template=tokenizer.chat_template not in (None, getattr(own, "chat_template", None)),
        embedding_rows=len(skeleton.get_input_embeddings().weight),
        head_rows=len(skeleton.get_output_embeddings().weight),
    )


def _learnt_ids(own: Any, own_stops: list[int], tokenizer: Any, info: TokenizerInfo) -> set[int]:
    """A model knows the tokens that begin and end its texts, and a chat model those of its own template.

    Some base models come with the template of their tuned twin, but they do not stop where it ends a turn.
    """
    if own is None:
        return set(own_stops)
    stops = {*own_stops, own.eos_token_id}
    learnt = {*stops, own.bos_token_id}
    if own.chat_template and stops.intersection(info.stop_ids):
        learnt |= {n for n, token in own.added_tokens_decoder.items() if token.content in str(own.chat_template)}
        if own.chat_template == tokenizer.chat_template:  # It may put a token together from pieces.
            learnt.update(info.template_ids)
    return learnt


def _added_ids(base: PretrainedModel, other: Any, ours: dict[int, str], our_added: set[int], remedy: str) -> list[int]:
    theirs = {number: token for token, number in other.get_vocab().items()}
    their_added = other.added_tokens_decoder.keys()
    added = sorted(number for number, token in ours.items() if theirs.get(number) != token)
    for number in added:
        # A base model and its tuned twin may give one reserved id different names.
        if number not in our_added or (number in theirs and number not in their_added):
            found = f"id {number} is {ours[number]!r} in the dataset and {theirs.get(number)!r} in the model"
            raise SftError(f"{base.name} and the dataset do not share a tokenizer: {found}. {remedy}")
    return added


def size_to_grow_to(vocabulary: Vocabulary, store: Store, manifest: Manifest, ranks: Ranks) -> int | None:
    """None if the model has all that is needed. Some tokenizers come with a token that their model cannot take."""
    size = max(vocabulary.size, vocabulary.embedding_rows)
    if vocabulary.size <= min(vocabulary.embedding_rows, vocabulary.head_rows):
        return None
    if max([*vocabulary.added_ids, manifest.tokenizer.pad_id]) >= vocabulary.embedding_rows:
        return size
    blocks = [(shard, index) for shard in manifest.shards for index in range(len(shard.blocks))]
    lacks_one, footers = False, {}
    for shard, index in blocks[ranks.share]:
        if shard.path not in footers:
            footers = {shard.path: read_footer(store, shard)}
        table = read_block(store, shard, footers[shard.path], index, ["input_ids", "labels"])
        largest_id, largest_label = (column.chunk(0).values.to_numpy().max() for column in table.columns)
        if lacks_one := bool(largest_id >= vocabulary.embedding_rows or largest_label >= vocabulary.head_rows):
            break
    return size if ranks.any(lacks_one) else None


def rows_for_lora(vocabulary: Vocabulary, base: PretrainedModel, grows: bool, read_weights: bool) -> list[int]:
    """The tokens whose embeddings LoRA trains in full: none if it can do without, so that servers load it."""
    is_needed = grows or vocabulary.new_ids or (read_weights and _cannot_stop(base, vocabulary.stop_ids))
    return vocabulary.special_ids if is_needed else []


def _cannot_stop(base: PretrainedModel, stop_ids: list[int]) -> bool:
    """Tokens that a model never saw have output embeddings of zero, or all the same. No adapter can tell them apart.

    In SmolLM2-135M, <|im_end|> lies 1.4% of its length from an unused token, and in its tuned twin 14%.
    """
    head = StoredWeights(base).head()
    if head is None or max(stop_ids) >= len(head):
        return False
    stops = head[stop_ids].float()
    distances = torch.cat([torch.cdist(stops, rows.float()) for rows in head.split(4096)], dim=1)
    to_nearest_other = distances.topk(2, largest=False).values[:, 1]
    usual_length = head[:: 1 + len(head) // 1000].float().norm(dim=1).median()
    return bool(torch.minimum(to_nearest_other, stops.norm(dim=1)).min() < _LEAST_DISTANCE * usual_length)


def resize_embeddings(model: Any, size: int) -> None:
    """New rows start near the mean of the others."""
    model.resize_token_embeddings(size, mean_resizing=not model.get_input_embeddings().weight.is_meta)
