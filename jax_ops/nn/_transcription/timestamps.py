"""Whisper's timestamp tokens: where they may stand, and the segments that they mark."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

FRAMES_PER_TICK = 2
_SECONDS_PER_TICK = 0.02


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of speech.

    Attributes:
      start, end: Seconds from the start of the recording.
      tokens: Its text, between its timestamp tokens. Those count from the start of its window.
    """

    start: float
    end: float
    tokens: list[int]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class TimestampRules:
    """A logits processor that keeps text between a start and a later end.

    Attributes:
      first: The token of 0 s. "No timestamps" is just below it, and later times follow it.
      end: The end token, below which all tokens are text.
      latest_opening: The most ticks before a window's first segment.
    """

    first: int
    end: int
    prompt_width: int
    latest_opening: int | None

    def __call__(self, tokens: Array, length: Array, logits: Array) -> Array:
        ids, columns = jnp.arange(logits.shape[1])[None], jnp.arange(tokens.shape[1])[None]
        is_time, written = ids >= self.first, length - self.prompt_width
        marks = (tokens >= self.first) & (columns >= self.prompt_width) & (columns < length)
        follows_mark = marks[:, length - 1, None]
        has_opened = follows_mark & ((written == 1) | marks[:, length - 2, None])
        has_closed = follows_mark & ~has_opened
        # A segment may open when the last one closed, but must itself last some time.
        earliest = jnp.where(marks, tokens, 0).max(axis=1, keepdims=True) + ~has_closed
        banned = (ids == self.first - 1) | (has_closed & (ids < self.end))
        banned |= is_time & (has_opened | (ids < earliest))
        banned |= (written == 0) & ~is_time
        if self.latest_opening is not None:
            banned |= (written == 0) & (ids > self.first + self.latest_opening)
        logits = jnp.where(banned, -jnp.inf, logits)

        # The probability that a time is due is spread over many tokens.
        any_time = jax.nn.logsumexp(logits[:, self.first :], axis=1, keepdims=True)
        is_due = any_time > logits[:, : self.first].max(axis=1, keepdims=True)
        return jnp.where(is_due & ~is_time, -jnp.inf, logits)


def split_window(
    tokens: list[int], first: int, seek: int, frames: int
) -> tuple[list[Segment], int]:
    """The segments of a window of `frames` from frame `seek`, and how many frames they cover.

    Speech after the last whole segment was cut by the window's edge, and is left for the next.
    """
    offset = seek * _SECONDS_PER_TICK / FRAMES_PER_TICK

    def segment(start: int, end: int, own: list[int]) -> Segment:
        return Segment(offset + start * _SECONDS_PER_TICK, offset + end * _SECONDS_PER_TICK, own)

    is_time = [token >= first for token in tokens]
    cuts = [i for i in range(1, len(tokens)) if is_time[i - 1] and is_time[i]]
    if not cuts:
        latest = max(tokens, default=first) - first
        return [segment(0, latest if latest > 0 else _ticks_in(frames), tokens)], frames
    is_finished = is_time[-2:] == [False, True]
    if is_finished:
        cuts.append(len(tokens))
    segments = [
        segment(tokens[begin] - first, tokens[end - 1] - first, tokens[begin:end])
        for begin, end in zip([0, *cuts], cuts, strict=False)
    ]
    if is_finished:
        return segments, frames
    # As in transformers, the last segment also keeps the token that opened the unfinished one.
    segments[-1].tokens.append(tokens[cuts[-1]])
    return segments, (tokens[cuts[-1] - 1] - first) * FRAMES_PER_TICK


def _ticks_in(frames: int) -> int:
    """Rounded as transformers' float32 arithmetic does, which sometimes loses a tick."""
    tick = np.float32(_SECONDS_PER_TICK)
    return int(np.float32(frames) * (tick / FRAMES_PER_TICK) / tick)
