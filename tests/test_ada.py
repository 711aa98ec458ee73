"""The ADA module: its transforms, its controller and its state."""

import copy
import io
import math
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

from pyccr import ADA, backends
from tests.distributed import run_on_two_ranks
from tests.ops.compare import KernelCalls


def make_logits(positive_count, negative_count, device="cpu"):
    return torch.tensor([[2.0]] * positive_count + [[-0.5]] * negative_count, device=device)


def compute_output_and_gradient(augment, x, *args):
    output = augment(x, *args)
    return output, *torch.autograd.grad(output, x, output.detach().cos())


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("policy", ["bgc", "bgcnc", "blit", "geom", "color", "noise", "cutout", "gn"])
def test_kernels_equal_the_reference(device, policy, channel_count):
    ada, x = ADA(policy, p=0.7).to(device), torch.randn(12, channel_count, 14, 19, device=device, requires_grad=True)
    draw = ada.draw(x)
    actual = compute_output_and_gradient(ada, x, draw)
    with backends.reference_only():
        torch.testing.assert_close(actual, compute_output_and_gradient(ada, x, draw), rtol=1e-4, atol=3e-4)
    assert not torch.allclose(actual[0], x, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_keeps_dtype_and_memory_format(device, dtype):
    x = torch.randn(4, 3, 8, 9, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
    output = ADA("bgcnc", p=1)(x)
    assert output.dtype == dtype and output.stride() == x.stride()


def test_p_of_zero_returns_the_images(device):
    x = torch.randn(5, 3, 9, 40, device=device)
    assert torch.equal(ADA("bgcnc")(x), x)


def test_draws_follow_the_seed_and_repeat_a_transform(device):
    ada, x = ADA("bgcnc", p=1).to(device).eval(), torch.randn(4, 3, 8, 8, device=device)
    torch.manual_seed(1)
    first, second = ada(x), ada(x)
    torch.manual_seed(1)
    draw = ada.draw(x)
    assert torch.equal(ada(x, draw), first) and not torch.equal(first, second)
    assert torch.equal(ada(x[2], draw[2:3]), first[2]) and ada.draw(x[2]).shape == draw[2:3].shape


def test_an_empty_batch(device):
    assert ADA("bgcnc", p=1)(torch.empty(0, 3, 8, 8, device=device)).shape == (0, 3, 8, 8)


def test_the_default_policy_takes_three_kernels():
    with KernelCalls() as kernels:
        compute_output_and_gradient(ADA(p=0.6), torch.randn(2, 3, 8, 8, requires_grad=True))
    assert kernels.names == ["ada_matrices", "warp_affine", "warp_affine_adjoint"]
    assert set(torch.library.opcheck(*kernels.calls[0]).values()) == {"SUCCESS"}


def test_noise_has_a_half_normal_deviation():
    deviations = ADA("noise", p=0.5)(torch.zeros(3000, 1, 16, 16)).std((1, 2, 3))
    assert (deviations > 0).float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert deviations[deviations > 0].mean().item() == pytest.approx(0.1 * math.sqrt(2 / math.pi), rel=0.06)


def test_cutout_zeroes_half_of_each_side():
    is_cut = ADA("", p=0.5, probability_multipliers={"cutout": 1})(torch.ones(3000, 2, 8, 12)) == 0
    heights, widths = is_cut[:, 0].any(2).sum(1), is_cut[:, 1].any(1).sum(1)
    assert torch.equal(is_cut.sum((1, 2, 3)), 2 * heights * widths)
    assert heights.unique().tolist() == [0, 2, 3, 4] and widths.unique().tolist() == [0, 3, 4, 5, 6]
    assert (heights > 0).float().mean().item() == pytest.approx(0.5, abs=0.03)


def test_multipliers_replace_those_of_the_policy():
    x, no_geometry = torch.randn(6, 3, 8, 8), dict.fromkeys(["scale", "rotate", "aniso", "xfrac", "imgfilter"], 0)
    ada = ADA("bgc", p=1, probability_multipliers=no_geometry)
    draw = ada.draw(x)
    assert torch.equal(ada(x, draw), ADA("bc", p=1)(x, draw))
    ada.policy, ada.probability_multipliers = "", {"hue": 0.5}
    assert torch.equal(ada(x, draw), ADA("", p=0.5, probability_multipliers={"hue": 1})(x, draw))


def test_other_channel_counts_take_the_geometry():
    ada, x = ADA("bg", p=1), torch.randn(3, 5, 8, 8)
    draw = ada.draw(x)
    torch.testing.assert_close(ada(x, draw)[:, 4:], ada(x[:, 4:], draw))
    with pytest.raises(ValueError, match=r"need 1 or 3 channels, got x of \[3, 5, 8, 8\]"):
        ADA()(x)


def test_r1_crosses_it(device):
    ada, x = ADA("bgcnc", p=0.8).to(device), torch.randn(4, 3, 8, 8, device=device)
    D, draw, gradients = nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Tanh()).to(device), ada.draw(x), []
    for dtype in torch.float32, torch.float64:
        real = x.to(dtype).detach().requires_grad_()
        (gradient,) = torch.autograd.grad(D.to(dtype)(ada(real, draw)).sum(), real, create_graph=True)
        gradients.append([g.double() for g in torch.autograd.grad(gradient.square().sum(), list(D.parameters()))])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"policy": "bgx"}, ValueError, "got 'bgx' with the unknown letter 'x'"),
        ({"policy": "cgb"}, ValueError, "in the order 'bgcnc', got 'cgb'$"),
        ({"policy": "bgcf"}, ValueError, "band filter"),
        ({"policy": "filter"}, ValueError, "band filter"),
        ({"policy": None}, TypeError, "policy must be a string"),
        ({"p": 1.5}, ValueError, "p must be between 0 and 1"),
        ({"p": math.nan}, ValueError, "p must be between 0 and 1"),
        ({"p": torch.zeros(2)}, ValueError, "p must be a number or a tensor with one element"),
        ({"target_mean_sign": 2}, ValueError, "target_mean_sign must be between -1 and 1"),
        ({"ramp_image_count": 0}, ValueError, "ramp_image_count must be"),
        ({"update_interval": 0}, ValueError, "update_interval must be at least 1"),
        ({"probability_multipliers": {"flip": 1}}, ValueError, "unknown key 'flip'"),
        ({"probability_multipliers": {"imgfilter": 1}}, ValueError, "band filter"),
        ({"probability_multipliers": {"hue": -1}}, ValueError, r"probability_multipliers\['hue'\] must be"),
        ({"probability_multipliers": ["hue"]}, TypeError, "must be a mapping"),
    ],
)
def test_invalid_settings(settings, error, message):
    with pytest.raises(error, match=message):
        ADA(**settings)


def test_invalid_inputs():
    ada, x = ADA(), torch.zeros(2, 3, 8, 8)
    with pytest.raises(ValueError, match=r"x must be images \[N, C, H, W\]"):
        ada(x[None])
    with pytest.raises(TypeError, match=r"got torch\.uint8"):
        ada(x.byte())
    with pytest.raises(ValueError, match=r"draw must be \[2, \d+\], one row a sample"):
        ada(x, ada.draw(x)[:1])
    with pytest.raises(TypeError, match="real_logits must be a tensor, got list"):
        ada.update([x])


def test_p_moves_by_the_images_seen_at_each_interval(device):
    ada, history = ADA(p=0.5, ramp_image_count=1000, update_interval=2).to(device), []
    # The mean signs of each pair of updates are 0.7, 0.5 and exactly the target.
    for counts in (10, 0), (7, 3), (10, 0), (20, 10), (9, 1), (7, 3):
        ada.update(make_logits(*counts, device).requires_grad_())
        history.append(ada.p.item())
    assert history == pytest.approx([0.5, 0.52, 0.52, 0.48, 0.48, 0.48]) and not ada.p.requires_grad


def test_p_stays_between_0_and_1():
    ada = ADA(p=0.9, ramp_image_count=10, update_interval=1)
    for counts, expected in ((5, 0), 1), ((5, 0), 1), ((0, 4), 0.6), ((0, 9), 0):
        ada.update(make_logits(*counts))
        assert ada.p.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        (torch.ones(2, 1, 30, 30, dtype=torch.bfloat16), 0.7),
        (torch.tensor(1.0), 0.6),
        (torch.tensor([math.inf, math.nan, math.nan]), 0.8),
        (torch.tensor([math.nan]), 0.5),
        (torch.empty(0, 1), 0.5),
    ],
    ids=["patch map", "squeezed", "some NaN", "all NaN", "empty"],
)
def test_unusual_logits(logits, expected):
    ada = ADA(p=0.5, ramp_image_count=10, update_interval=1)
    ada.update(logits)
    assert ada.p.item() == pytest.approx(expected)


def test_without_a_target_p_is_held():
    ada = ADA(p=0.25, target_mean_sign=None, update_interval=1)
    ada.update(make_logits(8, 0))
    assert ada.p == 0.25


def test_assignment_fills_p_in_place():
    ada = ADA()
    p = ada.p
    for value, expected in (0.25, 0.25), (torch.tensor([0.5], dtype=torch.float64), 0.5), (torch.tensor(21), 1):
        ada.p = value
        assert ada.p is p and p == expected
    ada.p -= 0.25
    assert ada.p is p and p == 0.75


def test_a_cast_keeps_p_in_fp32():
    ada = nn.Sequential(ADA(p=0.501, update_interval=1)).bfloat16()[0]
    ada.update(make_logits(50, 0))
    assert ada.p.item() == pytest.approx(0.5011)


@pytest.mark.parametrize("method", ["state_dict", "assign", "pickle", "deepcopy"])
def test_resumes_within_an_interval(method):
    ada, buffer = ADA(p=0.5, ramp_image_count=100, update_interval=3), io.BytesIO()
    ada.update(make_logits(9, 0))
    if method == "pickle":
        torch.save(ada, buffer)
        resumed = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    elif method == "deepcopy":
        resumed = copy.deepcopy(ada)
    else:
        with torch.device("meta" if method == "assign" else "cpu"):
            resumed = ADA(ramp_image_count=100, update_interval=3)
        resumed.load_state_dict(copy.deepcopy(ada.state_dict()), assign=method == "assign")
    for _ in range(2):
        resumed.update(make_logits(0, 1))
    assert resumed.p.item() == pytest.approx(0.61) and ada.p == 0.5


def check_sum_over_ranks(rank):
    ada = ADA(p=0.5, ramp_image_count=100, update_interval=2)
    for _ in range(2):
        ada.update(make_logits(0, 1) if rank else make_logits(9, 0))
    assert ada.p.item() == pytest.approx(0.7)
    own_group = [dist.new_group([index]) for index in range(2)][rank]
    for _ in range(2):
        ada.update(make_logits(0, 1) if rank else make_logits(9, 0), own_group)
    assert ada.p.item() == pytest.approx(0.68 if rank else 0.88)


def test_sums_over_ranks(tmp_path):
    run_on_two_ranks(check_sum_over_ranks, tmp_path)


def test_reads_no_value_on_the_host():
    ada, x = ADA("bgcnc", p=0.5).to("meta"), torch.empty(2, 3, 8, 8, device="meta")
    for _ in range(ada.update_interval):
        ada.update(ada(x).mean((1, 2, 3)))
    assert ada(x).shape == x.shape


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_a_compiled_step_follows_p_without_recompiling(device, compiler, backend, dynamic):
    def run_step(ada, x, draw):
        output = ada(x, draw)
        ada.update(x[:, 0, 0].abs())
        return output

    eager, traced = (ADA("bgcnc", ramp_image_count=20, update_interval=2).to(device) for _ in range(2))
    compiled = compiler(run_step, fullgraph=True, backend=backend, dynamic=dynamic)
    for step in range(5):
        x = torch.randn(4 + dynamic * step, 3, 9 + dynamic * step, 20, device=device, requires_grad=True)
        draw = eager.draw(x)
        if step == 3:
            eager.p = traced.p = 0.3
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = compute_output_and_gradient(lambda x: compiled(traced, x, draw), x)  # noqa: B023
        torch.testing.assert_close(actual, compute_output_and_gradient(lambda x: run_step(eager, x, draw), x))  # noqa: B023
        torch.testing.assert_close(traced.state_dict(), eager.state_dict())
    assert traced.p > 0.3


@pytest.mark.gpu
def test_follows_its_first_gpu_input_and_never_syncs():
    ada, x = ADA("bgcnc", p=0.5), torch.randn(8, 3, 32, 32, device="cuda", requires_grad=True)
    with torch.inference_mode():
        ada(x)
    assert ada.p.is_cuda
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(ada.update_interval):
            ada.p = 0.25
            ada.update(compute_output_and_gradient(ada, x)[0].mean((1, 2, 3)))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_replays_draw_anew_and_follow_p():
    ada = ADA(ramp_image_count=64, update_interval=2).cuda()
    x, logits, graph = torch.randn(8, 3, 32, 32, device="cuda"), torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(2):
        ada(x)
        ada.update(-logits)
    with torch.cuda.graph(graph):
        output = ada(x)
        ada.update(logits)

    def replay_step():
        graph.replay()
        return output.clone(), ada.p.item()

    outputs, history = zip(*(replay_step() for _ in range(4)))
    assert history == (0, 0.25, 0.25, 0.5)
    assert torch.equal(outputs[1], x) and not torch.equal(outputs[2], x) and not torch.equal(outputs[2], outputs[3])
    ada.p = 0
    assert torch.equal(replay_step()[0], x)


@pytest.mark.gpu
def test_launch_count_and_peak_memory():
    ada, x = ADA(p=0.6).cuda(), torch.randn(64, 3, 32, 32, device="cuda", requires_grad=True)
    grad_output = torch.randn_like(x)
    torch.autograd.grad(ada(x), x, grad_output)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        torch.autograd.grad(ada(x), x, grad_output)
        torch.cuda.synchronize()
    assert torch.cuda.max_memory_allocated() - baseline <= 2.1 * x.nbytes
    names = [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len([name for name in names if re.search("kernel|Mem(cpy|set)", name)]) == 4, names
