"""Launches Triton kernels, with the host work cached for each signature of the tensors.

An op has a function that creates a `Plan`: it chooses kernels, grids and tile sizes, and returns a `Launch`, or a
closure that allocates a workspace and calls several. A plan holds no tensor and no stream, so threads, streams and
CUDA graphs can share it. Floats that may change at each step are arguments of the plan, not part of its signature.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import triton
from torch import Tensor

from .alignment import POINTER_ALIGNMENT

MAX_CACHED_PLANS = 256  # for each PlanCache
WARP_SIZE = 32
# As `maxnreg` of the kernels for which ptxas would otherwise spill to save a few registers. It lowers occupancy.
MAX_REGISTERS = 255

type Tensors = Sequence[Any]  # each is a Tensor, or None where it is absent
type Plan = Callable[..., None]

get_device_index = Tensor.get_device


class Launch:
    """A kernel with its grid and its trailing arguments. A call supplies the leading ones: tensors and floats.

    Only the first call goes through the JIT. Later calls reuse its binary, and skip Triton's launch hooks, so they
    must have the same dtypes, alignments, positions of None and current device. `PlanCache` ensures that.
    """

    def __init__(self, kernel: Any, program_count: int, *trailing_arguments: Any, **options: Any) -> None:
        self._kernel = kernel
        self._program_count = program_count
        self._trailing_arguments = trailing_arguments
        # The kernels write tl.fma where they need it. Implicit fusion would make x * y - x * y differ from 0.
        self._options = {"enable_fp_fusion": False, **options}
        self._binary: tuple[Any, ...] | None = None

    def __call__(self, *arguments: Any) -> None:
        if self._binary is None:
            self._launch_with_jit(arguments)
            return
        run, get_stream, device_index, handles, _ = self._binary
        run(self._program_count, 1, 1, get_stream(device_index), *handles, *arguments, *self._trailing_arguments)

    def _launch_with_jit(self, arguments: tuple[Any, ...]) -> None:
        compiled = self._kernel[(self._program_count,)](*arguments, *self._trailing_arguments, **self._options)
        if isinstance(compiled, triton.compiler.CompiledKernel):  # the interpreter has no binary
            driver = triton.runtime.driver.active
            handles = compiled.function, compiled.packed_metadata, None, None, None  # no launch metadata or hooks
            # One assignment, so that another thread sees all of it or nothing. Freeing `compiled` would unload it.
            self._binary = compiled.run, driver.get_current_stream, driver.get_current_device(), handles, compiled


class PlanCache:
    """Calls `create_plan(tensors, *settings)` once for each signature, and evicts the oldest plan when it is full."""

    def __init__(self, create_plan: Callable[..., Plan]) -> None:
        self._create_plan = create_plan
        self._plans: dict[Hashable, Plan] = {}
        self._lock = threading.Lock()

    def get_plan(self, tensors: Tensors, *settings: Hashable) -> Plan:
        """`tensors` are all that the caller will pass to the plan. The first one's device must be the current one."""
        device_index = get_device_index(tensors[0])
        if device_index < 0:  # CPU tensors, in the interpreter or an emulator: always an ordinary JIT launch
            return self._create_plan(tensors, *settings)
        tensor_signatures = [
            None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % POINTER_ALIGNMENT) for x in tensors
        ]
        signature = (device_index, settings, *tensor_signatures)
        plan = self._plans.get(signature)
        if plan is None:
            plan = self._create_plan(tensors, *settings)
            with self._lock:
                if len(self._plans) >= MAX_CACHED_PLANS:
                    del self._plans[next(iter(self._plans))]
                self._plans[signature] = plan
        return plan

    def clear(self) -> None:
        with self._lock:
            self._plans.clear()


def skip_launch(*arguments: Any) -> None:
    """The plan for empty outputs."""
