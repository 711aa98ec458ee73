import copy
import io
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from pyccr import ICR, GANMemory
from pyccr.models import SNDCGANDiscriminator, SNDCGANGenerator
from tests.memory.networks import (
    NETWORK_FACTORIES,
    CustomSpectralNorm,
    StyleNet,
    Z,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_hooked_network,
    create_memory,
    create_parametrized_network,
    create_source,
    generate_samples,
    train_network,
)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_later_training_changes_no_earlier_output(create_network, shared, device):
    net = create_source(create_network).to(device)
    old_optimizers = [torch.optim.AdamW(net.parameters())]
    expected = {None: net.eval()(Z.to(device))}
    memory = GANMemory(net)
    for name in "abcd":
        memory.add_task(name, shared=shared)
        old_optimizers.append(train_network(net))
        if name in "ac":
            memory.compress(0.4)
        expected[name] = generate_samples(net)
        for earlier in [None, *memory.tasks[:-1]]:
            with memory.use(earlier):
                assert_identical(generate_samples(net, training=True), generate_samples(net, training=True))
        for optimizer in old_optimizers[:-1]:
            optimizer.step()
    assert_identical(compute_outputs(memory), expected)
    assert not torch.equal(expected["b"], expected["d"])


def test_layers_trained_in_full_belong_to_their_task():
    memory = create_memory(names="a", full=["2", "7"])
    before = compute_outputs(memory)
    memory.add_task("b")
    assert_close(generate_samples(memory.net), before[None])
    train_network(memory.net)
    assert_identical(compute_outputs(memory, before), before)


def test_a_forward_that_modifies_a_fully_trained_parameter_changes_no_frozen_task():
    memory = create_memory(CustomSpectralNorm, full="u")
    before = compute_outputs(memory, [None, "a"])
    for name in before:
        with memory.use(name):
            generate_samples(memory.net, training=True)
            assert_identical(generate_samples(memory.net), before[name])
    assert_identical(compute_outputs(memory, before), before)


def test_a_finished_task_has_nothing_to_train():
    memory = create_memory()
    with memory.use("a"), pytest.raises(ValueError, match="'a' is finished"):
        memory.parameters()
    memory.finish()
    assert not list(memory.net.parameters())


def test_trainable_tensors_do_not_grow_with_the_task_count():
    nets = [create_memory(names=names).net for names in ("a", "abcde")]
    first, last = (
        [tensor.shape for tensor in (*net.parameters(), *net.buffers()) if not hasattr(tensor, "is_write_protected")]
        for net in nets
    )
    assert first == last


def copy_through_torch_save(net):
    file = io.BytesIO()
    torch.save(net, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copy_network", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), copy_through_torch_save]
)
@pytest.mark.parametrize("create_network", NETWORK_FACTORIES)
def test_copy_preserves_tasks_and_is_independent(create_network, copy_network):
    if create_network is create_parametrized_network and copy_network is not copy.deepcopy:
        pytest.skip("torch refuses to pickle a parametrization")
    memory = create_memory(create_network)
    memory_copy = GANMemory.of(copy_network(memory.net))
    before = compute_outputs(memory)
    assert_identical(compute_outputs(memory_copy), before)
    train_network(memory_copy.net)
    assert not torch.equal(generate_samples(memory_copy.net), before["b"])
    assert_identical(compute_outputs(memory), before)


def test_torchs_averaged_model_holds_a_memory():
    memory = create_memory()
    ema = AveragedModel(memory.net, multi_avg_fn=get_ema_multi_avg_fn(0.0), use_buffers=True)
    for _ in range(2):
        train_network(memory.net)
        ema.update_parameters(memory.net)
    assert_close(compute_outputs(GANMemory.of(ema)), compute_outputs(memory))


@pytest.mark.parametrize("active", ["a", "b"])
def test_to_moves_every_task(active, device):
    memory = create_memory(names="a", shared=True)
    memory.compress(0.5)
    memory.add_task("b", shared=True)
    optimizer, before = train_network(memory.net), compute_outputs(memory)
    memory.use(active)
    memory.net.to(device, torch.float64, memory_format=torch.channels_last)
    assert {v.dtype for v in memory.net.state_dict().values() if v.is_floating_point()} == {torch.float64}
    assert_close({name: value.float().cpu() for name, value in compute_outputs(memory).items()}, before)
    assert memory.active == active and set(optimizer.param_groups[0]["params"]) == set(memory.net.parameters())


def test_autocast_and_half_networks_train_fp32_styles():
    memory = create_memory()
    expected = generate_samples(memory.net)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(generate_samples(memory.net).float(), expected, atol=0.05, rtol=0)
        train_network(memory.net, 1)
    memory.net.bfloat16()
    memory.add_task("c")
    train_network(memory.net)
    assert {parameter.grad.dtype for parameter in memory.parameters()} == {torch.float32}


def test_training_works_after_inference_mode():
    memory = create_memory()
    with torch.inference_mode():
        memory.use("a")
        memory.net(Z)
    memory.net(Z.clone().requires_grad_()).sum().backward()
    with torch.inference_mode():
        memory.add_task("c")
    train_network(memory.net)
    assert all(parameter.grad is not None for parameter in memory.parameters())


@pytest.mark.parametrize("create_network", [create_dcgan, StyleNet, create_hooked_network, create_parametrized_network])
def test_a_compiled_network_trains_and_follows_switches(create_network, compiler):
    memory = create_memory(create_network, "abc")
    compiled = compiler(memory.net, backend="aot_eager", fullgraph=True)
    before = compute_outputs(memory, "ab")
    gradients = [torch.autograd.grad(n.eval()(Z).sum(), list(memory.parameters())) for n in (compiled, memory.net)]
    assert_close(*gradients)
    memory.use("a")
    assert_close(generate_samples(compiled), before["a"])
    with torch.compiler.set_stance("fail_on_recompile"), memory.use("b"):
        assert_close(generate_samples(compiled), before["b"])
    memory.use("b")
    generate_samples(compiled, training=True)
    assert_identical(compute_outputs(memory, "ab"), before)


def test_the_source_does_not_move_before_the_first_task():
    memory = GANMemory(create_source(create_dcgan))
    generate_samples(memory.net, training=True)
    memory.add_task("a")
    assert_identical(compute_outputs(memory)[None], generate_samples(create_source(create_dcgan)))


@pytest.mark.parametrize("pair", [False, True])
def test_consistency_regularization_trains_converted_networks(pair):
    G, D = SNDCGANGenerator(8, 2, 8, 1), SNDCGANDiscriminator(2, 8, 1)
    memories, icr = [GANMemory(G), GANMemory(D, normalize=False)], ICR(pair=pair)
    for memory in memories:
        memory.add_task("a")
    before = generate_samples(memories[0].export(None))
    for _ in range(3):
        gen = icr.generate(G, Z)
        out = icr(D, torch.randn(6, 1, 8, 8), gen.fake, gen.neighbor)
        (out.real.mean() + out.fake.square().mean() + out.penalty + gen.penalty).backward()
    assert all(parameter.grad.any() for memory in memories for parameter in memory.parameters())
    assert_identical(compute_outputs(memories[0])[None], before)


def test_memory_grows_only_by_each_tasks_own_values():
    net = torch.nn.Conv2d(128, 128, 3)
    net.register_buffer("constant", torch.randn(100_000))
    memory, stored = GANMemory(net), []
    for name in "abcde":
        memory.add_task(name)
        stored.append(len(pickle.dumps(memory)))
    assert (stored[-1] - stored[0]) / 4 == pytest.approx(4 * memory.size("a"), rel=0.02)


def test_torch_export_traces_the_active_task():
    net = create_memory(StyleNet).net.eval()
    assert_close(torch.export.export(net, (Z,)).module()(Z), net(Z))
