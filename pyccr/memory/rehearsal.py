"""Labeled samples of earlier tasks, for a classifier that must not forget them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor, nn

from pyccr.checks import check_tensor, describe, integer
from pyccr.memory.gan_memory import GANMemory
from pyccr.memory.selection import Selection


class Rehearsal:
    """`generate(n)` runs the memory's generator on n fresh latents and returns the images.

    `tasks` are by default all but the newest. Their classes are numbered consecutively, and a task without
    classes counts as one.
    """

    def __init__(
        self, memory: GANMemory, generate: Callable[[int], Tensor], tasks: Sequence[str] | None = None
    ) -> None:
        if not isinstance(memory, GANMemory):
            raise TypeError(f"memory must be a GANMemory, got {type(memory).__name__}")
        if isinstance(generate, nn.Module) or not callable(generate):
            raise TypeError("generate must map a count to images, such as `lambda n: G(torch.randn(n, 128))`")
        self.memory, self.generate = memory, generate
        self.tasks = memory.tasks[:-1] if tasks is None else [tasks] if isinstance(tasks, str) else list(tasks)
        if len(set(self.tasks)) < len(self.tasks):
            raise ValueError(f"tasks must not repeat a name, got {self.tasks}")
        *offsets, self.num_classes = accumulate((memory.num_classes(name) or 1 for name in self.tasks), initial=0)
        self.offsets = dict(zip(self.tasks, offsets))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Return `count` images of each task, generated in eval mode without gradients, and their labels."""
        integer("count", count)
        if not self.tasks:
            raise ValueError("there is no earlier task to rehearse")
        images, labels, activator = [], [], self.memory._conversion.activator
        with torch.no_grad(), _use_eval_mode(self.memory.net):
            for name, offset in self.offsets.items():
                class_count = self.memory.num_classes(name)
                task_labels = torch.randint(class_count or 1, (count,))
                # Not `memory.use`, whose check of the frozen tensors would synchronize in every training step.
                selection = activator.create_selection(Selection({name: 1.0}), {name: task_labels})
                with activator.override_selection(selection):
                    images.append(self.generate(count))
                check_tensor("what generate returns", images[-1])
                if len(images[-1]) != count:
                    raise ValueError(f"generate({count}) returned {describe(images[-1])}")
                labels.append(task_labels + offset)
        return torch.cat(images), torch.cat(labels).to(images[0].device)

    def join(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Append to a real batch of the next task, whose labels count from 0, as many samples of each earlier task."""
        check_tensor("images", images)
        check_tensor("labels", labels, (torch.int64,))
        if labels.shape != images.shape[:1]:
            raise ValueError(f"labels must have the shape [{len(images)}], got {list(labels.shape)}")
        if not self.tasks:
            return images, labels
        samples, sample_labels = self.sample(len(images))
        if samples.shape[1:] != images.shape[1:]:
            raise ValueError(f"the images are {describe(images)}, but the generated ones are {describe(samples)}")
        return torch.cat([images, samples.to(images)]), torch.cat([labels + self.num_classes, sample_labels.to(labels)])


@contextmanager
def _use_eval_mode(net: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in net.modules()}
    try:
        net.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
