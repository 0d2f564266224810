"""eigh beside `jnp.linalg.eigh`, and the matrices and error measures that the tests share."""
