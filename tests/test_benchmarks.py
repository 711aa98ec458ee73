"""Tests of the benchmark tools. The GPU tools run here on the CPU, with tiny shapes."""

import contextlib
import copy
import functools
import json
import os
import sys
import time
from unittest import mock

import pytest
import torch

import pyccr
from benchmarks import gan_steps, gpu_check, page
from benchmarks.discriminators import DISCRIMINATORS
from benchmarks.gpu import build, cases, op_workloads, scheduler, tables, timing, worker
from benchmarks.gpu.processes import ProcessLauncher
from benchmarks.gpu.results import Results
from pyccr import models
from tests.commands import ROOT, run

CPU = torch.device("cpu")
MACHINE_INFO = {"device": "cuda", "hardware": "Test GPU", "versions": "torch 2.11", "commit": "0123abc"}

INTERRUPTED_RUN = """
from benchmarks import conftest, run

def interrupt_second_case(call, device, calls=[]):
    calls.append(call)
    if len(calls) > 2:
        raise KeyboardInterrupt
    return 1

conftest.peak_bytes = interrupt_second_case
run.main()
"""

# A worker process that exits on one op, and never replies on another.
FAULTY_WORKER = """
import json, sys, time

for line in sys.stdin:
    request = json.loads(line)
    if request["action"] == "measure" and request["case"].startswith("entropy"):
        sys.exit("simulated crash")
    if request["case"].startswith("modulate"):
        time.sleep(60)
    times = dict.fromkeys(request["implementations"], 1.0)
    print(json.dumps({"errors": {}, "device_us": times, "is_usable": True}), flush=True)
"""


def get_deadline(seconds=60):
    return time.monotonic() + seconds


def test_interrupted_run_keeps_finished_results(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark disables itself under xdist.
    path, pattern = tmp_path / "results.json", "test_growth and entropy"
    table = run(sys.executable, "-c", INTERRUPTED_RUN, "--json", path, "--seconds", "0", "-k", pattern)
    (finished,) = json.loads(path.read_text())["benchmarks"]
    assert finished["param"] in table and finished["extra_info"]["seconds"]["pyccr"] > 0


@pytest.mark.parametrize("kind", DISCRIMINATORS)
def test_cat_baseline_is_used_exactly_where_it_equals_separate_calls(kind):
    create_network, score_jointly = DISCRIMINATORS[kind]
    D, views = create_network().double(), [scale * torch.randn(4, 3, 32, 32).double() for scale in (1, 3)]
    labels = (torch.arange(4),) if kind == "BigGAN" else ()
    # Each call gets a copy of D, so that all start from the same spectral norm vectors.
    expected = [copy.deepcopy(D)(view, *labels) for view in views]
    for score_views in (
        [score_jointly] if score_jointly else [gan_steps.score_concatenated, gan_steps.score_interleaved]
    ):
        actual = score_views(copy.deepcopy(D), views, labels)
        assert torch.allclose(torch.cat(actual), torch.cat(expected), rtol=1e-9, atol=1e-12) == bool(score_jointly)


@pytest.mark.parametrize("score_views", [gan_steps.score_separately, gan_steps.score_concatenated])
def test_baseline_regularizer_matches_pyccr(score_views):
    D, augment = models.SNDCGANDiscriminator(4).eval().double(), pyccr.Augment(flip=1, shift=0)
    images = torch.randn(3, 2, 3, 32, 32).double()
    expected = gan_steps.make_pyccr_regularizer(D, pyccr.ICR(augment=augment))(*images)
    torch.testing.assert_close(gan_steps.make_baseline_regularizer(D, score_views, augment)(*images), expected)


@pytest.mark.parametrize("case", [*cases.OP_CASES, cases.STEP_CASES[0]], ids=lambda case: case.name)
def test_case_runs_in_every_uncompiled_implementation(case):
    (task,) = [task for task in scheduler.make_tasks([case], use_baselines=True) if "pyccr" in task.implementations]
    implementations = [name for name in task.implementations if name != "compile"]
    result = worker.measure_case(case, implementations, CPU)
    assert result["errors"] == {} and list(result["device_us"]) == list(result["wall_us"]) == implementations


@pytest.mark.parametrize(
    "name",
    [
        "modulate 2048x1024x4x4 fp32 nhwc",
        "modulate 8192x4096 fp32",
        "spectral_norm SNDCGAN-64 fp32 nhwc",
        "l2_consistency 64x1 fp32",
        *(f"{op} 100x10 fp32" for op in cases.SOFTMAX_LOSSES),
    ],
)
def test_op_baseline_computes_same_gradients(name):
    workload, gradients = op_workloads.make_workload(cases.CASES_BY_NAME[name], CPU), []
    for implementation in "pyccr", "eager":
        torch.manual_seed(0)
        gradients.append(op_workloads.make_call(workload, implementation, CPU)())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "tensor_count"),
    [
        ("l2_consistency 128x3x256x256 bf16", 6),
        ("softmax_kl 8x21x512x512 bf16", 5),
        ("entropy 8x21x512x512 bf16", 3),
        ("normalize_add 256x3x224x224 bf16", 4),
        ("modulate 2048x1024x4x4 bf16", 4 + 4 / 16),
    ],
)
def test_copy_moves_minimum_traffic(name, tensor_count):
    workload = op_workloads.make_workload(cases.CASES_BY_NAME[name], CPU)
    copied = op_workloads.make_call(workload, "copy", CPU)()
    assert 2 * copied.nbytes == workload.byte_count == tensor_count * workload.arguments[0].nbytes


def test_failing_implementation_does_not_stop_others(monkeypatch):
    monkeypatch.setattr(op_workloads.peers, "best_l2", lambda a, b: 1 / 0)
    request = {"action": "measure", "case": "l2_consistency 64x1 fp32", "implementations": ["eager", "pyccr"]}
    reply = worker.handle_request(request, CPU)
    assert list(reply["device_us"]) == ["pyccr"] and reply["is_usable"]
    assert reply["errors"]["eager"].startswith("ZeroDivisionError")


def test_device_time_is_replay_time_per_call(monkeypatch):
    cuda, call = mock.MagicMock(), mock.Mock()
    cuda.Event.return_value.elapsed_time.return_value = 2.0  # Milliseconds for one replay.
    monkeypatch.setattr(timing, "torch", mock.Mock(cuda=cuda))
    assert timing.measure_device_time(call, call_count=10) == 200
    assert call.call_count == 11 and cuda.CUDAGraph.return_value.replay.call_count == timing.REPLAY_COUNT + 1


@pytest.fixture
def launcher(tmp_path):
    installation = build.Installation(tmp_path, {})
    for directory in installation.source_directory, installation.log_directory:
        directory.mkdir(parents=True)
    with contextlib.closing(ProcessLauncher(installation)) as launcher:
        yield launcher


def test_worker_process_compiles_and_measures(launcher):
    workers = [scheduler.Worker(launcher, "ops", "cpu", {"PYTHONPATH": str(ROOT)})]
    tasks = scheduler.make_tasks([cases.CASES_BY_NAME["entropy 100x10 fp32"]], use_baselines=False)
    scheduler.prepare_tasks(tasks, workers, get_deadline(300))
    ((_, result),) = scheduler.measure_tasks(tasks, workers, get_deadline())
    assert result["errors"] == {} and list(result["device_us"]) == ["pyccr", "copy"]


def test_crash_or_timeout_loses_only_its_case(launcher, monkeypatch):
    monkeypatch.setattr(scheduler, "WORKER_COMMAND", [sys.executable, "-c", FAULTY_WORKER])
    monkeypatch.setattr(scheduler, "MEASURE_TIMEOUT", 5)
    selected = cases.select_cases(cases.SMALL_CASES, ["entropy", "normalize_add", "modulate"])
    tasks = scheduler.make_tasks(sorted(selected, key=lambda case: case.op == "modulate"), use_baselines=True)
    workers = [scheduler.Worker(launcher, "ops", "cpu", {})]
    scheduler.prepare_tasks(tasks, workers, get_deadline(5))
    results = {case.op: result for case, result in scheduler.measure_tasks(tasks, workers, get_deadline())}
    assert "simulated crash" in results["entropy"]["errors"]["pyccr"]
    assert results["modulate"]["errors"]["pyccr"] == "timeout in measure"
    assert results["normalize_add"]["errors"] == {}


def test_cases_after_deadline_are_reported_as_timeouts():
    tasks = scheduler.make_tasks(cases.SMALL_CASES[:1], use_baselines=False)
    ((_, result),) = scheduler.measure_tasks(tasks, [], get_deadline(0))
    assert result["errors"] == {"pyccr": "timeout", "copy": "timeout"}


@pytest.mark.parametrize(
    ("code", "timeout", "status"),
    [("pass", 60, "passed"), ("raise SystemExit(1)", 60, "failed"), ("import time; time.sleep(60)", 0.5, "timeout")],
)
def test_command_status(launcher, code, timeout, status):
    assert launcher.run_command("stage", [sys.executable, "-c", code], get_deadline(timeout))["status"] == status


def test_extensions_are_rebuilt_only_after_native_changes(launcher, tmp_path, monkeypatch):
    root, installation = tmp_path / "checkout", launcher.installation
    for name in "csrc/op.cpp", "pyccr/old.py", "kernels/op.py":
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("version 1")
    package_directory = installation.site_directory / "pyccr"
    install = f"import shutil; shutil.copytree('pyccr', {str(package_directory)!r})"
    monkeypatch.setattr(build, "ROOT", root)
    monkeypatch.setattr(installation, "get_install_command", lambda: [sys.executable, "-c", install])
    install_package = functools.partial(gpu_check.install_package, launcher, get_deadline())
    install_package()
    (package_directory / "extension.so").touch()

    (root / "pyccr" / "old.py").rename(root / "pyccr" / "new.py")
    (root / "kernels" / "op.py").write_text("version 2")
    install_package()
    assert sorted(os.listdir(package_directory)) == ["extension.so", "kernels", "new.py"]
    assert (package_directory / "kernels" / "op.py").read_text() == "version 2"

    (root / "csrc" / "op.cpp").write_text("version 2")
    install_package()
    assert os.listdir(package_directory) == ["new.py"]


def test_options_select_cases_and_protect_full_results(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert gpu_check.parse_options([]).out == gpu_check.FULL_RESULTS_PATH
    options = gpu_check.parse_options(["-k", "modulate 5x5 bf16 nhwc", "-k", "entropy small"])
    assert [case.name for case in options.cases["ops"]] == ["modulate 2048x1024x5x5 bf16 nhwc", "entropy 100x10 fp32"]
    assert "steps" not in options.cases and options.out == gpu_check.PARTIAL_RESULTS_PATH
    with pytest.raises(SystemExit):
        gpu_check.parse_options(["-k", "unknown"])


@pytest.fixture
def gpu_results(tmp_path):
    """A results file with every case, in which each implementation takes twice as long as the next."""
    results = Results(tmp_path / "cuda.json", MACHINE_INFO)
    for task in scheduler.make_tasks(cases.CASES_BY_NAME.values(), use_baselines=True):
        times = {name: 12000 / 2**index for index, name in enumerate(task.implementations)}
        results.add_measurement(task.case, {"device_us": times, "wall_us": times, "errors": {}})
    return json.loads(results.path.read_text())


def test_report_stays_compact_when_everything_fails(gpu_results):
    for name, case in gpu_results["cases"].items():
        case["errors"] = {"eager": f"RuntimeError: {name * 20}"}
    failures = "\n".join(f"FAILED tests/test_op.py::test_{index}" for index in range(500))
    gpu_results["stages"] = {name: {"status": "failed", "seconds": 1, "output": failures} for name in gpu_check.STAGES}
    assert len(tables.format_report(gpu_results)) < 12_000


def test_page_names_commit_and_card_and_lists_every_case(gpu_results):
    text = page.render_page(json.loads((page.RESULTS_DIRECTORY / "cpu.json").read_text()), gpu_results)
    rows = {cells[0]: cells[1:] for line in text.splitlines() if (cells := [c.strip() for c in line.split("|")[1:-1]])}
    assert "Test GPU; torch 2.11; commit `0123abc`" in text
    assert all(case.name in rows for case in cases.OP_CASES)
    assert rows["entropy 100x10 fp32"] == ["12000", "6000", "3000", "1500", "12%", "0.50x", "12000", "6000", "3000"]
    assert rows["icr_step ResNet-64 fp32, CUDA graph"] == ["12.00", "12.00", "6.00", "12.00", "3.00"]
