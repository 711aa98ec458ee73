"""Runs the benchmarks and prints one table. A whole run also rewrites docs/benchmarks.md and its chart.

Other arguments go to pytest: `-k modulate`, `--device cuda`, `--seconds 3`, `--headline`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import report

FOLDER = Path(__file__).parent
OPS = "bench_augment or bench_l2 or bench_modulate or bench_spectral or test_softmax or test_normalize"


def measure(arguments):
    """pytest's exit status, and pytest-benchmark's JSON without the rounds and what only describes this checkout."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        options = ["-q", "-o", "python_files=bench_*.py", "--benchmark-quiet", "--disable-warnings"]
        status = pytest.main([str(FOLDER), *options, f"--benchmark-json={path}", *arguments])
        results = json.loads(path.read_text() or "{}") if path.exists() else {}
    kept = ("group", "name", "param", "extra_info")
    finished = [entry for entry in results.get("benchmarks", []) if entry["extra_info"]]  # not one that was interrupted
    entries = [{key: entry[key] for key in kept} for entry in finished]
    return status, {"machine_info": results.get("machine_info"), "benchmarks": entries}


def with_avx2():
    """The ops again, with torch, its compiler and pyccr all held to AVX2. That needs a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [sys.executable, "-m", "benchmarks.run", "--json", path, "--seconds", "0.4", "--headline", "-k", OPS]
        # torch.compile's cache does not tell instruction sets apart, and its AVX-512 code crashes when built for AVX2.
        settings = {"ATEN_CPU_CAPABILITY": "avx2", "TORCHINDUCTOR_CACHE_DIR": folder}
        subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
        return [entry | {"group": f"AVX2: {entry['group']}"} for entry in json.loads(path.read_text())["benchmarks"]]


def save(results, path):
    """One benchmark a line, so that a diff shows what moved."""
    lines = ",\n".join(json.dumps(entry) for entry in results["benchmarks"])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine_info": {json.dumps(results["machine_info"])},\n"benchmarks": [\n{lines}\n]}}\n')


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", type=Path, help="write the results here, and leave the docs alone")
    parser.add_argument("--full", action="store_true", help="add the grid of tuned shapes, and the ops with AVX2")
    options, arguments = parser.parse_known_args()
    status, results = measure(arguments if arguments or options.full else ["-k", "not test_tuned"])
    if options.full and status == 0 and results["machine_info"]["instructions"] == "AVX512":
        results["benchmarks"] += with_avx2()
    print(report.table(report.read_rows(results)))
    if options.json:
        save(results, options.json)
    elif not arguments and status == 0:
        from benchmarks import page

        save(results, FOLDER / "results" / "cpu.json")
        page.main()
    return status


if __name__ == "__main__":
    sys.exit(main())
