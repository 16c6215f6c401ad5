"""Tiny models that see, with real architectures, processors and templates, and pictures to show them.

Their oracle is transformers' own processor. Qwen's needs torchvision for its videos, so its image processor and its
tokenizer stand in for it.
"""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from tests.support import BYTES, trl_template
from tests.train.families import SIZES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEXT = SIZES | {"vocab_size": 320}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 2, "patch_size": 4}
_QWEN_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


def _tokenizer(tokens, template, **roles):
    tokenizer = tf.TokenizersBackend.from_pretrained(BYTES, **roles)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def _smolvlm(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    template = json.loads(Path(hf_hub_download(SMOLVLM, "chat_template.json")).read_text())["chat_template"]
    tokenizer = _tokenizer(["<|im_start|>", "<global-img>", *tiles], template, eos_token="<end_of_utterance>")
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    processor.save_pretrained(folder)
    tower = _TOWER | {"image_size": 16, "initializer_range": 0.2}
    config = tf.Idefics3Config(
        vision_config=tower, text_config=_TEXT, image_token_id=processor.image_token_id, scale_factor=2, pad_token_id=0
    )
    return tf.Idefics3ForConditionalGeneration(config)


def _gemma3(folder):
    roles = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    template = trl_template("gemma3").read_text()
    tokenizer = _tokenizer(
        ["<start_of_turn>"], template, bos_token="<bos>", eos_token="<end_of_turn>", extra_special_tokens=roles
    )
    images = tf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    tf.Gemma3Processor(images, tokenizer, template, image_seq_length=4).save_pretrained(folder)
    config = tf.Gemma3Config(
        text_config=_TEXT | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=_TOWER | {"image_size": 16, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    model = tf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)  # It starts at 0.
    return model


def _qwen(name, model, **tower):
    def make(folder):
        tokenizer = _tokenizer(_QWEN_TOKENS, trl_template(name).read_text(), eos_token="<|im_end|>")
        tokenizer.save_pretrained(folder)
        size = {"shortest_edge": 2 * 64, "longest_edge": 12 * 64}
        tf.Qwen2VLImageProcessorPil(size=size, patch_size=4).save_pretrained(folder)
        names = "vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"
        shape = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 4}
        config = model.config_class(
            text_config=_TEXT
            | {"rope_parameters": {"rope_type": "default", "rope_theta": 50, "mrope_section": [2, 3, 3]}},
            vision_config=shape | {"out_hidden_size": 32, "initializer_range": 0.2} | tower,
            **dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS[2:]), strict=True)),
        )
        return model(config)

    return make


FAMILIES = {
    "smolvlm": _smolvlm,
    "gemma3": _gemma3,
    "qwen2_5_vl": _qwen("qwen2_5_vl", tf.Qwen2_5_VLForConditionalGeneration, window_size=16, fullatt_block_indexes=[1]),
    "qwen3_vl": _qwen(
        "qwen3_vl", tf.Qwen3VLForConditionalGeneration, num_position_embeddings=16, deepstack_visual_indexes=[0]
    ),
}


def save_family(name, folder):
    torch.manual_seed(0)
    FAMILIES[name](folder).save_pretrained(folder)
    return str(folder)


class Oracle:
    """Gives a model's inputs for a chat in TRL's typed parts."""

    def __init__(self, folder, **image_kwargs):
        self._options, self._processor = image_kwargs, None
        if "qwen" in tf.AutoConfig.from_pretrained(folder).model_type:
            self.tokenizer = tf.TokenizersBackend.from_pretrained(folder)
            self._images = tf.AutoImageProcessor.from_pretrained(folder)
        else:
            self._processor = tf.AutoProcessor.from_pretrained(folder)
            self.tokenizer = self._processor.tokenizer

    def __call__(self, messages, images, prompt=False):
        render = (self._processor or self.tokenizer).apply_chat_template
        text = render(messages, tokenize=False, add_generation_prompt=prompt)
        pictures, plain = list(map(upright, images)), {"add_special_tokens": False, "return_tensors": "pt"}
        if self._processor:
            return dict(self._processor(text=[text], images=[pictures] if images else None, **plain, **self._options))
        pixels = dict(self._images(pictures, return_tensors="pt", **self._options)) if images else {}
        first, *others = text.split("<|image_pad|>")
        grids = zip(pixels.get("image_grid_thw", []), others, strict=True)
        text = first + "".join("<|image_pad|>" * (int(grid.prod()) // 4) + after for grid, after in grids)
        inputs = dict(self.tokenizer([text], **plain))
        is_image = inputs["input_ids"] == self.tokenizer.convert_tokens_to_ids("<|image_pad|>")
        return inputs | pixels | {"mm_token_type_ids": is_image.long()}


def picture(seed, size=(40, 30), format="PNG", orientation=None, mode="RGB"):
    """The bytes of a file of noise."""
    noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 4), np.uint8)
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    Image.fromarray(noise).convert(mode).save(file, format, **({"exif": exif} if orientation else {}))
    return file.getvalue()


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def typed(*turns):
    """A chat in typed parts, of turns in which @ is an image."""

    def parts(turn):
        pieces = filter(None, turn.replace("@", "\0@\0").split("\0"))
        return [{"type": "image"} if piece == "@" else {"type": "text", "text": piece} for piece in pieces]

    return [{"role": ("user", "assistant")[n % 2], "content": parts(turn)} for n, turn in enumerate(turns)]


def record(images, *turns):
    return {"images": list(map(data_url, images)), "messages": typed(*turns)}


def mixed_chats(count):
    """Each is its images and its turns: one image, two, none, and the first one again in a longer chat."""
    chats = []
    for n in range(count):
        size = [(40, 30), (20, 64), (33, 33)][n % 3]
        chats.append(
            [
                ([picture(n, size)], (f"@What is {n}?", f"It is {n}.")),
                ([picture(n, size), picture(-n % 1000)], ("Compare @ with @", f"No {n}.")),
                ([], (f"Say {n}.", f"{n}")),
                ([picture(max(n - 3, 0), size)], (f"@What is {n}?", "Noise.", "Sure?", "Yes.")),
            ][n % 4]
        )
    return chats
