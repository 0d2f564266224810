"""Writes the Llama files in fixtures/ from transformers. Unlike the tests, it needs PyTorch:

python -m tests.nn.make_llama_fixtures [NAME...]
"""

import sys

import numpy as np
import torch
import transformers as hf

from tests.encoder_decoder.make_fixtures import scores_of
from tests.nn import llama_cases as cases


def save_tiny(name):
    config = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4}
    config |= {"num_hidden_layers": 1, "vocab_size": cases.VOCABULARY, "bos_token_id": 0}
    config |= {"eos_token_id": cases.END, "pad_token_id": cases.PAD}
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**config | cases.TINY[name]))
    for key, weight in model.named_parameters():
        # Large enough for the tokens to vary, and with no norm or bias left at its default.
        weight.normal_(float("norm" in key), 0.2 if "norm" in key or "bias" in key else 0.4)
    if name == "llama3":
        # The end and padding tokens then compete with several others.
        head = model.lm_head.weight
        head[cases.END], head[cases.PAD] = 0.6 * head[3:9].sum(0), 0.6 * head[9:15].sum(0)
    model.save_pretrained(cases.FIXTURES / name)


def search(model, prompts, new_tokens, settings):
    """The new tokens, padded to `new_tokens`, and the scores."""
    ids, mask = map(torch.tensor, cases.padded(prompts, "left"))
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=new_tokens,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    tokens = np.full((len(ids), new_tokens), model.generation_config.pad_token_id, np.int32)
    tokens[:, : out.sequences.shape[1] - ids.shape[1]] = out.sequences[:, ids.shape[1] :]
    return tokens, scores_of(model, out).numpy()


def make(name):
    if name in cases.TINY:
        save_tiny(name)
        source, prompts, new_tokens = (
            cases.FIXTURES / name,
            cases.TINY_PROMPTS,
            cases.TINY_NEW_TOKENS,
        )
    else:
        source, prompts, new_tokens = name, cases.chat_prompts(), cases.PRETRAINED_NEW_TOKENS
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    ids, mask = map(torch.tensor, cases.padded(prompts, "right"))
    # Only those of real tokens, one prompt after another.
    logits = model(ids, attention_mask=mask).logits[mask == 1].numpy()
    found = {"logits": logits if name in cases.TINY else logits[cases.KEPT_LOGITS]}
    results = {k: search(model, prompts, new_tokens, s) for k, s in cases.SEARCHES.items()}
    if name in cases.TINY:
        for label, settings in cases.SEARCHES_ALONE.items():
            rows = [search(model, [prompt], new_tokens, settings) for prompt in prompts]
            results[label] = map(np.concatenate, zip(*rows, strict=True))
    for label, (tokens, scores) in results.items():
        found |= {f"{label}: tokens": tokens, f"{label}: scores": scores}
    return found


if __name__ == "__main__":
    with torch.no_grad():
        for name in sys.argv[1:] or [*cases.TINY, cases.PRETRAINED]:
            np.savez_compressed(cases.expected_path(name), **make(name))
