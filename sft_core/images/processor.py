"""A model's own processor, for still images: the text that stands for an image, and its tensors.

Only the processor's settings are kept with a dataset. It is made of them with no video processor, which would need
torchvision, and it needs no torch where transformers has the image processor in Pillow too.
"""

import inspect
import json
import tempfile
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from sft_core.errors import first_line
from sft_core.images.decoding import BadImageError, Size
from sft_core.store import remote
from sft_core.store.manifest import ProcessorInfo

Arrays = dict[str, NDArray[Any]]
"""A model's inputs, by their names."""
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_BY_TOKEN = ("input_ids", "attention_mask", *_TOKEN_TYPES)
_PROBED_SIZES = Size(45, 30), Size(700, 1300), Size(1500, 260)


def make_image_processor(settings: dict[str, Any]) -> Any:
    from transformers import AutoImageProcessor

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def make_processor(name: str, options: dict[str, Any], image_processor: Any, tokenizer: Any) -> Any:
    """`name` is that of transformers' class. Any part other than these two is None."""
    import transformers

    whole = getattr(transformers, name)
    without_checks = type(name, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    parts = dict.fromkeys(whole.get_attributes()) | {"image_processor": image_processor, "tokenizer": tokenizer}
    taken = {key: value for key, value in options.items() if key in inspect.signature(whole.__init__).parameters}
    return without_checks(**taken | parts)


class Processor:
    """Get one from `SavedProcessor.load`."""

    def __init__(self, info: ProcessorInfo, tokenizer: Any) -> None:
        self.info = info
        self.own = make_processor(info.name, info.options, make_image_processor(info.image_processor), tokenizer)
        """transformers' object."""
        self._slot_tokens: list[str] = tokenizer.convert_ids_to_tokens(info.slot_ids)
        self.text_for = lru_cache(maxsize=4096)(self._text_for)

    def pixels(self, images: Sequence[PIL.Image.Image]) -> Arrays:
        """The inputs that stand for the images of one sequence."""
        return _pixels_among(self._call(images, return_tensors="np"))

    def slots_in(self, text: str) -> int:
        return sum(map(text.count, self._slot_tokens))

    @cached_property
    def token_types(self) -> list[str]:
        """The inputs by which the model wants to be told which tokens are an image's."""
        return [name for name in _TOKEN_TYPES if name in self._of_small_image]

    @property
    def images_see_themselves(self) -> bool:
        """Whether the model lets each token of an image attend to the later ones. Gemma 3 asks for these types to."""
        return "token_type_ids" in self.token_types

    @cached_property
    def small_image(self) -> tuple[list[int], Arrays]:
        """The ids and the pixels of a made-up image that costs a model little, and is not square."""
        return self._of_small_image["input_ids"][0].tolist(), _pixels_among(self._of_small_image)

    @cached_property
    def _of_small_image(self) -> Any:
        unsplit = {"do_image_splitting": False} if self.info.image_processor.get("do_image_splitting") else {}
        image = PIL.Image.radial_gradient("L").resize((130, 70)).convert("RGB")
        return self._call([image], return_tensors="np", **unsplit)

    def plain_text_for(self, size: Size) -> str:
        """By running the processor, which takes up to a second."""
        found = self._call([_blank(size)], return_text_replacement_offsets=True, do_rescale=False, do_normalize=False)
        return str(found["text_replacement_offsets"][0][0]["replacement"])

    @cached_property
    def knows_text_from_size(self) -> bool:
        """Whether the fast path gives what the processor does."""
        settings = self.info.image_processor
        if not settings.get("do_resize", True) or settings.get("do_pan_and_scan"):
            return False
        try:
            return all(self._text_from_size(size) == self.plain_text_for(size) for size in _PROBED_SIZES)
        except Exception:  # Another family wants other inputs.
            return False

    def _text_for(self, size: Size) -> str:
        """What stands for an image of this size in the text of a row."""
        try:
            return self._text_from_size(size) if self.knows_text_from_size else self.plain_text_for(size)
        except (ValueError, ZeroDivisionError) as error:
            problem = f"is {size.width} × {size.height}, which the processor refuses ({first_line(error)})"
            raise BadImageError(problem) from None

    def _text_from_size(self, size: Size) -> str:
        """The processor writes the text from few of its outputs: a grid of tiles, a number of patches, or nothing."""
        outputs: dict[str, Any] = {"num_crops": [0]}
        if count := getattr(self.own.image_processor, "get_number_of_image_patches", None):
            match count(size.height, size.width, {}):
                case (_, rows, columns):
                    outputs = {"rows": [[rows]], "cols": [[columns]]}
                case patches:
                    outputs = {"image_grid_thw": np.array([[1, 1, patches]])}
        return str(self.own.replace_image_token(outputs, image_idx=0))

    def _call(self, images: Sequence[PIL.Image.Image], **options: Any) -> Any:
        settings = self.info.image_processor
        if not settings.get("do_convert_rgb"):
            images = [image.convert("RGB") for image in images]
        # A processor's own defaults, such as Gemma's for pan and scan, would overrule its image processor's settings.
        chosen = {name: settings[name] for name in self.info.image_kwargs if name in settings}
        text = " ".join([self.info.image_token] * len(images))
        return self.own(text=[text], images=[list(images)], add_special_tokens=False, **chosen | options)


class SavedProcessor(BaseModel):
    """What is sent to a worker. The URL changes no result, and stays out of cache keys."""

    info: ProcessorInfo
    tokenizer_url: str = Field(exclude=True)
    """That of the dataset's tokenizer.json."""

    def load(self) -> Processor:
        """It takes seconds, so a process keeps a few."""
        return _load(self.info.model_dump_json(), self.tokenizer_url)


@lru_cache(maxsize=4)
def _load(info: str, tokenizer_url: str) -> Processor:
    from transformers import TokenizersBackend

    with tempfile.TemporaryDirectory() as folder:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            Path(folder, name).write_bytes(remote.read(tokenizer_url.removesuffix("tokenizer.json") + name))
        return Processor(ProcessorInfo.model_validate_json(info), TokenizersBackend.from_pretrained(folder))


def _pixels_among(outputs: Any) -> Arrays:
    return {name: np.asarray(value) for name, value in outputs.items() if name not in _BY_TOKEN}


def _blank(size: Size) -> PIL.Image.Image:
    return PIL.Image.new("RGB", size)
