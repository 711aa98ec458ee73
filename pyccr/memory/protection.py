"""Write protection: frozen tensors are buffers that any tool can read, and whose writes go to a handler."""

from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pyccr.memory.comparison import is_close

_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "lerp", "__rsub__"}
    | {f"__{prefix}{name}__" for name in ("add", "sub", "mul", "truediv") for prefix in ("", "r")}
)
_CONVERSIONS = frozenset({"to", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous"})
_IN_PLACE_OPERATORS = {"__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_", "__itruediv__": "div_"}
_OTHER_WRITES = frozenset({"__setitem__", "__ipow__", "__ifloordiv__", "__imod__", "__iand__", "__ior__", "__ixor__"})
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class WriteHandler:
    """Receives the writes to protected tensors, except the steps of an average. Single layers use this base class."""

    def __init__(self) -> None:
        # An average in place both scales a tensor and adds to it. Either step alone is an edit.
        self.scaled_names: set[str] = set()
        self.shifted_names: set[str] = set()

    def get_provenance(self) -> Any:
        """Return what another handler receives along with a tensor that is copied from this one's."""
        return None

    def is_alias(self, name: str) -> bool:
        return False

    def copy_into(self, target: "ProtectedTensor", values: Tensor, provenance: Any) -> None:
        if not is_close(target.plain, values):
            target.plain.data.copy_(values)

    def check_writable(self, name: str, operation: str) -> None:
        """Raise unless an arbitrary in-place operation may modify the tensor."""


class TrackedTensor(Tensor):
    """The result of arithmetic on protected tensors. It lets `copy_` tell an average from a copy, with no host sync."""

    plain: Tensor
    tensor_name: str
    origin_ids: frozenset[int]  # of the protected tensors that it was computed from
    is_mixture = False  # whether it was computed from several tensors
    provenance: Any = None  # set while its values are those of one protected tensor

    @classmethod
    def wrap(cls, tensor: Tensor, name: str, origin_ids: frozenset[int], **attributes: Any) -> Any:
        # `data` has its own version counter, so that DDP's broadcast does not invalidate a pending backward.
        with torch._C._DisableTorchDispatch():
            wrapper = tensor.data.as_subclass(cls)
        vars(wrapper).update(attributes, plain=tensor, tensor_name=name, origin_ids=origin_ids)
        return wrapper

    def get_alias(self, operation: str, requires_grad: bool = True) -> Tensor:
        """Return the result of `detach`, `requires_grad_` or `data`."""
        return self.plain.requires_grad_() if operation == "requires_grad_" and requires_grad else self

    def is_mixed_from(self, origin_id: int) -> bool:
        """Return whether this was computed from the protected tensor with this id, and from another tensor."""
        return self.is_mixture and origin_id in self.origin_ids

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = "copy_" if func == _SET_DATA else _IN_PLACE_OPERATORS.get(func.__name__, func.__name__)
        first = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by keyword
        if name.startswith("_foreach_") and not name.startswith("_foreach_norm"):
            return _run_foreach(func, args, kwargs)
        if isinstance(output := kwargs.get("out"), ProtectedTensor):
            return output.copy_(func(*args, **{key: value for key, value in kwargs.items() if key != "out"}))
        if isinstance(first, TrackedTensor):
            if name in ("detach", "detach_", "requires_grad_") or func == _GET_DATA:
                return first.get_alias(name, *args[1:], **kwargs)
            if name in _OTHER_WRITES or (name.endswith("_") and not name.endswith(("__", "share_memory_"))):
                if isinstance(first, ProtectedTensor):
                    first.write(name, func, args, kwargs)
                else:
                    _call_unwrapped(func, args, kwargs)
                    vars(first).update(_combine_origins(_list_operands(args, kwargs)), provenance=None)
                return first
        if name in _ARITHMETIC:
            return _run_arithmetic(func, args, kwargs)
        result = _call_unwrapped(func, args, kwargs)
        if not isinstance(first, TrackedTensor) or type(result) is not Tensor:
            return result
        if result is first.plain:
            return first
        if isinstance(first, ProtectedTensor) and _shares_storage(result, first.plain):
            return ProtectedTensor.wrap(
                result, first.tensor_name, first.origin_ids, handler=first.handler, is_view=True
            )
        if name in _CONVERSIONS:
            attributes = {"is_mixture": first.is_mixture, "provenance": first.provenance}
            return TrackedTensor.wrap(result, first.tensor_name, first.origin_ids, **attributes)
        return result


class ProtectedTensor(TrackedTensor):
    """What `buffers()` and `state_dict()` yield for a frozen tensor. It is pickled and copied as a plain tensor.

    The steps of a moving average are ignored, `copy_` goes to the handler, and the handler may refuse other writes.
    """

    is_write_protected = True
    handler: WriteHandler
    is_view = False

    def get_alias(self, operation: str, requires_grad: bool = True) -> Tensor:
        if operation == "requires_grad_" and requires_grad:
            return self.plain.clone()  # so `nn.Parameter` raises, instead of making a parameter that cannot train
        if operation != "detach" or self.is_view or not self.handler.is_alias(self.tensor_name):
            return self
        # safetensors refuses a `state_dict` whose entries share memory.
        attributes = {"handler": self.handler, "provenance": self.provenance}
        return ProtectedTensor.wrap(self.plain.clone(), self.tensor_name, self.origin_ids, **attributes)

    def write(self, operation: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        handler, name = self.handler, self.tensor_name
        operand: Any = args[1] if len(args) > 1 else next(iter(kwargs.values()), None)
        is_tensor = isinstance(operand, Tensor)
        is_average = isinstance(operand, TrackedTensor) and all(map(operand.is_mixed_from, self.origin_ids))
        if operation == "lerp_" or (operation in ("copy_", "add_", "sub_") and is_average):
            return
        if operation in ("mul_", "div_") and (operand.numel() == 1 if is_tensor else isinstance(operand, Real)):
            handler.scaled_names.add(name)
        elif operation == "add_" and is_tensor:
            handler.shifted_names.add(name)
        elif operation == "copy_" and is_tensor and not self.is_view:
            is_counterpart = isinstance(operand, TrackedTensor) and operand.tensor_name == name
            provenance = operand.provenance if is_counterpart else None
            handler.copy_into(self, unwrap_tensor(operand).detach(), provenance)
        else:
            handler.check_writable(name, operation)
            _call_unwrapped(func, args, kwargs)


def unwrap_tensor(value: Any) -> Any:
    return value.plain if isinstance(value, TrackedTensor) else value


def _shares_storage(tensor: Tensor, other: Tensor) -> bool:
    is_dense = tensor.layout is other.layout is torch.strided
    return is_dense and tensor.untyped_storage() is other.untyped_storage()


def _call_unwrapped(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not kwargs and len(args) == 1 and isinstance(args[0], TrackedTensor):
        return func(args[0].plain)
    args, kwargs = tree_map_only(TrackedTensor, unwrap_tensor, (tuple(args), kwargs))
    return func(*args, **kwargs)


def _list_operands(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def _combine_origins(operands: list[Tensor]) -> dict[str, Any]:
    tracked = [operand for operand in operands if isinstance(operand, TrackedTensor)]
    return {
        "origin_ids": frozenset[int]().union(*(operand.origin_ids for operand in tracked)),
        "is_mixture": len(operands) > 1 or tracked[0].is_mixture,
    }


def _run_arithmetic(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    operands = _list_operands(args, kwargs)
    first, *others = [operand for operand in operands if isinstance(operand, TrackedTensor)]
    if any(other.tensor_name == first.tensor_name and other.plain.shape != first.plain.shape for other in others):
        result = first.plain.clone()  # two copies of a network compressed a task to different ranks
    else:
        result = _call_unwrapped(func, args, kwargs)
    if type(result) is not Tensor or result.requires_grad or "out" in kwargs:
        return result
    return TrackedTensor.wrap(result, first.tensor_name, **_combine_origins(operands))


def _run_foreach(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the items that involve a tracked tensor one by one, and all others in one call."""
    method_name = func.__name__.removeprefix("_foreach_")
    if method_name.removesuffix("_") not in (*_ARITHMETIC, "copy", "zero"):
        for target in args[0] if method_name.endswith("_") else ():
            if isinstance(target, ProtectedTensor):
                target.handler.check_writable(target.tensor_name, func.__name__)
        return _call_unwrapped(func, args, kwargs)
    results: dict[int, Any] = {}
    other_indices = []
    for index in range(len(args[0])):
        items = [argument[index] if isinstance(argument, list | tuple) else argument for argument in args]
        if any(isinstance(item, TrackedTensor) for item in items):
            results[index] = getattr(Tensor, method_name)(*items, **kwargs)
        else:
            other_indices.append(index)
    if other_indices:
        lists = [[item[i] for i in other_indices] if isinstance(item, list | tuple) else item for item in args]
        results.update(zip(other_indices, func(*lists, **kwargs) or lists[0]))
    return args[0] if method_name.endswith("_") else tuple(results[index] for index in range(len(results)))


class ProtectedBuffers(dict[str, Any]):
    """A module's buffers. Indexing gives plain tensors; `items`, which all traversals use, wraps the protected ones.

    The tensors of finished tasks are entries too, but are stored in `archived`. So the underlying dict does not grow:
    Dynamo guards on its length, and the paired pass copies it at each step.
    """

    def __init__(self, handler: Any = None, prefix: str = "") -> None:
        super().__init__()
        self.handler: WriteHandler = handler
        self.prefix = prefix  # of the tensors' names in the handler
        self.protected_names: set[str] = set()  # besides the archived ones
        self.former_parameters: dict[str, bool] = {}  # the `requires_grad` of each, in their order
        self.archived: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        return self.archived[name]

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, name) or name in self.archived

    def __iter__(self) -> Iterator[str]:
        return iter([*dict.keys(self), *self.archived])

    def __setitem__(self, name: str, tensor: Any) -> None:
        if name in self.archived:
            self.archived[name] = unwrap_tensor(tensor)
        else:
            dict.__setitem__(self, name, unwrap_tensor(tensor))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, tensor in dict(*args, **kwargs).items():
            self[name] = tensor

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        if torch.compiler.is_compiling():
            return [(name, self[name]) for name in self]
        return [(name, self.get_protected(name)) for name in self]

    def unprotected_items(self) -> list[tuple[str, Any]]:
        """Return the buffers that a forward or an average may change."""
        return [item for item in dict.items(self) if item[0] not in self.protected_names]

    def is_protected(self, name: str) -> bool:
        return name in self.protected_names or name in self.archived

    def get_protected(self, name: str) -> Any:
        tensor = self[name]
        if not self.is_protected(name) or type(tensor) is not Tensor:  # None, or a tracer's fake tensor
            return tensor
        attributes = {"handler": self.handler, "provenance": self.handler.get_provenance()}
        return ProtectedTensor.wrap(tensor, self.prefix + name, frozenset([id(tensor)]), **attributes)

    def copy(self) -> "ProtectedBuffers":
        buffers = ProtectedBuffers()
        buffers.__setstate__((dict(dict.items(self)), vars(self) | {"archived": dict(self.archived)}))
        return buffers

    def __reduce__(self) -> tuple[Any, ...]:
        # deepcopy refuses a tensor that a forward left with a graph.
        tensors = {name: t if t is None or t.is_leaf else t.detach() for name, t in dict.items(self)}
        return ProtectedBuffers, (), (tensors, vars(self))

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        dict.update(self, state[0])
        vars(self).update(state[1])


def freeze_parameters(modules: dict[str, nn.Module], handler: WriteHandler) -> None:
    """Turn each parameter into a protected buffer of the same name: a copy, because an optimizer may still hold it."""
    copies: dict[Tensor, Tensor] = {}
    for path, module in modules.items():
        buffers = ProtectedBuffers(handler, f"{path}." if path else "")
        for name, parameter in list(module._parameters.items()):
            if parameter is not None:
                if parameter not in copies:
                    copies[parameter] = parameter.detach().clone()
                buffers[name], buffers.former_parameters[name] = copies[parameter], parameter.requires_grad
                del module._parameters[name]
        buffers.protected_names.update(buffers)
        buffers.update(module._buffers)
        module._buffers = buffers


def unfreeze_parameters(net: nn.Module) -> None:
    """Undo `freeze_parameters`."""
    parameters: dict[Tensor, nn.Parameter] = {}
    for module in net.modules():
        buffers = module._buffers
        if isinstance(buffers, ProtectedBuffers):
            for name, requires_grad in buffers.former_parameters.items():
                tensor = buffers.pop(name)
                module._parameters[name] = parameters.setdefault(tensor, nn.Parameter(tensor, requires_grad))
            module._buffers = dict(dict.items(buffers))
