"""The tiny checkpoints, and the adapters that PEFT wrote for them in fixtures/adapters/."""

from pathlib import Path

import numpy as np

from tests.encoder_decoder import cases
from tests.nn import llama_cases

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parent / "fixtures" / "adapters"
CHECKPOINTS = {
    **{name: cases.FIXTURES / name for name in cases.TINY},
    **{name: llama_cases.FIXTURES / name for name in llama_cases.TINY},
}
# For each checkpoint, the arguments of its `LoraConfig`.
ADAPTERS = {
    "t5": {"r": 2, "lora_alpha": 8, "task_type": "SEQ_2_SEQ_LM", "lora_dropout": 0.05},
    "flan": {
        "r": 2,
        "lora_alpha": 3,
        "target_modules": ["k", "o", "wi_0", "wi_1", "wo"],
        "layers_to_transform": [1],
        "layers_pattern": "block",
    },
    "bart": {
        "r": 1,
        "lora_alpha": 0.7,
        "target_modules": r"model\.decoder\..*(v_proj|fc\d)",
        "exclude_modules": ["layers.0.fc2"],
        "rank_pattern": {"encoder_attn.v_proj": 3},
        "alpha_pattern": {r"1\.fc\d": 2, "fc1": 1},
    },
    "whisper": {
        "r": 3,
        "lora_alpha": 2,
        "use_rslora": True,
        "target_modules": ["k_proj", "out_proj"],
    },
    "llama3": {
        "r": 2,
        "lora_alpha": 1,
        "use_rslora": True,
        "task_type": "CAUSAL_LM",
        "target_modules": "all-linear",
        "rank_pattern": {"q_proj": 3},
    },
}


def arguments(name):
    """Those of the checkpoint's call, for a batch without padding."""
    tokens = np.random.default_rng(0).integers(3, cases.TINY_VOCABULARY, (2, 2, 5))
    if name in llama_cases.TINY:
        return (tokens[0],)
    return (cases.tiny_inputs(name)[0][:2] if name == "whisper" else tokens[0]), tokens[1]
