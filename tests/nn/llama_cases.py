"""The Llama checkpoints, prompts and settings whose results from transformers are in fixtures/."""

from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures"

END, PAD, VOCABULARY = 1, 2, 24
# Random checkpoints, by what their configs set. Of the four frequencies of "llama3", one is kept,
# one blended and two are slowed.
TINY = {
    "llama3": {
        "num_hidden_layers": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "llama_linear": {
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.5},
    },
    "llama_default": {"mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.01},
}
TINY_NEW_TOKENS = 10
TINY_PROMPTS = [[5, 9, 3, 17, 20, 4, 11], [8], [13, 13, 6, 21], [7, 19], [22, 10, 16, 5, 12, 9]]

SEARCHES = {"greedy": {}, "beams": {"num_beams": 4}}
# transformers lets these settings see a batch's padding, so it runs each prompt alone.
_RULES = {
    "repetition_penalty": 1.5,
    "no_repeat_ngram_size": 2,
    "min_length": 7,
    "forced_bos_token_id": 15,
    "forced_eos_token_id": END,
    "begin_suppress_tokens": list(range(3, 20)),
}
SEARCHES_ALONE = {"greedy with rules": _RULES, "beams with rules": {**_RULES, "num_beams": 3}}

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRETRAINED_NEW_TOKENS = 32
QUESTIONS = [
    "What is the capital of France?",
    "Write one sentence about a lighthouse keeper who is afraid of the sea.",
    "Hi!",
    "List three prime numbers, and then explain briefly why 9 is not one of them.",
]
# Of the pretrained model's logits, the fixture keeps this slice of the vocabulary.
KEPT_LOGITS = np.s_[..., ::499]


def padded(prompts, side, filler=PAD):
    """The ids, and an integer mask as a tokenizer gives it."""
    width = max(map(len, prompts))
    ids, mask = np.full((len(prompts), width), filler), np.zeros((len(prompts), width), int)
    for row, prompt in enumerate(prompts):
        place = np.s_[row, -len(prompt) :] if side == "left" else np.s_[row, : len(prompt)]
        ids[place], mask[place] = prompt, 1
    return ids, mask


def chat_prompts():
    from transformers import AutoTokenizer

    chats = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in QUESTIONS]
    return AutoTokenizer.from_pretrained(PRETRAINED)(chats).input_ids


def expected_path(name):
    return FIXTURES / f"{name.rpartition('/')[2]}.npz"
