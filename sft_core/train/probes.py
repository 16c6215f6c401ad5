"""Tries the two shortcuts on a model before they are used: the lean loss, and rows laid end to end."""

import torch

from sft_core.data.rows import IGNORED
from sft_core.loader.collate import Batch
from sft_core.train.loss import Losses, Scorer

SAMPLE_TOKENS = 64
"""Few enough that their whole logits are small."""


def lean_loss_is_exact(scorer: Scorer, ids: torch.Tensor) -> bool:
    batch = {"input_ids": ids[None], "labels": ids[None]}
    with torch.no_grad():
        scorer.is_lean = False
        own = scorer(batch)
        scorer.is_lean = True
        try:
            lean = scorer(batch)
        except (RuntimeError, IndexError, ValueError, AttributeError, TypeError):  # The model reshapes or masks logits.
            return False
    return _agree(lean, own, scorer.bf16)


def keeps_rows_apart(scorer: Scorer, ids: torch.Tensor) -> bool:
    """A row's loss must be what it is alone, and have no gradient at all for the row before it."""
    row: Batch = {"input_ids": ids, "labels": ids.clone(), "position_ids": torch.arange(len(ids), device=ids.device)}
    row["labels"][0] = IGNORED
    before = row | {"input_ids": ids.flip(0), "labels": torch.full_like(ids, IGNORED)}
    embedded = []

    def watch(_: torch.nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with scorer.model.get_input_embeddings().register_forward_hook(watch):
        together = scorer({name: torch.cat([before[name], row[name]])[None] for name in row})
    together.total.backward()
    scorer.zero_grad()
    with torch.no_grad():
        alone = scorer({name: values[None] for name, values in row.items()})
    gradient = embedded[0].grad
    assert gradient is not None
    # The balance of experts depends on both rows, by design.
    is_balanced = getattr(scorer.model.config.get_text_config(), "output_router_logits", False)
    leaks = bool(gradient[0, : len(ids)].nan_to_num().any()) and not is_balanced
    return not leaks and _close(together.tokens, alone.tokens, scorer.bf16)


@torch.no_grad()
def packed_rows_leak(model: torch.nn.Module, batch_size: int, device: torch.device, is_rounded: bool) -> bool:
    """Whether a row's logits change with the row before it. It takes no gradient, so any wrapper may hold the model.

    Flash attention finds the rows only in a batch of one sequence, so the size of the batch matters.
    """
    row = torch.arange(4, device=device).repeat(min(batch_size, 2), 1)
    was_training, inputs = model.training, {"position_ids": row.repeat(1, 2), "use_cache": False}
    model.eval()
    first, second = (model(input_ids=torch.cat([row + shift, row + 40], 1), **inputs).logits for shift in (50, 60))
    model.train(was_training)
    before, after = (first - second).float().abs().chunk(2, dim=1)
    is_rounded = is_rounded or next(model.parameters()).dtype != torch.float32
    return bool(after.mean() > before.mean() * (0.05 if is_rounded else 1e-4))


def _agree(first: Losses, second: Losses, bf16: bool) -> bool:
    """Token by token, and in what the model adds to their sum."""
    added = [(losses.total - losses.tokens.sum()) / len(losses.tokens) for losses in (first, second)]
    return _close(first.tokens, second.tokens, bf16) and torch.allclose(added[0], added[1], atol=1e-4, equal_nan=True)


def _close(first: torch.Tensor, second: torch.Tensor, bf16: bool) -> bool:
    difference = (first - second).nan_to_num().abs().mean()
    return bool(difference < (0.1 if bf16 else 1e-4))
