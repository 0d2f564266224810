"""`generate`: checks its arguments, then reads the inputs and searches in one compiled program."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jax_ops.nn._checks import as_tokens, check_fits, check_integer
from jax_ops.nn._generation.prompts import decoder_prompt, padding_first, prompt_visibility
from jax_ops.nn._generation.protocol import GenerativeModel, Traits
from jax_ops.nn._generation.rules import NO_TOKEN, Rules
from jax_ops.nn._generation.search import Past, beam_search, single_search
from jax_ops.nn._generation.settings import resolve
from jax_ops.nn._layers.cache import DecoderCache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Generated:
    """The result of `generate`.

    Attributes:
      sequences: `[batch, prompt + max_new_tokens]`, padded after the end token.
      scores: `[batch]`, the new tokens' summed log-probability over `count ** length_penalty`.
    """

    sequences: Array
    scores: Array


def generate(
    model: GenerativeModel,
    inputs: Any,
    attention_mask: Any = None,
    *,
    max_new_tokens: int,
    decoder_input_ids: Any = None,
    key: Array | None = None,
    **settings: Any,
) -> Generated:
    """Decodes by greedy search, sampling or beam search.

    Args:
      model: From `load_pretrained`, or any other `GenerativeModel`.
      inputs: Token ids `[batch, length]`, or Whisper's log-mel features `[batch, bins, frames]`.
        For a decoder-only model they are the prompts, padded on either side.
      attention_mask: `[batch, length]`, zero at padding.
      max_new_tokens: The most tokens to add to the prompt.
      decoder_input_ids: An encoder-decoder's prompt, `[batch, prompt]` or `[1, prompt]`, start
        token included. By default the start token alone.
      key: A JAX random key, needed with `do_sample=True`.
      **settings: Override the checkpoint's generation settings, under transformers' names.
    """
    check_integer("max_new_tokens", max_new_tokens, 1)
    traits = Traits.of(model)
    resolved = resolve(traits.generation_settings, settings)
    if resolved.do_sample and key is None:
        raise ValueError("sampling needs a random key, such as key=jax.random.key(0)")
    inputs = traits.check_inputs(inputs)
    has_own_prompt = traits.is_decoder_only or decoder_input_ids is not None
    if has_own_prompt and "forced_decoder_ids" not in settings:
        # These spell out the checkpoint's default prompt, which the caller's replaces.
        resolved = dataclasses.replace(resolved, forced_decoder_ids=())
    if traits.is_decoder_only:
        start = settings.get("decoder_start_token_id")
        _refuse_for_decoder_only(decoder_input_ids=decoder_input_ids, decoder_start_token_id=start)
        inputs, prompt = as_tokens("inputs", inputs, traits.vocabulary_size), None
        mask, length = prompt_visibility(attention_mask, inputs.shape), inputs.shape[1]
    else:
        prompt = decoder_prompt(traits, decoder_input_ids, resolved)
        mask = None if attention_mask is None else jnp.asarray(attention_mask)
        length = prompt.shape[1]
    is_padded = traits.is_decoder_only and mask is not None
    rules = Rules(resolved, length, length + int(max_new_tokens), is_padded)
    check_fits("the prompt with max_new_tokens", rules.max_length, traits.max_positions)
    return _generate(model, inputs, mask, prompt, key if resolved.do_sample else None, rules)


def _refuse_for_decoder_only(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} was given, but a decoder-only model's prompt is its inputs")


@functools.partial(jax.jit, static_argnames="rules")
def _generate(
    model: GenerativeModel,
    inputs: Any,
    mask: Array | None,
    prompt: Array | None,
    key: Array | None,
    rules: Rules,
) -> Generated:
    """`prompt` is None where `inputs` are the prompt."""

    def run(model: GenerativeModel, inputs: Any, mask: Any, prompt: Any, key: Any) -> Generated:
        if prompt is None:
            return _continue(model, inputs, mask, key, rules)
        return _search(model, *_encode(model, inputs, mask, prompt, rules), key, rules)

    batch_axis = jax.typeof(jax.tree.leaves(inputs)[0]).sharding.spec[0]
    if batch_axis is not None:
        # With explicit mesh axes, every gather and loop state would need its sharding spelled out.
        run = jax.sharding.auto_axes(run, out_sharding=PartitionSpec(batch_axis))
    return run(model, inputs, mask, prompt, key)


def _encode(
    model: GenerativeModel, inputs: Any, mask: Array | None, prompt: Array, rules: Rules
) -> tuple[DecoderCache, Array]:
    """The cache before the prompt's last token, and the prompt of each row."""
    cache = model.start_cache(inputs, mask, capacity=rules.capacity)
    batch = cache.past[0].valid.shape[-1]
    if len(prompt) not in (1, batch):
        raise ValueError(f"decoder_input_ids has {len(prompt)} rows; expected 1 or {batch}")
    prompt = jnp.broadcast_to(prompt.astype(jnp.int32), (batch, rules.prompt_length))
    # The loop feeds the prompt's last token, so a bare start token compiles the decoder only once.
    if rules.prompt_length > 1:
        _, cache = model.step(prompt[:, :-1], cache)
    return cache, prompt


def _continue(
    model: GenerativeModel, inputs: Array, mask: Array | None, key: Array | None, rules: Rules
) -> Generated:
    inputs = inputs.astype(jnp.int32)
    tokens, visible = padding_first(inputs, mask)
    earlier = None if visible is None else visible[:, :-1]
    cache = model.start_cache(tokens[:, :-1], earlier, capacity=rules.capacity)
    prompt = tokens if visible is None else jnp.where(visible, tokens, NO_TOKEN)
    found = _search(model, cache, prompt, key, rules)
    return Generated(jnp.hstack([inputs, found.sequences[:, rules.prompt_length :]]), found.scores)


def _search(
    model: GenerativeModel, cache: DecoderCache, prompt: Array, key: Array | None, rules: Rules
) -> Generated:
    beams = rules.settings.num_beams
    if beams > 1:
        cache = cache.repeat(beams)

    def advance(tokens: Array, past: Past) -> tuple[Array, Past]:
        # Beams never leave their source, so the memory stays out of the loop's state.
        logits, longer = model.step(tokens[:, None], DecoderCache(past, cache.memory))
        return logits[:, 0].astype(jnp.float32), longer.past

    room = ((0, 0), (0, rules.max_length - rules.prompt_length))
    sequences = jnp.pad(prompt, room, constant_values=rules.settings.padding)
    search = beam_search if beams > 1 else single_search
    return Generated(*search(advance, cache.past, sequences, rules, key))
