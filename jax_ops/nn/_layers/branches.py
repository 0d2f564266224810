"""The residual branches of a transformer layer: attention and feed-forward, each with its norm."""

import functools

from flax import nnx
from jax import Array

from jax_ops.nn._layers.attention import Attention
from jax_ops.nn._layers.dropout import dropout
from jax_ops.nn._layers.feed_forward import feed_forward
from jax_ops.nn._layers.norm import Norm
from jax_ops.nn._layers.options import DecoderConfig
from jax_ops.nn._layers.projection import Projection


def make_norm(config: DecoderConfig, width: int) -> Norm:
    return Norm(
        width,
        centered=config.norm == "layer",
        epsilon=config.epsilon,
        dtype=config.dtype,
        param_dtype=config.param_dtype,
    )


def _make_projection(
    config: DecoderConfig, rngs: nnx.Rngs, inputs: int, outputs: int
) -> Projection:
    return Projection(
        inputs,
        outputs,
        use_bias=config.use_bias,
        dtype=config.dtype,
        param_dtype=config.param_dtype,
        rngs=rngs,
    )


class Branch(nnx.Module):
    """Runs as `leave(x, f(enter(x)))`, with the norm on whichever side the config puts it."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.norm = make_norm(config, config.width)

    def enter(self, x: Array) -> Array:
        return self.norm(x) if self.config.norm_first else x

    def leave(self, x: Array, update: Array, rngs: nnx.Rngs | None = None) -> Array:
        x = x + dropout(update, self.config.dropout, rngs)
        return x if self.config.norm_first else self.norm(x)


class FeedForwardBranch(Branch):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        projection = functools.partial(_make_projection, config, rngs)
        self.up = projection(config.width, config.hidden_width)
        self.gate = projection(config.width, config.hidden_width) if config.gated else None
        self.down = projection(config.hidden_width, config.width)

    def __call__(self, x: Array, rngs: nnx.Rngs | None = None) -> Array:
        update = feed_forward(
            self.enter(x),
            up=self.up,
            gate=self.gate,
            down=self.down,
            activation=self.config.activation,
            hidden_dropout=self.config.hidden_dropout,
            rngs=rngs,
        )
        return self.leave(x, update, rngs)


class AttentionBranch(Branch, Attention):
    def __init__(self, config: DecoderConfig, source_width: int, rngs: nnx.Rngs) -> None:
        Branch.__init__(self, config)
        Attention.__init__(
            self,
            width=config.width,
            source_width=source_width,
            heads=config.heads,
            kv_heads=config.kv_heads or config.heads,
            head_dim=config.head_dim or config.width // config.heads,
            projection=functools.partial(_make_projection, config, rngs),
            scale=config.scale,
            implementation=config.implementation,
        )
