"""`implementation=` chooses by the platform lowered for, and says why a kernel is not used."""

import functools

import jax
import pytest

from jax_ops import _extension
from tests.checks import assert_close, in_float64, kernel_calls, lowered_for
from tests.contract.cases import gradient_of, mapped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def using(implementation, case):
    return functools.partial(case.function, implementation=implementation)


def calls_on(platform, function, operands):
    return len(kernel_calls(lowered_for(platform, function, *operands)))


@pytest.fixture
def _missing_extension(monkeypatch):
    monkeypatch.setattr(_extension, "native", None)
    monkeypatch.setattr(_extension, "_load_error", ImportError("libexample.so is missing"))
    # A cached lowering would hide the change from this test, or carry it into the next.
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.cuda_build
@pytest.mark.parametrize(("implementation", "calls"), [(None, 1), ("cuda", 1), ("xla", 0)])
def test_choice_for_cuda(case, implementation, calls):
    assert calls_on("cuda", using(implementation, case), case.operands()) == calls * case.calls


def test_choice_for_other_platforms(case):
    operands = case.operands()
    assert calls_on("cpu", using(None, case), operands) == case.has_cpu_kernel
    assert calls_on("cpu", using("xla", case), operands) == 0
    assert calls_on("tpu", using(None, case), operands) == 0


@pytest.mark.cuda_build
def test_choice_reaches_through_vmap_and_grad(case):
    operands = case.operands(2)
    assert calls_on("cuda", mapped(gradient_of(using("xla", case))), operands) == 0
    with pytest.raises(ValueError, match="implementation='cuda'"):
        calls_on("cpu", mapped(gradient_of(using("cuda", case))), operands)


def test_xla_follows_the_formula(case):
    operands = case.operands(3)
    expected = in_float64(mapped(case.formula), *operands)
    assert_close(jax.jit(using("xla", case))(*operands), expected, case.tolerance)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_cuda_raises_on_other_platforms(case, platform):
    with pytest.raises(ValueError, match="not being compiled for an NVIDIA GPU"):
        calls_on(platform, using("cuda", case), case.operands())


@pytest.mark.cuda_build
def test_unfit_operands_take_the_reference_unless_cuda_is_required(case):
    assert calls_on("cuda", using(None, case), case.unfit) == 0
    with pytest.raises(ValueError, match=case.unfit_cause):
        calls_on("cuda", using("cuda", case), case.unfit)


def test_unknown_implementation_fails_at_trace_time(case):
    with pytest.raises(ValueError, match="implementation is 'triton', expected None, 'cuda' or"):
        jax.eval_shape(using("triton", case), *case.operands())


@pytest.mark.usefixtures("_missing_extension")
def test_missing_extension_is_reported_with_its_cause(case):
    operands, cause = case.operands(), r"libexample\.so is missing"
    with pytest.warns(RuntimeWarning, match=cause):
        assert calls_on("cuda", using(None, case), operands) == 0
    with pytest.raises(ValueError, match=cause):
        calls_on("cuda", using("cuda", case), operands)
    assert calls_on("cuda", using("xla", case), operands) == 0
