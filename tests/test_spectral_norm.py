"""fuse_spectral_norm against torch's hook and its parametrization."""

import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, parametrize, prune

import pyccr
from pyccr import models
from pyccr.computed_weights import step_scope
from tests.distributed import run_on_two_ranks
from tests.gan import hosts
from tests.gan.separate import (
    assert_equals_separate_calls,
    assert_same_step,
    batches,
    by_hand,
    calls_made,
    train_once,
    twins,
)
from tests.gan.test_distributed import STEPS, backward, one_process_gradients
from tests.gan.test_training_stack import Operators, squared_gradient
from tests.ops.compare import KernelCalls

NORMS = {"hook": nn.utils.spectral_norm, "parametrization": parametrizations.spectral_norm}


@pytest.fixture(params=NORMS)
def apply_norm(request):
    return NORMS[request.param]


def create_varied_network(apply_norm):
    return hosts.critic(
        apply_norm(nn.ConvTranspose2d(6, 4, 3, padding=1)),
        nn.Tanh(),
        apply_norm(nn.Conv2d(4, 6, 1, groups=2), n_power_iterations=3, eps=1e-6),
        apply_norm(nn.Linear(4, 4), dim=1),
        wrap=apply_norm,
    )


def create_fused_and_plain(create, device="cpu"):
    fused, plain = twins(create, device)
    return pyccr.fuse_spectral_norm(fused), plain


def run_step(net, x, call=None):
    net.zero_grad()
    output = (call or net)(x)
    output.float().square().sum().backward()
    return output, {name: p.grad for name, p in net.named_parameters()}, net.state_dict()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_equals_torch_in_training_and_eval(device, apply_norm, layout):
    nets = [
        net.to(memory_format=layout)
        for net in create_fused_and_plain(lambda: create_varied_network(apply_norm), device)
    ]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for training in (True, True, False, True):
            x = batches(device=device)[0]
            assert_same_step(*[run_step(net.train(training), x) for net in nets])


def test_layer_called_outside_the_network(apply_norm):
    nets, x = create_fused_and_plain(lambda: create_varied_network(apply_norm)), batches()[0]
    assert_same_step(*[run_step(net, x, net[0])[::2] for net in nets])
    assert_same_step(*[[net[0].weight, net.state_dict()] for net in nets])


def test_state_dicts_and_parameters_are_interchangeable_with_torch(apply_norm):
    net, plain, x = create_varied_network(apply_norm), create_varied_network(apply_norm), batches()[0]
    parameters = list(net.parameters())
    assert pyccr.fuse_spectral_norm(pyccr.fuse_spectral_norm(net)) is net
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    for source, target in (plain, net), (net, create_varied_network(apply_norm)):
        source(x)
        target.load_state_dict(source.state_dict())
        assert_same_step([target(x)], [source(x)])


def test_copies_after_a_forward(apply_norm):
    net, x = pyccr.fuse_spectral_norm(create_varied_network(apply_norm)), batches()[0]
    net(x)
    copies = [copy.deepcopy(net), *([pickle.loads(pickle.dumps(net))] if apply_norm is NORMS["hook"] else [])]
    expected = net(x)
    assert all(torch.equal(other(x), expected) for other in copies)


@pytest.mark.parametrize("options", [{}, {"pair": False}, {"slice_size": 3}], ids=str)
def test_one_launch_per_step_for_any_plan(apply_norm, options):
    icr, nets = pyccr.ICR(**options), create_fused_and_plain(lambda: hosts.critic(wrap=apply_norm))
    assert_equals_separate_calls(icr, *nets, batches())
    with KernelCalls() as kernels:
        icr(nets[0], *batches()).penalty.backward()
    assert [name for name in kernels.names if "spectral" in name] == ["spectral_norm", "spectral_norm_backward"]
    assert calls_made(icr) == {"pair": 5, "slice_size": 10}.get(next(iter(options), None), 1)


def test_an_sndcgan_step_dispatches_at_most_80_operators():
    D, bcr, (real, fake) = (
        pyccr.fuse_spectral_norm(models.SNDCGANDiscriminator()),
        pyccr.BCR(),
        torch.randn(2, 2, 3, 32, 32),
    )
    for _ in range(2):
        D.zero_grad()
        with Operators() as operators:
            out = bcr(D, real, fake)
            ((1 - out.real).relu().mean() + (1 + out.fake).relu().mean() + out.penalty).backward()
    names = [name for name, _ in operators.calls if name != "detach"]  # autograd issues those only while watched
    assert len(names) <= 80, names


def test_r1_and_a_penalty_on_the_weights_gradients(apply_norm):
    icr, nets, images = pyccr.ICR(), create_fused_and_plain(lambda: create_varied_network(apply_norm)), batches()
    images[0].requires_grad_()

    def penalize(net, out):
        on_weights = squared_gradient(out[1], [p for p in net.parameters() if p.ndim > 1])
        return out[0], out[1], out[2] + squared_gradient(out[0], images[0]) + on_weights

    actual = train_once(nets[0], lambda net: penalize(net, icr(net, *images)))
    assert_same_step(actual, train_once(nets[1], lambda net: penalize(net, by_hand(icr, net, *images))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_keeps_the_iteration_in_fp32(device, apply_norm, dtype):
    (fused, plain), x = (
        create_fused_and_plain(lambda: create_varied_network(apply_norm), device),
        batches(device=device)[0],
    )
    with torch.autocast(device.type, dtype):
        output = fused(x)
    assert_same_step([output.float()], [plain(x)], 8 * torch.finfo(dtype).eps)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_advances_once(apply_norm, reentrant):
    fused, plain = twins(
        lambda: hosts.critic(hosts.Checkpointed(apply_norm(nn.Conv2d(6, 6, 1)), reentrant), wrap=apply_norm)
    )
    plain[1].forward = plain[1].inner.__call__
    x = batches()[0]
    assert_same_step(run_step(pyccr.fuse_spectral_norm(fused), x), run_step(plain, x))


@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled(compiler, apply_norm, whole_step):
    icr, (fused, plain), images = (
        pyccr.ICR(pair=False),
        create_fused_and_plain(lambda: hosts.critic(wrap=apply_norm)),
        batches(),
    )
    options = {"fullgraph": True, "backend": "aot_eager"}
    step = (
        compiler(lambda net: icr(net, *images), **options)
        if whole_step
        else lambda net: icr(compiler(net, **options), *images)
    )
    assert_same_step(train_once(fused, step), train_once(plain, lambda net: by_hand(icr, net, *images)))


@pytest.mark.parametrize("fuse_first", [False, True])
def test_with_gan_memory(apply_norm, fuse_first):
    (net, plain), x = twins(lambda: hosts.critic(wrap=apply_norm)), batches()[0]
    source = copy.deepcopy(net).eval()(x)
    memories = [pyccr.GANMemory(pyccr.fuse_spectral_norm(net) if fuse_first else net), pyccr.GANMemory(plain)]
    pyccr.fuse_spectral_norm(net)
    for memory in memories:
        memory.add_task("first")
    with KernelCalls() as kernels:
        actual = run_step(net, x)
    assert_same_step(actual, run_step(plain, x))
    assert kernels.names == ["modulate", "spectral_norm", "spectral_norm_backward", "modulate_backward"]
    first = net.eval()(x)
    memories[0].add_task("second")
    net.train()(x)
    with memories[0].use("first"):
        net(x)
        assert torch.equal(net.eval()(x), first)
        assert_same_step([memories[0].export("first")(x)], [first])
    with memories[0].use(None):
        assert_same_step([net(x)], [source])


def check_ddp(rank):
    for apply_norm in NORMS.values():
        for icr in pyccr.ICR(), pyccr.ICR(pair=False):
            create = lambda: hosts.critic(nn.BatchNorm2d(6), wrap=apply_norm)  # noqa: B023, E731
            D = DistributedDataParallel(create_fused_and_plain(create)[0])
            for step in range(len(STEPS)):
                backward(lambda *images: icr(D, *images), step, rank)  # noqa: B023
            assert_same_step([[p.grad for p in D.parameters()]], [one_process_gradients(create, icr)])


def test_ddp(tmp_path):
    run_on_two_ranks(check_ddp, tmp_path)


def test_a_network_without_spectral_norm_is_an_error():
    with pytest.raises(ValueError, match="Sequential has no layer with"):
        pyccr.fuse_spectral_norm(hosts.critic())


def test_arguments_must_be_modules():
    for function in pyccr.fuse_spectral_norm, pyccr.unfuse_spectral_norm:
        with pytest.raises(TypeError, match=r"net must be an nn\.Module, got list"):
            function([])


class TwoHeads(nn.Module):
    """`forward` runs `projection` only on request, and `project` runs it alone, as in InfoMax-GAN."""

    def __init__(self, apply_norm):
        super().__init__()
        self.body, self.head, self.projection = (apply_norm(nn.Linear(4, 4)) for _ in range(3))

    def forward(self, x, run_head=None):
        features = self.body(x).tanh()
        return self.head(features) if run_head is None else run_head(self, features)

    def project(self, x):
        return self.projection(self(x))


def run_in_eval_mode(net, features):
    return net.head.eval()(features)


def run_with_substitutes(net, features):
    return functional_call(net.head, {name: p.flip(0) for name, p in net.head.named_parameters()}, features)


def run_with_substituted_buffers(net, features):
    return functional_call(net.head, {name: u.flip(0) for name, u in net.head.named_buffers()}, features)


HEAD_CALLS = {
    "unused_layer": lambda net, features: net.head(features),
    "other_head": lambda net, features: net.projection(features),
    "no_grad": lambda net, features: features * torch.no_grad()(net.head)(features),
    "eval": run_in_eval_mode,
    "functional_call": run_with_substitutes,
    "functional_call_buffers": run_with_substituted_buffers,
    "functional_call_second": lambda net, features: run_with_substitutes(net, net.head(features)),
    "functional_call_first": lambda net, features: net.head(run_with_substitutes(net, features)),
}


@pytest.mark.parametrize("name", HEAD_CALLS)
def test_advances_only_the_layers_that_run(device, apply_norm, name):
    nets, x = create_fused_and_plain(lambda: TwoHeads(apply_norm), device), torch.randn(5, 4, device=device)
    for run_head in None, HEAD_CALLS[name], HEAD_CALLS[name]:
        assert_same_step(*[run_step(net.train(), x, functools.partial(net, run_head=run_head)) for net in nets])


def test_head_called_separately(apply_norm):
    nets, x = create_fused_and_plain(lambda: TwoHeads(apply_norm)), torch.randn(5, 4)
    for _ in range(3):
        assert_same_step(*[run_step(net, x, net.project) for net in nets])


def test_unused_layer_does_not_add_a_launch(apply_norm):
    net = pyccr.fuse_spectral_norm(TwoHeads(apply_norm))
    with KernelCalls() as kernels, Operators() as operators:
        net(torch.randn(5, 4)).sum().backward()
    assert kernels.names == ["spectral_norm", "spectral_norm_backward"]
    assert [name for name, _ in operators.calls if "copy_" in name] == ["_foreach_copy_"]


def test_heads_in_different_calls_of_a_step_advance_once(apply_norm):
    (fused, plain), x = create_fused_and_plain(lambda: TwoHeads(apply_norm)), torch.randn(5, 4)
    with step_scope(cache_weights=True):
        outputs = [fused(x), fused(x, HEAD_CALLS["other_head"]), fused(x)]
    features = plain.body(x).tanh()
    expected = plain.head(features)
    torch.testing.assert_close(outputs, [expected, plain.projection(features), expected])
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


def test_torch_func_grad(apply_norm):
    def compute_gradients(net):
        def compute_loss(parameters):
            return functional_call(net.eval(), parameters, x).square().sum()

        return torch.func.grad(compute_loss)({name: p.detach().flip(0) for name, p in net.named_parameters()})

    nets, x = create_fused_and_plain(lambda: TwoHeads(apply_norm)), torch.randn(5, 4)
    torch.testing.assert_close(*map(compute_gradients, nets), rtol=1e-3, atol=1e-4)


def test_pruned_weight():
    def create():
        net = TwoHeads(nn.utils.spectral_norm)
        prune.l1_unstructured(net.head, "weight_orig", 0.5)
        net.head._forward_pre_hooks.move_to_end(next(iter(net.head._forward_pre_hooks)))  # pruning runs first
        return net

    nets, x = create_fused_and_plain(create), torch.randn(5, 4)
    for net in nets:
        net.head.weight_orig_orig.data.add_(1)
    assert_same_step(*[run_step(net, x) for net in nets])


def scale_in_place(layer):
    layer.weight.data *= 0.1


INITIALIZERS = {
    "dcgan": lambda layer: nn.init.normal_(layer.weight.data, 0, 0.02),
    "method": lambda layer: layer.weight.data.normal_().fmod_(2),
    "xavier": lambda layer: nn.init.xavier_uniform_(layer.weight),
    "orthogonal": lambda layer: nn.init.orthogonal_(layer.weight),
    "truncated": lambda layer: nn.init.trunc_normal_(layer.weight, a=-1, b=1),
    "reset_parameters": lambda layer: layer.reset_parameters(),
    "row": lambda layer: layer.weight.detach()[1].zero_(),
    "scale": scale_in_place,
    "read_after_write": lambda layer: layer.weight.data.normal_().div_(layer.weight.std()),
    "assignment": lambda layer: setattr(layer, "weight", torch.eye(4) + 0.1),
}


@pytest.mark.parametrize("history", ["new", "loaded", "called"])
@pytest.mark.parametrize("name", INITIALIZERS)
def test_initialization_equals_torch(apply_norm, name, history):
    nets, x = create_fused_and_plain(lambda: TwoHeads(apply_norm)), torch.randn(5, 4)
    state = TwoHeads(apply_norm).state_dict()
    for net in nets:
        if history == "loaded":
            net.load_state_dict(state)
        elif history == "called":
            net(x)
        torch.manual_seed(1)
        with torch.no_grad():
            INITIALIZERS[name](net.head)
    assert_same_step(*[run_step(net, x) for net in nets])


def test_initialization_works_after_a_cast_and_a_copy():
    net = copy.deepcopy(pyccr.fuse_spectral_norm(TwoHeads(nn.utils.spectral_norm)).double())
    nn.init.ones_(net.head.weight)
    assert net.head.weight_orig.eq(1).all()


def test_weight_is_current_after_a_load(apply_norm):
    fused, trained = pyccr.fuse_spectral_norm(TwoHeads(apply_norm)).eval(), TwoHeads(apply_norm)
    trained(torch.randn(5, 4))
    trained.eval()(torch.randn(5, 4))
    fused.load_state_dict(trained.state_dict())
    weight, buffer = fused.head.weight, io.BytesIO()
    torch.save(weight.detach(), buffer)
    saved = torch.load(io.BytesIO(buffer.getvalue()))
    for actual in weight, weight.data.T.T, saved, copy.deepcopy(weight.detach()), torch.tensor(weight.tolist()):
        torch.testing.assert_close(actual, trained.head.weight)
    weight.sum().backward()
    assert sum(parameter.grad is not None for parameter in fused.parameters()) == 1


def test_parameter_made_from_a_loaded_weight_trains_on_its_own():
    fused, layer = pyccr.fuse_spectral_norm(TwoHeads(nn.utils.spectral_norm)), nn.Linear(4, 4)
    fused.load_state_dict(state := TwoHeads(nn.utils.spectral_norm).state_dict())
    layer.weight, expected = nn.Parameter(fused.head.weight), fused.head.weight - 2
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    for _ in range(2):
        optimizer.zero_grad()
        layer(torch.ones(1, 4)).sum().backward()
        optimizer.step()
    torch.testing.assert_close([layer.weight.clone(), fused.state_dict()], [expected, state])


REMOVERS = {nn.utils.spectral_norm: nn.utils.remove_spectral_norm}
REMOVERS[parametrizations.spectral_norm] = parametrize.remove_parametrizations


@pytest.mark.parametrize("unfuse_first", [False, True])
@pytest.mark.parametrize("is_single_layer", [False, True])
def test_removal_equals_torch(apply_norm, is_single_layer, unfuse_first):
    create = (lambda: apply_norm(nn.Linear(4, 4))) if is_single_layer else lambda: TwoHeads(apply_norm)
    nets, x = create_fused_and_plain(create), torch.randn(5, 4)
    for net in nets:
        net(x)
        if unfuse_first:
            pyccr.unfuse_spectral_norm(net)
        layer = REMOVERS[apply_norm](net if is_single_layer else net.head, "weight")
        assert isinstance(layer.weight, nn.Parameter) and not layer._forward_pre_hooks
        assert type(layer) is nn.Linear or (is_single_layer and not unfuse_first)
    assert_same_step(*[run_step(net, x) for net in nets])


def test_unfuse_restores_torch_and_can_be_fused_again(apply_norm):
    (net, plain), x = create_fused_and_plain(lambda: TwoHeads(apply_norm)), torch.randn(5, 4)
    parameters = list(net.parameters())
    for convert in pyccr.unfuse_spectral_norm, pyccr.fuse_spectral_norm, pyccr.unfuse_spectral_norm:
        assert convert(net) is net
        torch.testing.assert_close(run_step(net, x), run_step(plain, x))
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    for module, expected in zip(net.modules(), plain.modules(), strict=True):
        assert vars(module).keys() == vars(expected).keys()
        assert not any(cls.__module__.startswith("pyccr") for cls in type(module).__mro__)
    if apply_norm is nn.utils.spectral_norm:
        assert b"pyccr" not in pickle.dumps(net.requires_grad_(False).eval())


def test_unfusing_a_copy_leaves_the_original_fused():
    net, x = pyccr.fuse_spectral_norm(TwoHeads(nn.utils.spectral_norm)), torch.randn(5, 4)
    for other in copy.deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert b"pyccr" not in pickle.dumps(pyccr.unfuse_spectral_norm(other))
    net.load_state_dict(other.state_dict())
    other.eval()(x)
    torch.testing.assert_close(net.head.weight, other.head.weight, rtol=1e-4, atol=1e-5)


def test_parametrization_added_after_fusing():
    nets, x = create_fused_and_plain(lambda: TwoHeads(parametrizations.spectral_norm)), torch.randn(5, 4)
    for net in nets:
        parametrize.register_parametrization(net.head, "weight", nn.Tanh())
    assert_same_step(*[run_step(net, x) for net in nets])


def test_onnx_export(apply_norm):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    net, x = pyccr.fuse_spectral_norm(create_varied_network(apply_norm)), batches()[0]
    net(x)
    model = torch.onnx.export(net.eval(), (x,), verbose=False).model_proto
    (output,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), net(x))


@pytest.mark.gpu
def test_cuda_graph_replays_advance_the_vectors(apply_norm):
    (fused, plain), x = create_fused_and_plain(lambda: TwoHeads(apply_norm), "cuda"), torch.randn(5, 4, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(stream):
            fused(x)
        torch.cuda.current_stream().wait_stream(stream)
        plain(x)
        with torch.cuda.graph(graph):
            output = fused(x)
        for _ in range(2):
            graph.replay()
            torch.testing.assert_close([output, fused.state_dict()], [plain(x), plain.state_dict()])
