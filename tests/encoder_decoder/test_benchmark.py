import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.encoder_decoder import lora, table
from benchmarks.encoder_decoder.copied import WithCopiedCaches
from benchmarks.encoder_decoder.copies import copies_in_loops
from benchmarks.encoder_decoder.workloads import WORKLOADS, Workload, sizes
from jax_ops import nn
from tests.encoder_decoder import cases


def small_bart(width, layers):
    config = {"model_type": "bart", "max_position_embeddings": 64, **sizes(width, 2, layers, 101)}
    return Workload(config, memory_slots=37, batch=3, beams=5, new_tokens=23)


def no_peer(task, names):
    return {"figures": {}, "versions": "no peer"}


def test_the_baseline_with_copied_caches_finds_the_same_tokens(tiny):
    with jax.default_matmul_precision("highest"):
        out = nn.generate(
            WithCopiedCaches(tiny("bart")),
            *cases.tiny_inputs("bart"),
            max_new_tokens=cases.TINY_NEW_TOKENS,
        )
    expected = np.load(cases.expected_path("bart"))
    np.testing.assert_array_equal(out.sequences, expected["checkpoint's: sequences"])


def test_a_gather_is_a_copy_and_an_update_in_place_is_not():
    def copies(step):
        loop = jax.jit(lambda x, rows, n: jax.lax.fori_loop(0, n, lambda i, x: step(x, rows, i), x))
        program = loop.lower(np.zeros((5, 7, 8), np.float32), np.arange(5), 7).compile()
        return copies_in_loops(program.as_text(), {5 * 7 * 8})

    assert copies(lambda x, rows, i: x[rows])
    assert not copies(
        lambda x, rows, i: jax.lax.dynamic_update_index_in_dim(x, jnp.full((5, 8), 1.0 * i), i, 1)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_compiled_loop_copies_no_cache(dtype):
    workload = small_bart(width=128, layers=2)
    model = table.abstract_model(workload, dtype)
    assert table.cache_copies(table.compile_generate(model, workload), workload) == []
    assert table.cache_copies(table.compile_generate(WithCopiedCaches(model), workload), workload)


def test_the_table_has_both_sides(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(WORKLOADS, "bart-large", small_bart(width=16, layers=1))
    monkeypatch.setattr(table, "ask_transformers", no_peer)
    monkeypatch.setattr(table, "_SECONDS", 0)
    main(["generate", "--models", "bart-large", "--json", str(tmp_path / "report.json")])
    (row,) = json.loads((tmp_path / "report.json").read_text())["generate"]["rows"]
    assert row["copied"]["cache_copies"] >= 2
    ratio = row["copied"]["ms"] / row["ours"]["ms"]
    assert f"({ratio:.1f}x) |" in capsys.readouterr().out


def test_a_lora_step_moves_the_adapters(monkeypatch, capsys):
    workload = small_bart(width=16, layers=1)
    step, arguments = lora.compile_step(workload)
    adapters, _, loss = step(*arguments)
    assert np.isfinite(loss)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), adapters, arguments[0])))
    monkeypatch.setattr(lora, "TRAINED", {"small": workload})
    monkeypatch.setattr(lora, "ask_transformers", no_peer)
    main(["lora"])
    assert "| small " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.download
def test_a_longer_recording_takes_more_windows(tmp_path):
    pytest.importorskip("soundfile")
    main(["transcribe", "--minutes", "1", "2", "--json", str(tmp_path / "report.json")])
    short, long = json.loads((tmp_path / "report.json").read_text())["transcribe"]["rows"]
    assert 2 <= short["windows"] < long["windows"]
