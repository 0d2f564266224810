"""Teaches a T5 or BART checkpoint to rewrite dates as ISO 8601, training only LoRA adapters.

It scores dates that training never showed, before it and with the adapters merged.
"""

import argparse
import datetime
import os
from typing import Any

# Otherwise transformers warns that PyTorch is missing, and nothing here needs it.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from transformers import AutoConfig, AutoTokenizer

from jax_ops import nn

STYLES = ["{d.day} {d:%B %Y}", "{d:%B} {d.day}, {d:%Y}", "{d:%A}, {d.day} {d:%b %Y}"]
HELD_OUT, BATCH = 32, 16

type Batch = dict[str, np.ndarray]


def make_dates(tokenizer: Any) -> Batch:
    rng = np.random.default_rng(0)
    first = datetime.date(1990, 1, 1)
    dates = [first + datetime.timedelta(int(days)) for days in rng.permutation(12_000)[:4000]]
    written = [STYLES[i % len(STYLES)].format(d=date) for i, date in enumerate(dates)]
    inputs = tokenizer(written, padding=True, return_tensors="np")
    labels = tokenizer([date.isoformat() for date in dates], padding=True, return_tensors="np")
    return {
        "inputs": inputs.input_ids,
        "mask": inputs.attention_mask,
        "labels": labels.input_ids,
        "counted": labels.attention_mask,
    }


def train(model: nnx.Module, data: Batch, start_token: int, steps: int) -> None:
    parts: Any = nnx.split(model, nnx.LoRAParam, ...)
    structure, adapters, frozen = parts
    print(f"training {count(adapters):,} weights beside {count(frozen):,} frozen ones")
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    def loss_of(adapters: Any, frozen: Any, batch: dict[str, Array]) -> Array:
        model: Any = nnx.merge(structure, adapters, frozen)
        shifted = jnp.roll(batch["labels"], 1, axis=1).at[:, 0].set(start_token)
        logits = model(batch["inputs"], shifted, batch["mask"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses.mean(where=batch["counted"] == 1)

    @jax.jit
    def update(adapters: Any, state: Any, frozen: Any, batch: dict[str, Array]) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(adapters, frozen, batch)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, changes), state, loss

    rng, state = np.random.default_rng(1), optimizer.init(adapters)
    for step in range(1, steps + 1):
        rows = rng.integers(len(data["inputs"]), size=BATCH)
        batch = {name: column[rows] for name, column in data.items()}
        adapters, state, loss = update(adapters, state, frozen, batch)
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step:4}  loss {loss:.3f}", flush=True)
    nnx.update(model, adapters)


def count(weights: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(weights))


def report(title: str, model: nn.GenerativeModel, tokenizer: Any, data: Batch) -> None:
    out = nn.generate(
        model,
        data["inputs"],
        data["mask"],
        max_new_tokens=data["labels"].shape[1],
        num_beams=1,
        min_length=0,
    )
    asked, wanted, found = (
        tokenizer.batch_decode(ids.tolist(), skip_special_tokens=True)
        for ids in (data["inputs"], data["labels"], out.sequences)
    )
    right = sum(a == b for a, b in zip(wanted, found, strict=True))
    print(f"{title}: {right} of {len(wanted)} right, such as {asked[0]!r} -> {found[0]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rank", type=int, default=8)
    args = parser.parse_args()
    if min(args.steps, args.rank) < 1:
        parser.error("--steps and --rank must be positive")
    try:
        model = nn.load_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    start_token = AutoConfig.from_pretrained(args.model).decoder_start_token_id
    data = make_dates(tokenizer)
    held_out = {name: column[:HELD_OUT] for name, column in data.items()}

    report("before", model, tokenizer, held_out)
    targets = ["decoder.query", "decoder.value", "decoder.down"]
    nn.add_lora(model, rank=args.rank, alpha=2 * args.rank, targets=targets, rngs=nnx.Rngs(0))
    train(
        model, {name: column[HELD_OUT:] for name, column in data.items()}, start_token, args.steps
    )
    nn.merge_lora(model)
    report("after", model, tokenizer, held_out)


if __name__ == "__main__":
    main()
