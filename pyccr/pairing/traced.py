"""The paired pass while torch.compile traces. Imported only then, because it loads the whole compiler.

The network is verified during tracing. The compiler's guards then cover all that it reads, and a change traces again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils import _pytree as pytree

from pyccr._utils.network import find_network
from pyccr._utils.traced_network import get_compile_id, get_real_function, trace_network
from pyccr.observation.support import find_unsupported_module
from pyccr.pairing.executor import Result, Step, execute_plan
from pyccr.pairing.plan import Call, Plan, plan_separate_calls
from pyccr.pairing.planner import describe_error, plan_declared_calls, plan_verified_calls
from pyccr.pairing.verifier import Verifier
from pyccr.pairing.views import View

_TENSOR_MARK = "pyccr tensor"


def run_traced_step(function: Any, fields: Any, layout: str | None, reason: str | None) -> tuple[Plan, list[Result]]:
    (network, token), compile_id = trace_network(function), get_compile_id()
    step, may_draw = Step(network, *fields), True
    if layout and not reason:
        plan = plan_declared_calls(step, layout == "interleave")
        return plan, execute_plan(step, plan)
    plan = plan_separate_calls(len(step.views), reason or step.find_unsupported_argument() or "")
    if not plan.reason and torch.compiler.is_compiling():
        arguments = tuple([pytree.tree_map(_describe_leaf, view.arguments) for view in step.views])
        slice_size = step.slice_size and guard_scalar(step.slice_size)
        calls, reason, may_draw = _plan_step(token, arguments, step.kinds, slice_size, step.share_draws)
        plan = Plan(tuple([Call(*call) for call in calls]), reason)
    return _execute_guarded_plan(step, plan, may_draw, compile_id)


def _execute_guarded_plan(step: Step, plan: Plan, may_draw: bool, compile_id: str) -> tuple[Plan, list[Result]]:
    """After a graph break the network is compiled apart from the plan, so its guards no longer protect the plan."""
    if not torch.compiler.is_compiling() or get_compile_id() != compile_id:
        reason = plan.reason if plan.is_separate and plan.reason else "the compiled step has a graph break in it"
        plan, may_draw = plan_separate_calls(len(step.views), reason), True
    return plan, execute_plan(step, plan, may_draw=may_draw)


def _describe_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        shape = tuple([guard_scalar(size) for size in leaf.shape])
        return _TENSOR_MARK, shape, leaf.dtype, leaf.device, leaf.requires_grad
    return guard_scalar(leaf) if type(leaf) in (int, float) else leaf


def _is_description(value: Any) -> bool:
    return isinstance(value, tuple) and value[:1] == (_TENSOR_MARK,)


def _make_leaf(leaf: Any) -> Any:
    if not _is_description(leaf):
        return leaf
    return torch.full(leaf[1], 0.5, device=leaf[3]).to(leaf[2]).requires_grad_(leaf[4])


@torch.compiler.assume_constant_result
def _plan_step(token: int, arguments: Any, kinds: Any, slice_size: int | None, share_draws: bool) -> Any:
    """Return the calls as plain tuples, which the compiler takes as constants, the reason, and whether it may draw."""
    function, reason = get_real_function(token)
    network, may_draw = find_network(function), True
    views = [View(*pytree.tree_map(_make_leaf, each, is_leaf=_is_description)) for each in arguments]
    network.is_compiled, network.calls = True, [view.arguments for view in views]
    network.roots.clear()  # no later call is checked, so their pre-hooks count as any other hooks
    plan = plan_separate_calls(len(views), reason or find_unsupported_module(network) or "")
    if not plan.reason:
        verifier = Verifier(Step(network, views, kinds, slice_size, share_draws))
        try:
            sample_bytes, may_draw = verifier.inspect()[1], False
            plan = plan_verified_calls(verifier, sample_bytes)
        except Exception as error:
            plan = plan._replace(reason=describe_error(error))
    return tuple(map(tuple, plan.calls)), plan.reason, may_draw
