"""Stacks of layers. Where the norms come first, a stack ends with one more."""

from collections.abc import Sequence

from flax import nnx
from jax import Array

from jax_ops.nn._checks import check_integer, check_sequence
from jax_ops.nn._layers.attention import AttentionOptions
from jax_ops.nn._layers.branches import make_norm
from jax_ops.nn._layers.cache import DecoderCache
from jax_ops.nn._layers.options import DecoderConfig, DecoderPositions
from jax_ops.nn._layers.transformer import DecoderLayer, EncoderLayer

type PerLayer[T] = T | Sequence[T | None] | None


class EncoderStack(nnx.Module):
    def __init__(self, config: DecoderConfig, layers: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layers = nnx.List([EncoderLayer(config, rngs=rngs) for _ in range(layers)])
        self.norm = make_norm(config, config.width) if config.norm_first else None

    def __call__(
        self, x: Array, visible: Array | None, bias: Array | None, rngs: nnx.Rngs | None
    ) -> Array:
        for layer in self.layers:
            x = layer(x, visible, bias, rngs)
        return x if self.norm is None else self.norm(x)


class DecoderStack(nnx.Module):
    """Decoder layers that share a memory, run on a whole sequence or stepped by chunks.

    `positions`, `self_options` and `cross_options` are one value for all layers, or a list with
    one for each.
    """

    def __init__(self, config: DecoderConfig, layers: int, *, rngs: nnx.Rngs) -> None:
        check_integer("layers", layers, 1)
        self.config = config
        self.layers = nnx.List([DecoderLayer(config, rngs=rngs) for _ in range(layers)])
        self.norm = make_norm(config, config.width) if config.norm_first else None

    def start_cache(
        self,
        memory: Array,
        capacity: int,
        *,
        memory_visible: Array | None = None,
        memory_start: int | Array = 0,
        start: int | Array = 0,
        positions: PerLayer[DecoderPositions] = None,
    ) -> DecoderCache:
        """Projects `memory`, `[batch, slots, memory_width]`, and makes room for `capacity` tokens.

        `memory_start` and `start` are the absolute positions of the first slot of the memory and of
        the decoder's first token.
        """
        projected = tuple(
            layer.project_memory(memory, memory_visible, start=memory_start, positions=own)
            for layer, own in zip(self.layers, self._each("positions", positions), strict=True)
        )
        past = tuple(layer.empty_past(len(memory), capacity, start=start) for layer in self.layers)
        return DecoderCache(past, projected)

    def step(
        self,
        x: Array,
        cache: DecoderCache,
        *,
        visible: Array | None = None,
        positions: PerLayer[DecoderPositions] = None,
        self_options: PerLayer[AttentionOptions] = None,
        cross_options: PerLayer[AttentionOptions] = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Array, DecoderCache]:
        """Runs the next chunk, `[batch, rows, width]`; returns its output and the longer cache."""
        if not len(cache.past) == len(cache.memory) == len(self.layers):
            raise ValueError(
                f"cache holds {len(cache.past)} layers of past and {len(cache.memory)} of memory; "
                f"the stack has {len(self.layers)}"
            )
        each_positions = self._each("positions", positions)
        each_self = self._each("self_options", self_options)
        each_cross = self._each("cross_options", cross_options)
        past = list(cache.past)
        for i, layer in enumerate(self.layers):
            x, past[i] = layer(
                x,
                past[i],
                cache.memory[i],
                visible=visible,
                positions=each_positions[i],
                self_options=each_self[i],
                cross_options=each_cross[i],
                rngs=rngs,
            )
        return x if self.norm is None else self.norm(x), DecoderCache(tuple(past), cache.memory)

    def __call__(
        self,
        x: Array,
        memory: Array,
        *,
        visible: Array | None = None,
        memory_visible: Array | None = None,
        memory_start: int | Array = 0,
        start: int | Array = 0,
        positions: PerLayer[DecoderPositions] = None,
        self_options: PerLayer[AttentionOptions] = None,
        cross_options: PerLayer[AttentionOptions] = None,
        rngs: nnx.Rngs | None = None,
    ) -> Array:
        """Runs a whole sequence, `[batch, length, width]`."""
        check_sequence("x", x, self.config.width)
        cache = self.start_cache(
            memory,
            x.shape[1],
            memory_visible=memory_visible,
            memory_start=memory_start,
            start=start,
            positions=positions,
        )
        output, _ = self.step(
            x,
            cache,
            visible=visible,
            positions=positions,
            self_options=self_options,
            cross_options=cross_options,
            rngs=rngs,
        )
        return output

    def _each[T](self, name: str, value: PerLayer[T]) -> Sequence[T | None]:
        if not isinstance(value, Sequence):
            return [value] * len(self.layers)
        if len(value) != len(self.layers):
            raise ValueError(
                f"{name} has {len(value)} entries; the stack has {len(self.layers)} layers"
            )
        return value
