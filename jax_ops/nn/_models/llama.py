"""Llama (Touvron et al., 2023), and the many checkpoints that share its architecture."""

from typing import ClassVar, Unpack

from flax import nnx

from jax_ops.nn._checkpoints.names import Names, within
from jax_ops.nn._layers.options import DecoderConfig, DecoderPositions
from jax_ops.nn._layers.projection import remove_biases
from jax_ops.nn._models.config import Config, Running, activation_named, rotary_of
from jax_ops.nn._models.decoder_only import DecoderOnly

_LAYER = {
    "self_attention.norm": "input_layernorm",
    "self_attention.query": "self_attn.q_proj",
    "self_attention.key": "self_attn.k_proj",
    "self_attention.value": "self_attn.v_proj",
    "self_attention.output": "self_attn.o_proj",
    "feed_forward.norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}


class Llama(DecoderOnly):
    _is_tied_by_default: ClassVar = False

    def __init__(self, config: Config, *, rngs: nnx.Rngs, **running: Unpack[Running]) -> None:
        for name, usual in (("is_causal", True), ("sliding_window", None)):
            if config.get(name, usual) != usual:
                raise ValueError(f"the checkpoint sets {name}={config[name]!r}, which Llama lacks")
        layer = DecoderConfig(
            width=config["hidden_size"],
            heads=config["num_attention_heads"],
            hidden_width=config["intermediate_size"],
            kv_heads=config.get("num_key_value_heads"),
            head_dim=config.get("head_dim")
            or config["hidden_size"] // config["num_attention_heads"],
            cross_attention=False,
            norm="rms",
            epsilon=config.get("rms_norm_eps", 1e-6),
            activation=activation_named(config.get("hidden_act", "silu")),
            gated=True,
            use_bias=bool(config.get("attention_bias") or config.get("mlp_bias")),
            **running,
        )
        super().__init__(config, layer, config["num_hidden_layers"], max_positions=None, rngs=rngs)
        rotary = rotary_of(config, self.decoder.layers[0].self_attention.head_dim)
        self._positions = DecoderPositions(self_transform=rotary)
        for built in self.decoder.layers:
            if not config.get("attention_bias"):
                remove_biases(built.self_attention)
            if not config.get("mlp_bias"):
                remove_biases(built.feed_forward)

    def _checkpoint_names(self) -> Names:
        return {
            "embedding": "model.embed_tokens.weight",
            **within("decoder.layers.*", "model.layers.*", _LAYER),
            "decoder.norm": "model.norm",
            "head": "lm_head.weight",
        }
