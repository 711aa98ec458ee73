"""The private names of torch that the compiler package uses."""

import sys
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.amp import autocast_mode

EXAMPLE_VALUE_KEY = "example_value"  # Dynamo stores each node's fake result under this key of `Node.meta`.

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = autocast_mode._enter_autocast, autocast_mode._exit_autocast
NATIVE_FUNCTIONAL = torch._C._nn


def is_plain_fake_tensor(value: Any) -> bool:
    """Return False for tensor subclasses and `torch.func` wrappers, whose operators may have another meaning."""
    return type(value) is FakeTensor


def get_aten_name(target: Any) -> str | None:
    """Return the name of an ATen operator or overload, or None for any other callable."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    is_aten = isinstance(target, torch._ops.OpOverloadPacket) and target._qualified_op_name.startswith("aten::")
    return target.__name__ if is_aten else None


def is_checkpoint(node: fx.Node) -> bool:
    """Return whether `node` runs the submodule that its first argument names under activation checkpointing."""
    return isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == "tag_activation_checkpoint"


def is_same_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def create_inductor_backend(mode: str | None, options: dict[str, Any] | None, name: str | None) -> Any:
    """Return what `torch.compile` calls for `backend="inductor"`. It validates `mode` and `options`."""
    return torch._TorchCompileInductorWrapper(mode, options, None, **({"name": name} if name else {}))


def run_eager_backend(graph_module: fx.GraphModule, example_inputs: Any) -> Any:
    return torch._dynamo.lookup_backend("eager")(graph_module, example_inputs)


def reset_cuda_graphs() -> None:
    """Free the graphs of `mode="reduce-overhead"`. `torch.compiler.reset` leaves that to each back end."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()
