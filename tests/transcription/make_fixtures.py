"""Writes fixtures/ from transformers. Unlike the tests, it needs PyTorch:

python -m tests.transcription.make_fixtures
"""

import json

import torch
import transformers as hf

from tests.transcription import cases


def save_tiny():
    sizes = {"d_model": 16, "num_mel_bins": cases.BINS, "vocab_size": cases.VOCABULARY}
    sizes |= {"max_source_positions": cases.WINDOW // 2, "max_target_positions": cases.POSITIONS}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    torch.manual_seed(0)
    config = hf.WhisperConfig(**sizes, **cases.TOKENS, begin_suppress_tokens=None)
    model = hf.WhisperForConditionalGeneration(config)
    for key, weight in model.named_parameters():
        # Large enough for the tokens to vary, and with no norm or bias left at its default.
        mean = float("norm" in key and "weight" in key)
        weight.normal_(mean, 0.1 if "norm" in key or key.endswith(".bias") else 0.5)
    # Otherwise the many timestamps would crowd out the text.
    model.proj_out.weight[cases.GENERATION_CONFIG["no_timestamps_token_id"] :] *= 0.6
    model.generation_config = hf.GenerationConfig(**cases.TOKENS, **cases.GENERATION_CONFIG)
    model.save_pretrained(cases.TINY)


def segments(model, features, mask, settings):
    out = model.generate(
        torch.tensor(features),
        attention_mask=torch.tensor(mask).long(),
        return_timestamps=True,
        return_segments=True,
        **{"temperature": 0.0} | settings,
    )
    return [
        [[float(s["start"]), float(s["end"]), s["tokens"].tolist()] for s in recording]
        for recording in out["segments"]
    ]


def tiny_results():
    save_tiny()
    model = hf.WhisperForConditionalGeneration.from_pretrained(cases.TINY)
    features, mask = cases.tiny_batch()
    found = {label: segments(model, features, mask, s) for label, s in cases.BATCHED.items()}
    short = features[..., : cases.WINDOW], mask[:, 20 : 20 + cases.WINDOW]
    found["one window"] = segments(model, *short, {})
    alone = [(x[None, :, own], own[None, own]) for x, own in zip(features, mask, strict=True)]
    for label, settings in cases.ALONE.items():
        found[label] = [segments(model, *recording, settings)[0] for recording in alone]
    return found


def pretrained_results():
    model = hf.WhisperForConditionalGeneration.from_pretrained(cases.PRETRAINED)
    return {
        label: segments(model, *cases.pretrained_batch(label), settings)
        for label, settings in cases.PRETRAINED_SETTINGS.items()
    }


if __name__ == "__main__":
    with torch.no_grad():
        for name, results in (("whisper", tiny_results), ("whisper-tiny", pretrained_results)):
            text = json.dumps(results(), separators=(",", ":"))
            (cases.FIXTURES / f"{name}.json").write_text(text + "\n")
