"""The ways in which training code copies one network into another, or averages it."""

import io

import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.memory.networks import get_named_tensors

DECAY = 0.7


@torch.no_grad()
def copy_named_tensors(target, source):
    values = get_named_tensors(source)
    for name, tensor in get_named_tensors(target).items():
        if name in values:
            tensor.copy_(values[name].detach()).requires_grad_(tensor.requires_grad)


@torch.no_grad()
def copy_cloned_tensors(target, source):
    values = {name: tensor.clone() for name, tensor in get_named_tensors(source).items()}
    for name, tensor in sorted(get_named_tensors(target).items()):
        tensor.data.copy_(values[name])


def copy_into_state_dict(target, source):
    values = source.state_dict()
    for name, tensor in target.state_dict().items():
        tensor.copy_(values[name])


def load_live_state_dict(target, source):
    target.load_state_dict(source.state_dict())


def load_saved_state_dict(target, source, assign=False):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)


def assign_saved_state_dict(target, source):
    load_saved_state_dict(target, source, assign=True)


def load_distributed_state_dict(target, source):
    set_model_state_dict(target, get_model_state_dict(source))


def pair_tensors(average, net):
    pairs = zip([*average.parameters(), *average.buffers()], [*net.parameters(), *net.buffers()], strict=True)
    return [(target, value) for target, value in pairs if target.is_floating_point()]


def average_data_in_place(average, net):
    for target, value in pair_tensors(average, net):
        target.data.mul_(DECAY).add_(value.data, alpha=1 - DECAY)


def average_by_difference(average, net):
    for target, value in pair_tensors(average, net):
        target -= (1 - DECAY) * (target - value)


def average_by_running_mean(average, net):
    for target, value in pair_tensors(average, net):
        target.mul_(2).add_(value).div_(3)


def average_by_copy(average, net):
    for target, value in pair_tensors(average, net):
        target.copy_(target * DECAY + value * (1 - DECAY))


def average_by_data_assignment(average, net):
    for target, value in pair_tensors(average, net):
        target.data = DECAY * target.data + (1 - DECAY) * value.data


def average_by_foreach(average, net):
    targets, values = map(list, zip(*pair_tensors(average, net)))
    torch._foreach_mul_(targets, DECAY)
    torch._foreach_add_(targets, values, alpha=1 - DECAY)


def average_floats_and_copy_integers(average, net):
    for target, value in zip(average.state_dict().values(), net.state_dict().values(), strict=True):
        target.lerp_(value, 1 - DECAY) if target.is_floating_point() else target.copy_(value)


def average_parameters_and_copy_statistics(average, net):
    values = get_named_tensors(net)
    for name, target in get_named_tensors(average).items():
        if isinstance(target, torch.nn.Parameter):
            target.lerp_(values[name], 1 - DECAY)
        elif "running" in name:
            target.copy_(values[name])


def average_parameters_and_copy_buffers(average, net):
    for target, value in zip(average.parameters(), net.parameters(), strict=True):
        target.copy_(value.lerp(target, DECAY))
    for target, value in zip(average.buffers(), net.buffers(), strict=True):
        target.copy_(value)


def average_with_torch(average, net, use_buffers=False):
    model = AveragedModel(torch.nn.Identity(), multi_avg_fn=get_ema_multi_avg_fn(DECAY), use_buffers=use_buffers)
    model.module = average
    model.n_averaged += 1
    model.update_parameters(net)


def average_buffers_with_torch(average, net):
    average_with_torch(average, net, use_buffers=True)


def average_state_dict_in_place(average, net):
    for target, value in zip(average.state_dict().values(), net.state_dict().values(), strict=True):
        target.copy_(target * DECAY + value * (1 - DECAY))


def mix_state_dicts(old, new):
    return {key: DECAY * old[key] + (1 - DECAY) * new[key] if old[key].is_floating_point() else new[key] for key in old}


def average_by_loading(average, net):
    average.load_state_dict(mix_state_dicts(average.state_dict(), net.state_dict()))


def average_clones_by_loading(average, net):
    old, new = ({key: value.clone() for key, value in module.state_dict().items()} for module in (average, net))
    average.load_state_dict(mix_state_dicts(old, new))


def average_parameters_by_loading(average, net):
    values, parameters = net.state_dict(), dict(average.named_parameters())
    average.load_state_dict(values | {key: values[key].lerp(old, DECAY) for key, old in parameters.items()})


IN_PLACE_COPIES = [copy_named_tensors, copy_cloned_tensors, copy_into_state_dict]
LOADS = [load_live_state_dict, load_saved_state_dict, assign_saved_state_dict, load_distributed_state_dict]
AVERAGES = [function for name, function in list(globals().items()) if name.startswith("average_")]
