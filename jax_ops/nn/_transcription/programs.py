"""The compiled programs beside `generate`'s. A window is encoded once, however often it is read."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.nn._generation.placement import with_automatic_axes
from jax_ops.nn._generation.ranking import take
from jax_ops.nn._generation.request import Request
from jax_ops.nn._generation.search import write
from jax_ops.nn._generation.settings import SettingPairs
from jax_ops.nn._generation.start import Past, start
from jax_ops.nn._layers.cache import DecoderCache
from jax_ops.nn._models.whisper import Whisper


@jax.jit
def encode(model: Whisper, windows: Array) -> Array:
    return model._encode(windows, None, None)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AfterEncoder:
    """Whisper as a `GenerativeModel` whose inputs are the results of `encode`."""

    model: Whisper
    is_decoder_only: ClassVar = False
    prompt_has_context: ClassVar = True
    ignores_padding: ClassVar = True

    @property
    def generation_settings(self) -> SettingPairs:
        return self.model.generation_settings

    @property
    def vocabulary_size(self) -> int:
        return self.model.vocabulary_size

    @property
    def max_positions(self) -> int | None:
        return self.model.max_positions

    def start_cache(self, memory: Array, attention_mask: Array, *, capacity: int) -> DecoderCache:
        return self.model.decoder.start_cache(memory, capacity)

    def step(
        self, tokens: Array, cache: DecoderCache, *, padding: Array | None = None
    ) -> tuple[Array, DecoderCache]:
        return self.model.step(tokens, cache, padding=padding)


@jax.jit
def next_probabilities(model: Whisper, memory: Array, tokens: Array, padding: Array) -> Array:
    """`[batch, vocabulary]`, of what follows `tokens` before any rule applies."""
    cache = model.decoder.start_cache(memory, tokens.shape[1])
    if tokens.shape[1] > 1:
        _, cache = model.step(tokens[:, :-1], cache, padding=padding)
    logits, _ = model.step(tokens[:, -1:], cache, padding=padding)
    return jax.nn.softmax(logits[:, 0])


@jax.jit(static_argnames="had_beams")
def rescore(
    model: AfterEncoder, request: Request, tokens: Array, count: Array, had_beams: bool
) -> Array:
    """The log-probabilities of the first `count` new `tokens`, among those that the rules allowed.

    A search's own scores are not these: beams' are not normalised, and samples' are tempered.
    """

    def run(model: AfterEncoder, request: Request, tokens: Array, count: Array) -> Array:
        rules, begun = request.rules, start(model, request)
        sequences = jax.lax.dynamic_update_slice_in_dim(
            begun.sequences, tokens, rules.prompt_length, axis=1
        )

        def score(index: Array, state: tuple[Past, Array]) -> tuple[Past, Array]:
            length = rules.prompt_length + index
            logits, past = begun.decoder.advance(sequences, length, state[0])
            scores = jax.nn.log_softmax(logits) if had_beams else logits
            scores = jax.nn.log_softmax(rules.apply(scores, sequences, length) * rules.temperature)
            return past, write(state[1], index, take(scores, tokens[:, index, None])[:, 0])

        nothing = jnp.zeros_like(tokens, jnp.float32)
        return jax.lax.fori_loop(0, count, score, (begun.past, nothing))[1]

    return with_automatic_axes(run, request.inputs, model, request, tokens, count)
