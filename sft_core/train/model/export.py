"""Saves the tuned model, whole, since an adapter alone can carry neither stop tokens nor a resized vocabulary."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from transformers import GenerationConfig
from transformers.dynamic_module_utils import custom_object_save

from sft_core.config.training import Sharding
from sft_core.errors import SftError, first_line
from sft_core.stages.encode.tokens.pretrained import save_tokenizer
from sft_core.store.manifest import TokenizerInfo
from sft_core.store.storage import Store
from sft_core.train.distributed import Ranks, full_tensor
from sft_core.train.model.build import TrainableModel, make_trainable
from sft_core.train.model.load import PretrainedModel, blocks
from sft_core.train.model.parallel import replace_tensor
from sft_core.train.model.spec import ModelSpec
from sft_core.train.out_folder import INDEX, WEIGHTS, ModelWriter

FILE_BYTES = {"none": 50 * 10**9, "fsdp": 10**9}
"""By sharding: the weights of one file are in the first rank's memory together."""
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Export:
    """Writes a model through a local folder to a run's `out`."""

    trainable: TrainableModel
    base: PretrainedModel
    spec: ModelSpec
    dtype: torch.dtype
    """Of the saved weights."""
    folder: Path

    def write_settings_files(self, tokenizer: Any, info: TokenizerInfo) -> None:
        """All but the weights. A run writes them before its first step, so that none can fail after its last."""
        model, folder = self.trainable.model, self.folder
        # A new config, since one that was derived from the model's is derived again on loading, and loses these stops.
        settings = model.generation_config.to_diff_dict() if model.generation_config else {}
        known = settings.get("eos_token_id")
        found = [*info.stop_ids, tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])]
        stops = [number for number in dict.fromkeys(found) if number is not None]
        settings = {name: value for name, value in settings.items() if not name.startswith("_")}
        try:
            # Its own save_pretrained refuses what many base models have, such as a temperature without do_sample.
            generation = GenerationConfig(**settings | {"eos_token_id": stops, "pad_token_id": info.pad_id})
            config = _config(model, stops, self.dtype)
            config.architectures = [type(model).__name__]
            if model._auto_class:
                custom_object_save(model, folder, config=config)
            config.save_pretrained(folder)
            generation.to_json_file(folder / "generation_config.json")
            save_tokenizer(tokenizer, folder)
        except (ValueError, TypeError) as error:
            raise SftError(f"{self.base.name} could not be saved: {first_line(error)}. Fix its config files.") from None
        for name in _PROCESSOR_FILES:
            if path := self.base.find_file(name):
                values = orjson.loads(Path(path).read_bytes())
                values.pop("chat_template", None)  # It would win over the one that was trained.
                (folder / name).write_bytes(orjson.dumps(values, option=orjson.OPT_INDENT_2))

    def write_weights(self, out: Store, ranks: Ranks, sharding: Sharding) -> None:
        """With the files that are there already. All ranks call this, and the model is empty afterwards."""
        trainable, folder = self.trainable, self.folder
        if trainable.adapter:
            trained = {name: full_tensor(parameter).cpu() for name, parameter in trainable.trained().items()}
            if ranks.is_first:
                adapter = folder / "adapter"
                trainable.adapter.save_pretrained(str(adapter), state_dict=trained, save_embedding_layers=False)
                (adapter / "README.md").unlink(missing_ok=True)
        if not ranks.is_first and sharding == "none":
            return
        if self.spec.load_in_4bit or self.base.quantization:
            trainable = self._without_quantization(trained)
        files = _plan_files(trainable, FILE_BYTES[sharding])
        index: dict[str, str] = {}
        writer = ModelWriter(out)
        for number, groups in enumerate(files, 1):
            weights: dict[str, torch.Tensor] = {}
            for modules in groups:
                taken = _take(trainable, modules)
                weights |= taken if ranks.is_first else {}
            if ranks.is_first:
                name = WEIGHTS if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
                index |= dict.fromkeys(_upload_weights(trainable.model, weights, writer, name), name)
        if len(files) > 1:
            (folder / INDEX).write_bytes(orjson.dumps({"metadata": {}, "weight_map": index}))
        if ranks.is_first:
            for name in self.files():
                writer.add(name, folder / name)
            writer.commit()

    def files(self) -> list[str]:
        return sorted(path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file())

    def _without_quantization(self, trained: dict[str, torch.Tensor]) -> TrainableModel:
        """The adapter is merged into the stored weights, in main memory. In 4 bits most of it would be rounded away."""
        model = self.base.load(self.dtype)
        whole = make_trainable(model.dequantize(self.dtype) if self.base.quantization else model, self.base, self.spec)
        for name, parameter in whole.trained().items():
            parameter.data.copy_(trained[name])
        return whole


def _config(model: Any, stops: list[int], dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.dtype = dtype
    for part in (config, config.get_text_config()):
        part.eos_token_id = stops if len(stops) > 1 else stops[0]
    return config


def _upload_weights(model: Any, weights: dict[str, torch.Tensor], writer: ModelWriter, name: str) -> list[str]:
    """Gives the names of the tensors in the file. transformers gives them the names and shapes of the original's."""
    model.generation_config = GenerationConfig()
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch, state_dict=weights, max_shard_size=2**62)
        writer.add(name, Path(scratch, WEIGHTS))
        with safe_open(Path(scratch, WEIGHTS), "pt") as file:
            return list(file.keys())


def _plan_files(trainable: TrainableModel, limit: int) -> list[list[list[torch.nn.Module]]]:
    """For each file, its groups of modules: those of one block, or those outside all blocks."""
    inside = [list(block.modules()) for block in blocks(trainable.model)]
    known = {module for modules in inside for module in modules}
    files: list[list[list[torch.nn.Module]]] = []
    room = 0
    for modules in [[module for module in trainable.model.modules() if module not in known], *inside]:
        tensors = {tensor for module in modules for tensor in module.parameters(recurse=False)}
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if size > room:
            files.append([])
            room = limit
        files[-1].append(modules)
        room -= size
    return files


def _take(trainable: TrainableModel, modules: list[torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Gather these modules' weights, merge their adapters, and leave the modules empty."""
    gathered: dict[torch.Tensor, torch.nn.Parameter] = {}
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in gathered:
                gathered[parameter] = torch.nn.Parameter(full_tensor(parameter), requires_grad=False)
            replace_tensor(module, name, gathered[parameter])
    for module in modules:
        if isinstance(module, BaseTunerLayer):
            module.merge()
    own = set(modules)
    owners = {name: owner for name, owner in trainable.owners.items() if owner in own}
    weights = {name: getattr(owner, name.rpartition(".")[2]).detach().cpu() for name, owner in owners.items()}
    for parameter in gathered.values():
        parameter.data = parameter.new_empty(0)
    return weights
