"""A small instance of every public module, and what is computed with it.

fixtures/states/ holds their states and outputs as commit 8e5858b saved them. Those files stand for
users' own, so they are never written again. To add a case's file:

python -m tests.nn.saved_states NAME...
"""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops import nn
from tests.encoder_decoder import cases

FOLDER = Path(__file__).parent / "fixtures" / "states"

CLASSIC = nn.DecoderConfig(width=8, heads=2, hidden_width=10, norm_first=False)
MODERN = nn.DecoderConfig(
    width=8,
    heads=4,
    kv_heads=2,
    head_dim=4,
    hidden_width=10,
    memory_width=6,
    memory_norm=True,
    norm="rms",
    activation="silu",
    gated=True,
    use_bias=False,
)
BLOCKS = nn.BlockDiffusionConfig(
    vocab_size=13,
    mask_id=11,
    width=8,
    layers=2,
    attention_layers=[1],
    key_heads=1,
    key_width=4,
    value_heads=2,
    value_width=4,
    attention_heads=2,
    kv_heads=1,
    head_width=8,
    rope_base=10,
    experts=4,
    top_k=2,
    expert_width=6,
    shared_width=7,
)


def wave(*shape):
    """Inputs that do not depend on a random number generator's version."""
    return np.sin(np.arange(np.prod(shape)) ** 2 % 97).reshape(shape).astype(np.float32)


def adapted(model, targets, **options):
    nn.add_lora(model, rank=2, alpha=3, targets=targets, rngs=nnx.Rngs(0), **options)
    return model


def pretrained(name):
    return nn.load_pretrained(cases.FIXTURES / name)


def t5_with_an_encoder_table():
    model = pretrained("t5")
    model.encoder_embedding = nnx.data(nnx.Param(model.embedding[...]))
    return model


def run_pretrained(name, model):
    inputs, mask = cases.tiny_inputs(name)
    inputs = wave(*inputs.shape) if mask is None else np.arange(54).reshape(6, 9) % 23
    out = nn.generate(model, inputs, mask, max_new_tokens=5)
    return model(inputs, np.arange(18).reshape(6, 3), mask), out.sequences, out.scores


def run_stack(stack):
    memory = wave(2, 5, stack.config.memory_width or 8)
    return stack(wave(2, 3, 8), memory, memory_visible=np.arange(5) < np.array([[5], [2]]))


def run_layer(layer):
    x, past = layer(wave(2, 3, 8), layer.empty_past(2, 4), layer.project_memory(wave(2, 5, 8)))
    return x, past.contents()


def run_blocks(model):
    prompts, lengths = np.array([[5, 1, 7, 2, 9], [4, 6, 0, 0, 0]]), np.array([5, 2])
    state = model.commit(model.empty_state(2, 9), prompts, lengths=lengths)
    logits = model.preview(state, np.array([[11, 3, 11, 11], [8, 11, 11, 2]]))
    if model.config.dtype != jnp.float32:
        return logits
    return logits, model.generate(prompts, lengths=lengths, max_new_tokens=6, block_size=4)


def run_match_attention(block):
    other = None if block.gate is None else wave(4, 5, 8)
    return block(wave(4, 4, 8), 1.5 + wave(4, 4, 2, 2), other)


def built(kind, *args, **options):
    return lambda: nnx.eval_shape(lambda: kind(*args, **options, rngs=nnx.Rngs(0)))


EVERY_TARGET = ["query", "key", "value", "output", "up", "gate", "down"]
IN_BFLOAT16 = {"dtype": jnp.bfloat16}

# For each name, a function that makes the module and one that runs it.
CASES = {
    "t5": (t5_with_an_encoder_table, functools.partial(run_pretrained, "t5")),
    "flan_lora": (
        lambda: adapted(pretrained("flan"), EVERY_TARGET, layers=[0]),
        functools.partial(run_pretrained, "flan"),
    ),
    "bart": (lambda: pretrained("bart"), functools.partial(run_pretrained, "bart")),
    "whisper_lora": (
        lambda: adapted(pretrained("whisper"), ["query", "decoder.value"], rank_stabilized=True),
        functools.partial(run_pretrained, "whisper"),
    ),
    "layer": (built(nn.DecoderLayer, CLASSIC), run_layer),
    "stack_lora": (lambda: adapted(built(nn.DecoderStack, MODERN, 2)(), EVERY_TARGET), run_stack),
    "stack_bfloat16": (
        built(nn.DecoderStack, dataclasses.replace(CLASSIC, **IN_BFLOAT16), 1),
        run_stack,
    ),
    "block_diffusion": (built(nn.BlockDiffusionModel, BLOCKS), run_blocks),
    "block_diffusion_bfloat16": (
        built(nn.BlockDiffusionModel, dataclasses.replace(BLOCKS, **IN_BFLOAT16)),
        run_blocks,
    ),
    "match_attention": (built(nn.MatchAttention, 8, 2), run_match_attention),
    "match_attention_across": (
        built(nn.MatchAttention, 8, 2, cross_view=True),
        run_match_attention,
    ),
    "pyramid_cell": (built(nn.PyramidCell, 6, 4, 4, 2), lambda cell: cell(wave(4, 4, 6), 2)),
}


def labelled_state(model):
    """Every variable, under a label of its path, its class and its dtype."""
    return {
        f"{'.'.join(map(str, path))} {type(x).__name__} {x.dtype}": x
        for path, x in nnx.to_flat_state(nnx.state(model))
    }


def outputs_of(name, model):
    with jax.default_matmul_precision("highest"):
        return jax.tree.leaves(jax.jit(CASES[name][1])(model))


def storable(x):
    """NumPy's files have no bfloat16."""
    return np.asarray(x, np.float32 if x.dtype == jnp.bfloat16 else x.dtype)


def save(name):
    rng = np.random.default_rng(0)
    model = jax.tree.map(
        lambda x: jnp.asarray(rng.normal(0, 0.5, x.shape), x.dtype), CASES[name][0]()
    )
    arrays = {label: storable(x[...]) for label, x in labelled_state(model).items()}
    arrays |= {f"output {i}": storable(x) for i, x in enumerate(outputs_of(name, model))}
    with open(FOLDER / f"{name}.npz", "xb") as file:
        np.savez_compressed(file, **arrays)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        save(name)
