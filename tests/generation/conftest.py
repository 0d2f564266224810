import functools

import jax
import pytest

from jax_ops import nn
from tests.generation import cases


@pytest.fixture(scope="session")
def tiny():
    """Loads a tiny checkpoint by name, once."""
    return functools.cache(lambda name: nn.load_pretrained(cases.Case(name, {}).folder))


@pytest.fixture
def compiled():
    """Gains an entry for each program that XLA compiles, however small."""
    programs = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            programs.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield programs
    jax.monitoring.unregister_event_duration_listener(listen)
