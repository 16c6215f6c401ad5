"""A distribution as its k likeliest tokens, and one more class for all the rest.

Renormalising the k alone would teach a student that the rest never occurs (Anshumann et al., 2025). Over k + 1 classes
the KL divergence is a lower bound of the whole one, and equals it once k is the vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_NEVER = torch.finfo(torch.float32).min
"""The logit of a token that is left out. With -inf, a class that has no token would be NaN."""


def top_of(logits: Tensor, targets: Tensor, k: int) -> Tensor:
    """[targets, 2 k + 2]: the target's log-probability, the k ids, their log-probabilities, and that of the rest."""
    log_probs = logits.log_softmax(-1)
    chosen, (top, ids) = log_probs.gather(1, targets[:, None]), log_probs.topk(k)
    rest = log_probs.scatter_(1, ids, _NEVER).logsumexp(-1, keepdim=True)
    return torch.cat([chosen, ids.float(), top, rest], 1)


class Lesson(NamedTuple):
    """What a teacher says of each target."""

    ids: Tensor
    """[targets, k]. One with a log-probability of -inf repeats another, and is no class."""
    log_probs: Tensor
    """[targets, k + 1], which add up to 1 as probabilities."""
    weight: float
    """Its part of the loss. The labels have the rest."""

    def rows(self, index: Tensor | slice) -> "Lesson":
        return Lesson(self.ids[index], self.log_probs[index], self.weight)

    def divergence(self, logits: Tensor) -> Tensor:
        """[targets]: the forward KL from the teacher to a student with these logits, for autograd."""
        rest = logits.scatter(1, self.ids, _NEVER).logsumexp(-1, keepdim=True)
        return self._divergence(self._classes(logits, rest).log_softmax(-1))

    def losses_and_gradient(self, logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """[targets, 2]: the log-probability and the KL. Then the gradient of the weighted loss for the logits.

        A class's gradient is the student's probability less the teacher's. The rest shares its own among its tokens,
        by their softmax. So this takes one softmax over the vocabulary, as the plain cross-entropy does.
        """
        targets, weights = targets[:, None], weights[:, None]
        of_rest = logits.scatter(1, self.ids, _NEVER)
        highest = of_rest.amax(-1, keepdim=True)
        total = of_rest.sub_(highest).exp_().sum(-1, keepdim=True)
        classes = self._classes(logits, highest + total.log())
        normalizer = classes.logsumexp(-1, keepdim=True)
        log_probs = classes - normalizer
        of_classes = (log_probs.exp() - self.weight * self.log_probs.exp()) * weights
        gradient = of_rest.mul_(of_classes[:, -1:] / total).scatter_add_(1, self.ids, of_classes[:, :-1])
        gradient.scatter_add_(1, targets, (self.weight - 1) * weights)
        chosen = logits.gather(1, targets) - normalizer
        return torch.stack([chosen[:, 0], self._divergence(log_probs)], 1), gradient

    def mixed(self, log_probs: Tensor, divergences: Tensor) -> Tensor:
        """[targets]: the loss."""
        return self.weight * divergences - (1 - self.weight) * log_probs

    def _classes(self, logits: Tensor, rest: Tensor) -> Tensor:
        top = logits.gather(1, self.ids).masked_fill(self.log_probs[:, :-1].isneginf(), _NEVER)
        return torch.cat([top, rest], 1)

    def _divergence(self, student: Tensor) -> Tensor:
        probabilities = self.log_probs.exp()
        is_possible = (probabilities != 0) & (student > _NEVER / 2)
        return (probabilities * (self.log_probs - student).where(is_possible, 0)).sum(-1)
