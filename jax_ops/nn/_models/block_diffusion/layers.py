"""One layer of the model: a mixer, then the experts."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jax_ops import block_diffusion
from jax_ops._kv_cache import KVCache
from jax_ops.block_diffusion import DeltaParams, DeltaState, PreviewParams
from jax_ops.block_diffusion._arguments import widest
from jax_ops.block_diffusion._experts import moe_in_parts
from jax_ops.nn._layers.attention import Attention, AttentionOptions
from jax_ops.nn._layers.feed_forward import feed_forward
from jax_ops.nn._layers.norm import Norm
from jax_ops.nn._layers.projection import Projection
from jax_ops.nn._layers.rotary import Rotary
from jax_ops.nn._models.block_diffusion.config import BlockDiffusionConfig, matrix_dtype

# An `a` whose softplus is zero, and so whose decay is one.
_NO_DECAY = -1e4


@dataclasses.dataclass(frozen=True)
class Pass:
    """What every layer needs to know of one run over some rows.

    Attributes:
        lengths: `[B]`, how many of the rows count.
        positions: `[B]`, the position of the first row.
        top_p: That of the expert coreset.
    """

    commits: bool
    lengths: Array
    positions: Array
    top_p: float = 1.0

    def is_live(self, rows: int) -> Array:
        return jnp.arange(rows)[None] < self.lengths[:, None]


def linear(config: BlockDiffusionConfig, inputs: int, outputs: int, rngs: nnx.Rngs) -> Projection:
    dtype, kept = config.dtype, matrix_dtype(config)
    return Projection(inputs, outputs, use_bias=False, dtype=dtype, param_dtype=kept, rngs=rngs)


def rms_norm(config: BlockDiffusionConfig, width: int) -> Norm:
    return Norm(
        width,
        centered=False,
        epsilon=config.eps,
        dtype=config.dtype,
        param_dtype=jnp.float32,
        rounds_weights=True,
        is_offset=config.offset_norms,
    )


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: BlockDiffusionConfig, rngs: nnx.Rngs) -> None:
        self.config, self.implementation = config, config.implementation
        heads, values = config.value_heads, config.value_heads * config.value_width
        channels = 2 * config.key_heads * config.key_width + values
        self.qkv = linear(config, config.width, channels, rngs)
        self.z = linear(config, config.width, values, rngs)
        self.a = linear(config, config.width, heads, rngs)
        self.b = linear(config, config.width, heads, rngs)
        self.out = linear(config, values, config.width, rngs)

        def filter_of(taps: int) -> Array:
            return rngs.params.normal((channels, taps), jnp.float32) / math.sqrt(config.taps)

        def per_head(value: Any) -> nnx.Param:
            return nnx.Param(jnp.full(heads, value, jnp.float32))

        self.taps = nnx.Param(filter_of(config.taps))
        # The heads start with memories that last from about one row to about a hundred.
        self.a_log = per_head(np.linspace(-4.5, 0, heads))
        self.dt_bias = per_head(0)
        self.norm = nnx.Param(jnp.ones(config.value_width, jnp.float32))
        self.right_taps = nnx.Param(filter_of(config.taps - 1))
        self.logit_scale = per_head(math.sqrt(config.key_width))
        # The history slot starts with the weight of the whole block, at any length.
        self.history_bias = per_head(math.log(32))
        self.history_slope = per_head(1)

    def empty_state(self, batch: int, capacity: int) -> DeltaState:
        config = self.config
        memory = (batch, config.value_heads, config.key_width, config.value_width)
        ring = (batch, config.taps - 1, self.taps.shape[0])
        return DeltaState(jnp.zeros(ring, config.dtype), jnp.zeros(memory, jnp.float32))

    def __call__(self, state: DeltaState, x: Array, run: Pass) -> tuple[DeltaState, Array]:
        config = self.config
        z = self.z(x).reshape(*x.shape[:2], config.value_heads, config.value_width)
        decays = run.commits or config.history_decay
        a = self.a(x) if decays else jnp.full(z.shape[:3], _NO_DECAY, z.dtype)
        inputs = state, self.qkv(x), z, a
        options: dict[str, Any] = {
            "lengths": run.lengths,
            "eps": config.eps,
            "implementation": self.implementation,
        }
        if run.commits:
            params = self.record(DeltaParams)
            state, y = block_diffusion.commit(*inputs, self.b(x), params, **options)
        else:
            records = self.record(DeltaParams), self.record(PreviewParams)
            y = block_diffusion.preview(*inputs, *records, **options)
        return state, self.out(jax.lax.collapse(y, 2))

    def record[R](self, kind: type[R]) -> R:
        """The parameters that have the names of the fields of `kind`."""
        return kind(**{name: getattr(self, name)[...] for name in kind.__annotations__})


class BlockAttention(Attention):
    """Has normalised queries and keys, and rotary positions. A preview sees its whole block."""

    output_name: ClassVar = "out"

    def __init__(self, config: BlockDiffusionConfig, rngs: nnx.Rngs) -> None:
        super().__init__(
            width=config.width,
            source_width=config.width,
            heads=config.attention_heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_width,
            projection=functools.partial(linear, config, rngs=rngs),
            head_norm=functools.partial(rms_norm, config),
            is_gated=config.gated_attention,
            implementation=config.implementation,
        )
        self.rotary = Rotary.geometric(config.rotary_width or config.head_width, config.rope_base)

    def empty_state(self, batch: int, capacity: int) -> KVCache:
        return self.empty_cache(batch, capacity)

    def __call__(self, cache: KVCache, x: Array, run: Pass) -> tuple[KVCache, Array]:
        place = functools.partial(self.rotary, first=run.positions)
        query, gate, extended = self.extend(x, cache, run.is_live(x.shape[1]), place)
        y = self.attend(query, extended, None, AttentionOptions(is_causal=run.commits), gate)
        # Handing back the same buffers, not the old cache, lets a loop of previews copy nothing.
        return extended if run.commits else extended.truncate(cache.length), y


class Experts(nnx.Module):
    """The routed experts, plus a shared one behind a sigmoid."""

    def __init__(self, config: BlockDiffusionConfig, rngs: nnx.Rngs) -> None:
        self.top_k, self.implementation = config.top_k, config.implementation
        # How many devices share the experts. Automatic mesh axes do not show in a traced array.
        self.parts = 1

        def matrices(inputs: int, outputs: int) -> nnx.Param:
            weights = rngs.params.normal((config.experts, inputs, outputs), jnp.float32)
            return nnx.Param((weights / math.sqrt(inputs)).astype(matrix_dtype(config)))

        self.router = linear(config, config.width, config.experts, rngs)
        self.gate = matrices(config.width, config.expert_width)
        self.up = matrices(config.width, config.expert_width)
        self.down = matrices(config.expert_width, config.width)
        self.shared_gate = linear(config, config.width, config.shared_width, rngs)
        self.shared_up = linear(config, config.width, config.shared_width, rngs)
        self.shared_down = linear(config, config.shared_width, config.width, rngs)
        self.shared_weight = linear(config, config.width, 1, rngs)

    def __call__(self, x: Array, run: Pass, capture: bool) -> Array:
        logits, is_live = self.router(x), run.is_live(x.shape[1])[..., None]
        if capture:
            rows = jnp.where(is_live, jnp.concatenate([x, logits], -1), 0)
            self.sow(nnx.Intermediate, "calibration", rows.reshape(-1, rows.shape[-1]))
        logits = block_diffusion.expert_coreset(
            logits, self.top_k, run.top_p, lengths=run.lengths, implementation=self.implementation
        )
        # Padding and finished examples then cost no reads of weights.
        logits = jnp.where(is_live, logits, -jnp.inf)
        weights = [w[...].astype(widest(w[...], x)) for w in (self.gate, self.up, self.down)]
        y = moe_in_parts(
            x,
            logits,
            *weights,
            top_k=self.top_k,
            parts=self.parts,
            implementation=self.implementation,
        )
        return y + self.shared(x)

    def shared(self, x: Array) -> Array:
        y = feed_forward(
            x, up=self.shared_up, gate=self.shared_gate, down=self.shared_down, activation="silu"
        )
        return jax.nn.sigmoid(self.shared_weight(x)) * y


class Layer(nnx.Module):
    def __init__(self, config: BlockDiffusionConfig, attends: bool, rngs: nnx.Rngs) -> None:
        self.mixer_norm = rms_norm(config, config.width)
        self.mixer: Any = (BlockAttention if attends else GatedDeltaNet)(config, rngs)
        self.experts_norm = rms_norm(config, config.width)
        self.experts = Experts(config, rngs)

    def __call__[S](self, state: S, x: Array, run: Pass, capture: bool = False) -> tuple[S, Array]:
        state, mixed = self.mixer(state, self.mixer_norm(x), run)
        x += mixed
        return state, x + self.experts(self.experts_norm(x), run, capture)
