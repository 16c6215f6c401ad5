"""Tiny models with random weights, of real architectures. Their tokenizer has one token a byte."""

import json
import os
import shutil
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from sft_core.train.trainer import Trainer
from tests.support import BYTES

BUILDS_KERNELS = bool(torch.cuda.is_available() or os.environ.get("SFT_TEST_INDUCTOR"))
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 3,
}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 28, "patch_size": 14}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}


def _llava(model, config, text, tower, **options):
    return lambda: model(config(text_config=SIZES | text, vision_config=TOWER | tower, **options))


def _text(model, **options):
    return lambda **more: model(model.config_class(**SIZES | options | more))


FAMILIES = {
    "llama": _text(tf.LlamaForCausalLM),
    "qwen3": _text(tf.Qwen3ForCausalLM, tie_word_embeddings=True),
    "gemma2": _text(tf.Gemma2ForCausalLM, final_logit_softcapping=2.0, sliding_window=6),
    "gemma3": _llava(
        tf.Gemma3ForConditionalGeneration,
        tf.Gemma3Config,
        {"sliding_window": 6},
        {"num_hidden_layers": 1},
        mm_tokens_per_image=1,
    ),
    "granite": _text(tf.GraniteForCausalLM, logits_scaling=4.0),
    "mistral3": _llava(
        tf.Mistral3ForConditionalGeneration,
        tf.Mistral3Config,
        {"model_type": "mistral"},
        {"model_type": "pixtral", "num_hidden_layers": 1},
        image_token_index=300,
    ),
    "qwen3_moe": _text(tf.Qwen3MoeForCausalLM, num_experts=4, moe_intermediate_size=16, **EXPERTS),
    "gpt_oss": _text(tf.GptOssForCausalLM, num_local_experts=4, num_experts_per_tok=2, sliding_window=6),
    "falcon_h1": _text(
        tf.FalconH1ForCausalLM,
        mamba_d_ssm=16,
        mamba_n_heads=2,
        mamba_d_state=4,
        mamba_chunk_size=8,
        lm_head_multiplier=0.5,
    ),
    "qwen3_5": _llava(
        tf.Qwen3_5ForConditionalGeneration,
        tf.Qwen3_5Config,
        {
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        },
        {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4},
    ),
    "phi": _text(tf.PhiForCausalLM),
    "bamba": _text(
        tf.BambaForCausalLM, mamba_n_heads=2, mamba_d_state=4, attn_layer_indices=[1], z_loss_coefficient=0.1
    ),
}


def save_family(name, folder, max_shard_size="1GB", **options):
    return save_model(lambda: FAMILIES[name](**options), folder, max_shard_size)


def save_model(make, folder, max_shard_size="1GB"):
    torch.manual_seed(0)
    model = make()
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    for path in BYTES.glob("tokenizer*"):
        shutil.copy(path, folder)
    if hasattr(model.config, "vision_config"):
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": False}))
    return str(folder)


def weights(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


def rewrite(folder, change):
    save_file(change(weights(folder)), Path(folder, "model.safetensors"), {"format": "pt"})


def gemma3_as_published(folder):
    """Its tower has a level in its names that transformers 5 drops."""
    save_family("gemma3", folder)
    old, new = "vision_tower.", "vision_tower.vision_model."
    rewrite(folder, lambda all: {name.replace(new, old).replace(old, new): tensor for name, tensor in all.items()})
    return str(folder)


def layout_of(folder):
    """The file, type and shape of each stored tensor."""
    return {
        name: (path.name, tensor.dtype, tensor.shape)
        for path in Path(folder).glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def load_as_saved(folder, **options):
    (name,) = tf.AutoConfig.from_pretrained(folder).architectures
    model, found = getattr(tf, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


def loss_of(model, rows):
    """The model's own, for each row alone."""
    pairs = [(torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])) for row in rows]
    counts = [int((labels[0, 1:] >= 0).sum()) for _, labels in pairs]
    losses = [model(ids, labels=labels).loss.item() for ids, labels in pairs]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def limit_memory(patch, tokens, from_step=0):
    """A trainer's pass of more tokens runs out of memory, halfway back, when some gradients are made."""
    forward_backward = Trainer.forward_backward

    def limited(trainer, *arguments):
        def fail(gradient):
            if gradient.shape[:2].numel() > tokens and trainer.steps_done >= from_step:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        def watch(_, __, output):
            output.register_hook(fail)

        with trainer._module.model.model.layers[0].mlp.register_forward_hook(watch):
            return forward_backward(trainer, *arguments)

    patch.setattr(Trainer, "forward_backward", limited)
