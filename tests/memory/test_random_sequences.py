"""Seeded random sequences of operations, after each of which the source and every finished task are bit-identical."""

import copy
import pickle
import random

import pytest
import torch

from pyccr import EMA, GANMemory, MeanTeacher, fuse_spectral_norm, unfuse_spectral_norm
from tests.memory.networks import (
    AttributeStatistics,
    StyleNet,
    Z,
    assert_identical,
    compute_outputs,
    create_dcgan,
    create_hooked_network,
    create_parametrized_network,
    create_source,
    generate_samples,
    train_network,
)
from tests.memory.tensor_transfers import AVERAGES, IN_PLACE_COPIES, LOADS, copy_named_tensors

NETWORK_FACTORIES = [create_dcgan, StyleNet, create_hooked_network, create_parametrized_network, AttributeStatistics]


class Experiment:
    """A memory, a hand-written average, an EMA and a teacher, and the expected outputs of each one's frozen tasks."""

    def __init__(self, seed, path):
        self.random, self.path = random.Random(seed), path
        self.create_network = NETWORK_FACTORIES[seed % len(NETWORK_FACTORIES)]
        self.task_options, self.is_training, self.expected = {}, False, {}
        self.set_memory(GANMemory(create_source(self.create_network)))
        self.record_outputs(None)
        self.add_task()

    def set_memory(self, memory):
        self.memory, self.average = memory, GANMemory.of(copy.deepcopy(memory.net))
        self.ema = EMA(memory.net, 0.6, buffers=self.random.choice(["copy", "average"]))
        self.teacher = MeanTeacher(memory.net, decay=0.6)
        model_outputs = self.expected.get("model", {})
        self.expected = {role: dict(model_outputs) for role in self.get_memories()}
        if memory.tasks:
            memory.use(memory.tasks[-1])

    def get_memories(self):
        copies = {"ema": GANMemory.of(self.ema.average), "teacher": GANMemory.of(self.teacher.teacher)}
        return {"model": self.memory, "average": self.average} | copies

    def record_outputs(self, name):
        for role, memory in self.get_memories().items():
            self.expected[role] |= compute_outputs(memory, [name])

    def check_outputs(self):
        for role, memory in self.get_memories().items():
            assert_identical(compute_outputs(memory, self.expected[role]), self.expected[role])

    def use_newest(self):
        name = self.memory.tasks[-1]
        return self.memory.use(name, labels=1 if self.memory.num_classes(name) else None)

    def train_task(self):
        if self.is_training:
            with self.use_newest():
                train_network(self.memory.net, 1)
            self.update_averages()

    def update_averages(self):
        self.ema.update()
        self.teacher.update()
        if self.is_training:
            with torch.no_grad():
                self.random.choice(AVERAGES)(self.average.net, self.memory.net)

    def finish_task(self):
        if self.is_training:
            self.record_outputs(self.memory.tasks[-1])
            self.memory.finish()
            self.average.finish()
            self.is_training = False

    def add_task(self):
        if self.is_training:
            self.record_outputs(self.memory.tasks[-1])
        name = f"task {len(self.task_options)}"
        self.task_options[name] = self.random.choice([{}, {}, {"shared": True}, {"num_classes": 2}])
        self.memory.add_task(name, **self.task_options[name])
        self.average.net.sync_tasks_from(self.memory.net)
        self.is_training = True
        self.train_task()

    def compress_task(self):
        """This is the one operation that may change a finished task: the compressed one."""
        name = self.memory.tasks[-1]
        self.finish_task()
        self.memory.compress(0.4, name)
        self.expected["model"] |= compute_outputs(self.memory, [name])
        self.set_memory(self.memory)

    def cast_and_back(self):
        memory = self.random.choice([self.memory, self.average])
        memory.net.to(self.random.choice([torch.float16, torch.bfloat16, torch.float64]))
        memory.save(self.path)
        memory.net.float()

    def run_finished_task_in_training_mode(self):
        name = self.random.choice(list(self.expected["model"]))
        with self.memory.use(name, labels=1 if name and self.memory.num_classes(name) else None):
            generate_samples(self.memory.net, training=True)

    def run_teacher(self):
        if self.create_network in (AttributeStatistics, create_dcgan, StyleNet):  # these have several channels
            with self.use_newest():
                self.teacher.train()(Z)

    def copy_network(self):
        can_pickle = self.create_network is not create_parametrized_network
        use_pickle = can_pickle and self.random.random() < 0.5
        self.set_memory(pickle.loads(pickle.dumps(self.memory)) if use_pickle else copy.deepcopy(self.memory))

    def save_and_load(self):
        self.memory.save(self.path)
        self.set_memory(GANMemory.load(create_source(self.create_network), self.path))

    def resume_into_new_conversion(self):
        restored = GANMemory(create_source(self.create_network))
        for name, options in self.task_options.items():
            restored.add_task(name, **options)
        if not self.is_training:
            restored.finish()
        # An untrained knowledge base is empty, so a new conversion lacks the coefficients' names.
        has_coefficients = any("coefficients" in name for name, _ in self.memory.net.named_parameters())
        transfers = [copy_named_tensors, *LOADS] if has_coefficients else IN_PLACE_COPIES + LOADS
        self.random.choice(transfers)(restored.net, self.memory.net)
        self.set_memory(restored)

    def export_task(self):
        name, expected = self.random.choice(list(self.expected["model"].items()))
        if name is None or not self.memory.num_classes(name):
            assert_identical(generate_samples(self.memory.export(name)), expected)

    def fuse_and_unfuse(self):
        if self.create_network in (create_hooked_network, create_parametrized_network):
            with self.use_newest():
                generate_samples(fuse_spectral_norm(self.memory.net))
            unfuse_spectral_norm(self.memory.net)

    def edit_frozen_tensor(self):
        buffers = self.memory.net.named_buffers()
        name, tensor = self.random.choice([item for item in buffers if hasattr(item[1], "is_write_protected")])
        with pytest.raises(ValueError, match=name):
            tensor.add_(1)

    def convert_again(self):
        with pytest.raises(ValueError, match="already modulated"):
            GANMemory(self.memory.net)


OPERATIONS = [
    *[Experiment.train_task, Experiment.add_task, Experiment.update_averages] * 2,
    Experiment.finish_task,
    Experiment.compress_task,
    Experiment.cast_and_back,
    Experiment.run_finished_task_in_training_mode,
    Experiment.run_teacher,
    Experiment.copy_network,
    Experiment.save_and_load,
    Experiment.resume_into_new_conversion,
    Experiment.export_task,
    Experiment.fuse_and_unfuse,
    Experiment.edit_frozen_tensor,
    Experiment.convert_again,
]


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 40))])
def test_no_sequence_of_operations_changes_a_finished_task(seed, tmp_path):
    torch.manual_seed(seed)
    experiment, history = Experiment(seed, tmp_path / "tasks.safetensors"), []
    for operation in experiment.random.choices(OPERATIONS, k=20):
        history.append(operation.__name__)
        try:
            operation(experiment)
            experiment.check_outputs()
        except Exception as error:
            error.add_note(f"after the operations {history}")
            raise
