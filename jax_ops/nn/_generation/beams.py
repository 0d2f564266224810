"""Beam search by transformers' rules."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops.nn._generation.ranking import take, top_k
from jax_ops.nn._generation.rules import Rules
from jax_ops.nn._generation.sampling import with_noise
from jax_ops.nn._generation.search import Found, goes_on, write
from jax_ops.nn._generation.start import Past, Start

# transformers' score for a beam that the settings left no token to go on or to end with.
_STUCK = -1e9


class _Paths(NamedTuple):
    tokens: Array  # [batch, paths, columns]
    gains: Array  # [batch, paths, columns]

    def take(self, indices: Array) -> "_Paths":
        return _Paths(take(self.tokens, indices), take(self.gains, indices))


class _Beams(NamedTuple):
    length: Array
    past: Past
    running: _Paths
    totals: Array  # [batch, beams], summed log-probabilities, best first
    finished: Array  # [batch, beams], the best scores of ended sequences; -inf while too few
    winners: _Paths  # Those that scored finished[:, :num_return_sequences].
    done: Array  # [batch]


def beam_search(start: Start, rules: Rules, key: Array | None) -> Found:
    batch, columns = start.sequences.shape
    beams, returned = rules.settings.num_beams, rules.settings.num_return_sequences
    # Enough candidates that `beams` go on even if every beam's best tokens end it.
    candidates = beams * (1 + max(1, len(rules.settings.eos_token_id)))

    def extend(state: _Beams) -> _Beams:
        flat = state.running.tokens.reshape(batch * beams, columns)
        logits, past = start.decoder.advance(flat, state.length, state.past)
        gains = rules.apply(jax.nn.log_softmax(logits), flat, state.length)
        is_alive = state.totals > -jnp.inf
        # Sorting ranks NaN last, so a source that met one is marked outright.
        met_nan = jnp.isnan(logits[:, 0]).reshape(batch, beams)
        gains = gains.reshape(batch, beams, logits.shape[1])
        if rules.processors:
            gains = jnp.where(is_alive[..., None], gains, -jnp.inf)
            met_nan |= jnp.isnan(gains).any(axis=2)
        totals, parents, extended = _best_continuations(state, gains, candidates, key)
        length = state.length + 1
        ends = rules.has_ended(extended.tokens, length) | (length == rules.max_length)

        # An ending counts only if it would have made the beam.
        endings = jnp.where(ends[:, :beams], rules.normalize(totals[:, :beams], length), -jnp.inf)
        is_stuck = (totals == -jnp.inf).all(axis=1, keepdims=True)
        endings = jnp.where(is_stuck & is_alive, _STUCK, endings)
        ended = jax.tree.map(
            lambda old, new: jnp.where(is_stuck[..., None], old, new[:, :beams]),
            state.running,
            extended,
        )
        finished, winners = _admit(state, jnp.where(state.done[:, None], -jnp.inf, endings), ended)
        broken = (met_nan.any(axis=1) & ~state.done) | jnp.isnan(state.finished[:, 0])
        finished = jnp.where(broken[:, None], jnp.nan, finished)

        totals, survivors = top_k(jnp.where(ends, -jnp.inf, totals), beams)
        parents = take(parents, survivors)
        return _Beams(
            length=length,
            past=tuple(cache.reorder(parents) for cache in past),
            running=extended.take(survivors),
            totals=totals,
            finished=finished,
            winners=winners,
            done=state.done | _is_settled(totals[:, 0], finished[:, -1], length, rules),
        )

    def prompts(count: int) -> _Paths:
        tokens = jnp.broadcast_to(start.sequences[:, None], (batch, count, columns))
        return _Paths(tokens, jnp.zeros_like(tokens, jnp.float32))

    running = prompts(beams)
    nothing = jnp.full_like(running.gains[..., 0], -jnp.inf)
    first = _Beams(
        length=jnp.asarray(rules.prompt_length),
        past=start.past,
        running=running,
        # The beams start alike, so only one may branch.
        totals=jnp.where(jnp.arange(beams) == 0, 0, nothing),
        finished=nothing,
        winners=prompts(returned),
        done=start.is_empty,
    )
    last = jax.lax.while_loop(lambda state: goes_on(state.length, state.done, rules), extend, first)
    found = (*last.winners, last.finished[:, :returned])
    return Found(*(jax.lax.collapse(x, 0, 2) for x in found))


def _best_continuations(
    state: _Beams, gains: Array, count: int, key: Array | None
) -> tuple[Array, Array, _Paths]:
    """Total, parent and path of the best `count` in `[batch, beams, vocabulary]`, or a sample."""
    batch, beams, vocabulary = gains.shape
    totals = (gains + state.totals[..., None]).reshape(batch, beams * vocabulary)
    ranks, best = top_k(with_noise(totals, key, state.length), min(count, beams * vocabulary))
    parents = best // vocabulary
    before = state.running.take(parents)
    extended = _Paths(
        write(before.tokens, state.length, best % vocabulary),
        write(before.gains, state.length, take(gains.reshape(totals.shape), best)),
    )
    totals = ranks if key is None else jnp.where(ranks == -jnp.inf, ranks, take(totals, best))
    return totals, parents, extended


def _admit(state: _Beams, endings: Array, ended: _Paths) -> tuple[Array, _Paths]:
    """`finished` and `winners` once the `ended` paths, which scored `endings`, have competed."""
    beams, returned = endings.shape[1], state.winners.tokens.shape[1]
    finished, origins = top_k(jnp.hstack([state.finished, endings]), beams)
    # An earlier sequence can only fall in rank, so no winner is one that was not kept.
    origins = origins[:, :returned]
    rivals = jax.tree.map(lambda *paths: jnp.hstack(paths), state.winners, ended)
    return finished, rivals.take(jnp.where(origins < beams, origins, origins - beams + returned))


def _is_settled(best_running: Array, worst_finished: Array, length: Array, rules: Rules) -> Array:
    """Whether a source's running beams are no longer expected to displace a finished sequence."""
    early_stopping = rules.settings.early_stopping
    if early_stopping == "never":
        length = jnp.where(rules.length_penalty > 0, rules.max_length, length)
    settled = ~(rules.normalize(best_running, length) > worst_finished)
    if early_stopping not in (False, "never"):
        settled |= worst_finished > -jnp.inf
    return settled
