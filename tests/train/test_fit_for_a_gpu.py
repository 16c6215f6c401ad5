"""What makes a step quick on a GPU, shown without one."""

import dataclasses
from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sft_core import SftError
from sft_core.train import optim, trainer
from sft_core.train.batching import made_up
from sft_core.train.distributed import Ranks
from sft_core.train.model.build import build_model
from sft_core.train.model.load import PretrainedModel
from sft_core.train.model.spec import Lora, ModelSpec
from tests.support import BYTES, chat, chats, curve, messages_of
from tests.train.families import load_as_saved, save_model

META = torch.device("meta")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.largest = Counter(), 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        self.operators[function.overloadpacket.__name__] += 1
        self.largest = max([self.largest, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


@pytest.fixture
def on_meta(ready, monkeypatch):
    """A trainer whose model has passed its probes, and then lost its values. Reading one back would raise."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(optim, "_CHUNK", dict.fromkeys(optim._CHUNK, 2**10))
    monkeypatch.setattr(optim, "_NOISE_SIZE", 2**10)

    def make(**values):
        run = ready(**{"precision": "bf16", "batch_size": 999} | values)
        objective = run.trainer._objective
        assert run.model.module.paths.varlen_attention
        monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)  # It keeps ties.
        run.model.module.to(META).device = META
        choices = run.trainer.choices
        monkeypatch.setattr(type(run.job), "choose", lambda *_: (run.job.memory, choices))
        meta = trainer.Trainer(dataclasses.replace(run.job, ranks=Ranks(device=META)), run.model, objective)
        meta.first_items = run.batch.items
        return meta

    return make


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("llama", {"master_weights": "bf16"}),
        ("qwen3", {"master_weights": "bf16", "gradient_checkpointing": True}),
        ("gemma3", {"lora_rank": 2, "master_weights": "bf16"}),
        ("qwen3_moe", {"master_weights": "bf16", "config_overrides": {"output_router_logits": False}}),
    ],
)
def test_a_whole_step_reads_nothing_back_and_runs_on_the_flash_kernel(on_meta, family, name, values):
    meta = on_meta(model=family(name), microbatch_tokens=300, **values)
    batch = meta.lay_out(made_up([100, 150, 30, 170], 257))
    with Recorder() as seen:
        figures = meta.step(batch)
    assert figures.results.is_meta
    assert [each.input_ids.numel() % 128 for each in batch.microbatches] == [0, 0]
    assert seen.operators["_varlen_attn_backward"] == 2 * 2, "in each block of each pass"
    assert not [operator for operator in seen.operators if "scaled_dot_product" in operator]


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_so_does_a_step_of_preferences_whose_rows_share_a_prefix(on_meta, build, kind):
    pairs = [{"prompt": f"Now, what is {n} and {n}?", "chosen": str(2 * n), "rejected": "No."} for n in range(6)]
    meta = on_meta(url=build(pairs, BYTES, template="plain", kind=kind).url, master_weights="bf16", sft_weight=0.1)
    batch = meta.lay_out(meta.first_items)
    with Recorder() as seen:
        assert meta.step(batch).results.is_meta
    assert seen.operators["_varlen_attn_backward"] == 2 * len(batch.microbatches)
    assert all(len(each.tree.key_places) > each.input_ids.numel() for each in batch.microbatches)


def test_so_does_a_step_under_a_teacher(on_meta, family):
    meta = on_meta(teacher=family("qwen3"), master_weights="bf16")
    assert meta.step(meta.lay_out(meta.first_items)).results.is_meta


def test_a_step_with_fp32_masters_reads_nothing_back(ready):
    """The fused optimizer and autocast have no meta kernels, so here the operators that would read are counted."""
    run = ready(precision="bf16", master_weights="fp32")
    with Recorder() as seen:
        run.trainer.step(run.batch)
    assert seen.operators["_fused_adamw_"]
    assert not seen.operators.keys() & {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "_unique2"}


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_no_tensor_grows_with_the_square_of_a_pass(on_meta, family, name):
    meta, largest = on_meta(model=family(name), master_weights="bf16", microbatch_tokens=2**17), []
    for rows in (1, 4):
        (batch,) = meta.lay_out(made_up([2**14] * rows, 257)).microbatches
        with Recorder() as seen:
            meta.forward_backward([batch], 1)
        largest.append(seen.largest)
    assert largest[0] <= 257 * 2**14
    assert largest[1] <= 4 * largest[0]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values"), [("llama", {}), ("qwen3", {"lora_rank": 2, "gradient_checkpointing": True})]
)
def test_30_steps_compile_each_function_at_most_twice_with_no_graph_break(tune, family, compiler, name, values):
    counters.clear()
    limits = {"recompile_limit": 2, "fail_on_recompile_limit_hit": True}
    with messages_of() as messages, torch._dynamo.config.patch(limits):
        options = {"max_steps": 30, "eval_every": 10, "precision": "auto", "batch_size": 5, "microbatch_tokens": 300}
        out = tune(model=family(name), compile=True, **options | values).out
    assert any("compile: true" in line for line in messages), messages
    assert len(set(curve(out, "tokens"))) > 20
    assert not counters["graph_break"]
    assert 2 <= counters["stats"]["unique_graphs"] <= 4, "a block and the head"


def test_a_loss_is_read_a_step_late_and_the_log_is_the_same(tune, monkeypatch):
    at_once = tune("a", max_steps=7, eval_every=3).out
    monkeypatch.setattr(trainer, "STEPS_AHEAD", dict.fromkeys(trainer.STEPS_AHEAD, 1))
    late = tune("b", max_steps=7, eval_every=3).out
    for name in ("step", "loss", "val_loss", "grad_norm"):
        assert curve(late, name) == pytest.approx(curve(at_once, name), rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("values", [{}, {"master_weights": "bf16", "precision": "bf16"}])
def test_a_loss_that_is_not_finite_is_traced_to_its_row_though_a_later_step_is_queued(
    tune, build, family, tmp_path, monkeypatch, values
):
    monkeypatch.setattr(trainer, "STEPS_AHEAD", dict.fromkeys(trainer.STEPS_AHEAD, 1))
    data = build([*chats(11), chat("#", "Yes.")], BYTES, template="plain")
    model = load_as_saved(family("llama"))
    model.get_input_embeddings().weight.data[data.rows[-1]["input_ids"][0]] = torch.nan
    with pytest.raises(SftError, match=r"loss is not finite at step \d, in the rows from \S+jsonl:12\. "):
        tune(url=data.url, model=save_model(lambda: model, tmp_path / "nan"), max_steps=9, **values)


@pytest.mark.gpu
def test_a_model_is_built_with_no_dataset(family):
    ranks = Ranks()
    built = build_model(PretrainedModel(family("qwen3")), ModelSpec(lora=Lora(rank=2)), ranks)
    assert (built.notes, built.module.paths.use_chunked_loss, built.module.paths.supports_packing) == ([], True, True)
    assert all("lora_" in name for name in built.trainable.trained())


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("values", [{}, {"lora_rank": 2}, {"master_weights": "bf16"}])
def test_a_step_never_waits_for_the_gpu(ready, values):
    run = ready(precision="auto", **values)
    run.trainer.step(run.batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = run.trainer.step(run.trainer.lay_out(run.batch.items))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.ended.seconds_since(figures.ended) == 0 < figures.results[0]


@needs_gpu
@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_of_memory_redoes_the_step(ready):
    run = ready(precision="auto", batch_size=9999, microbatch_tokens=10**6)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        figures = run.trainer.step(run.trainer.lay_out(made_up([200] * 5000, 257)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.trainer.choices.plan.microbatch_tokens < figures.tokens == 10**6
