"""Greedy search and sampling, and what beam search shares with them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.nn._generation.ranking import take
from jax_ops.nn._generation.rules import Rules
from jax_ops.nn._generation.sampling import with_noise
from jax_ops.nn._generation.start import Decoder, Past, Start, repeat_rows


class Found(NamedTuple):
    """Each input's `num_return_sequences` rows, one input after another."""

    sequences: Array  # [rows, columns]
    gains: Array  # [rows, columns], each new token's log-probability, and 0 elsewhere
    scores: Array  # [rows]


class Rows(NamedTuple):
    length: Array
    past: Past
    sequences: Array  # [rows, columns]
    gains: Array  # [rows, columns]
    totals: Array  # [rows], summed log-probabilities
    lengths: Array  # [rows]
    done: Array  # [rows]


def single_search(start: Start, rules: Rules, key: Array | None) -> Found:
    last = jax.lax.while_loop(
        lambda rows: goes_on(rows.length, rows.done, rules),
        lambda rows: extend_rows(start.decoder, rows, rules, key),
        first_rows(start, rules),
    )
    return Found(last.sequences, last.gains, rules.normalize(last.totals, last.lengths))


def first_rows(start: Start, rules: Rules) -> Rows:
    samples = rules.settings.num_return_sequences
    sequences = repeat_rows(start.sequences, samples)
    return Rows(
        length=jnp.asarray(rules.prompt_length),
        past=start.past,
        sequences=sequences,
        gains=jnp.zeros_like(sequences, jnp.float32),
        totals=jnp.zeros_like(sequences[:, 0], jnp.float32),
        lengths=jnp.full_like(sequences[:, 0], rules.prompt_length),
        done=repeat_rows(start.is_empty, samples),
    )


def extend_rows(decoder: Decoder, rows: Rows, rules: Rules, key: Array | None) -> Rows:
    logits, past = decoder.advance(rows.sequences, rows.length, rows.past)
    scores = rules.apply(logits, rows.sequences, rows.length)
    tokens = jnp.argmax(with_noise(scores, key, rows.length), axis=1).astype(jnp.int32)
    gain = take(scores, tokens[:, None])[:, 0] - jax.nn.logsumexp(scores, axis=1)
    # A forced token would otherwise hide that the model gave NaN.
    gain = jnp.where(rows.done, 0, jnp.where(jnp.isnan(logits[:, 0]), jnp.nan, gain))
    tokens = jnp.where(rows.done, rules.settings.padding, tokens)
    sequences = write(rows.sequences, rows.length, tokens)
    return Rows(
        length=rows.length + 1,
        past=past,
        sequences=sequences,
        gains=write(rows.gains, rows.length, gain),
        totals=rows.totals + gain,
        lengths=rows.lengths + ~rows.done,
        done=rows.done | rules.has_ended(sequences, rows.length + 1),
    )


def goes_on(length: Array, done: Array, rules: Rules) -> Array:
    return (length < rules.max_length) & ~done.all()


def write(rows: Array, column: Array, values: Array) -> Array:
    return jnp.where(jnp.arange(rows.shape[-1]) == column, values[..., None], rows)
