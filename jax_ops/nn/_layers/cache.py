"""The caches of a whole decoder stack."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jax_ops._kv_cache import KVCache
from jax_ops._pytrees import exportable_pytree


@exportable_pytree
@dataclasses.dataclass(frozen=True)
class DecoderCache:
    """For each layer, the decoder's own `past` and the projected `memory` of the encoder.

    Methods mean what they do on a `KVCache`. `repeat` and `reorder` act on both halves; the others
    act on the past and keep the memory. Without cross-attention, `memory` is empty.
    """

    past: tuple[KVCache, ...]
    memory: tuple[KVCache, ...]

    @property
    def length(self) -> Array:
        return self.past[0].length

    @property
    def capacity(self) -> int:
        return self.past[0].capacity

    @property
    def position(self) -> Array:
        return self.past[0].position

    @property
    def valid(self) -> Array:
        return jnp.stack([cache.valid for cache in (*self.past, *self.memory)]).all(axis=0)

    def repeat(self, beams: int) -> "DecoderCache":
        return self._on_both(lambda cache: cache.repeat(beams))

    def reorder(self, parents: Array) -> "DecoderCache":
        return self._on_both(lambda cache: cache.reorder(parents))

    def hide(self, mask: Array) -> "DecoderCache":
        return self._on_past(lambda cache: cache.hide(mask))

    def truncate(self, length: int | Array) -> "DecoderCache":
        return self._on_past(lambda cache: cache.truncate(length))

    def clear(self, *, start: int | Array = 0) -> "DecoderCache":
        """Forgets every token and any overflow. The next token stands at position `start`."""

        def cleared(cache: KVCache) -> KVCache:
            # `KVCache.empty` would lose the beams, and `truncate` alone keep a dropped prefix.
            return dataclasses.replace(
                cache.truncate(0),
                _start=jnp.array(jnp.broadcast_to(start, cache.length.shape), jnp.int32),
                _valid=jnp.ones_like(cache._valid),
            )

        return self._on_past(cleared)

    def drop_prefix(self, count: int | Array) -> "DecoderCache":
        return self._on_past(lambda cache: cache.drop_prefix(count))

    def grow(self, capacity: int) -> "DecoderCache":
        return self._on_past(lambda cache: cache.grow(capacity))

    def _on_past(self, change: Callable[[KVCache], KVCache]) -> "DecoderCache":
        return DecoderCache(tuple(map(change, self.past)), self.memory)

    def _on_both(self, change: Callable[[KVCache], KVCache]) -> "DecoderCache":
        return DecoderCache(tuple(map(change, self.past)), tuple(map(change, self.memory)))
