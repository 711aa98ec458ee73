"""D's scores as the terms compare them: before any sigmoid, and patch maps by their spatial mean."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyccr._utils.network import Network, wrap_methods
from pyccr.gan import sigmoid
from pyccr.observation.recorder import Arguments, Recorder
from pyccr.output_selection import Selector, select_output_tensors
from pyccr.pairing.executor import Result, call_network

_SIGMOID_MESSAGE = (
    "D's output comes from a sigmoid, but consistency compares logits. Return the logits and train with "
    "binary_cross_entropy_with_logits, or end D with an nn.Sigmoid module (reshaping after it is fine, clamping is "
    "not) and let the regularizer call D itself, without real_output or fake_output."
)


class Scorer(NamedTuple):
    select: Selector
    patch_scores: bool | None

    def call_discriminator(self, network: Network, arguments: Arguments, recorder: Recorder | None) -> Result:
        """Return D's output and its scores."""
        batch_size = arguments[0].shape[0]
        sigmoid_calls: list[tuple[Tensor, Tensor]] = []

        def call_and_select(*args: Any, **kwargs: Any) -> tuple[Any, list[Tensor]]:
            output = network.function(*args, **kwargs)
            return output, select_output_tensors(output, batch_size, self.select, "D", "select")

        def record_sigmoid(forward: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
            sigmoid_calls.append((logits, forward(logits)))
            return sigmoid_calls[-1][1]

        if recorder is None and not torch.compiler.is_compiling() and not _builds_graph(network):
            recorder = Recorder()
        selecting_network = Network(call_and_select, network.modules, network.is_compiled)
        if sigmoids := network.get_modules(nn.Sigmoid):
            with wrap_methods(sigmoids, record_sigmoid):
                output, scores = call_network(selecting_network, arguments, recorder)[0]
        else:
            output, scores = call_network(selecting_network, arguments, recorder)[0]
        logits = [_get_logits(score, sigmoid_calls, recorder, network.is_compiled) for score in scores]
        return output, [self._pool(each, batch_size) for each in logits]

    def score_output(self, output: Any, batch_size: int) -> Result:
        """Return an output that the user computed, and its scores."""
        scores = select_output_tensors(output, batch_size, self.select, "D", "select")
        return output, [self._pool(_get_logits(score, (), None, False), batch_size) for score in scores]

    def _pool(self, score: Tensor, batch_size: int) -> Tensor:
        """A flip or a shift misaligns a patch map, but not its mean."""
        if batch_size == 1 and (score.ndim == 0 or score.shape[0] != 1):
            score = score[None]
        first_dim = 1 if score.ndim == 3 else 2
        if score.ndim < 3 or self.patch_scores is False or score.shape[first_dim:].numel() == 1:
            return score
        if score.ndim == 3 and self.patch_scores is None:
            raise ValueError(
                f"D's scores have the shape [N, {score.shape[1]}, {score.shape[2]}], which may be a patch map or the "
                "features of tokens. Pass patch_scores=True to compare their mean, or False to compare each element."
            )
        return score.mean(list(range(first_dim, score.ndim)), dtype=torch.promote_types(score.dtype, torch.float32))


def _builds_graph(network: Network) -> bool:
    parameters = (parameter for module in reversed(network.modules) for parameter in module._parameters.values())
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in parameters)


def _get_logits(
    score: Tensor, sigmoid_calls: Sequence[tuple[Tensor, Tensor]], recorder: Recorder | None, is_compiled: bool
) -> Tensor:
    for logits, probabilities in sigmoid_calls:
        if probabilities.numel() == score.numel() and _is_alias(score, probabilities):
            return logits.reshape(score.shape)
    if torch.compiler.is_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_check_traced_score)
        return score
    get_node: Callable[[Tensor], Any] = sigmoid.get_autograd_node
    expand: sigmoid.Expander = sigmoid.expand_autograd_node
    if recorder is not None and recorder.get_producer(score):
        get_node, expand = recorder.get_producer, functools.partial(sigmoid.expand_recorded_event, recorder)
    found = sigmoid.find_final_sigmoid(get_node(score), expand)
    if found is None:
        return score
    for logits, probabilities in () if is_compiled else sigmoid_calls:  # compiled code hides this from a real call
        if found == (get_node(probabilities), True) and probabilities.numel() == score.numel():
            return logits.reshape(score.shape)
    raise ValueError(_SIGMOID_MESSAGE)


def _is_alias(score: Tensor, other: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return score is other or score._base is other
    return score.untyped_storage() is other.untyped_storage()


def _check_traced_score(context: Any) -> None:
    if sigmoid.find_final_sigmoid(context.get_local("score").as_proxy().node, sigmoid.expand_fx_node):
        raise ValueError(_SIGMOID_MESSAGE)
