"""Chooses which views share a call. Separate calls are always right, so any other plan needs verification."""

import math

import torch

from pyccr.observation.inspector import UnbatchableError
from pyccr.pairing.executor import Step
from pyccr.pairing.plan import Call, Plan, group_views, plan_separate_calls
from pyccr.pairing.verifier import Verifier
from pyccr.spectral_norm import get_power_iteration_vectors

# Limits on a call's largest activation on the CPU. They are fixed, not timed, so that runs repeat bit for bit.
CPU_CACHE_BYTES = 8 << 20  # above this, a larger batch is slower
CPU_FREE_BYTES = 768 << 10  # this much more than one view's is always allowed


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)


def describe_error(error: Exception) -> str:
    prefix = "" if isinstance(error, UnbatchableError) else f"its verification raised {type(error).__name__}: "
    return prefix + str(error).partition("\n")[0]


def plan_declared_calls(step: Step, interleave: bool) -> Plan:
    try:
        calls = _group_views(step, interleave, step.slice_size or math.inf)
    except UnbatchableError as error:
        return plan_separate_calls(len(step.views), str(error))
    return Plan(calls, f'pair is "{"interleave" if interleave else "concat"}", so nothing is verified')


def plan_verified_calls(verifier: Verifier, sample_bytes: int) -> Plan:
    """`sample_bytes` is the size of the largest activation for one sample. Raises if the calls must be separate."""
    step, modules = verifier.step, verifier.network.modules
    largest_size = max(view.batch_size for view in step.views)
    if step.slice_size and largest_size > step.slice_size:
        return _plan_slices(verifier, step.slice_size, f"slice_size is {step.slice_size}")
    limits = {"slice_size": step.slice_size or math.inf}
    if step.device.type == "cpu":
        weight_bytes = sum(x.nbytes for module in modules for x in (*module.parameters(False), *module.buffers(False)))
        # torch's spectral norm copies the weights in each call.
        copies_weights = bool(get_power_iteration_vectors(modules, with_fused=False))
        # Each call passes over the weights, so large ones raise the limit.
        cache_bytes = min(2 * CPU_CACHE_BYTES, max(CPU_CACHE_BYTES, (3 if copies_weights else 1) * weight_bytes))
        cache_size = max(1, cache_bytes // sample_bytes)
        if largest_size > cache_size and not (copies_weights and 3 * weight_bytes > cache_bytes):
            return _plan_slices(verifier, cache_size, "a whole view is slower on the CPU")
        # A joint call saves passes over the weights and copies of them, but its backward holds about three more
        # copies of its largest activation. Within this limit it saves time without costing memory.
        spare_size = max(CPU_FREE_BYTES, (1 + copies_weights) * weight_bytes // 3) // sample_bytes
        limits["the batch size that pays on the CPU"] = min(cache_size, step.views[0].batch_size + spare_size)
    limit_name = min(limits, key=limits.__getitem__)
    return _plan_joint_calls(verifier, limits[limit_name], limit_name)


def _plan_slices(verifier: Verifier, max_size: int, cause: str) -> Plan:
    step, calls, output_shapes = verifier.step, [], {}
    try:
        if step.network.get_batch_norms():
            raise UnbatchableError("BatchNorm needs whole batches")
        for index, (view, kind) in enumerate(zip(step.views, step.kinds)):
            slice_count, key = math.ceil(view.batch_size / max_size), (kind, view.batch_size)
            if slice_count > 1 and key not in output_shapes:
                parts = view.split(slice_count)
                if max_size == step.slice_size:  # stay within it, and split unevenly to find groups of samples
                    boundary = 3 if max_size > 4 else 1
                    parts = [view.narrow(0, boundary), view.narrow(boundary, max(2, max_size))]
                output_shapes[key] = verifier.verify(parts, is_sliced=True)
            calls.append(Call((index,), False, slice_count, output_shapes.get(key, ())))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UnbatchableError(f"{cause}, but it cannot be sliced: {describe_error(error)}") from None
    return Plan(tuple(calls), f"{cause}, and its samples are independent")


def _group_views(step: Step, interleave: bool, max_size: float) -> tuple[Call, ...]:
    has_batch_norm = bool(step.network.get_batch_norms())
    if has_batch_norm and step.network.is_compiled:
        raise UnbatchableError("it is compiled and has BatchNorm")
    return group_views([view.batch_size for view in step.views], step.kinds, interleave, has_batch_norm, max_size)


def _plan_joint_calls(verifier: Verifier, max_size: float, limit_name: str) -> Plan:
    step, reason = verifier.step, f"two views would exceed {limit_name}"
    if len(set(step.kinds)) == len(step.views):
        reason = "the views differ in shape or arguments, or their inputs require gradients"
    elif len(_group_views(step, False, math.inf)) == len(step.views):
        reason = "BatchNorm must see the views in order, and consecutive ones differ in shape or arguments"
    for interleave in (False, True):
        calls = _group_views(step, interleave, max_size)
        if len(calls) == len(step.views):
            break
        try:
            for call in calls:
                if len(call.view_indices) > 1:
                    verifier.verify([step.views[index] for index in call.view_indices], interleave)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Interleaving gets further where samples interact in groups, and otherwise adds no information.
            reason = describe_error(error) if not interleave or "affect" not in str(error) else reason
            continue
        reason = "interleaved, each view keeps its minibatch statistics" if interleave else "its views are independent"
        reason += ", with BatchNorm applied to each view" if step.network.get_batch_norms() else ""
        is_limited = calls != _group_views(step, interleave, math.inf)
        return Plan(calls, reason + (f"; more at once would exceed {limit_name}" if is_limited else ""))
    raise UnbatchableError(reason)
