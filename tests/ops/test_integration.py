"""Every op with the rest of torch: compile, transforms, threads, streams and graphs."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace  # torch 2.16 has no public alias for it
from torch.utils import _pytree as pytree

from pyccr import ops
from pyccr.ops import dispatch
from tests.ops.cases import OPS, inputs, value_and_gradients
from tests.ops.compare import KernelCalls


@pytest.fixture(params=OPS)
def op(request):
    return OPS[request.param]


def test_one_launch_forward_and_one_backward(op, device):
    with KernelCalls() as kernels:
        value_and_gradients(op, inputs(device))
    assert len(kernels.names) == 2 and kernels.names[1].startswith(kernels.names[0])


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_opcheck(op, device, layout):
    with KernelCalls() as kernels:
        value_and_gradients(op, inputs(device, layout=layout))

    def detach_all(args, is_differentiable):
        return pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().requires_grad_(is_differentiable and x.requires_grad), args
        )

    for func, args in kernels.calls:
        leaves = detach_all(args, is_differentiable="backward" not in func.__name__)
        assert set(torch.library.opcheck(func, leaves).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph(op, device, compiler, dynamic):
    compiled = compiler(op, fullgraph=True, dynamic=dynamic, backend="aot_eager" if dynamic else "inductor")
    for tensors in inputs(device), inputs(device, (5, 3, 17, 8), "channels_last"):
        torch.testing.assert_close(value_and_gradients(compiled, tensors), value_and_gradients(op, tensors))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_op_follows_a_scheduled_weight(compiler, dynamic):
    def loss(a, b, weight):
        return ops.l2_terms([(a, b)], [weight]).total

    compiled, tensors = compiler(loss, fullgraph=True, dynamic=dynamic, backend="aot_eager"), inputs()
    for weight in 0.5, 0.7, 0.9:
        torch.testing.assert_close(compiled(*tensors, weight), loss(*tensors, weight))


def test_the_compilers_disk_cache_does_not_serve_another_revisions_backward(compiler, monkeypatch):
    def gradient():
        torch.compiler.reset()
        return value_and_gradients(compiler(OPS["softmax_mse"]), tensors)[1]

    tensors, module = inputs(), importlib.import_module("pyccr.ops.softmax_losses")
    before, backward = gradient(), module._backward_operator
    monkeypatch.setattr(module, "_backward_operator", lambda *arguments: [2 * x for x in backward(*arguments)])
    monkeypatch.setattr(dispatch, "REVISION", f"after {dispatch.REVISION}")
    torch.testing.assert_close(gradient(), 2 * before, rtol=0, atol=0)


def test_torch_func_and_forward_mode(op):
    a, b = inputs()
    upstream = torch.randn_like(op(a, b))

    def loss(a):
        return (op(a, b) * upstream).sum()

    (expected,) = torch.autograd.grad(loss(a), a)
    torch.testing.assert_close(torch.func.grad(loss)(a), expected, rtol=1e-4, atol=1e-5)
    with torch.no_grad(), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(a, b))).tangent
    torch.testing.assert_close(tangent, (expected * b).sum(), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_traces_replay_on_new_inputs(op):
    old, new = ([x.detach() for x in inputs()] for _ in range(2))
    for traced in make_fx(op)(*old), trace(op, tuple(old)):
        torch.testing.assert_close(traced(*new), op(*new), rtol=1e-4, atol=1e-5)


def test_tensors_whose_values_are_not_in_memory(op):
    a, b = inputs()
    negated = torch.complex(a, a).conj().imag
    torch.testing.assert_close(op(negated, b), op(-a, b))
    assert torch.autograd.grad(op(a, b).sgn().sum(), a)[0].eq(0).all()  # sgn's gradient has no storage


def test_meta_tensors(op):
    assert op(*inputs("meta")).shape == op(*inputs()).shape


@pytest.mark.parametrize("shape", [(64, 3, 32, 32), (1, 3, 300, 200), (200, 100, 3, 3)], ids=str)
def test_any_thread_count_gives_the_same_bits(op, shape):
    tensors, threads, results = inputs(shape=shape), torch.get_num_threads(), []
    upstream = torch.randn_like(op(*tensors))
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            output = op(*tensors)
            results.append([output, *torch.autograd.grad(output, tensors, upstream)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_repeats_from_several_python_threads_expose_no_race(op, device):
    tensors = inputs(device, (16, 3, 40, 40))
    expected = value_and_gradients(op, tensors)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(lambda _: value_and_gradients(op, tensors), range(30)):
            torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_runs_on_the_current_stream(op):
    tensors = inputs("cuda")
    expected = op(*tensors)
    late = [torch.zeros_like(x) for x in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would read the zeros
        torch._foreach_copy_(late, [x.detach() for x in tensors])
        result = op(*late)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(op):
    tensors = inputs("cuda:1")
    torch.testing.assert_close(op(*tensors).to("cuda:0"), op(*(x.to("cuda:0") for x in tensors)))


@pytest.mark.gpu
def test_graph_replay_reads_new_inputs(op):
    tensors, graph = inputs("cuda", (16, 3, 40, 40)), torch.cuda.CUDAGraph()
    value_and_gradients(op, [x.detach().requires_grad_() for x in tensors])
    with torch.cuda.graph(graph):
        captured = value_and_gradients(op, tensors)
    for _ in range(2):
        tensors[0].data.normal_()
        graph.replay()
        expected = value_and_gradients(op, [x.detach().requires_grad_() for x in tensors])
        torch.testing.assert_close(captured, expected, rtol=0, atol=0)
