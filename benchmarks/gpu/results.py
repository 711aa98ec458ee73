"""The results file of `gpu_check`."""

import json
import platform
import subprocess
from importlib import metadata

import torch

from benchmarks.gpu.build import ROOT
from benchmarks.gpu.cases import CASES_BY_NAME


def find_commit():
    """Return the checkout's commit, with "-dirty" if it has uncommitted changes, or "unknown" without git."""
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe_machine(device, commit):
    triton_version = next((package.version for package in metadata.distributions(name="triton")), "not installed")
    return {
        "device": device,
        "hardware": torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU",
        "versions": f"torch {torch.__version__}, Triton {triton_version}, Python {platform.python_version()}",
        "commit": commit or find_commit(),
    }


class Results:
    """Collects results, and writes the file after each one, so that an interrupted run keeps what has finished."""

    def __init__(self, path, machine_info):
        self.path, self.machine_info, self.stages, self.cases = path, machine_info, {}, {}

    def add_stage(self, name, stage):
        self.stages[name] = stage
        self.write_file()

    def add_measurement(self, case, measurement):
        record = self.cases.setdefault(case.name, {"group": case.group, "device_us": {}, "wall_us": {}, "errors": {}})
        for key in "device_us", "wall_us":
            record[key] |= {name: round(time, 2) for name, time in measurement.get(key, {}).items()}
        record["errors"] |= measurement["errors"]
        if "byte_count" in measurement:
            record["byte_count"] = measurement["byte_count"]
        self.write_file()

    def get_contents(self):
        cases = {name: self.cases[name] for name in CASES_BY_NAME if name in self.cases}
        return {"machine_info": self.machine_info, "stages": self.stages, "cases": cases}

    def write_file(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.path.with_name(f"{self.path.name}.tmp")
        temporary_path.write_text(json.dumps(self.get_contents(), indent=1) + "\n")
        temporary_path.replace(self.path)
