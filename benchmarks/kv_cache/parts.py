"""The cache's parts of the benchmark command."""

from benchmarks.kv_cache import attention, beam_step, training

PARTS = {
    "kv-cache": attention.run,
    "kv-cache-chunks": attention.run_chunks,
    "kv-cache-beams": beam_step.run,
    "kv-cache-training": training.run,
    "kv-cache-memory": training.run_memory,
}
