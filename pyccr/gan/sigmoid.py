"""Finds a sigmoid that a score comes from, in autograd's graph, in a recorded call or in a compiler's graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyccr._utils.compilation import mark_constant, skip_compilation
from pyccr.observation.recorder import Recorder

# Gives a node's operation, and its inputs. An input is None if it is a batch of unknown origin.
type Expander = Callable[[Any], tuple[str, Sequence[Any]]]

# Prefixes of the normalized names of autograd nodes and of torch functions.
_SIGMOIDS = ("sigmoid", "expit", "specialexpit", "hardsigmoid")
_LAYOUT_CHANGES = (
    *("view", "unsafeview", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "alias", "clone"),
    *("contiguous", "to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda", "ddpsink", "detach"),
    *("mean", "sum", "select", "slice", "getitem", "permute", "transpose", "movedim", "avgpool", "adaptiveavgpool"),
)
_RANGE_PRESERVING = (
    *("clamp", "clip", "hardtanh", "nantonum", "max", "min", "amax", "amin", "adaptivemaxpool", "median", "gather"),
    *("index", "narrow", "split", "chunk", "unbind", "expand", "repeat", "upsample", "interpolate", "flip", "neg"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv", "idiv", "itruediv"),
)
_OTHER_OPERATIONS = ("addmm", "addmv", "addbmm", "addr", "addc", "multi", "topk")  # these only share a prefix
_SYNONYMS = {"radd": "add", "rmul": "mul"} | dict.fromkeys(("reciprocal", "rdiv", "rtruediv", "truediv", "pow"), "div")
# 1 / (1 + exp(-x)), exp(logsigmoid(x)) and (1 + tanh(x / 2)) / 2, each read from its last operation.
_EXPANDED_SIGMOIDS = ("div add exp ", "exp logsigmoid ", "add tanh ", "add mul tanh ", "add div tanh ")


def find_final_sigmoid(node: Any, expand: Expander) -> tuple[Any, bool] | None:
    """Return the sigmoid's node, and whether only reshapes, casts and reductions follow it. None if there is none."""
    name, inputs = _get_operation(node, expand)
    if name.startswith(_SIGMOIDS):
        return node, True
    if not inputs or name.startswith(_OTHER_OPERATIONS):
        return None
    if name.startswith(_LAYOUT_CHANGES):
        return find_final_sigmoid(inputs[0], expand)
    if _get_chain(node, expand).startswith(_EXPANDED_SIGMOIDS):
        return node, False
    inputs = inputs[:1] if name.startswith(("gather", "index")) else inputs
    found = (find_final_sigmoid(each, expand) for each in inputs)
    if name.startswith(("cat", "concat", "stack", "hstack", "vstack")):
        return (node, False) if any(found) else None
    return (node, False) if name.startswith(_RANGE_PRESERVING) and all(found) else None


def _get_operation(node: Any, expand: Expander) -> tuple[str, Sequence[Any]]:
    name, inputs = ("", ()) if node is None else expand(node)
    return name.partition("Backward")[0].replace("_", "").lower(), inputs


def _get_chain(node: Any, expand: Expander) -> str:
    """Return the names of three operations from `node` backward, following a quotient's divisor or a sole input."""
    chain = ""
    for _ in range(3):
        name, inputs = _get_operation(node, expand)
        name = _SYNONYMS.get(name, name)
        chain += f"{name} "
        node = inputs[-1] if inputs and (len(inputs) == 1 or name == "div") else None
    return chain


def get_autograd_node(score: Tensor) -> Any:
    node: Any = score.grad_fn
    if node is not None and node.name().startswith("_DDPSink"):  # one node for all outputs
        return node.next_functions[score.output_nr][0]
    return node


def expand_autograd_node(node: Any) -> tuple[str, Sequence[Any]]:
    name, inputs = node.name(), [child for child, _ in node.next_functions]
    if name.startswith("_DDPSink"):
        return name, inputs[:1]
    if len(inputs) == 2 and None in inputs and name.startswith("MulBackward"):  # a gate on frozen features is no scale
        factor = node._raw_saved_self if inputs[0] is None else node._raw_saved_other
        if isinstance(factor.data, Tensor) and factor.data.numel() > 1:
            return name, inputs
    return name, [child for child in inputs if child is not None]


def expand_recorded_event(recorder: Recorder, producer: Any) -> tuple[str, Sequence[Any]]:
    index = producer[0]
    if index < 0 or recorder.events[index][0] is None:  # an argument of the call
        return "", ()
    function, *arguments = recorder.events[index]
    inputs: list[Any] = []
    for argument in arguments:
        if type(argument) is tuple and argument[2:] == (None,):
            inputs.append(argument)
        elif type(argument) is tuple and argument and type(argument[0]) is torch.Size:
            shape, requires_grad = argument
            inputs += [None] * (requires_grad or shape.numel() > 1)
    return getattr(function, "__name__", ""), inputs


def expand_fx_node(node: Any) -> tuple[str, Sequence[Any]]:
    values = [(child, child.meta.get("example_value")) for child in node.all_input_nodes]
    inputs = [child for child, value in values if isinstance(value, Tensor) and value.ndim]
    return getattr(node.target, "__name__", str(node.target)) if node.op.startswith("call") else "", inputs


class SigmoidRecorder(Recorder):
    """Records a call from the first function that can be part of a sigmoid on, where no autograd graph shows it.

    It also learns which results of compiled code come from a sigmoid, although that code calls no function.
    """

    has_compiled_sigmoid = False

    def get_producer(self, tensor: Tensor) -> Any:
        self._register_sigmoids()
        return super().get_producer(tensor)

    @skip_compilation
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if self.has_compiled_sigmoid:
                self._register_sigmoids()
            if self.events or _can_start_sigmoid(getattr(func, "__name__", "")):
                return super().__torch_function__(func, types, args, kwargs)
            return func(*args, **kwargs) if kwargs else func(*args)
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            # Compiled code repeats the last assignment to each attribute, so it keeps no sigmoid that it has consumed.
            consumed_names, result_name = _get_sigmoid_attributes()
            for name in consumed_names:
                setattr(self, name, None)
            if result_name:
                setattr(self, result_name, result)
                self.has_compiled_sigmoid = True
        return result

    def _register_sigmoids(self) -> None:
        for name in [name for name in vars(self) if name.startswith("sigmoid ")]:
            self.events.append((torch.sigmoid,))
            self._register([vars(self).pop(name)])


@functools.lru_cache(maxsize=1024)
def _can_start_sigmoid(name: str) -> bool:
    name = name.replace("_", "").partition(".")[0]
    return name.startswith(_SIGMOIDS) or name in ("exp", "tanh", "logsigmoid")


@mark_constant
def _get_sigmoid_attributes() -> tuple[tuple[str, ...], str]:
    """For the node that was traced last, name its inputs that come from a sigmoid, and itself if it does."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    if output.current_tracer is not output.root_tracer:  # as in a checkpoint, which allows no assignment
        return (), ""
    node = next(iter(reversed(output.graph.nodes)))
    inputs = [f"sigmoid {each.name}" for each in node.all_input_nodes if each.meta.get("is_from_sigmoid")]
    node.meta["is_from_sigmoid"] = find_final_sigmoid(node, expand_fx_node) is not None
    return tuple(inputs), f"sigmoid {node.name}" * node.meta["is_from_sigmoid"]
