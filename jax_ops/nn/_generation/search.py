"""The decoding loops: one sequence for each input, or a beam of them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._kv_cache import KVCache
from jax_ops.nn._generation.ranking import take, top_k
from jax_ops.nn._generation.rules import Rules

type Past = tuple[KVCache, ...]
# From the newest token of each row, [rows], to the next one's logits, [rows, vocabulary].
type Advance = Callable[[Array, Past], tuple[Array, Past]]


class _Rows(NamedTuple):
    length: Array
    past: Past
    sequences: Array  # [batch, max_length]
    totals: Array  # [batch], summed log-probabilities
    lengths: Array  # [batch]
    done: Array  # [batch]


def single_search(
    advance: Advance, past: Past, sequences: Array, rules: Rules, key: Array | None
) -> tuple[Array, Array]:
    """Greedy search or sampling, from `sequences` that hold the prompt and then padding."""

    def extend(rows: _Rows) -> _Rows:
        logits, past = advance(rows.sequences[:, rows.length - 1], rows.past)
        scores = rules.apply(logits, rows.sequences, rows.length)
        tokens = jnp.argmax(_with_noise(scores, key, rows.length), axis=1).astype(jnp.int32)
        chosen = take(scores, tokens[:, None])[:, 0]
        # A forced token would otherwise hide that the model gave NaN.
        gain = jnp.where(
            jnp.isnan(logits[:, 0]), jnp.nan, chosen - jax.nn.logsumexp(scores, axis=1)
        )
        tokens = jnp.where(rows.done, rules.settings.padding, tokens)
        return _Rows(
            length=rows.length + 1,
            past=past,
            sequences=_write(rows.sequences, rows.length, tokens),
            totals=rows.totals + jnp.where(rows.done, 0, gain),
            lengths=rows.lengths + ~rows.done,
            done=rows.done | rules.is_end(tokens),
        )

    column = sequences[:, 0]
    first = _Rows(
        length=jnp.int32(rules.prompt_length),
        past=past,
        sequences=sequences,
        totals=jnp.zeros_like(column, jnp.float32),
        lengths=jnp.full_like(column, rules.prompt_length),
        done=jnp.zeros_like(column, bool),
    )
    last = jax.lax.while_loop(
        lambda rows: (rows.length < rules.max_length) & ~rows.done.all(), extend, first
    )
    return last.sequences, rules.normalize(last.totals, last.lengths)


class _Beams(NamedTuple):
    length: Array
    past: Past
    sequences: Array  # [batch, beams, max_length]
    totals: Array  # [batch, beams], summed log-probabilities, best first
    finished: Array  # [batch, beams], the best scores of ended sequences; -inf while too few
    winner: Array  # [batch, max_length], the sequence that scored finished[:, 0]
    done: Array  # [batch]


def beam_search(
    advance: Advance, past: Past, sequences: Array, rules: Rules, key: Array | None
) -> tuple[Array, Array]:
    """Beam search by transformers' rules. `past` has a row for each beam, `sequences` does not."""
    batch, beams = len(sequences), rules.settings.num_beams
    # Enough candidates that `beams` go on even if every beam's best tokens end it.
    candidates = beams * (1 + max(1, len(rules.settings.eos_token_id)))

    def extend(state: _Beams) -> _Beams:
        flat = state.sequences.reshape(batch * beams, rules.max_length)
        logits, past = advance(flat[:, state.length - 1], state.past)
        scores = rules.apply(jax.nn.log_softmax(logits), flat, state.length)
        scores = scores.reshape(batch, beams, logits.shape[1]) + state.totals[..., None]
        totals, parents, tokens = _best_continuations(scores, candidates, key, state.length)
        extended = _write(take(state.sequences, parents), state.length, tokens)
        length = state.length + 1
        ends = rules.is_end(tokens) | (length == rules.max_length)

        # An ending counts only if it would have made the beam.
        counts = ends[:, :beams] & ~state.done[:, None]
        endings = jnp.where(counts, rules.normalize(totals[:, :beams], length), -jnp.inf)
        finished, origins = top_k(jnp.hstack([state.finished, endings]), beams)
        newcomer = take(extended, jnp.maximum(origins[:, :1] - beams, 0))[:, 0]
        winner = jnp.where(origins[:, :1] < beams, state.winner, newcomer)
        # Sorting ranks NaN last, so a source that met one is marked outright.
        met_nan = jnp.isnan(logits[:, 0]).reshape(batch, beams).any(axis=1) & ~state.done
        broken = met_nan | jnp.isnan(state.finished[:, 0])
        finished = jnp.where(broken[:, None], jnp.nan, finished)

        totals, survivors = top_k(jnp.where(ends, -jnp.inf, totals), beams)
        parents = take(parents, survivors)
        return _Beams(
            length=length,
            past=tuple(cache.reorder(parents) for cache in past),
            sequences=take(extended, survivors),
            totals=totals,
            finished=finished,
            winner=winner,
            done=state.done | _is_settled(totals[:, 0], finished[:, -1], length, rules),
        )

    repeated = jnp.broadcast_to(sequences[:, None], (batch, beams, rules.max_length))
    nothing = jnp.full_like(repeated[..., 0], -jnp.inf, jnp.float32)
    first = _Beams(
        length=jnp.int32(rules.prompt_length),
        past=past,
        sequences=repeated,
        # The beams start alike, so only one may branch.
        totals=jnp.where(jnp.arange(beams) == 0, 0, nothing),
        finished=nothing,
        winner=sequences,
        done=jnp.zeros_like(sequences[:, 0], bool),
    )
    last = jax.lax.while_loop(
        lambda state: (state.length < rules.max_length) & ~state.done.all(), extend, first
    )
    return last.winner, last.finished[:, 0]


def _best_continuations(
    scores: Array, count: int, key: Array | None, length: Array
) -> tuple[Array, Array, Array]:
    """Score, beam and token of the best `count` in `[batch, beams, vocabulary]`, or of a sample."""
    batch, beams, vocabulary = scores.shape
    scores = scores.reshape(batch, beams * vocabulary)
    ranks, best = top_k(_with_noise(scores, key, length), min(count, beams * vocabulary))
    return ranks if key is None else take(scores, best), best // vocabulary, best % vocabulary


def _is_settled(best_running: Array, worst_finished: Array, length: Array, rules: Rules) -> Array:
    """Whether a source's running beams are no longer expected to displace a finished sequence."""
    settings = rules.settings
    to_the_limit = settings.early_stopping == "never" and settings.length_penalty > 0
    hope = rules.normalize(best_running, rules.max_length if to_the_limit else length)
    settled = ~(hope > worst_finished)
    if settings.early_stopping not in (False, "never"):
        settled |= worst_finished > -jnp.inf
    return settled


def _with_noise(scores: Array, key: Array | None, length: Array) -> Array:
    """The largest of these are a sample without replacement from softmax(scores)."""
    if key is None:
        return scores
    return scores + jax.random.gumbel(jax.random.fold_in(key, length), scores.shape, scores.dtype)


def _write(sequences: Array, position: Array, tokens: Array) -> Array:
    return jnp.where(jnp.arange(sequences.shape[-1]) == position, tokens[..., None], sequences)
