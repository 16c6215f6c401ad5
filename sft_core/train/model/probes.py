"""Tries each fast path on the user's own model and device, before the first step.

A fast path must give the plain path's loss and gradients on three made-up rows. One that fails or differs is turned
off, with a note. All ranks come to the same result. For a dataset with images, it must do so on rows with one too.
"""

import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from sft_core.data.examples import Examples
from sft_core.data.images import HASH, NO_IMAGES, POSITION, WIDTH, as_keys
from sft_core.data.rows import IGNORED
from sft_core.errors import SftError, first_line
from sft_core.images.reader import Decoded, ImageReader
from sft_core.train.batching import PackedBatch, lay_out, made_up
from sft_core.train.distributed import Ranks, local_tensor
from sft_core.train.model import attention, experts, parallel, positions
from sft_core.train.model.load import text_blocks
from sft_core.train.model.loss_module import FastPaths, LossModule, balances_experts
from sft_core.train.objectives.sft import SFT

_LENGTHS, _SHARED = (16, 28, 24), 12
"""Few enough that their whole logits are small. The last two rows start with so many tokens in common."""
_TOKENS_TO_COMPILE_FOR = {"cpu": 256, "cuda": 4096}
_SAMPLED = 2**14
"""How many numbers of each gradient are compared."""
_TOLERANCE_IN_FP32, _LEAST_TOLERANCE_IN_BF16 = 1e-3, 0.03
_ROUNDINGS = 3
"""In bf16, a path may differ by this many times what one more rounding of the embeddings changes."""


class _Result(NamedTuple):
    loss: torch.Tensor
    gradients: torch.Tensor

    def distance(self, other: "_Result") -> float:
        """Relative: that of the gradients, or three times that of the loss, which rounding moves less."""
        pairs = zip(self, other, strict=True)
        loss, gradients = ((ours - theirs).norm() / ours.norm().clamp(min=1e-12) for ours, theirs in pairs)
        return float(torch.maximum(3 * loss, gradients).nan_to_num(math.inf))


def choose_fast_paths(module: LossModule, wanted: FastPaths, ranks: Ranks) -> list[str]:
    """Turn on those of `wanted` that are exact, with a note for each other. A model must be causal."""
    with _with_active_adapters(module):
        return _choose(module, wanted, _Prober(module, ranks))


def _choose(module: LossModule, wanted: FastPaths, prober: "_Prober") -> list[str]:
    chosen, notes = FastPaths(), []

    def attempt(cost: str, **change: bool) -> bool:
        nonlocal chosen
        paths = dataclasses.replace(chosen, **change)
        if problem := prober.problem_with(paths, chosen):
            notes.append(f"{cost}: {problem}.")
            return False
        chosen = paths
        return True

    if wanted.grouped_experts and experts.fused_experts(module.model):
        attempt("The experts run by the model's own code, which is slower", grouped_experts=True)
    if wanted.use_chunked_loss:
        attempt("The model's loss of its own is used, and its whole logits take more memory", use_chunked_loss=True)
    if wanted.varlen_attention:
        attempt("Variable-length attention is off", supports_packing=True, varlen_attention=True)
    if wanted.supports_packing and not chosen.supports_packing:
        attempt("The model does not keep rows apart, so they run padded", supports_packing=True)
    if wanted.share_prefixes:
        attempt("A shared prefix is computed for each row", share_prefixes=True)
    if wanted.can_recompute:
        attempt("Activations cannot be recomputed", can_recompute=True)
    if wanted.compiled and not attempt("Nothing is compiled", compiled=True):
        torch.compiler.reset()
    module.use(chosen)
    return notes


class _Prober:
    def __init__(self, module: LossModule, ranks: Ranks) -> None:
        self._module, self._ranks = module, ranks
        config = module.model.config
        lengths = [min(length, (positions.max_positions(config) or 2**30) // 2) for length in _LENGTHS]
        self._examples = made_up(lengths, config.get_text_config().vocab_size).examples
        second, third = (self._examples.row(row)["input_ids"] for row in (1, 2))
        third[:_SHARED] = second[:_SHARED]
        # peft keeps a copy of all adapted experts for the backward pass, unless they are recomputed.
        copies_experts = any(hasattr(found, "lora_A") for found in experts.fused_experts(module.model))
        self._use(FastPaths(can_recompute=copies_experts))
        module.train()
        random_state = self._random_state()
        self._reference = self._run()
        self._is_random = not torch.equal(random_state, self._random_state())
        if self._is_random:  # Dropout would differ between the paths.
            module.eval()
            self._reference = self._run()
        self._check_causal()
        self._with_image = _rows_with_an_image(self._examples, module.images) if module.images else None
        self._reference_with_image, self._sees_ahead = self._try_an_image()
        self._tolerance = _TOLERANCE_IN_FP32
        if module.dtype != torch.float32:
            with self._changing_embeddings(_rounded_again):
                noise = self._reference.distance(self._run())
            self._tolerance = max(_LEAST_TOLERANCE_IN_BF16, min(_ROUNDINGS * noise, 0.5))

    def problem_with(self, paths: FastPaths, known: FastPaths) -> str | None:
        """`known` are those of `paths` that have passed."""
        self._use(paths)
        checks: list[Callable[[], str | None]] = []
        if paths.varlen_attention and not known.varlen_attention:
            checks += [
                self._obstacle,
                lambda: "the tokens of an image all see each other" if self._sees_ahead else None,
            ]
        if paths.share_prefixes and not known.share_prefixes:
            checks += [self._need_for_separate_rows, self._leak_between_branches]
        if paths.compiled:  # Kernels are tuned for the first size that they see.
            checks.append(functools.partial(self._rehearse, _TOKENS_TO_COMPILE_FOR[self._module.device.type]))
        elif self._is_random or parallel.is_sharded(self._module):
            checks.append(functools.partial(self._rehearse, 0))
        if paths.supports_packing and not known.supports_packing:
            checks.append(self._leak)
        for check in [*checks, self._difference]:
            if problem := next(filter(None, self._ranks.gather(self._safely(check))), None):
                return problem
        return None

    def _use(self, paths: FastPaths) -> None:
        self._module.use(paths, len(text_blocks(self._module.model)) if paths.can_recompute else 0)

    def _safely(self, check: Callable[[], str | None]) -> str | None:
        try:
            return check()
        except Exception as error:  # From a kernel, the compiler or the model's own code.
            problem = f"it failed with {type(error).__name__}: {first_line(error)}"
        gc.collect()
        parallel.abandon_pass(self._module)
        return problem

    def _obstacle(self) -> str | None:
        with self._training(), torch.no_grad(), self._module.quick_products():
            return attention.find_obstacle(self._module.model, lambda: self._module(self._batch(self._examples), SFT))

    def _rehearse(self, tokens: int) -> None:
        """With any dropout, and with no other rank left waiting if it fails on this one."""
        with self._training(), parallel.in_isolation(self._module):
            lengths, vocab_size = self._examples.lengths, self._module.model.config.get_text_config().vocab_size
            self._run(made_up(lengths.tolist() * max(tokens // int(lengths.sum()), 1), vocab_size).examples)

    def _leak(self) -> str | None:
        batch = self._batch(self._examples)
        gradients = self._dependence(batch, batch.row_of == 1)
        return "a row sees the one before it" if gradients[: self._examples.lengths[0]].any() else None

    def _need_for_separate_rows(self) -> str | None:
        paths = self._module.paths
        needs = {
            "it takes variable-length attention to share one": not paths.varlen_attention,
            "the model's own loss needs whole rows": not paths.use_chunked_loss,
            "the balance of the experts counts each": balances_experts(self._module.model.config),
            "each has dropout of its own": self._is_random,
        }
        return next((need for need, is_there in needs.items() if is_there), None)

    def _leak_between_branches(self) -> str | None:
        """In bf16, a wrong key among many could pass for rounding. Windows may hide the prefix, but for its end."""
        batch = self._batch(self._examples.take([1, 2]))
        assert batch.tree
        shared, fork = int(batch.shared.max()), int(batch.bounds[1])
        gradients = self._dependence(batch, batch.predictors[batch.tree.prediction_of] == fork)
        if gradients[shared:fork].any():
            return "a row sees another's branch"
        return None if gradients[shared - 1] else "a branch does not see its prefix"

    def _difference(self) -> str | None:
        distance, where = self._reference.distance(self._run()), ""
        if self._with_image and self._reference_with_image:
            with_image = self._reference_with_image.distance(self._run(*self._with_image))
            distance, where = (distance, where) if distance > self._tolerance else (with_image, " with an image")
        if distance == math.inf:
            return f"its loss or gradients are not finite{where}"
        return f"its loss or gradients differ by {distance:.1%}{where}" if distance > self._tolerance else None

    def _try_an_image(self) -> tuple[_Result | None, bool]:
        """The plain result, and whether an image's first token sees its second, which rounding could hide."""
        if self._with_image is None:
            return None, False
        examples, decoded = self._with_image
        try:
            result = self._run(examples, decoded)
        except torch.OutOfMemoryError:
            raise
        except (ValueError, RuntimeError) as error:
            raise SftError(
                f"{self._module.model.name_or_path} cannot take the dataset's images: {first_line(error)}. "
                "Run `sft prepare` with this model as the tokenizer, and check image_kwargs."
            ) from None
        batch, layers = self._batch(examples.take([1]), decoded), text_blocks(self._module.model)
        first, seen = int(batch.images[0, POSITION]), list[torch.Tensor]()

        def change_second(_: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden = arguments[0].clone()
            hidden[:, first + 1] *= -1 if seen else 1
            return hidden, *arguments[1:]

        def watch_first(_: torch.nn.Module, __: object, output: Any) -> None:
            seen.append((output if torch.is_tensor(output) else output[0])[0, first].float())

        with (
            layers[0].register_forward_pre_hook(change_second),
            layers[-1].register_forward_hook(watch_first),
            torch.no_grad(),
        ):
            for _ in range(2):
                self._module(batch, SFT)
        return result, self._ranks.any(bool((seen[0] - seen[1]).norm() > 1e-4 * seen[0].norm()))

    def _check_causal(self) -> None:
        """On a row alone, since a model may be causal only where padding makes it build a mask."""
        batch = self._batch(self._examples.take([1]))
        middle = batch.longest // 2
        gradients = self._dependence(batch, batch.predictors < middle)
        if self._ranks.any(bool(gradients[middle:].max() > 1e-4 * gradients[:middle].max())):
            raise SftError(
                f"{self._module.model.name_or_path} attends to later tokens, so it would see the answers that it is "
                "trained on. Name a causal language model, or make this one causal with config_overrides."
            )

    def _batch(self, examples: Examples, decoded: Decoded | None = None) -> PackedBatch:
        return lay_out(examples, self._module.layout(), decoded).to(self._module.device)

    def _run(self, examples: Examples | None = None, decoded: Decoded | None = None) -> _Result:
        batch = self._batch(examples or self._examples, decoded)
        with self._embedding_gradients() as of_embeddings, self._module.quick_products():
            loss = self._module(batch, SFT).total / len(batch.weights)
            loss.backward()
        trained = [parameter for parameter in self._module.parameters() if parameter.requires_grad]
        samples = [*map(_sample_of_gradient, trained)] or [of_embeddings[0].sum(0)]
        self._module.zero_grad()
        return _Result(loss.detach().float(), torch.cat(samples))

    def _dependence(self, batch: PackedBatch, counts: torch.Tensor) -> torch.Tensor:
        """[places]: how much the loss of the targets that count depends on each token."""
        with self._embedding_gradients() as of_embeddings, self._module.quick_products():
            self._module(dataclasses.replace(batch, weights=counts.float()), SFT).objective.backward()
        self._module.zero_grad()
        return of_embeddings[0].nan_to_num().abs().amax(-1)

    @contextlib.contextmanager
    def _embedding_gradients(self) -> Iterator[list[torch.Tensor]]:
        """Gives a list, to which the backward pass adds the gradient of the embeddings: [places, hidden size]."""
        found: list[torch.Tensor] = []

        def watch(embeddings: torch.Tensor) -> torch.Tensor:
            embeddings.register_hook(lambda gradient: found.append(gradient.flatten(0, 1).float()))
            return embeddings.clone()  # A model may change it in place.

        with self._changing_embeddings(watch):
            yield found

    def _changing_embeddings(self, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.utils.hooks.RemovableHandle:
        embeddings: torch.nn.Module = self._module.model.get_input_embeddings()
        return embeddings.register_forward_hook(lambda _, __, output: change(output))

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        self._module.train()
        try:
            yield
        finally:
            self._module.train(not self._is_random)

    def _random_state(self) -> torch.Tensor:
        device = self._module.device
        return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _rows_with_an_image(examples: Examples, reader: ImageReader) -> tuple[Examples, Decoded]:
    """The same rows, with an image in the prefix that the last two share."""
    (image, pixels), start = reader.processor.small_image, _SHARED // 2
    values = np.zeros((1, WIDTH), np.uint64)
    values[0, POSITION] = start + np.isin(image, reader.processor.info.slot_ids).argmax()
    first, *others = (examples.row(row)["input_ids"] for row in range(len(examples)))
    ids, labels = ([first, *(np.insert(row, start, own) for row in others)] for own in (image, [IGNORED] * len(image)))
    rows = Examples.of(list(map(len, ids)), input_ids=np.concatenate(ids), labels=np.concatenate(labels))
    return rows.with_images([NO_IMAGES, values, values]), {as_keys(values[:, HASH])[0]: pixels}


@contextlib.contextmanager
def _with_active_adapters(module: LossModule) -> Iterator[None]:
    """LoRA's second factor starts at 0, which would hide the adapter's output and the first factor's gradient."""
    factors = [parameter for name, parameter in module.named_parameters() if ".lora_B." in name]
    for factor in map(local_tensor, factors):
        factor.copy_(_signs(factor) * 0.002)
    yield
    for factor in map(local_tensor, factors):
        factor.zero_()


def _signs(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(like.numel(), device=like.device).view(like.shape).sin().sign()


def _rounded_again(embeddings: torch.Tensor) -> torch.Tensor:
    """Each number moves by about a step of bf16."""
    return (embeddings * (1 + _signs(embeddings) * 2.0**-7)).to(embeddings.dtype)


def _sample_of_gradient(parameter: torch.nn.Parameter) -> torch.Tensor:
    stride = local_tensor(parameter).numel() // _SAMPLED * 2 + 1  # Odd, so that it crosses all columns.
    if parameter.grad is None:
        return torch.zeros_like(local_tensor(parameter).flatten()[::stride], dtype=torch.float32)
    return local_tensor(parameter.grad).flatten()[::stride].to(torch.float32, copy=True)
