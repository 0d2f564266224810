"""Writes fixtures/adapters/ from PEFT. Unlike the tests, it needs PyTorch:

python -m tests.nn.make_adapter_fixtures
"""

import numpy as np
import peft
import torch
import transformers as hf

from tests.nn import adapter_cases as cases


def logits_of(model, name):
    keys = ["input_features" if name == "whisper" else "input_ids", "decoder_input_ids"]
    given = dict(zip(keys, map(torch.tensor, cases.arguments(name)), strict=False))
    return model.eval()(**given).logits.numpy()


def make(name):
    # A relative path, since the adapter's config records it.
    folder = cases.CHECKPOINTS[name].relative_to(cases.ROOT)
    [class_name] = hf.AutoConfig.from_pretrained(folder).architectures
    base = getattr(hf, class_name).from_pretrained(str(folder))
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(**cases.ADAPTERS[name]))
    for key, weight in model.named_parameters():
        if "lora_" in key:
            weight.normal_(0, 0.2)
    model.save_pretrained(cases.FIXTURES / name)
    (cases.FIXTURES / name / "README.md").unlink()
    return logits_of(model, name)


if __name__ == "__main__":
    with torch.no_grad():
        np.savez_compressed(cases.FIXTURES / "logits.npz", **{n: make(n) for n in cases.ADAPTERS})
