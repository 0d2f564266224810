"""The tiny checkpoint, and what Clover's own code computes on it."""

import functools
import shutil
from pathlib import Path

import numpy as np

from jax_ops import nn
from tests.nn.files import edit_json

TINY = Path(__file__).parent / "fixtures" / "tiny"
MASK, CORESET = 69, 0.9
PLAIN = {"max_new_tokens": 40, "frequency": 0, "presence": 0, "repetition": 1, "ramps": ()}

load = functools.cache(functools.partial(nn.load_pretrained, TINY))


def expected(history_decay=False, rows=slice(None)):
    with np.load(TINY.with_name("expected.npz")) as file:
        names = [name for name in file if name.startswith("launch_") == history_decay]
        return {name.removeprefix("launch_"): file[name][rows] for name in names}


def edited(parent, config=None, **generation_config):
    folder = shutil.copytree(TINY, parent / "clover")
    edit_json(folder / "config.json", **config or {})
    edit_json(folder / "generation_config.json", **generation_config)
    return folder


def first_logits(model, ids, lengths):
    state = model.commit(model.empty_state(len(ids), ids.shape[1] + 32), ids, lengths=lengths)
    return model.preview(state, np.full((len(ids), 32), MASK), top_p=CORESET)


def assert_generated(output, wanted, prefix=""):
    np.testing.assert_array_equal(output.tokens, wanted[f"{prefix}tokens"])
    np.testing.assert_array_equal(output.lengths, wanted[f"{prefix}token_lengths"])
    np.testing.assert_array_equal(output.passes, wanted[f"{prefix}passes"])
