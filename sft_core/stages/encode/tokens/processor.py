"""Finds a model's processor for images, and applies `image_kwargs` to it."""

import difflib
import json
from typing import Any

from sft_core.data.hashing import key_of
from sft_core.data.images import NO_PROCESSOR
from sft_core.errors import SftError, first_line
from sft_core.images.processor import Processor, make_image_processor, make_processor
from sft_core.stages.encode.tokens.pretrained import Pretrained
from sft_core.store.manifest import ProcessorInfo

_OF_A_CALL = {"return_tensors", "device", "data_format", "input_data_format", "return_row_col_info"}


def find_processor(model: Pretrained, tokenizer: Any, image_kwargs: dict[str, Any]) -> ProcessorInfo | str:
    """Or else why there is none, which matters only to a record that has an image."""
    options = model.read_json("processor_config.json")
    settings = options.get("image_processor") or model.read_json("preprocessor_config.json")
    if not any("image" in name for name in settings):
        found: ProcessorInfo | str = NO_PROCESSOR
    else:
        try:
            found = _describe(model, tokenizer, options, settings, image_kwargs)
        except SftError:
            raise
        except Exception as error:  # transformers raises a dozen kinds.
            found = f"The image processor of {model.name} cannot be used: {first_line(error)}."
    if image_kwargs and isinstance(found, str):
        raise SftError(f"image_kwargs: {found}")
    return found


def _describe(
    model: Pretrained, tokenizer: Any, options: dict[str, Any], settings: dict[str, Any], image_kwargs: dict[str, Any]
) -> ProcessorInfo:
    name = _class_name(model, options, settings)
    image_processor = _with_settings(make_image_processor(settings), image_kwargs)
    options = {
        key: value for key, value in options.items() if not (key == "chat_template" or key.endswith("processor"))
    }
    processor = make_processor(name, options, image_processor, tokenizer)
    token, own = str(processor.image_token), model.read_json("chat_template.json").get("chat_template")
    info = ProcessorInfo(
        key=key_of(name, options, settings, image_kwargs),
        name=name,
        options=options,
        image_processor=json.loads(image_processor.to_json_string()),
        image_kwargs=list(image_kwargs),
        image_token=token,
        slot_ids=processor.image_token_ids,
        chat_template=None if token in str(tokenizer.chat_template) else own,
    )
    if image_kwargs:
        _ = Processor(info, tokenizer).small_image  # A bad value shows only now.
    return info


def _class_name(model: Pretrained, options: dict[str, Any], settings: dict[str, Any]) -> str:
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    configs = options, settings, model.read_json("tokenizer_config.json")
    stated = next(filter(None, (config.get("processor_class") for config in configs)), None)
    of_the_model = PROCESSOR_MAPPING_NAMES.get(model.read_json("config.json").get("model_type", ""))
    return str(stated or of_the_model or settings["image_processor_type"].partition("Image")[0] + "Processor")


def _with_settings(image_processor: Any, image_kwargs: dict[str, Any]) -> Any:
    """A setting with several parts, such as `size`, keeps those that are not given."""
    known = sorted(image_processor.valid_kwargs.__annotations__.keys() - _OF_A_CALL)
    settings = json.loads(image_processor.to_json_string())
    for name, value in image_kwargs.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else f"Its settings are: {', '.join(known)}."
            raise SftError(f'image_kwargs: the image processor has no setting "{name}". {remedy}')
        is_merged = isinstance(value, dict) and isinstance(settings.get(name), dict)
        settings[name] = settings[name] | value if is_merged else value
    if "size" in image_kwargs:  # Qwen's older names for it would overrule it.
        settings = {name: v for name, v in settings.items() if name in image_kwargs or not name.endswith("_pixels")}
    return make_image_processor(settings) if image_kwargs else image_processor
