"""Registers the dataclasses that users pass in and out of their programs."""

import dataclasses
import json
from typing import Any

import jax


def exportable_pytree[T](cls: type[T]) -> type[T]:
    """`register_dataclass`, and what `jax.export` needs to serialize a program that takes one."""
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    names = [field.name for field in sorted(fields, key=lambda f: f.metadata.get("static", False))]

    def build(aux_data: Any, children: Any) -> T:
        return cls(**dict(zip(names, (*children, *aux_data), strict=True)))

    jax.tree_util.register_dataclass(cls)
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_ops.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(static, default=lambda x: x.item()).encode(),
        deserialize_auxdata=lambda text: _as_tuples(json.loads(text)),
        from_children=build,
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
