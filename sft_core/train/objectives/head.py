"""The output layer as objectives see it: the log-probabilities of a batch's targets, without its whole logits.

Logits are the largest tensor of a microbatch, so they are made a chunk of targets at a time. The gradient of a weighted
log-probability with respect to them is `weight * (softmax - one_hot)`. Where the weights are known beforehand, each
chunk's gradient is therefore taken at once, and its logits are neither kept nor computed twice.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from sft_core.train.objectives.top_k import Lesson, top_of

CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**29}
"""Each chunk adds to the gradient of the whole layer, which on a GPU takes as long as hundreds of its tokens."""
_SMALL, _LARGE = 2.0**-10, 2.0**20
Gradients = list[torch.Tensor | None]


class Head(Protocol):
    def weighted_loss(self, weights: torch.Tensor) -> torch.Tensor:
        """The sum of the targets' cross-entropies, each times its weight."""

    def log_probs(self) -> torch.Tensor:
        """[targets], for an objective that depends on a whole answer. Its backward pass may compute logits again."""

    def distilled_loss(self, weights: torch.Tensor, lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor]:
        """The weighted sum of the targets' losses. Then those of their log-probabilities and KLs, with no gradient."""

    def top(self, k: int) -> torch.Tensor:
        """As `top_of` gives it, with no gradient."""


class WholeLogitsHead:
    """The plain path, from the logits that the model itself gives for the targets."""

    def __init__(self, logits: torch.Tensor, targets: torch.Tensor) -> None:
        self._logits, self._targets = logits, targets
        self._log_probs = -functional.cross_entropy(logits.float(), targets, reduction="none")

    def weighted_loss(self, weights: torch.Tensor) -> torch.Tensor:
        return -(self._log_probs * weights).sum()

    def log_probs(self) -> torch.Tensor:
        return self._log_probs

    def distilled_loss(self, weights: torch.Tensor, lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor]:
        found = self._log_probs, lesson.divergence(self._logits.float())
        return lesson.mixed(*found) @ weights, (torch.stack(found) @ weights).detach()

    def top(self, k: int) -> torch.Tensor:
        return top_of(self._logits.detach().float(), self._targets, k)


class SharedHead(NamedTuple):
    """For a tree: a head that makes each prediction once, for all the targets that it stands for."""

    head: Head
    prediction_of: torch.Tensor
    predictions: int

    def weighted_loss(self, weights: torch.Tensor) -> torch.Tensor:
        return self.head.weighted_loss(self._summed(weights))

    def log_probs(self) -> torch.Tensor:
        return self.head.log_probs().index_select(0, self.prediction_of)

    def distilled_loss(self, weights: torch.Tensor, lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor]:
        """The teacher, too, says the same after the same prefix."""
        targets = torch.arange(len(weights), device=weights.device)
        lasts = targets.new_zeros(self.predictions).scatter_reduce_(0, self.prediction_of, targets, "amax")
        return self.head.distilled_loss(self._summed(weights), lesson.rows(lasts))

    def top(self, k: int) -> torch.Tensor:
        return self.head.top(k).index_select(0, self.prediction_of)

    def _summed(self, weights: torch.Tensor) -> torch.Tensor:
        return weights.new_zeros(self.predictions).index_add_(0, self.prediction_of, weights)


class LogitTransform(NamedTuple):
    """What a model does to its logits: it scales them, and may then cap them softly."""

    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def question(device: torch.device) -> torch.Tensor:
        """Two logits to give a model, in place of its own."""
        return torch.full((1, 1, 2), _SMALL, device=device).index_fill_(2, torch.arange(1, 2, device=device), _LARGE)

    @classmethod
    def from_answer(cls, logits: torch.Tensor) -> "LogitTransform":
        small, large = logits.flatten().tolist()
        scale = small / _SMALL
        return cls(scale, large if large < scale * _LARGE / 2 else None)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return torch.tanh(logits * (self.scale / self.cap)) * self.cap
        return logits if self.scale == 1 else logits * self.scale

    def slope(self, transformed: torch.Tensor) -> torch.Tensor | float:
        return self.scale * (1 - (transformed / self.cap) ** 2) if self.cap else self.scale


def _log_probs_and_gradient(
    logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, transform: LogitTransform
) -> tuple[torch.Tensor, torch.Tensor]:
    """For one chunk: the targets' log-probabilities, and the gradient of their weighted loss for the logits."""
    targets, weights, scores = targets[:, None], weights[:, None], transform(logits.float())
    log_probs = scores.log_softmax(-1)
    chosen = log_probs.gather(1, targets)
    gradient = log_probs.exp_().mul_(weights * transform.slope(scores)).to(logits.dtype)
    at_target = chosen.expm1() * weights * transform.slope(scores.gather(1, targets))
    return chosen[:, 0], gradient.scatter_(1, targets, at_target.to(logits.dtype))


def _distilled_and_gradient(
    logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor, transform: LogitTransform, lesson: Lesson
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same under a teacher, with each target's KL beside its log-probability."""
    scores = transform(logits.float())
    found, gradient = lesson.losses_and_gradient(scores, targets, weights)
    if transform != LogitTransform():
        gradient.mul_(transform.slope(scores))
    return found, gradient.to(logits.dtype)


def _run_compiled(kernel: Callable[..., Any], *arguments: Any) -> Any:
    for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return _compiled(kernel)(*arguments)


_compiled: Callable[[Any], Any] = functools.cache(torch.compile)


class OutputLayer(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    """Trained ones, which stand in for some of a frozen `weight`."""
    row_ids: torch.Tensor | None = None

    def detached(self, dtype: torch.dtype) -> "OutputLayer":
        weight, bias, rows = (tensor if tensor is None else tensor.detach().to(dtype) for tensor in self[:3])
        assert weight is not None
        return OutputLayer(weight, bias, rows, self.row_ids)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = functional.linear(hidden, self.weight, self.bias)
        if self.rows is not None:
            bias = None if self.bias is None else self.bias[self.row_ids]
            logits[:, self.row_ids] = functional.linear(hidden, self.rows, bias)
        return logits

    def hidden_gradient(self, of_logits: torch.Tensor) -> torch.Tensor:
        gradient = of_logits @ self.weight
        if self.rows is not None:
            gradient += of_logits[:, self.row_ids] @ (self.rows - self.weight[self.row_ids])
        return gradient


@dataclass(frozen=True)
class ChunkedHead:
    hidden: torch.Tensor
    """[targets, hidden size]: what the model gives its output layer for each."""
    layer: OutputLayer
    targets: torch.Tensor
    transform: LogitTransform
    dtype: torch.dtype
    """Of the products."""
    compiled: bool = False

    def weighted_loss(self, weights: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return -(self.log_probs() * weights).sum()
        return self._loss_with_gradient(weights, None)[0]

    def distilled_loss(self, weights: torch.Tensor, lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor]:
        if torch.is_grad_enabled():
            return self._loss_with_gradient(weights, lesson)
        found = torch.cat(
            [
                lesson.rows(rows).losses_and_gradient(logits, self.targets[rows], weights[rows])[0]
                for rows, logits in self._logits()
            ]
        )
        return lesson.mixed(*found.T) @ weights, weights @ found

    def top(self, k: int) -> torch.Tensor:
        return torch.cat([top_of(logits, self.targets[rows], k) for rows, logits in self._logits()])

    def log_probs(self) -> torch.Tensor:
        found: torch.Tensor = _LogProbs.apply(self, self.hidden, *self.layer[:3])  # type: ignore[no-untyped-call]
        return found

    def evaluate(self) -> torch.Tensor:
        """The log-probabilities, with no gradient."""
        chunks = ((logits, self.targets[rows]) for rows, logits in self._logits())
        return -torch.cat([functional.cross_entropy(*chunk, reduction="none") for chunk in chunks])

    def differentiate(self, weights: torch.Tensor, lesson: Lesson | None = None) -> tuple[torch.Tensor, Gradients]:
        """The log-probabilities, and the gradients of their weighted loss for `hidden` and the layer's parameters."""
        layer, all_hidden = self.layer.detached(self.dtype), self.hidden.detach().to(self.dtype)
        kernel: Callable[..., Any] = _distilled_and_gradient if lesson else _log_probs_and_gradient
        kernel = functools.partial(_run_compiled, kernel) if self.compiled else kernel
        of_weight, of_bias, of_rows = (
            torch.zeros_like(tensor, dtype=torch.float32) if tensor is not None and tensor.requires_grad else None
            for tensor in self.layer[:3]
        )
        log_probs, of_hidden = [], []
        for rows in self._chunks():
            hidden, taught = all_hidden[rows], [lesson.rows(rows)] if lesson else []
            found, of_logits = kernel(layer.logits(hidden), self.targets[rows], weights[rows], self.transform, *taught)
            log_probs.append(found)
            of_hidden.append(layer.hidden_gradient(of_logits))
            if of_weight is not None:
                _add_product_in_fp32(of_weight, of_logits.T, hidden)
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=torch.float32)
            if of_rows is not None:
                _add_product_in_fp32(of_rows, of_logits[:, layer.row_ids].T, hidden)
            del of_logits
        return torch.cat(log_probs), [torch.cat(of_hidden), of_weight, of_bias, of_rows]

    def _loss_with_gradient(self, weights: torch.Tensor, lesson: Lesson | None) -> tuple[torch.Tensor, torch.Tensor]:
        loss, sums = _WeightedLoss.apply(self, weights, lesson, self.hidden, *self.layer[:3])  # type: ignore[no-untyped-call]
        return loss, sums

    def _logits(self) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each chunk's, with no gradient."""
        layer, hidden = self.layer.detached(self.dtype), self.hidden.detach().to(self.dtype)
        return ((rows, self.transform(layer.logits(hidden[rows]).float())) for rows in self._chunks())

    def _chunks(self) -> list[slice]:
        """Of even sizes."""
        total = len(self.targets)
        count = max(-(-total // chunk_targets(len(self.layer.weight), self.hidden.device, self.compiled)), 1)
        size, larger = divmod(total, count)
        return [slice(*ends) for ends in pairwise(n * size + min(n, larger) for n in range(count + 1))]


def chunk_targets(vocab_size: int, device: torch.device, compiled: bool) -> int:
    """The most targets in a chunk. Uncompiled, its logits also pass through fp32."""
    logits = CHUNK_LOGITS["cpu"] if device.type == "cpu" else CHUNK_LOGITS["cuda"] // (1 if compiled else 2)
    return max(logits // vocab_size, 1)


def _add_product_in_fp32(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """A sum of chunks that were each rounded to bf16 would bias training."""
    if total.device.type == "cpu" or left.dtype == torch.float32:
        total.addmm_(left.float(), right.float())
    else:
        total += torch.mm(left, right, out_dtype=torch.float32)


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, head: ChunkedHead, weights: torch.Tensor, lesson: Lesson | None, *_: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        found, context.gradients = head.differentiate(weights, lesson)
        context.mark_non_differentiable(sums := weights @ found)
        return (lesson.mixed(*sums) if lesson else -(found * weights).sum()), sums

    @staticmethod
    def backward(context: Any, factor: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, None, *(None if gradient is None else gradient.mul_(factor) for gradient in gradients)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, head: ChunkedHead, *_: torch.Tensor | None) -> torch.Tensor:
        context.head = head
        return head.evaluate()

    @staticmethod
    def backward(context: Any, of_log_probs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *context.head.differentiate(-of_log_probs)[1]
