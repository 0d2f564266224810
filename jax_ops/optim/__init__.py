"""Optimizers built on the operators, as optax transformations. They need the `optim` extra."""

from jax_ops.optim._soap import scale_by_soap, soap

__all__ = ["scale_by_soap", "soap"]
