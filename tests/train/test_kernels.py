"""The head, attention and the optimizer, each against plain torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from transformers import get_scheduler

from sft_core.train import optim
from sft_core.train.distributed import Ranks, find_device
from sft_core.train.model import attention, precision
from sft_core.train.objectives import head

pytestmark = pytest.mark.gpu
DEVICE = find_device()


def leaves(*shapes, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return [torch.randn(shape).to(DEVICE, dtype).requires_grad_() for shape in shapes]


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(1, 12), st.sampled_from([(1, None), (0.25, None), (2, 3.0)]), st.booleans())
def test_both_operations_of_the_head_equal_whole_logits(count, chunk, transform, by_answer):
    scale, cap = transform
    hidden, weight, bias, weights = tensors = leaves((count, 8), (23, 8), (23,), (count,), seed=count)
    targets, weights = torch.randint(23, (count,)).to(DEVICE), weights.detach().abs()

    def loss_of(log_probs):
        return -functional.logsigmoid(log_probs.sum() / 50) if by_answer else -(log_probs * weights).sum()

    logits = functional.linear(hidden, weight, bias) * scale
    logits = torch.tanh(logits / cap) * cap if cap else logits
    expected = loss_of(logits.log_softmax(-1)[torch.arange(count), targets])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 23 * chunk))
        chunked = head.ChunkedHead(
            hidden, head.OutputLayer(weight, bias), targets, head.LogitTransform(scale, cap), torch.float32
        )
        found = loss_of(chunked.log_probs()) if by_answer else chunked.weighted_loss(weights)
        gradients = [torch.autograd.grad(loss * 3, tensors[:3]) for loss in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-4)


def test_the_gradient_of_the_head_is_summed_in_fp32(monkeypatch):
    """Equal chunks: a sum in bf16 would stop growing at 256 of them."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 1))
    row, weight = leaves((1, 8), (16, 8))
    gradients = []
    for count in (1, 700):
        targets, weights = torch.zeros(count, dtype=torch.int64, device=DEVICE), torch.ones(count, device=DEVICE)
        chunked = head.ChunkedHead(
            row.expand(count, 8), head.OutputLayer(weight), targets, head.LogitTransform(), torch.bfloat16
        )
        gradients += torch.autograd.grad(chunked.weighted_loss(weights) / count, weight)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)


def masked_attention(query, key, value, lengths, window, scale):
    row = torch.repeat_interleave(torch.tensor(lengths)).to(query.device)
    behind = torch.arange(len(row), device=query.device)[:, None] - torch.arange(len(row), device=query.device)
    allowed = (row[:, None] == row) & (behind >= 0) & (behind < (window or len(row)))
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query.float() @ key.transpose(2, 3) * scale).masked_fill(~allowed, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.none() | st.integers(1, 20), st.sampled_from([8, 16]))
def test_variable_length_attention_equals_a_dense_mask(lengths, window, value_size):
    dtype, tolerance = (torch.bfloat16, 0.06) if DEVICE.type == "cuda" else (torch.float32, 1e-4)
    tokens = sum(lengths)
    tensors = leaves((1, 4, tokens, 16), (1, 2, tokens, 16), (1, 2, tokens, value_size), dtype=dtype)
    bounds = torch.tensor([0, *lengths]).cumsum(0).to(DEVICE, torch.int32)
    options = {"cu_seq_lens_q": bounds, "max_length_q": max(lengths), "scaling": 0.3, "sliding_window": window}
    options["cu_seq_lens_k"] = bounds
    found, _ = attention.attend(None, *tensors, None, **options)
    expected = masked_attention(*tensors, lengths, window, 0.3)
    upstream = torch.randn_like(expected)
    results = [(output.float(), torch.autograd.grad(output.float(), tensors, upstream)) for output in (found, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_products_through_fp32_are_those_of_bf16(monkeypatch):
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: False)
    left, right = (tensor.detach().cpu().bfloat16() for tensor in leaves((9, 64), (64, 7)))
    with precision.quick_products(torch.bfloat16, torch.device("cpu")):
        found = left @ right
    torch.testing.assert_close(found, left @ right)


@given(st.floats(1e-6, 1e6), st.sampled_from([-1, 1]), st.integers(0, 10**6))
def test_stochastic_rounding_is_right_on_average_and_goes_to_a_neighbour(size, sign, step):
    values = torch.full((2**16,), sign * size, device=DEVICE)
    rounded = optim.round_stochastically(values, optim._noise(step, len(values), DEVICE)).double()
    assert len(rounded.unique()) <= 2
    assert (rounded - values).abs().max() <= size * 2**-7
    assert rounded.mean().item() == pytest.approx(values[0].item(), rel=2**-7 / 100)


def drift(dtype, optimizer_of, steps=200):
    """How far a weight of 1 moves under a gradient that never changes, at a rate far below one step of bf16."""
    weight = torch.nn.Parameter(torch.ones(64, 64, dtype=dtype, device=DEVICE))
    optimizer = optimizer_of(weight)
    optimizer.param_groups[0]["lr"] = 1e-4
    for _ in range(steps):
        weight.grad = torch.full_like(weight, 0.25)
        optimizer.step()
    return 1 - weight.float().mean().item()


def test_bf16_masters_keep_the_small_updates_that_plain_rounding_loses(monkeypatch):
    monkeypatch.setattr(optim, "_NOISE_SIZE", 2**12)
    monkeypatch.setattr(optim, "_CHUNK", dict.fromkeys(optim._CHUNK, 2**11))
    exact = drift(torch.float32, lambda weight: torch.optim.AdamW([weight], weight_decay=0.5))
    assert drift(torch.bfloat16, lambda weight: torch.optim.AdamW([weight], weight_decay=0.5)) == 0
    ours = drift(torch.bfloat16, lambda weight: optim.make_optimizer({"weight": weight}, 0.5))
    assert ours == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_that_is_not_finite_changes_nothing(dtype):
    (weight,) = leaves((4, 4), dtype=dtype)
    before, optimizer = weight.clone(), optim.make_optimizer({"weight": weight}, 0.1)
    weight.grad, optimizer.found_inf = torch.full_like(weight, torch.nan), torch.ones((), device=DEVICE)
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert torch.equal(weight, before)


@pytest.mark.slow
def test_the_compiled_update_gives_the_weights_of_the_plain_one(compiler):
    results = []
    for compiled in (False, True):
        weight, gradient = leaves((50, 70), (50, 70), dtype=torch.bfloat16)
        optimizer = optim.make_optimizer({"weight": weight}, 0.1)
        assert not compiled or optimizer.compile(Ranks()) is None
        for rate in (0.01, 0.02, 0.03):
            weight.grad, optimizer.param_groups[0]["lr"] = gradient.detach(), rate
            optimizer.step()
        results.append(weight)
    assert (results[0] == results[1]).float().mean() > 0.99


@given(st.integers(1, 300), st.sampled_from(["cosine", "linear", "constant"]), st.floats(0, 0.99))
def test_the_warm_up_starts_above_0_and_the_rest_is_the_schedule_of_transformers(steps, schedule, fraction):
    warmup, name = int(fraction * steps), schedule.replace("constant", "constant_with_warmup")
    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup, steps).lr_lambdas[0]
    ours = [optim.rate_factor(step, steps, schedule, fraction) for step in range(steps)]
    assert ours[: warmup + 1] == sorted(set(ours[: warmup + 1]))
    assert ours[0] > 0
    assert ours[warmup:] == pytest.approx([theirs(step) for step in range(warmup, steps)])
