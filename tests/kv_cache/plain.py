"""A cache that simply copies, and attention to it, in NumPy and double precision."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class CopyingCache:
    """Holds only the filled slots: key and value `[batch, length, kv_heads, dim]`."""

    key: np.ndarray
    value: np.ndarray
    visible: np.ndarray
    capacity: int
    start: int = 0

    @property
    def length(self):
        return self.key.shape[1]

    def _select(self, index, **changes):
        key, value, visible = self.key[index], self.value[index], self.visible[index]
        return dataclasses.replace(self, key=key, value=value, visible=visible, **changes)

    def append(self, key, value, visible):
        pairs = [(self.key, key), (self.value, value), (self.visible, visible)]
        return CopyingCache(*(np.concatenate(p, 1) for p in pairs), self.capacity, self.start)

    def repeat(self, beams):
        return self._select(np.arange(len(self.key) * beams) // beams)

    def reorder(self, parents):
        if parents.ndim == 2:
            parents = parents + parents.shape[1] * np.arange(len(parents))[:, None]
        return self._select(parents.ravel())

    def hide(self, mask):
        return dataclasses.replace(self, visible=self.visible & ~mask[:, : self.length])

    def truncate(self, length):
        return self._select(np.s_[:, :length])

    def drop_prefix(self, count):
        return self._select(np.s_[:, count:], start=self.start + count)

    def grow(self, capacity):
        return dataclasses.replace(self, capacity=capacity)

    def contents(self):
        return [
            np.pad(x, [(0, (self.capacity - self.length) * (i == 1)) for i in range(x.ndim)])
            for x in (self.key, self.value, self.visible)
        ]


def attention(query, cache, *, bias=0.0, mask=True, scale=None, is_causal=False, window=None):
    """Each query reads only the slots that it sees, so nothing else can reach its result."""
    query, key, value = (np.asarray(x, np.float64) for x in (query, cache.key, cache.value))
    batch, rows, heads, dim = query.shape
    bias, mask = (
        np.broadcast_to(x, (batch, heads, rows, cache.capacity))[..., : cache.length]
        for x in (np.asarray(bias, np.float64), mask)
    )
    behind = np.arange(cache.length - rows, cache.length)[:, None] - np.arange(cache.length)
    left, right = window or (np.inf, np.inf)
    seen = mask & (bias > -np.inf) & cache.visible[:, None, None]
    seen &= (behind <= left) & (behind >= (0 if is_causal else -right))
    out = np.zeros(query.shape)
    for b, h, t in np.argwhere(seen.any(-1)):
        slots = (b, seen[b, h, t], h * key.shape[2] // heads)
        scores = key[slots] @ query[b, t, h] * (dim**-0.5 if scale is None else scale)
        scores += bias[b, h, t, slots[1]]
        weights = np.exp(scores - scores.max())
        out[b, t, h] = weights @ value[slots] / weights.sum()
    return out
