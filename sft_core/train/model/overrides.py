"""Merges `config_overrides` into a model's config."""

import difflib
from collections.abc import Mapping
from typing import Any

from sft_core.errors import SftError, first_line


def overridden(config: Any, overrides: Mapping[str, Any]) -> Any:
    """A new config. A setting that only the text model has may be named as if it were the whole model's."""
    values, text = config.to_dict(), config.get_text_config()
    text_name = next((name for name in config.sub_configs if getattr(config, name, None) is text), None)
    for name, value in overrides.items():
        if name == text_name and isinstance(value, dict):
            for inner, setting in value.items():
                _set(values[name], text, inner, setting)
        elif text_name and hasattr(text, _in_todays_words(name, value)[0]):
            _set(values[text_name], text, name, value)
            values |= {name: value} if name in values else {}
        else:
            _set(values, config, name, value)
    try:
        changed = type(config).from_dict(values)
    except Exception as error:  # Its validators raise kinds of their own.
        raise SftError(f"config_overrides do not fit the model: {first_line(error.__cause__ or error)}.") from None
    changed.name_or_path = config.name_or_path
    return changed


def _set(values: dict[str, Any], config: Any, name: str, value: Any) -> None:
    name, value = _in_todays_words(config.attribute_map.get(name, name), value)
    if not hasattr(config, name):
        close = difflib.get_close_matches(name, list(values), n=1)
        remedy = f'Did you mean "{close[0]}"?' if close else "Use the names in its config.json."
        raise SftError(f'config_overrides has "{name}", which is no setting of this model. {remedy}')
    known = values.get(name)
    if name == "rope_parameters" and _is_by_layer(known) and not _is_by_layer(value):
        raise SftError(
            f"This model has RoPE settings for each kind of layer. In config_overrides, put them under "
            f"rope_parameters and one of: {', '.join(known or ())}."
        )
    values[name] = _merged(known, value)


def _in_todays_words(name: str, value: Any) -> tuple[str, Any]:
    """Model cards and config files name RoPE's settings as transformers 4 did."""
    if name == "rope_theta":
        return "rope_parameters", {name: value}
    if name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
        return "rope_parameters", {"rope_type" if key == "type" else key: inner for key, inner in value.items()}
    return name, value


def _is_by_layer(parameters: Any) -> bool:
    return isinstance(parameters, dict) and any(isinstance(inner, dict) for inner in parameters.values())


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    return new
