"""Times a task in transformers, and prints JSON.

It runs as a process of its own, so that PyTorch and JAX never share the GPU's memory.
"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.encoder_decoder.workloads import LORA_RANK, TRAINED, WORKLOADS, Workload

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _model_and_inputs(workload: Workload) -> tuple[Any, dict[str, Any]]:
    config = transformers.AutoConfig.for_model(**workload.config)
    is_speech = config.model_type == "whisper"
    auto = (
        transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    )
    with torch.device(_DEVICE):
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    inputs, mask = workload.inputs()
    dtype = torch.bfloat16 if is_speech else torch.long
    given = {model.main_input_name: torch.tensor(inputs, dtype=dtype, device=_DEVICE)}
    if mask is not None:
        given["attention_mask"] = torch.tensor(mask, device=_DEVICE)
    return model, given


def _times(call: Callable[[], object], *, warm_up: int, calls: int) -> dict[str, float]:
    """`call` must wait for its result."""
    seconds = []
    for _ in range(warm_up + calls):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return {"ms": 1e3 * statistics.median(seconds[warm_up:]), "first_s": seconds[0]}


def _with_compiled_steps(forward: Callable[..., Any]) -> Callable[..., Any]:
    """What transformers does in greedy search, and not with beams: all steps but the first."""
    compiled = torch.compile(forward, mode="reduce-overhead")

    @functools.wraps(forward)
    def step(**given: Any) -> Any:
        return (compiled if given["past_key_values"].is_updated.get(0) else forward)(**given)

    return step


def generate(name: str, is_compiled: bool = False) -> dict[str, float]:
    workload = WORKLOADS[name]
    model, given = _model_and_inputs(workload)
    if is_compiled:
        model.forward = _with_compiled_steps(model.forward)
        given["cache_implementation"] = "static"

    def search() -> None:
        # The plain loop: Whisper's own `generate` wraps it in work on segments and timestamps.
        found = transformers.GenerationMixin.generate(model, **given, **workload.settings()).cpu()
        assert found.shape == (workload.batch, 1 + workload.new_tokens)

    return _times(search, warm_up=1 + is_compiled, calls=2)


def lora(name: str) -> dict[str, float]:
    import peft

    workload = TRAINED[name]
    model, given = _model_and_inputs(workload)
    targets = ["q", "v"] if model.config.model_type == "t5" else ["q_proj", "v_proj"]
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=targets)
    # PEFT's default of float32 adapters would make it slower and larger.
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    labels = torch.tensor(workload.labels(), dtype=torch.long, device=_DEVICE)

    def step() -> None:
        loss = model(**given, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    if _DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    return _times(step, warm_up=2, calls=3) | {"bytes": torch.cuda.max_memory_allocated()}


_TASKS: dict[str, Callable[[str], dict[str, float]]] = {
    "generate": generate,
    "generate-compiled": lambda name: generate(name, is_compiled=True),
    "lora": lora,
}

if __name__ == "__main__":
    task, *names = sys.argv[1:]
    versions = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
    print(json.dumps({"figures": {x: _TASKS[task](x) for x in names}, "versions": versions}))
