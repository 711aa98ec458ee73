"""CUDA graphs on the CPU: a replay repeats the recorded operators with the same constants, on the same memory."""

import contextlib
import dataclasses

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from pyccr.randomness import bind_arguments, is_random_operator

HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclasses.dataclass(eq=False)
class PhiloxState:
    seed: int = 0
    offset: int = 0


class PhiloxGenerator:
    """The interface of a CUDA generator. Generators may share a state."""

    device = torch.device("cpu")

    def __init__(self, state):
        self.state = state

    def get_offset(self):
        assert not torch.cuda.is_current_stream_capturing()
        return self.state.offset

    def set_offset(self, offset):
        assert not torch.cuda.is_current_stream_capturing()
        self.state.offset = offset

    def initial_seed(self):
        return self.state.seed

    def manual_seed(self, seed):
        self.set_state((seed, 0))
        return self

    def get_state(self):
        return self.state.seed, self.get_offset()

    def set_state(self, values):
        self.state.seed = values[0]
        self.set_offset(values[1])

    def clone_state(self):
        return PhiloxGenerator(dataclasses.replace(self.state))

    def graphsafe_get_state(self):
        return PhiloxGenerator(self.state)

    def graphsafe_set_state(self, generator):
        self.state = generator.state


def run_operator(operator, args, kwargs, state):
    if state is None:
        return operator(*args, **kwargs)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((state.seed, state.offset)) % 2**32)
        state.offset += 4
        return operator(*args, **kwargs)


class Emulator(TorchDispatchMode):
    """Stands for CudaRuntime. While it is active, all draws come from its generator."""

    def __init__(self):
        super().__init__()
        self.device, self.generator = torch.device("cpu"), PhiloxGenerator(PhiloxState())
        self.calls = None  # a list during a capture
        self.initial_storages = {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def use_stream(self):
        return contextlib.nullcontext()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_random = is_random_operator(operator, bind_arguments(operator, args, kwargs))
        state = self.generator.state if is_random else None
        if self.calls is None or operator.is_view or torch.Tag.inplace_view in operator.tags:
            return run_operator(operator, args, kwargs, state)
        if HOST_READS & set(operator.tags) and operator is not torch.ops.aten.index.Tensor:
            raise RuntimeError(f"{operator} is not permitted when the stream is capturing")
        for storage in (leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)):
            self.initial_storages.setdefault(storage, storage.clone())
        output = run_operator(operator, args, kwargs, state and dataclasses.replace(state))
        self.calls.append((operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, output)), state))
        return output

    def capture(self, run_step, generators):
        calls = self.calls = []
        try:
            output = run_step()
        finally:
            self.calls = None
            while self.initial_storages:  # a capture runs no kernel
                storage, initial = self.initial_storages.popitem()
                storage.copy_(initial)
        return output, lambda: replay_calls(calls)


@torch.no_grad()
def replay_calls(calls):
    with _disable_current_modes():
        for operator, args, kwargs, output, state in calls:
            for static, value in zip(tree_leaves(output), tree_leaves(run_operator(operator, args, kwargs, state))):
                if isinstance(static, Tensor) and static.data_ptr() != value.data_ptr():
                    static.copy_(value)
