"""A process that compiles and times cases. It reads one JSON request a line, and writes one JSON reply for each."""

import contextlib
import gc
import json
import os
import sys
import traceback
import warnings

import torch

from benchmarks.gpu import op_workloads, step_workloads, timing
from benchmarks.gpu.cases import CASES_BY_NAME, STEP

WARMUP_CALL_COUNT = 3
# group: (calls in one CUDA graph, calls in one round of wall time, rounds)
REPETITIONS = {"large": (10, 5, 3), "held_out": (10, 5, 3), "small": (10, 20, 15), "step": (1, 3, 5)}


@contextlib.contextmanager
def record_error(errors, implementation):
    try:
        yield
    except Exception as error:
        summary = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        errors[implementation] = f"{summary}\n{traceback.format_exc()[-3000:]}"


def warm_up_calls(case, implementations, device):
    """Return the partial result, and the call of each implementation that has run without an error."""
    result, calls = {"errors": {}}, {}
    torch.manual_seed(0)
    workload = None if case.op == STEP else op_workloads.make_workload(case, device)
    if workload is not None:
        result["byte_count"] = workload.byte_count
    for implementation in implementations:
        with record_error(result["errors"], implementation):
            if workload is None:
                call = step_workloads.make_step(case, implementation, device)
            else:
                call = op_workloads.make_call(workload, implementation, device)
            for _ in range(WARMUP_CALL_COUNT):
                call()
            timing.synchronize_device(device)
            calls[implementation] = call
    return result, calls


def prepare_case(case, implementations, device):
    """Compile what the case needs, which stays in this process's memory and in the disk caches."""
    return warm_up_calls(case, [name for name in implementations if name not in ("eager", "copy")], device)[0]


def measure_case(case, implementations, device):
    result, calls = warm_up_calls(case, implementations, device)
    graph_call_count, wall_call_count, round_count = REPETITIONS[case.group] if device.type == "cuda" else (1, 1, 1)
    result |= {"wall_us": timing.measure_wall_times(calls, wall_call_count, round_count, device), "device_us": {}}
    for implementation, call in calls.items():
        with record_error(result["errors"], implementation):
            result["device_us"][implementation] = (
                timing.measure_device_time(call, graph_call_count)
                if device.type == "cuda"
                else result["wall_us"][implementation]
            )
    return result


def is_device_usable(device):
    """An illegal access breaks the CUDA context, and a failed capture can break the generator or the allocator."""
    try:
        torch.rand(1, device=device).item()
        if device.type == "cuda":
            timing.measure_device_time(lambda: torch.rand(1, device=device), 1)
    except Exception:
        return False
    return True


def handle_request(request, device):
    action = {"prepare": prepare_case, "measure": measure_case}[request["action"]]
    result = {"errors": {}}
    with record_error(result["errors"], "all"):
        result = action(CASES_BY_NAME[request["case"]], request["implementations"], device)
    if request["action"] == "prepare":
        gc.collect()  # Tracing leaves reference cycles that hold the inputs.
        gc.freeze()  # Later collections, also those during a measurement, skip the compiler's objects.
    with record_error(result["errors"], "all"):
        if not result["errors"]:
            torch.cuda.empty_cache()  # The other workers and the tests share the GPU's memory.
    return result | {"is_usable": not result["errors"] or is_device_usable(device)}


def main():
    # Libraries may print to file descriptor 1, so the replies get a descriptor of their own.
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    device = torch.device(sys.argv[1])
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # See timing.measure_device_time.
    # All cases of an op share one Python function, which is compiled again for each input signature.
    torch._dynamo.config.recompile_limit = 256
    # Otherwise a fallback to plain PyTorch would be reported as the time of a kernel.
    warnings.filterwarnings("error", "pyccr is using plain PyTorch")
    for line in sys.stdin:
        print(json.dumps(handle_request(json.loads(line), device)), file=reply_stream, flush=True)


if __name__ == "__main__":
    main()
