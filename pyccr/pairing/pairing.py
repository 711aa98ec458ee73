"""The paired pass's entry point: it runs a cached plan, checks what ran, and plans again when that has changed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from pyccr._utils.module_state import describe_changes
from pyccr._utils.network import find_network
from pyccr._utils.step_recording import is_capturing
from pyccr.observation.recorder import Recorder, TraceMismatchError
from pyccr.observation.snapshot import NetworkSnapshot
from pyccr.observation.support import can_interrupt, find_unsupported_module
from pyccr.pairing.executor import Caller, Result, Step, call_network, execute_plan
from pyccr.pairing.plan import Plan, plan_separate_calls
from pyccr.pairing.plan_cache import CacheEntry, PlanCache, make_cache_key, make_separate_entry
from pyccr.pairing.planner import is_out_of_memory, plan_declared_calls
from pyccr.pairing.verifier import Verifier
from pyccr.pairing.views import View, find_view_kinds
from pyccr.randomness import is_torch_generator


class Pairing:
    """Keep one for each role that a network plays. Its cache only saves time, so a copy starts without one."""

    def __init__(self) -> None:
        self.last_plan: Plan | None = None
        self._cache = PlanCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pairing, ()

    def __setstate__(self, state: object) -> None:
        Pairing.__init__(self)  # a pickle of release 0.1.0 has a state, with nothing to keep

    def __str__(self) -> str:
        return str(self.last_plan or "not called yet")

    def __call__(
        self,
        function: Callable[..., Any],
        views: Sequence[View],
        *,
        layout: str | None = None,
        reason_to_separate: str | None = None,
        returned_count: int | None = None,
        slice_size: int | None = None,
        share_draws: bool = False,
        caller: Caller = call_network,
        is_continued: bool = False,
    ) -> list[Result]:
        """Return each view's result. The first `returned_count` outputs (all by default) share no memory.

        `layout` declares "concat" or "interleave" in place of a verification. The later options are those of `Step`.
        """
        fields = views, find_view_kinds(views), slice_size, share_draws, caller, is_continued
        if torch.compiler.is_compiling():
            from pyccr.pairing.traced import run_traced_step

            plan, results = run_traced_step(function, fields, layout, reason_to_separate)
        else:
            plan, results = self._run_step(function, fields, layout, reason_to_separate)
        self.last_plan = plan
        joined_indices = [index for call in plan.calls if len(call.view_indices) > 1 for index in call.view_indices]
        for index, (output, derived) in enumerate(results[:returned_count]):
            if index in joined_indices:  # the user may reshape the output, or modify it in place
                results[index] = _clone_output(output), derived
        return results

    @torch._disable_dynamo
    def _run_step(self, function: Any, fields: Any, layout: str | None, reason: str | None) -> tuple[Plan, Any]:
        step = Step(find_network(function), *fields)
        if layout and not reason:
            plan = plan_declared_calls(step, layout == "interleave")
        elif reason := reason or step.find_unsupported_argument() or find_unsupported_module(step.network):
            plan = plan_separate_calls(len(step.views), reason)
        else:
            return self._run_verified_step(step)
        return plan, execute_plan(step, plan)

    def _run_verified_step(self, step: Step) -> tuple[Plan, Any]:
        key, step.network.calls = make_cache_key(step), [step.views[kind].arguments for kind in set(step.kinds)]
        cached = self._cache.get(key)
        step.network.is_compiled |= cached is not None and cached.is_compiled
        run = _ObservedRun(step)
        # Checkpointing counts the tensors that a forward saves, so it allows no call that may be discarded.
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        is_checkpointed = hooks and "checkpoint" in str(getattr(hooks[0], "__module__", ""))
        if cached is not None and not is_checkpointed and run.try_cached_entry(cached):
            return cached.plan, run.results
        entry = self._cache.plan_step(step, key)
        if cached is not None and cached.plan == entry.plan and entry.plan.is_separate:
            entry = cached
        entry.ignores_global_generators |= entry is cached and run.has_drawn
        if not (entry.plan.is_separate and run.results) and not run.execute(entry):
            entry = make_separate_entry(step, "a call differed from its verification, as when a pre-hook uses tensors")
            run.execute(entry)
        entry.accept_trace(run.trace)
        self._cache.store(key, entry)
        return entry.plan, run.results


def _clone_output(output: Any) -> Any:
    return output.clone() if isinstance(output, Tensor) else pytree.tree_map_only(Tensor, torch.clone, output)


class _ObservedRun:
    """Executes plans under a Recorder, each from the state that the network had at the start of the step."""

    def __init__(self, step: Step) -> None:
        self.step, self.snapshot = step, NetworkSnapshot(step.network, step.device)
        self.results: list[Result] | None = None
        self.recorder: Recorder | None = None
        self.trace: Any = None  # of calls that cannot be compared with the events of the sandbox
        self.has_drawn = False  # from a generator that rules out a joint call

    def execute(self, entry: CacheEntry) -> bool:
        """Return whether the calls were separate, or did what the verified ones did."""
        step, random_state, is_separate = self.step, self.snapshot.random_state, entry.plan.is_separate
        if self.recorder is not None:
            self.results, self.trace, step = None, None, step._replace(is_continued=True)
            self.snapshot.restore()
        recorder = self.recorder = Recorder(entry.events if can_interrupt(step.network) else None, entry.is_inspected)
        try:
            with self.snapshot.keep_broadcasts():
                self.results = execute_plan(step, entry.plan, recorder)
        except TraceMismatchError:
            return False
        generators = random_state.used if is_separate or entry.ignores_global_generators else random_state.generators
        generators = {each for each in generators if step.share_draws or not is_torch_generator(each)}
        self.has_drawn = bool(random_state.get_advanced(generators))
        has_changed = describe_changes(self.snapshot.attributes.find_changes(by_any_thread=is_separate))
        if is_separate and (self.has_drawn or has_changed):  # the reason holds, though random arguments may differ
            self.trace = len(recorder.events)
        elif recorder.expected is None:
            self.trace = recorder.get_trace(), step.network.is_compiled and frozenset(recorder.coefficients)
        else:
            self.trace = tuple(recorder.python_events)
        return is_separate or not (recorder.has_mismatch or has_changed)

    def try_cached_entry(self, entry: CacheEntry) -> bool:
        """Return whether the entry still holds. If not, only the results of separate calls are kept."""
        if entry.plan.is_separate:
            return self.execute(entry) and self.trace in entry.accepted_traces
        try:
            if self.execute(entry) and not self.has_drawn and self.trace in entry.accepted_traces and self.recorder:
                needs_check = entry.needs_separate_check or self.recorder.coefficients != entry.coefficients
                if not needs_check or entry.is_compiled or is_capturing(self.step.device):
                    return True
                separate = Verifier(self.step).check_separate_calls(self.recorder, entry.separate.events)
                if separate.python_events == entry.separate.python_events and not separate.has_mismatch:
                    entry.coefficients = self.recorder.coefficients
                    return True
        except Exception as error:  # separate calls may work where the joint one no longer does
            if is_out_of_memory(error):
                raise
        self.results = None
        self.snapshot.restore_modules()
        return False
