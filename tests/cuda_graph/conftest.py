import gc

import pytest
import torch

from tests.cuda_graph.emulation import Emulator


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def generator(request, monkeypatch):
    """The default generator of a device on which steps are captured."""
    gc.collect()
    if request.param == "cuda":
        torch.cuda.init()
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield torch.cuda.default_generators[0]
        return
    emulator = Emulator()
    monkeypatch.setattr("pyccr._utils.step_recording._GRAPH_DEVICE_TYPE", "cpu")
    monkeypatch.setattr("pyccr.cuda_graph.graph.CudaRuntime", lambda device: emulator)
    monkeypatch.setattr("pyccr.randomness._get_device_generators", lambda device: [emulator.generator])
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: emulator.calls is not None)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    with emulator:
        yield emulator.generator
