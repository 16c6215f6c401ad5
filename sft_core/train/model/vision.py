"""The parts of a model that see: a tower that encodes an image, and a projector from that to the text's embeddings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sft_core.data.images import HASH, as_keys
from sft_core.errors import SftError
from sft_core.images.inputs import inputs_by_token, joined
from sft_core.images.processor import Arrays
from sft_core.images.reader import ImageReader
from sft_core.store.manifest import Manifest
from sft_core.train.batching import PackedBatch
from sft_core.train.model.load import PretrainedModel, text_modules


def check_takes_images(base: PretrainedModel, skeleton: Any, manifest: Manifest) -> None:
    if manifest.processor is None:
        return
    slot = getattr(base.config, "image_token_id", None)
    if not hasattr(skeleton.base_model, "get_image_features") or slot not in (None, *manifest.processor.slot_ids):
        raise SftError(
            f"The dataset has images, made for {manifest.recipe['tokenizer']}, and {base.name} cannot take them. "
            "Name a model with that processor."
        )


def tower(model: Any) -> torch.nn.Module:
    """With any projector that lies inside it, as Qwen-VL's does."""
    found: torch.nn.Module = model.get_encoder(modality="image")
    return found


def projectors(model: Any) -> dict[str, torch.nn.Module]:
    """By their names: what has weights, and is neither for text nor for sound, nor the tower proper."""
    of_text = {module for part in text_modules(model) for module in part.modules()}
    of_tower, found = set(tower(model).modules()), dict[str, torch.nn.Module]()
    for name, module in model.named_modules():
        is_projector = "merger" in name if module in of_tower else {*module.modules()}.isdisjoint(of_text | of_tower)
        is_inside_one = name.startswith(tuple(f"{outer}." for outer in found))
        has_weights = next(module.parameters(), None) is not None and not isinstance(module, torch.nn.ModuleList)
        if is_projector and has_weights and not is_inside_one and "audio" not in name:
            found[name] = module
    return found


def image_inputs(reader: ImageReader, batch: PackedBatch, device: torch.device) -> dict[str, Tensor]:
    """What a model takes beside the ids, which may include other positions."""
    decoded = batch.decoded | reader.decode_each(batch.images, batch.decoded)
    pixels = joined([decoded[name] for name in as_keys(batch.images[:, HASH])])
    positions = batch.position_ids.cpu().numpy() if batch.attention_mask is None else None
    paths = batch.tree.key_places.cpu().numpy() if batch.tree else None
    inputs = inputs_by_token(reader.processor, pixels, batch.input_ids.cpu().numpy(), positions, paths)
    return on_device(pixels | inputs, device)


def masks_for_packed_rows(config: Any, positions: Tensor, is_slot: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """For each kind of layer of a model in which an image's tokens all see each other, as in Gemma 3.

    transformers' own masks put the first row's images into every row of a sequence, in the layers with a window.
    """
    rows, places = (positions == 0).cumsum(0), torch.arange(len(positions), device=positions.device)
    images = torch.diff(is_slot, prepend=is_slot.new_zeros(1)).cumsum(0) * is_slot
    distance = places[:, None] - places
    sees = ((rows[:, None] == rows) & (distance >= 0)) | ((images[:, None] == images) & is_slot)
    window = getattr(config.get_text_config(), "sliding_window", None) or len(places)
    masks = {"full_attention": sees, "sliding_attention": sees & (distance < window)}
    return {kind: torch.where(mask, 0, torch.finfo(dtype).min).to(dtype)[None, None] for kind, mask in masks.items()}


def on_device(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.ascontiguousarray(array)).to(device) for name, array in arrays.items()}


@contextlib.contextmanager
def idle_image(model: Any, reader: ImageReader, device: torch.device) -> Iterator[None]:
    """The pass inside takes the tower and the projector too, forward and backward, with no effect on its result.

    Sharded ranks gather each block together, so a rank with no image would leave the others waiting.
    """
    features = model.base_model.get_image_features(**on_device(reader.processor.small_image[1], device))
    outputs = tree_leaves(dict(features) if isinstance(features, dict) else features)
    nothing = 0 * torch.stack([output.float().mean() for output in outputs if torch.is_tensor(output)]).sum()
    with model.get_input_embeddings().register_forward_hook(lambda _, __, found: found + nothing.to(found.dtype)):
        yield
