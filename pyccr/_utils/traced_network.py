"""Finds the real modules behind a callable that torch.compile is tracing. Importing this loads the whole compiler."""

import functools
import types
import weakref
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime

from pyccr._utils.network import Network, find_network

variables: Any = torch._dynamo.variables  # their attributes differ between releases

# For each traced call: the modules that are not inside another one, and why the callable itself cannot be run.
# They are dicts because the compiler would guard the length of a list.
_roots: dict[int, list[weakref.ref[nn.Module]]] = {}
_reasons: dict[int, str | None] = {}


def trace_network(function: Any) -> tuple[Network, int]:
    """In traced code, return the network and a token for `get_real_function`."""
    if not torch.compiler.is_compiling():  # the compiler has skipped this frame
        return find_network(function), -1
    comptime(_register_function)
    token = _get_last_token()
    if isinstance(function, nn.Module):
        return Network(function, list(function.modules()), True), token
    roots: list[Any] = [reference() for reference in _roots[token]]
    return Network(function, [module for root in roots for module in root.modules()], True), token


def get_real_function(token: int) -> tuple[Any, str | None]:
    """Return the module itself, or the reason why running it now would not show what the traced call does."""
    return None if _reasons[token] else _roots[token][0](), _reasons[token]


@torch.compiler.assume_constant_result
def get_compile_id() -> str:
    """Return a name for the frame that is being traced, or "None" outside the compiler."""
    return str(torch._guards.CompileContext.current_compile_id())


@torch.compiler.assume_constant_result
def _get_last_token() -> int:
    return len(_roots) - 1


def _register_function(context: Any) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    side_effects = translator.output.side_effects
    function = _get_real_value(translator.symbolic_locals["function"], side_effects)
    reason = None if isinstance(function, nn.Module) else "a compiled step calls it through a function"
    if _has_pending_changes(side_effects):
        reason = "the compiled step changes Python state before it calls the network"
    token = len(_roots)
    _roots[token], _reasons[token] = [weakref.ref(root) for root in find_network(function).roots], reason


def _get_real_value(variable: Any, side_effects: Any) -> Any:
    """Rebuild enough of the value to find its modules."""
    variable, convert = variable.realize(), functools.partial(_get_real_value, side_effects=side_effects)
    if isinstance(variable, variables.NestedUserFunctionVariable):
        cells = [side_effects.load_cell(cell) for cell in variable.closure.items] if variable.closure else []
        closure = tuple(types.CellType(convert(cell)) for cell in cells)
        defaults = tuple(map(convert, variable.defaults.items)) if variable.defaults else None
        return types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
    if isinstance(variable, variables.UserMethodVariable):
        return functools.partial(variable.get_function(), convert(variable.obj))
    if isinstance(variable, variables.FunctoolsPartialVariable):
        return functools.partial(convert(variable.func), *map(convert, [*variable.args, *variable.keywords.values()]))
    if isinstance(variable, variables.UserFunctionVariable):
        return variable.get_function()
    if isinstance(variable, (variables.BaseListVariable, variables.ConstDictVariable)):
        items = variable.items
        return list(map(convert, items.values() if isinstance(items, dict) else items))
    return None if isinstance(variable, variables.TensorVariable) else getattr(variable, "value", None)


def _has_pending_changes(side_effects: Any) -> bool:
    """The compiler defers a traced assignment, so the real objects lack it. Tensors change no control flow."""
    for variable in side_effects.id_to_variable.values():
        if not variable.source or "Existing" not in type(variable.mutation_type).__name__:
            continue
        if isinstance(variable, variables.ConstDictVariable) and side_effects.is_modified(variable):
            return True
        owner = vars(variable).get("value")
        for name, value in side_effects.store_attr_mutations.get(variable, {}).items():
            value = value.realize()
            is_same = isinstance(value, variables.ConstantVariable) and value.value is getattr(owner, name, value)
            if not (is_same or isinstance(value, variables.TensorVariable) or name == "last_plan"):
                return True
    return False
