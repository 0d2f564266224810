"""Turns the model's scores for the next token into those that a search chooses from."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops.nn._generation.ranking import top_k
from jax_ops.nn._generation.settings import Settings

# Stands for a prompt's padding during a search. It is past every vocabulary, so rules skip it.
NO_TOKEN = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Rules:
    """The settings of one generation, which runs from `prompt_length` to `max_length` tokens.

    With `is_padded`, rows may begin with `NO_TOKEN`. Both lengths count those, and no setting does.
    """

    settings: Settings
    prompt_length: int
    max_length: int
    is_padded: bool = False

    @property
    def capacity(self) -> int:
        """The last token is never fed back, so it needs no slot."""
        return self.max_length - 1

    def apply(self, scores: Array, sequences: Array, length: Array) -> Array:
        """Adjusts `scores`, `[rows, vocabulary]`, to follow `length` tokens of `sequences`."""
        settings = self.settings
        self._check_tokens(scores.shape[1])
        if settings.repetition_penalty != 1:
            scores = _penalize_repeats(scores, sequences, length, settings.repetition_penalty)
        if 0 < settings.no_repeat_ngram_size <= self.max_length:
            scores = _ban_repeated_ngrams(scores, sequences, length, settings.no_repeat_ngram_size)
        padding = jnp.sum(sequences == NO_TOKEN, 1, keepdims=True) if self.is_padded else 0
        scores = self._force(self._suppress(scores, length, padding), length, padding)
        return self._narrow(scores / settings.temperature) if settings.do_sample else scores

    def is_end(self, tokens: Array) -> Array:
        return jnp.isin(tokens, np.array(self.settings.eos_token_id, np.int32))

    def normalize(self, score: Array, length: Array | int) -> Array:
        """The score of a sequence of `length` tokens, after the length penalty."""
        generated = jnp.asarray(length - self.prompt_length, jnp.float32)
        return score / generated**self.settings.length_penalty

    def _check_tokens(self, vocabulary: int) -> None:
        for name, token in self.settings.tokens():
            # Whisper's default list is written for the full vocabulary, whatever the model's.
            if token >= vocabulary and "suppress" not in name:
                raise ValueError(f"{name} holds {token}; expected ids below {vocabulary}")

    def _suppress(self, scores: Array, length: Array, padding: Array | int) -> Array:
        settings = self.settings
        shortest = padding + settings.min_length
        if settings.min_new_tokens is not None:
            shortest = self.prompt_length + settings.min_new_tokens
        after_forced = padding + max(self._forced_at_start(), default=0) + 1
        begin = (jnp.maximum if self.is_padded else max)(self.prompt_length, after_forced)
        banned = jnp.zeros(scores.shape[1], bool)
        for tokens, applies in (
            (settings.suppress_tokens, True),
            (settings.begin_suppress_tokens, length == begin),
            (settings.eos_token_id, length < shortest),
        ):
            if tokens:
                banned |= np.isin(np.arange(scores.shape[1]), tokens) & applies
        return jnp.where(banned, -jnp.inf, scores)

    def _forced_at_start(self) -> dict[int, int]:
        pairs = [(1, self.settings.forced_bos_token_id), *self.settings.forced_decoder_ids]
        return {position: token for position, token in pairs if token is not None}

    def _force(self, scores: Array, length: Array, padding: Array | int) -> Array:
        forced: list[tuple[Array | int, tuple[int, ...]]] = [
            (padding + position, (token,)) for position, token in self._forced_at_start().items()
        ]
        if self.settings.forced_eos_token_id:
            forced.append((self.max_length - 1, self.settings.forced_eos_token_id))
        for position, tokens in forced:
            allowed = np.isin(np.arange(scores.shape[1]), tokens)
            scores = jnp.where(length == position, jnp.where(allowed, 0.0, -jnp.inf), scores)
        return scores

    def _narrow(self, scores: Array) -> Array:
        """Top-k, then top-p among what is left."""
        settings, vocabulary = self.settings, scores.shape[1]
        if not settings.top_k and settings.top_p == 1:
            return scores
        # A beam must keep a way to go on, even if it draws every end token.
        fewest = 1 + max(1, len(settings.eos_token_id)) if settings.num_beams > 1 else 1
        count = min(max(settings.top_k or vocabulary, fewest), vocabulary)
        best, _ = top_k(scores, count)
        if settings.top_p < 1:
            probabilities = jax.nn.softmax(best)
            mass_above = jnp.cumsum(probabilities, axis=1) - probabilities
            kept = (mass_above < settings.top_p) | (jnp.arange(count) < fewest)
            best = jnp.where(kept, best, jnp.inf)
        return jnp.where(scores < best.min(axis=1, keepdims=True), -jnp.inf, scores)


def _set_where(target: Array, tokens: Array, chosen: Array, value: float | bool) -> Array:
    """Row by row, sets the columns of `target` that the `chosen` of `tokens` name."""
    columns = jnp.where(chosen, tokens, target.shape[1])
    return jax.vmap(lambda row, at: row.at[at].set(value, mode="drop"))(target, columns)


def _penalize_repeats(scores: Array, sequences: Array, length: Array, penalty: float) -> Array:
    filled = jnp.arange(sequences.shape[1]) < length
    seen = _set_where(jnp.zeros_like(scores, bool), sequences, filled, True)
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def _ban_repeated_ngrams(scores: Array, sequences: Array, length: Array, n: int) -> Array:
    """Bans the last token of every earlier n-gram that starts as the sequence now ends."""
    starts = sequences.shape[1] - n + 1
    ending = jax.lax.dynamic_slice_in_dim(sequences, length - (n - 1), n - 1, axis=1)
    matches = jnp.arange(starts) + n <= length
    for i in range(n - 1):
        matches &= sequences[:, i : i + starts] == ending[:, i, None]
    return _set_where(scores, sequences[:, n - 1 :], matches, -jnp.inf)
