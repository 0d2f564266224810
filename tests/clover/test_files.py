"""Loading and saving Clover's checkpoints and adapters."""

import dataclasses
import json
import re
import shutil
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_ops import nn
from jax_ops.nn._checkpoints import files
from tests.block_diffusion.test_model import CONFIG, blank
from tests.checks import assert_close
from tests.clover import tiny
from tests.nn.adapter_cases import CHECKPOINTS
from tests.nn.files import assert_same_model, assert_same_tensors, contents, read_json

WEIGHTS = "model.safetensors"


@pytest.fixture
def sharded(tmp_path):
    """Laid out as the real one is."""
    folder, shards = tiny.edited(tmp_path), {}
    for index, (name, tensor) in enumerate(load_file(folder / WEIGHTS).items()):
        extra = re.search("conv_right|bd_softmax", name)
        file = f"bd_gdn_{extra[0]}" if extra else f"model-0000{index % 3 + 1}-of-00003"
        shards.setdefault(f"{file}.safetensors", {})[name] = tensor
    (folder / WEIGHTS).unlink()
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    assert len(shards) == 5
    return folder


def test_shards_come_from_the_hub_and_are_read_a_tensor_at_a_time(sharded, tmp_path, monkeypatch):
    whole, read, earlier = tiny.load(), files.Tensors.tensor, []

    def download(name, *, revision, allow_patterns):
        (cache := tmp_path / name).mkdir(parents=True, exist_ok=True)
        for path in sharded.iterdir():
            if any(map(path.match, allow_patterns)):
                shutil.copy(path, cache)
        return cache

    def read_alone(*arguments):
        assert not any(reference() is not None for reference in earlier)
        earlier.append(weakref.ref(tensor := read(*arguments)))
        return tensor

    monkeypatch.setattr(files, "snapshot_download", download)
    monkeypatch.setattr(files.Tensors, "tensor", read_alone)
    assert_same_model(nn.load_pretrained("someone/clover"), whole)
    assert len(earlier) == len(jax.tree.leaves(whole))


def test_a_save_gives_back_the_files_and_records_the_revision(sharded):
    model = nn.load_pretrained(sharded, dtype=jnp.bfloat16, history_decay=True)
    nn.save_pretrained(model, sharded)
    assert contents(sharded).keys() == contents(tiny.TINY).keys()
    assert_same_tensors(sharded / WEIGHTS, tiny.TINY / WEIGHTS)
    for file, added in (("config", {"jax_ops_history_decay": True}), ("generation_config", {})):
        assert read_json(sharded / f"{file}.json") == read_json(tiny.TINY / f"{file}.json") | added
    assert_same_model(nn.load_pretrained(sharded, dtype=jnp.bfloat16), model)
    assert not nn.load_pretrained(sharded, history_decay=False).config.history_decay


def test_a_model_of_ones_own_is_saved_if_the_format_can_express_it(rng, tmp_path):
    config = dataclasses.replace(CONFIG, head_width=22, rotary_width=12, dtype=jnp.bfloat16)
    for name in ("offset_norms", "gated_attention"):
        with pytest.raises(ValueError, match=f"{name}=False, which clover_moe cannot express"):
            nn.save_pretrained(blank(config), tmp_path)
        config = dataclasses.replace(config, **{name: True})
    assert not contents(tmp_path)
    model = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), blank(config))
    nn.save_pretrained(model, tmp_path)
    loaded = nn.load_pretrained(tmp_path, dtype=jnp.bfloat16)
    assert loaded.config == dataclasses.replace(config, param_dtype=jnp.bfloat16)
    for found, saved in zip(*map(jax.tree.leaves, (loaded, model)), strict=True):
        np.testing.assert_array_equal(found, saved, strict=True)


def test_a_config_goes_through_json():
    config = dataclasses.replace(CONFIG, mask_id=np.int64(3), param_dtype=jnp.bfloat16)
    assert nn.BlockDiffusionConfig(**json.loads(json.dumps(config.to_dict()))) == config


def test_weights_and_activations_have_their_own_dtypes():
    wanted = tiny.expected()
    arguments = wanted["prompts"], wanted["lengths"]
    model = tiny.load(param_dtype=jnp.bfloat16)
    assert model.layers[0].experts.up.dtype == model.head.kernel.dtype == jnp.bfloat16
    # The checkpoint's weights are bfloat16, so keeping them so loses nothing.
    logits = jax.jit(tiny.first_logits)(model, *arguments)
    np.testing.assert_allclose(logits, wanted["first_logits"], atol=1e-3, rtol=0)
    model = tiny.load(dtype=jnp.bfloat16, param_dtype=jnp.float32)
    assert model.layers[0].experts.up.dtype == jnp.float32
    assert jax.eval_shape(tiny.first_logits, model, *arguments).dtype == jnp.bfloat16


def test_adapters_are_saved_loaded_and_merged(rng, tmp_path):
    model = nn.load_pretrained(tiny.TINY, history_decay=True)
    targets = ["query", "output", "qkv", "experts.down"]
    nn.add_lora(model, rank=2, alpha=3, targets=targets, rngs=nnx.Rngs(0))
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape), adapters))
    nn.save_adapter(model, tmp_path)
    modules = read_json(tmp_path / "adapter_config.json")["target_modules"]
    assert modules == ["down_proj", "in_proj_qkv", "o_proj", "out_proj", "q_proj"]
    assert_same_model(nn.load_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match="was trained with history_decay=True"):
        nn.load_adapter(nnx.clone(tiny.load()), tmp_path)

    wanted, logits = tiny.expected(history_decay=True), jax.jit(tiny.first_logits)
    adapted = logits(model, wanted["prompts"], wanted["lengths"])
    assert abs(adapted - wanted["first_logits"]).max() > 0.1
    nn.merge_lora(model)
    assert_close(logits(model, wanted["prompts"], wanted["lengths"]), adapted, 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attention_bias": True}, "sets attention_bias=True"),
        ({"attn_output_gate": False}, "sets attn_output_gate=False"),
        ({"num_shared_experts": 2}, "sets num_shared_experts=2"),
        ({"tie_word_embeddings": True}, "sets tie_word_embeddings=True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"rope_parameters": {}}, "lacks 'rope_theta'"),
        ({"layer_types": ["sliding_attention"] * 5}, "layer_types is ['sliding_attention'"),
        ({"moe_intermediate_size": 16}, "has shape [8, 48, 32]; its config implies [8, 48, 16]"),
    ],
)
def test_a_config_that_is_not_implemented_is_named(tmp_path, config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        nn.load_pretrained(tiny.edited(tmp_path, config))


def test_layers_may_be_given_by_their_interval(tmp_path):
    assert_same_model(nn.load_pretrained(tiny.edited(tmp_path, {"layer_types": None})), tiny.load())


def test_history_decay_is_refused_for_other_models():
    with pytest.raises(ValueError, match="history_decay was given, but"):
        nn.load_pretrained(CHECKPOINTS["t5"], history_decay=False)
