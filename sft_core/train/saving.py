"""Saves the tuned model, whole, since an adapter alone can carry neither stop tokens nor a resized vocabulary."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import orjson
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from transformers import GenerationConfig

from sft_core.errors import SftError, first_line
from sft_core.stages.encode.tokens.pretrained import save_tokenizer
from sft_core.train.model import blocks
from sft_core.train.out_folder import INDEX, WEIGHTS, ModelWriter
from sft_core.train.plan import Plan
from sft_core.train.sharding import replace_tensor, whole
from sft_core.train.tunable import Tunable

FILE_BYTES = {"none": 50 * 10**9, "fsdp": 10**9}
"""By sharding: the weights of one file are in the first rank's memory together."""
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def write_settings_files(tunable: Tunable, plan: Plan, folder: Path) -> None:
    """All but the weights. A run writes them before its first step, so that none can fail after its last."""
    model, info = tunable.model, plan.manifest.tokenizer
    # A new config, since one that was derived from the model's is derived again on loading, and loses these stops.
    settings = model.generation_config.to_diff_dict() if model.generation_config else {}
    known = settings.get("eos_token_id")
    found = [*info.stop_ids, plan.tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])]
    stops = [number for number in dict.fromkeys(found) if number is not None]
    settings = {name: value for name, value in settings.items() if not name.startswith("_")}
    try:
        # Its own save_pretrained refuses what many base models have, such as a temperature without do_sample.
        generation = GenerationConfig(**settings | {"eos_token_id": stops, "pad_token_id": info.pad_id})
        _save_weights(model, {}, folder).unlink(missing_ok=True)
        generation.to_json_file(folder / "generation_config.json")
        _config(model, stops, plan.dtype).save_pretrained(folder)
        save_tokenizer(plan.tokenizer, folder)
    except (ValueError, TypeError) as error:
        raise SftError(f"{plan.base.name} could not be saved: {first_line(error)}. Fix its config files.") from None
    for name in _PROCESSOR_FILES:
        if path := plan.base.find_file(name):
            values = orjson.loads(Path(path).read_bytes())
            values.pop("chat_template", None)  # It would win over the one that was trained.
            (folder / name).write_bytes(orjson.dumps(values, option=orjson.OPT_INDENT_2))


def _config(model: Any, stops: list[int], dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.dtype = dtype
    for part in (config, config.get_text_config()):
        part.eos_token_id = stops if len(stops) > 1 else stops[0]
    return config


def write_weights(tunable: Tunable, plan: Plan, folder: Path) -> None:
    """Through `folder` to the run's `out`, with what is there already. All ranks call this. It uses the model up."""
    is_first = plan.ranks.is_first
    if tunable.adapter:
        trained = {name: whole(parameter).cpu() for name, parameter in tunable.trained().items()}
        if is_first:
            tunable.adapter.save_pretrained(str(folder / "adapter"), state_dict=trained, save_embedding_layers=False)
            (folder / "adapter" / "README.md").unlink(missing_ok=True)
    if not is_first and plan.settings.sharding == "none":
        return
    if plan.settings.load_in_4bit or plan.base.quantization:
        tunable = _without_quantization(trained, plan)
    files = _plan_files(tunable, FILE_BYTES[plan.settings.sharding])
    index: dict[str, str] = {}
    writer = ModelWriter(plan.out)
    for number, groups in enumerate(files, 1):
        weights: dict[str, torch.Tensor] = {}
        for modules in groups:
            taken = _take(tunable, modules)
            weights |= taken if is_first else {}
        if is_first:
            name = WEIGHTS if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
            index |= dict.fromkeys(_upload_weights(tunable.model, weights, writer, name), name)
    if len(files) > 1:
        (folder / INDEX).write_bytes(orjson.dumps({"metadata": {}, "weight_map": index}))
    if is_first:
        for name in files_in(folder):
            writer.add(name, folder / name)
        writer.commit()


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _upload_weights(model: Any, weights: dict[str, torch.Tensor], writer: ModelWriter, name: str) -> list[str]:
    """Gives the names of the tensors in the file."""
    with tempfile.TemporaryDirectory() as scratch:
        path = _save_weights(model, weights, Path(scratch))
        writer.add(name, path)
        with safe_open(path, "pt") as file:
            return list(file.keys())


def _without_quantization(trained: dict[str, torch.Tensor], plan: Plan) -> Tunable:
    """The adapter is merged into the stored weights, in main memory. In 4 bits most of it would be rounded away."""
    model = plan.base.load(plan.dtype)
    tunable = Tunable(model.dequantize(plan.dtype) if plan.base.quantization else model, plan)
    for name, parameter in tunable.trained().items():
        parameter.data.copy_(trained[name])
    return tunable


def _plan_files(tunable: Tunable, limit: int) -> list[list[list[torch.nn.Module]]]:
    """For each file, its groups of modules: those of one block, or those outside all blocks."""
    inside = [list(block.modules()) for block in blocks(tunable.model)]
    known = {module for modules in inside for module in modules}
    files: list[list[list[torch.nn.Module]]] = []
    room = 0
    for modules in [[module for module in tunable.model.modules() if module not in known], *inside]:
        tensors = {tensor for module in modules for tensor in module.parameters(recurse=False)}
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if size > room:
            files.append([])
            room = limit
        files[-1].append(modules)
        room -= size
    return files


def _take(tunable: Tunable, modules: list[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Gather these modules' weights, merge their adapters, and leave the modules empty."""
    gathered: dict[torch.Tensor, torch.nn.Parameter] = {}
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in gathered:
                gathered[parameter] = torch.nn.Parameter(whole(parameter), requires_grad=False)
            replace_tensor(module, name, gathered[parameter])
    for module in modules:
        if isinstance(module, BaseTunerLayer):
            module.merge()
    own = set(modules)
    owners = {name: owner for name, owner in tunable.owners.items() if owner in own}
    weights = {name: getattr(owner, name.rpartition(".")[2]).detach().cpu() for name, owner in owners.items()}
    for parameter in gathered.values():
        parameter.data = parameter.new_empty(0)
    return weights


def _save_weights(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> Path:
    """transformers gives them the names and shapes of the original files."""
    generation, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(folder, state_dict=weights, max_shard_size=2**62)
    model.generation_config = generation
    return folder / WEIGHTS
