"""Trains the pyramid cell on scikit-learn's handwritten digits, and plots what its banks hold.

Each pixel is a patch, and the classifier reads the mean of the coarse stream after four steps.
"""

import argparse
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jax_ops.nn import PyramidCell, PyramidState
from jax_ops.pyramid import Banks

FEATURES, RANK, VALUE_DIM, HUBS = 32, 8, 16, 4
# With fewer, what the patch bank holds would not reach the coarse stream.
RECURRENT_STEPS = 4
BATCH = 32


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        # A pixel's brightness scales a vector that belongs to its place.
        self.places = nnx.Param(rngs.normal((8, 8, FEATURES)))
        self.cell = PyramidCell(FEATURES, RANK, VALUE_DIM, HUBS, rngs=rngs)
        self.head = nnx.Linear(FEATURES, 10, rngs=rngs)

    def __call__(self, images: Array) -> tuple[Array, PyramidState]:
        state = self.cell(images[..., None] * self.places[...], RECURRENT_STEPS)
        return self.head(state.coarse.mean((-3, -2))), state


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, images: Array, labels: Array) -> Array:
    def loss_of(model: Classifier) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images)[0], labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def train(model: Classifier, images: np.ndarray, labels: np.ndarray, steps: int) -> list[float]:
    rate = optax.cosine_decay_schedule(1e-2, steps)
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)
    rng, losses, start = np.random.default_rng(0), [], time.perf_counter()
    for step in range(1, steps + 1):
        chosen = rng.choice(len(images), BATCH, replace=False)
        batch = jnp.asarray(images[chosen]), jnp.asarray(labels[chosen])
        losses.append(float(train_step(model, optimizer, *batch)))
        if step % 50 == 0 or step == steps:
            seconds = time.perf_counter() - start
            print(f"step {step:4}  loss {np.mean(losses[-50:]):.3f}  {seconds:.0f} s", flush=True)
    return losses


def plot(losses: list[float], images: np.ndarray, banks: Banks, path: Path) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1, 2.4], squeeze=False)[:, 0]
    curve = top.subplots()
    curve.semilogy(losses)
    curve.set(xlabel="training step", ylabel="loss")
    pictures = {
        "image": images,
        "patch bank,\nnorm by cell": jnp.linalg.norm(banks.patch, axis=(-2, -1)),
        "coarse bank,\nnorm by cell": jnp.linalg.norm(banks.coarse, axis=(-2, -1)),
        "hubs, norm by\nhub and rank": jnp.linalg.norm(banks.hub, axis=-1),
    }
    grid = bottom.subplots(len(pictures), len(images))
    for row, (name, stack) in zip(grid, pictures.items(), strict=True):
        row[0].set_ylabel(name)
        for axes, picture in zip(row, np.asarray(stack), strict=True):
            axes.imshow(picture, cmap="gray_r" if name == "image" else "viridis", aspect="auto")
            axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="training steps")
    parser.add_argument("--plot", type=Path, default=Path("pyramid_vision.png"), metavar="FILE")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, expected at least 1")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which is not a folder")

    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        np.float32(digits.images / 16), digits.target, random_state=0, stratify=digits.target
    )
    print(f"Training on {len(images)} digits, on {jax.devices()[0].device_kind}")
    model = Classifier(nnx.Rngs(0))
    losses = train(model, images, labels, args.steps)

    logits, state = nnx.jit(Classifier.__call__)(model, test_images)
    accuracy = np.mean(np.argmax(logits, -1) == test_labels)
    print(f"Accuracy on {len(test_images)} held-out digits: {accuracy:.1%}")
    _, one_of_each = np.unique(test_labels, return_index=True)
    banks = jax.tree.map(lambda bank: bank[one_of_each], state.banks)
    plot(losses, test_images[one_of_each], banks, args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
