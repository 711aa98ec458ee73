"""Keeps Inductor's backward from recomputing a value from an input that the forward has overwritten.

torch's spectral norms overwrite u. Without this pass, the backward may repeat the power iteration from the new u, and
the weight's gradient is wrong.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from pyccr.compiler import torch_internals


class SaveOverwrittenReads(torch_internals.CustomGraphPass):
    """A pass on the joint forward and backward graph. It runs the user's own `other_passes` first."""

    def __init__(self, other_passes: Any) -> None:
        passes = other_passes if isinstance(other_passes, (list, tuple)) else [other_passes]
        self.other_passes = [each for each in passes if each is not None]

    def __call__(self, graph: fx.Graph) -> None:
        for run_pass in self.other_passes:
            run_pass(graph)
        writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        aliases: list[Any] = [node.args[0] for node in writes]
        for alias in aliases:
            for user in alias.users:
                if getattr(user.target, "is_view", False) or user.target is operator.getitem:
                    aliases.append(user)
                elif user.op == "call_function" and user not in writes:
                    user.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # forbids only its recomputation

    def uuid(self) -> Any:
        """Return this pass's part of Inductor's cache keys, or None to bypass the caches."""
        others = [
            each.uuid() if isinstance(each, torch_internals.CustomGraphPass) else None for each in self.other_passes
        ]
        return None if None in others else (torch_internals.get_hash_for_files((__file__,)), *others)
