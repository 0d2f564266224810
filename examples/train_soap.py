"""Trains a small network on scikit-learn's digits with SOAP, once on each of two eigensolvers.

SOAP (Vyas et al., 2024) runs Adam in the eigenbases of two running factors, G G^T and G^T G, of
each weight's gradient G. Here the bases are recomputed at every step, by one `tree_eigh`.
"""

import argparse
import statistics
import time
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax_ops

type Params = dict[str, Any]
type Data = tuple[Array, Array]

PIXELS, CLASSES, BATCH = 64, 10, 256


def init_network(key: Array, layers: int, width: int) -> Params:
    first, *hidden = jax.random.split(key, 1 + layers)
    return {
        "first": jax.random.normal(first, (PIXELS, width)) / PIXELS**0.5,
        "hidden": [jax.random.normal(x, (width, width)) / (layers * width) ** 0.5 for x in hidden],
        "last": jnp.zeros((width, CLASSES)),
    }


def logits(params: Params, images: Array) -> Array:
    x = images @ params["first"]
    for weight in params["hidden"]:
        x += jax.nn.gelu(x) @ weight
    return x @ params["last"]


def loss(params: Params, images: Array, labels: Array) -> Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, CLASSES), 0.1)
    return optax.softmax_cross_entropy(logits(params, images), targets).mean()


@jax.jit
def accuracy(params: Params, images: Array, labels: Array) -> Array:
    return jnp.mean(logits(params, images).argmax(-1) == labels)


def load_data() -> tuple[Data, Data]:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images / 16, labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, parts)
    return (train_images, train_labels), (test_images, test_labels)


def train(implementation: Literal["xla"] | None, params: Params, steps: int) -> tuple[float, float]:
    """The final test accuracy, and the median time of a step in milliseconds."""
    (images, labels), test = load_data()
    rate = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = jax_ops.optim.soap(rate, refresh_every=1, implementation=implementation)

    @jax.jit
    def step(params: Params, state: Any, number: int) -> tuple[Params, Any, Array]:
        picks = jax.random.randint(jax.random.key(number), (BATCH,), 0, len(labels))
        value, grads = jax.value_and_grad(loss)(params, images[picks], labels[picks])
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    state, seconds = optimizer.init(params), []
    for number in range(1, steps + 1):
        start = time.perf_counter()
        params, state, value = jax.block_until_ready(step(params, state, number))
        seconds.append(time.perf_counter() - start)
        if number % max(1, steps // 5) == 0:
            score = accuracy(params, *test)
            print(f"  step {number:4}  loss {value:.3f}  test accuracy {score:.1%}", flush=True)
    # The first step compiles.
    return float(accuracy(params, *test)), 1e3 * statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--layers", type=int, default=8, help="hidden layers")
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args()
    if args.steps < 2 or args.layers < 1 or args.width < 1:
        parser.error("expected at least 2 steps, 1 layer and a width of 1")

    print(f"Training on: {jax.devices()[0].device_kind}")
    params = init_network(jax.random.key(0), args.layers, args.width)
    solvers: dict[str, Literal["xla"] | None] = {"jax_ops.eigh": None, "jnp.linalg.eigh": "xla"}
    results = {}
    for name, implementation in solvers.items():
        print(f"\nSOAP on {name}")
        results[name] = train(implementation, params, args.steps)

    print(f"\n{'':16} test accuracy  step time")
    for name, (score, ms) in results.items():
        print(f"{name:16} {score:13.1%} {ms:7.2f} ms")

    optimizer = jax_ops.optim.soap(1.0)
    print("\nWhat the first run's decompositions ran on:\n")
    print(jax_ops.explain(optimizer.update, params, optimizer.init(params)))
    if jax.default_backend() != "gpu":
        print("\nThe speed-up needs an NVIDIA GPU.")


if __name__ == "__main__":
    main()
