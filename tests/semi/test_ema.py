"""How EMA matches its tensors with the model's, and how its copy stays independent of the model."""

import copy
import functools
import weakref
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from pyccr import EMA, MeanTeacher, fuse_spectral_norm
from tests.semi.networks import assert_identical, copy_state_dict, create_classifier, create_images


def perturb_parameters(model):
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter))


def reorder_parameters(model):
    prune.identity(model[1], "weight")
    prune.remove(model[1], "weight")


def wrap_layers(model):
    model[0], model[1] = torch.compile(model[0], backend="eager"), checkpoint_wrapper(model[1])
    model[5] = nn.DataParallel(model[5])


@pytest.mark.parametrize("change_model", [reorder_parameters, wrap_layers])
def test_matches_tensors_by_name(change_model):
    model = create_classifier()
    ema = EMA(model, 0)
    perturb_parameters(model)
    model(create_images())
    expected = copy_state_dict(model)
    change_model(model)
    ema.update()
    assert_identical(ema.average.state_dict(), expected)


@pytest.mark.parametrize(
    ("change_model", "message"),
    [
        (lambda model: prune.identity(model[5], "bias"), "the average has 5.bias, which the model lacks"),
        (lambda model: model.append(nn.Linear(4, 4)), "the model has 6.weight, which its average lacks"),
        (lambda model: model.pop(5), "the average has 5.weight, which the model lacks"),
        (lambda model: model[5].register_buffer("scale", torch.ones(1)), "the model has 5.scale"),
    ],
)
def test_unmatched_tensor_is_an_error_and_changes_nothing(change_model, message):
    model = create_classifier()
    ema = EMA(model, 0)
    expected = copy_state_dict(ema)
    perturb_parameters(model)
    change_model(model)
    with pytest.raises(ValueError, match=message):
        ema.update()
    assert_identical(ema.state_dict(), expected)


def test_tied_weight_is_averaged_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    ema, expected = EMA(model, 0.5), model[0].weight.detach() + 1
    model[0].weight.data.add_(2)
    ema.update()
    assert_close(ema.average[1].weight, expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("apply_norm", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_vectors_are_copied_instead_of_averaged(apply_norm, fused):
    model = nn.Sequential(apply_norm(nn.Linear(5, 5)), nn.BatchNorm1d(5))
    ema = EMA(fuse_spectral_norm(model) if fused else model, 0.5, buffers="average")
    perturb_parameters(model)
    model(torch.randn(4, 5))
    ema.update()
    assert_identical(list(ema.average[0].buffers()), list(model[0].buffers()))
    assert_close(ema.average[1].running_mean, model[1].running_mean / 2)


def test_weight_may_be_a_tensor(device):
    model = create_classifier().to(device)
    actual, expected = EMA(model, buffers="average"), EMA(model, 0.75, buffers="average")
    perturb_parameters(model)
    model(create_images(device=device))
    actual._move_average(torch.tensor(0.25, device=device))
    expected.update()
    assert_close(actual.average.state_dict(), expected.average.state_dict())


def test_update_compiles_as_one_graph(compiler):
    model = create_classifier()
    actual, expected = EMA(model, 0.5, buffers="average"), EMA(model, 0.5, buffers="average")
    perturb_parameters(model)
    compiler(actual.update, fullgraph=True, backend="aot_eager")()
    expected.update()
    assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_model():
    model = torch.jit.trace(create_classifier().eval(), create_images())
    ema, x = EMA(model, 0), create_images()
    perturb_parameters(model)
    ema.update()
    assert_close(ema(x), model(x))


class Tapped(nn.Module):
    """If `activations` has an entry, the head reads it in place of the body's output."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.activations = nn.Linear(4, 4), nn.Linear(4, 3), []

    def forward(self, x):
        features = self.body(x)
        return self.head(self.activations[-1] if self.activations else features)


class OutputCast:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x).float()


class Trainer:
    def __init__(self, model):
        self.model = model

    def predict(self, x):
        return self.model.head(self.model.body(x))


def wrap_in_closure(function):
    return functools.wraps(function)(lambda x: function(x))


def wrap_through_globals(model):
    namespace = {"original_forward": model.forward, "gain": 3}
    exec("def forward(x): return gain * original_forward(x)", namespace)
    namespace["gain"] = 1
    return namespace["forward"]


FORWARD_WRAPPERS = {
    "closure": lambda model: wrap_in_closure(model.forward),
    "compiled": lambda model: torch.compile(model.forward, backend="eager"),
    "autocast": lambda model: torch.autocast("cpu", enabled=False)(model.forward),
    "default": lambda model: lambda x, forward=model.forward: forward(x),
    "keyword_default": lambda model: lambda x, *, layers=(model.body, model.head): layers[1](layers[0](x)),
    "partial": lambda model: functools.partial(lambda unused, x: model.head(model.body(x)), None),
    "method": lambda model: MethodType(lambda self, x, forward=model.forward: forward(x), model),
    "object": lambda model: OutputCast(wrap_in_closure(model.forward)),
    "object_in_closure": lambda model: wrap_in_closure(OutputCast(model.forward)),
    "trainer": lambda model: lambda x, trainer=Trainer(model): trainer.predict(x),  # noqa: B008
    "namespace": lambda model: lambda x, state=SimpleNamespace(run=model.forward): state.run(x),  # noqa: B008
    "parent": lambda model: wrap_in_closure(nn.Sequential(model.body, model.head)),
    "parameter": lambda model: lambda x, weight=model.head.weight: x @ weight.T,
    "weak_reference": lambda model: lambda x, head=weakref.ref(model.head): head()(x),  # noqa: B008
    "global": wrap_through_globals,
}


def assert_average_is_independent(model):
    x = torch.randn(5, 4)
    expected = model(x).detach()
    ema = EMA(model, 0)
    perturb_parameters(model)
    model(-x)
    activation_count = len(model.activations)
    assert_close(ema(x), expected)
    assert len(model.activations) == activation_count
    ema.update()
    assert_close(ema(x), model(x))


@pytest.mark.parametrize("name", FORWARD_WRAPPERS)
def test_replaced_forward_runs_the_average(name):
    model = Tapped()
    model.forward = FORWARD_WRAPPERS[name](model)
    assert_average_is_independent(model)


HOOKS = {
    "model": lambda model: lambda module, args, output: model.activations.append(output),
    "list": lambda model: lambda module, args, output, items=model.activations: items.append(output),
    "builtin_method": lambda model: lambda module, args, output, append=model.activations.append: append(output),
    "partial": lambda model: functools.partial(lambda items, *args: items.append(args[2]), model.activations),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hook_writes_to_the_average(name):
    model = Tapped()
    model.body.register_forward_hook(HOOKS[name](model))
    assert_average_is_independent(model)


def test_hook_that_does_not_refer_to_the_model_is_shared():
    model, log = Tapped(), SimpleNamespace(calls=[])
    log.model = model
    model.register_forward_hook(lambda module, args, output: log.calls.append(module))
    ema = EMA(model)
    ema(torch.randn(1, 4))
    assert log.calls == [ema.average]


def test_class_that_calls_the_original_is_an_error():
    class Leaky(Tapped):
        def forward(self, x):
            return model.head(x)

    model = Leaky()
    with pytest.raises(ValueError, match=r"the average calls the original's model\.head"):
        EMA(model)(torch.randn(1, 4))
    assert not model.head._forward_pre_hooks


class MergingLinear(nn.Linear):
    """Adds its adapter to the weight in eval mode, as LoRA layers do."""

    def __init__(self):
        super().__init__(4, 3)
        self.adapter, self.is_merged = nn.Parameter(torch.randn(3, 4)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data.add_(self.adapter, alpha=-1 if mode else 1)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.adapter.T)


def test_modes_change_through_train():
    pair, x = MeanTeacher(nn.Sequential(MergingLinear()), 0), torch.randn(5, 4)
    merged_states = []
    pair.teacher.eval()[0].register_forward_hook(lambda module, args, output: merged_states.append(module.is_merged))
    perturb_parameters(pair.student)
    pair.update()
    result = pair(x)
    assert_close([result.target_logits, pair.teacher(x)], [result.logits, result.logits])
    assert merged_states == [False, True]
    assert_close(copy.deepcopy(pair).teacher(x), result.logits)
