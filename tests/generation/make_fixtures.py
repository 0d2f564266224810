"""Writes fixtures/ from transformers. Unlike the tests, it needs PyTorch:

python -m tests.generation.make_fixtures
"""

import dataclasses
import json
import tempfile

import numpy as np
import torch
import transformers as hf

from tests.encoder_decoder.cases import pretrained_inputs
from tests.encoder_decoder.make_fixtures import load
from tests.generation import cases


def has_ended(tokens, endings):
    return any(tokens[-len(ending) :] == ending for ending in endings)


def in_transformers_terms(settings):
    def adapted(processor):
        def process(ids, logits):
            return torch.tensor(processor(ids.numpy(), ids.shape[1], logits.numpy())).float()

        return process

    settings = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}
    if stops := settings.pop("stop_sequences", None):
        settings["stopping_criteria"] = hf.StoppingCriteriaList(
            [lambda ids, _: torch.tensor([has_ended(row, stops) for row in ids.tolist()])]
        )
    processors = map(adapted, settings.pop("logits_processor", []))
    return settings | {"logits_processor": hf.LogitsProcessorList(processors)}


def search(model, inputs, mask, new_tokens, settings):
    """The padded sequences, the score of each new token, and that of each row."""
    given = in_transformers_terms({model.main_input_name: inputs, **settings})
    if mask is not None:
        given["attention_mask"] = torch.tensor(mask).long()
    if model.config.model_type == "whisper":
        given["force_unique_generate_call"] = True
    out = model.generate(
        **given, max_new_tokens=new_tokens, return_dict_in_generate=True, output_scores=True
    )
    has_beams = "sequences_scores" in out
    prompt = prompt_length(model, out, inputs)
    endings = [[model.generation_config.eos_token_id], *settings.get("stop_sequences", [])]
    tokens = np.full(
        (len(out.sequences), prompt + new_tokens), model.generation_config.pad_token_id
    )
    gains, counts = np.zeros((len(tokens), new_tokens), np.float32), []
    for row, sequence in enumerate(out.sequences.tolist()):
        ends = (n for n in range(prompt + 1, len(sequence)) if has_ended(sequence[:n], endings))
        length = next(ends, len(sequence))
        tokens[row, :length] = sequence[:length]
        counts.append(length - prompt)
        for step, token in enumerate(sequence[prompt:length]):
            scores = out.scores[step]
            if not has_beams:
                gains[row, step] = scores[row].log_softmax(0)[token]
            elif model.config.model_type == "whisper":
                # Whisper's generate has followed the beams already.
                gains[row, step] = scores[row, token]
            else:
                gains[row, step] = scores[out.beam_indices[row, step], token]
    scores = out.sequences_scores.numpy() if has_beams else gains.sum(1) / counts
    return {"tokens": tokens.astype(np.int32), "token_scores": gains, "scores": scores}


def prompt_length(model, out, inputs):
    if not model.config.is_encoder_decoder:
        return inputs.shape[1]
    steps = out.beam_indices.shape[1] if "beam_indices" in out else len(out.scores)
    return out.sequences.shape[1] - steps


def search_alone(model, case):
    """As `search`, with the new tokens only."""
    found = []
    for row, (ids, mask) in enumerate(zip(*case.inputs(), strict=True)):
        settings = dict(case.settings)
        if "decoder_attention_mask" in settings:
            shown = settings.pop("decoder_attention_mask")[row] == 1
            settings["decoder_input_ids"] = settings["decoder_input_ids"][None, row, shown]
        one = search(model, ids[None, mask == 1].astype(int), None, case.new_tokens, settings)
        found.append(one | {"tokens": one["tokens"][:, -case.new_tokens :]})
    return {name: np.concatenate([one[name] for one in found]) for name in found[0]}


def results(case):
    with tempfile.TemporaryDirectory() as parent:
        folder = case.checkpoint(parent)
        is_llama = case.model == "llama3"
        model = hf.AutoModelForCausalLM.from_pretrained(folder) if is_llama else load(folder)
        if case.is_run_alone:
            return search_alone(model, case)
        return search(model, *case.inputs(), case.new_tokens, case.settings)


def make():
    found = {label: results(case) for label, case in cases.CASES.items()}
    found["exhausted"] = results(cases.EXHAUSTED)
    found["just enough"] = results(dataclasses.replace(cases.EXHAUSTED, new_tokens=5))
    model, inputs = load(cases.PRETRAINED), pretrained_inputs(cases.PRETRAINED)
    for label, settings in cases.PRETRAINED_CALLS.items():
        found[label] = search(model, *inputs, cases.PRETRAINED_NEW_TOKENS, settings)
    return {f"{label}: {name}": x for label, arrays in found.items() for name, x in arrays.items()}


if __name__ == "__main__":
    with torch.no_grad():
        np.savez_compressed(cases.EXPECTED, **make())
    keys = [key for key in vars(hf.GenerationConfig()) if not key.startswith("_")]
    cases.KEYS.write_text(json.dumps(sorted(keys), indent=0) + "\n")
