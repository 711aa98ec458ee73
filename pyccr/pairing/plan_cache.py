"""Remembers verified plans, with the traces that they were verified for."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from pyccr._utils.step_recording import is_capturing
from pyccr.observation.inspector import UnbatchableError
from pyccr.observation.recorder import Event, Recorder
from pyccr.observation.sandbox import enter_sandbox
from pyccr.pairing.executor import Step, execute_plan
from pyccr.pairing.plan import Plan, plan_separate_calls
from pyccr.pairing.planner import describe_error, is_out_of_memory, plan_verified_calls
from pyccr.pairing.verifier import Verifier

_CAPACITY = 64
_OUT_OF_MEMORY = "its verification ran out of memory, and runs again in the next step"
_CAPTURING = "a CUDA graph was captured before a step like this one had run"


@dataclasses.dataclass
class CacheEntry:
    plan: Plan
    is_compiled: bool
    is_inspected: bool = True  # whether a separate call, with its custom backward functions, had no lasting effect
    events: list[Event] | None = None  # of the plan's calls in the sandbox; None for separate calls
    coefficients: set[float] | None = None
    separate: Any = None  # the Recorder of one separate call of each kind
    needs_separate_check: bool = False  # in every step, because a joint call does not show all that those would do
    # What real calls that led to this plan showed besides `events`. Compiled code and DDP show other events.
    accepted_traces: set[Any] = dataclasses.field(default_factory=set)
    ignores_global_generators: bool = False  # because another thread has been found to draw from them

    def accept_trace(self, trace: Any) -> None:
        if len(self.accepted_traces) >= _CAPACITY:
            self.accepted_traces.clear()
        if self.plan.reason not in (_OUT_OF_MEMORY, _CAPTURING):
            self.accepted_traces.add(trace)


def make_separate_entry(step: Step, reason: str, is_inspected: bool = False) -> CacheEntry:
    return CacheEntry(plan_separate_calls(len(step.views), reason), step.network.is_compiled, is_inspected)


def make_cache_key(step: Step) -> tuple[Any, ...]:
    """Return what a plan depends on that no trace shows. It refers to no module and no tensor."""
    device_type = step.device.type
    tensors = [leaf for view in step.views for leaf in view.leaves if isinstance(leaf, Tensor)]
    return (
        *[(tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad) for tensor in tensors],
        *[(id(type(module)), module.training) for module in step.network.modules],
        *[(id(root), *root._forward_pre_hooks) for root in step.network.roots],
        (step.kinds, step.slice_size, step.share_draws, torch.is_grad_enabled()),
        device_type != "meta" and torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
    )


class PlanCache(dict[Any, CacheEntry]):
    """Holds the latest entry under its cache key, and every verified one under (cache key, trace of a call)."""

    def store(self, key: Any, entry: CacheEntry) -> None:
        self[key] = entry
        if len(self) > _CAPACITY:
            del self[next(iter(self))]

    def plan_step(self, step: Step, key: Any) -> CacheEntry:
        """Return the entry for the network as it is now. Only the time that this takes depends on earlier steps."""
        if is_capturing(step.device):
            return make_separate_entry(step, _CAPTURING)
        verifier = Verifier(step)
        try:
            trace, sample_bytes = verifier.inspect()
            entry = self.get((key, trace, sample_bytes))
            if entry is None or not (entry.plan.is_separate or _record_plan(verifier, entry)):
                try:
                    entry = CacheEntry(plan_verified_calls(verifier, sample_bytes), step.network.is_compiled)
                except UnbatchableError as error:
                    entry = make_separate_entry(step, str(error), True)
                else:
                    _record_plan(verifier, entry)
                self.store((key, trace, sample_bytes), entry)
            return entry
        except Exception as error:  # if the network itself is at fault, the real call raises the error again
            if verifier.has_failed_after_network and not isinstance(error, UnbatchableError):
                raise
            return make_separate_entry(step, _OUT_OF_MEMORY if is_out_of_memory(error) else describe_error(error))


def _record_plan(verifier: Verifier, entry: CacheEntry) -> bool:
    """Run the plan in the sandbox to get its events. Return False if they differ from those that the entry has."""
    recorder = Recorder(entry.events, True)
    try:
        with enter_sandbox(verifier.network, verifier.step.device):
            execute_plan(verifier.step, entry.plan, recorder, may_draw=False)
    except Exception as error:
        if entry.events is None or is_out_of_memory(error):
            raise
        return False
    entry.separate = verifier.check_separate_calls(recorder)
    outcomes, separate_outcomes = (set(map(tuple, each.size_outcomes)) for each in (recorder, entry.separate))
    entry.needs_separate_check = recorder.has_skipped_backward or outcomes != separate_outcomes
    entry.events, entry.coefficients = recorder.events, recorder.coefficients
    return True
