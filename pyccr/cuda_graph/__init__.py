"""Replays a whole training step as one CUDA graph."""

from pyccr.cuda_graph.step import capture_training_step

__all__ = ["capture_training_step"]
