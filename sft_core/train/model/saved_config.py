"""Writes what training changed into the base's own config files, in their own spelling.

A config that this transformers wrote anew would be misread by an earlier one, and so by the servers built on that.
"""

import copy
from pathlib import Path
from typing import Any

from sft_core.train.model.base_files import editing
from sft_core.train.model.load import PretrainedModel

_OF_THE_FILES = ("quantization_config", "transformers_weights")
"""Settings that say how the base's weights are stored, and the new ones are not."""


def update_config(folder: Path, base: PretrainedModel, model: Any) -> None:
    """The base's config with its overrides, and with the vocabulary and the tying that `model` has now."""
    wanted = copy.deepcopy(base.config)
    for part, trained in ((wanted, model.config), (wanted.get_text_config(), model.config.get_text_config())):
        for name in ("vocab_size", "tie_word_embeddings"):
            if hasattr(part, name) and hasattr(trained, name):
                setattr(part, name, getattr(trained, name))
    # The second round pins any setting that was derived from a changed one, or that the first could not spell.
    for keeps_spelling in (True, False):
        found = type(wanted).from_pretrained(folder)
        with editing(folder / "config.json") as values:
            _write_differences(values, found, wanted, keeps_spelling)
    with editing(folder / "config.json") as values:
        for part in (values, values.get("text_config") or {}):
            for name in _OF_THE_FILES:
                part.pop(name, None)


def add_stops(folder: Path, model: Any, stop_ids: list[int]) -> None:
    """Both configs then stop on these, and on those that the base stopped on."""
    with editing(folder / "generation_config.json") as generation:
        if not generation and model.generation_config:
            derived = model.generation_config.to_diff_dict()
            generation |= {name: value for name, value in derived.items() if not name.startswith("_")}
        known = _as_list(generation.get("eos_token_id"))
        stops = list(dict.fromkeys([*stop_ids, *known]))
        if len(stops) > len(known):
            generation["eos_token_id"] = stops
            generation.pop("_from_model_config", None)  # Or loading may derive it from the model's config again.
    with editing(folder / "config.json") as values:
        parts = [values, *filter(None, [values.get("text_config")])]
        named = [part["eos_token_id"] for part in parts if part.get("eos_token_id") is not None]
        if not named or not set(stop_ids) <= set(_as_list(named[0])):
            for part in parts:
                part["eos_token_id"] = stops if len(stops) > 1 else stops[0]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(dict.fromkeys(ids or []))


def _write_differences(values: dict[str, Any], found: Any, wanted: Any, keeps_spelling: bool) -> None:
    """`found` is what `values` load as."""
    before = found.to_dict()
    for name, value in wanted.to_dict().items():
        if name.startswith("_") or _meaning(name, value) == _meaning(name, before.get(name)):
            continue
        if name in wanted.sub_configs and getattr(found, name, None) is not None:
            is_flat = name == "text_config" and name not in values
            part = values if is_flat else values.setdefault(name, {})
            _write_differences(part, getattr(found, name), getattr(wanted, name), keeps_spelling)
        elif name == "rope_parameters" and name not in values and keeps_spelling:
            _write_rope_as_transformers_4(values, before.get(name) or {}, _meaning(name, value))
        else:
            aliases = [alias for alias, meant in wanted.attribute_map.items() if meant == name and alias in values]
            values |= dict.fromkeys([name, *aliases], value)
            if name == "rope_parameters":
                values.pop("rope_scaling", None)  # It would win.


def _meaning(name: str, value: Any) -> Any:
    """RoPE's `type` is an older name, which transformers keeps beside `rope_type` and no longer reads."""
    if name == "rope_parameters" and isinstance(value, dict):
        return {key: _meaning(name, inner) for key, inner in value.items() if key != "type"}
    return value


def _write_rope_as_transformers_4(values: dict[str, Any], before: dict[str, Any], rope: dict[str, Any]) -> None:
    if "full_attention" in rope:  # As in Gemma 3, where the usual names mean these layers.
        if (local := rope.get("sliding_attention")) and local != before.get("sliding_attention"):
            values["rope_local_base_freq"] = local["rope_theta"]
        before, rope = before["full_attention"], rope["full_attention"]
    changed = {name: value for name, value in rope.items() if value != before.get(name)}
    for name, older in (("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")):
        if name in changed:
            values[older if older in values else name] = changed.pop(name)
    if changed:
        scaling = values["rope_scaling"] = (values.get("rope_scaling") or {}) | changed
        if "type" in scaling and "rope_type" in changed:
            scaling["type"] = changed["rope_type"]
