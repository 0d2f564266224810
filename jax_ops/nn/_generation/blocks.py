"""Block diffusion's loop: fill a block by previews, emit it, commit it."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._primitive import Implementation
from jax_ops._pytrees import exportable_pytree
from jax_ops.block_diffusion import Ramp, pick


class BlockModel[State](Protocol):
    """What the loop needs of a model, which must also be a pytree. See `BlockDiffusionModel`."""

    def empty_state(self, batch: int, capacity: int) -> State: ...

    def commit(self, state: State, ids: Array, *, lengths: Array) -> State: ...

    def _carried_preview(
        self, state: State, ids: Array, lengths: Array, top_p: float
    ) -> tuple[State, Array]: ...


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class BlockDiffusionOutput:
    """The responses of `BlockDiffusionModel.generate`.

    Attributes:
        tokens: `[B, max_new_tokens]`, with the mask id past `lengths`.
        lengths: `[B]`. A stop id is not part of its response.
        passes: Like `tokens`: which pass over its block fixed each, from 1, or 0 past `lengths`.
    """

    tokens: Array
    lengths: Array
    passes: Array


@dataclasses.dataclass(frozen=True)
class Options:
    vocab_size: int
    mask_id: int
    max_new_tokens: int
    block_size: int
    threshold: float
    top_p: float
    stop_ids: tuple[int, ...]
    frequency: float
    presence: float
    repetition: float
    forbid: tuple[int, ...]
    implementation: Implementation


class _Progress(NamedTuple):
    state: Any
    output: BlockDiffusionOutput
    counts: Array  # [B, vocab]
    running: Array  # [B]
    start: Array  # Where the next block goes in the response.


class _Block(NamedTuple):
    state: Any
    tokens: Array  # [B, T]
    passes: Array
    last_pass: Array


@functools.partial(jax.jit, static_argnames="options")
def decode(
    model: BlockModel[Any],
    ids: Array,
    lengths: Array,
    ramps: tuple[Ramp, ...],
    options: Options,
) -> BlockDiffusionOutput:
    (batch, prompt_rows), limit = ids.shape, options.max_new_tokens
    room = limit + -limit % options.block_size
    start = _Progress(
        state=model.commit(model.empty_state(batch, prompt_rows + room), ids, lengths=lengths),
        output=BlockDiffusionOutput(
            tokens=jnp.full((batch, room), options.mask_id, jnp.int32),
            lengths=jnp.zeros(batch, jnp.int32),
            passes=jnp.zeros((batch, room), jnp.int32),
        ),
        counts=jnp.zeros((batch, options.vocab_size), jnp.int32),
        running=jnp.ones(batch, bool),
        start=jnp.int32(0),
    )

    def advance(progress: _Progress) -> _Progress:
        return _emit(model, progress, _fill(model, progress, ramps, options), options)

    output = lax.while_loop(lambda progress: jnp.any(progress.running), advance, start).output
    return BlockDiffusionOutput(output.tokens[:, :limit], output.lengths, output.passes[:, :limit])


def _fill(
    model: BlockModel[Any], progress: _Progress, ramps: tuple[Ramp, ...], options: Options
) -> _Block:
    """Previews a block of masks until no running example has one left."""
    mask_id, size = options.mask_id, options.block_size

    def is_open(block: _Block) -> Array:
        return (block.tokens == mask_id) & progress.running[:, None]

    def one_pass(block: _Block) -> _Block:
        masked = is_open(block)
        lengths = jnp.where(jnp.any(masked, 1), jnp.int32(size), 0)
        state, logits = model._carried_preview(block.state, block.tokens, lengths, options.top_p)
        ids, confidence = pick(
            logits,
            progress.counts,
            progress.output.lengths,
            frequency=options.frequency,
            presence=options.presence,
            repetition=options.repetition,
            forbid=options.forbid,
            ramps=ramps,
            implementation=options.implementation,
        )
        # Every pass fixes a token, even of NaN confidence, so the loop ends.
        confidence = jnp.where(masked, jnp.nan_to_num(confidence), -1)
        is_best = jnp.arange(size)[None] == jnp.argmax(confidence, 1, keepdims=True)
        fixed, count = masked & (is_best | (confidence > options.threshold)), block.last_pass + 1
        return _Block(
            state, jnp.where(fixed, ids, block.tokens), jnp.where(fixed, count, block.passes), count
        )

    masks = jnp.full((len(progress.running), size), mask_id, jnp.int32)
    start = _Block(progress.state, masks, jnp.zeros_like(masks), jnp.int32(0))
    return lax.while_loop(lambda block: jnp.any(is_open(block)), one_pass, start)


def _emit(
    model: BlockModel[Any], progress: _Progress, block: _Block, options: Options
) -> _Progress:
    """Adds the block to the responses, and commits it for the examples that go on."""
    size, old = options.block_size, progress.output
    is_stop = jnp.isin(block.tokens, jnp.array(options.stop_ids, jnp.int32))
    emitted = (jnp.cumsum(is_stop, 1) == 0) & progress.running[:, None]
    emitted &= jnp.arange(size, dtype=jnp.int32)[None] < options.max_new_tokens - progress.start

    def written(whole: Array, part: Array, filler: int) -> Array:
        part = jnp.where(emitted, part, filler)
        return lax.dynamic_update_slice_in_dim(whole, part, progress.start, 1)

    output = BlockDiffusionOutput(
        tokens=written(old.tokens, block.tokens, options.mask_id),
        lengths=old.lengths + jnp.sum(emitted, 1, dtype=jnp.int32),
        passes=written(old.passes, block.passes, 0),
    )
    running = emitted[:, -1] & (output.lengths < options.max_new_tokens)
    return _Progress(
        state=model.commit(block.state, block.tokens, lengths=jnp.where(running, size, 0)),
        output=output,
        counts=jax.vmap(lambda counts, ids: counts.at[ids].add(1))(progress.counts, block.tokens),
        running=running,
        start=progress.start + size,
    )
