"""The cache of Triton launch plans."""

import gc
import importlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pyccr import backends, ops
from tests.ops.compare import assert_rounds_to

triton = pytest.importorskip("triton")
launcher = importlib.import_module("pyccr.kernels.launcher")


def compute_ensemble_loss(a, b, value):
    table, indices = (
        b.detach().abs().to(torch.promote_types(b.dtype, torch.float32)),
        torch.arange(len(a), device=a.device),
    )
    ops.temporal_ensemble(table, a, indices, value)
    return ops.temporal_ensemble(table, 2 * a, indices, value)


# Each takes two tensors [N, K] and a number that may change at each call.
CALLS = {
    "l2_consistency": lambda a, b, value: ops.l2_terms([(a, b)], [value]).total,
    "softmax_losses": lambda a, b, value: ops.softmax_kl(a, b),
    "normalize_add": lambda a, b, value: ops.normalize_add(a, b.detach(), value).x,
    "temporal_ensemble": compute_ensemble_loss,
}


def compute_value_and_gradient(call, a, b, value=0.5):
    a = a.detach().requires_grad_()
    output = call(a, b, value)
    return output.detach(), *torch.autograd.grad(output, a, torch.ones_like(output))


def assert_matches_reference(actual, call, a, b, value=0.5):
    for result, expected in zip(actual, compute_value_and_gradient(call, a.double(), b.double(), value), strict=True):
        assert_rounds_to(result, expected)


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture
def cache(monkeypatch):
    """A cache that takes CPU tensors for tensors on GPU 0. Each plan is a new object."""
    monkeypatch.setattr(launcher, "get_device_index", lambda tensor: 0)
    return launcher.PlanCache(lambda tensors, *settings: object())


def test_a_plan_is_reused_only_for_the_same_signature(cache, monkeypatch):
    x = torch.zeros(4, 4)
    plan = cache.get_plan((x, None), 1)
    assert cache.get_plan((torch.ones(4, 4), None), 1) is plan
    variants = x[:2], x.T, x.half(), torch.zeros(17)[1:].view(4, 4)
    plans = [plan, *(cache.get_plan((variant, None), 1) for variant in variants)]
    plans += cache.get_plan((x, x), 1), cache.get_plan((x, None), 2)
    monkeypatch.setattr(launcher, "get_device_index", lambda tensor: 1)
    plans.append(cache.get_plan((x, None), 1))
    assert len(set(plans)) == len(plans)


def test_the_oldest_plan_is_evicted(cache):
    tensors = (torch.zeros(1),)
    plans = [cache.get_plan(tensors, setting) for setting in range(launcher.MAX_CACHED_PLANS + 1)]
    assert cache.get_plan(tensors, 1) is plans[1] and cache.get_plan(tensors, 0) is not plans[0]


def test_cpu_tensors_are_not_cached():
    cache, tensors = launcher.PlanCache(lambda tensors: object()), (torch.zeros(1),)
    assert cache.get_plan(tensors) is not cache.get_plan(tensors)


@pytest.mark.skipif(torch.cuda.is_available() or backends.is_emulating_gpu(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("shape", [(3, 10), (2, 9000)], ids=str)
def test_cached_plans_follow_new_values_and_hold_no_tensor(cache, call, shape):
    with backends.run_gpu_kernels_on_cpu(object()):
        for value in 0.5, 0.25:
            a, b = torch.randn(shape), torch.randn(shape)
            assert_matches_reference(compute_value_and_gradient(call, a, b, value), call, a, b, value)
            storages = [weakref.ref(x.untyped_storage()) for x in (a, b)]
            del a, b
            gc.collect()
            assert [storage() for storage in storages] == [None, None]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(100, 10), (6, 9000)], ids=str)
def test_repeated_calls_skip_the_jit_at_each_alignment(call, shape, monkeypatch):
    def run_at_each_alignment(value):
        for start in 0, 1:
            a, b = (torch.randn(start + shape[0] * shape[1], device="cuda")[start:].view(shape) for _ in range(2))
            assert_matches_reference(compute_value_and_gradient(call, a, b, value), call, a, b, value)

    run_at_each_alignment(0.5)
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: pytest.fail("a launch used the JIT"))
    run_at_each_alignment(0.25)


@pytest.mark.gpu
def test_threads_share_plans_on_their_own_streams(call):
    def run_on_new_stream(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)  # a launch on another stream would precede the copies
            return compute_value_and_gradient(call, pair[0].clone(), pair[1].clone())

    pairs = torch.randn(12, 2, 6, 9000, device="cuda")
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_on_new_stream, pairs))
    torch.cuda.synchronize()
    for result, pair in zip(results, pairs):
        assert_matches_reference(result, call, *pair)


@pytest.mark.gpu
def test_cached_launches_replay_in_a_cuda_graph(call):
    (a, b), graph = torch.randn(2, 6, 9000, device="cuda"), torch.cuda.CUDAGraph()
    compute_value_and_gradient(call, a, b)
    with torch.cuda.graph(graph):
        captured = compute_value_and_gradient(call, a, b)
    for _ in range(2):
        a.normal_(), b.normal_()
        graph.replay()
        assert_matches_reference(captured, call, a, b)
