"""Installs a copy of the project offline, so that no extension built for another Python can be imported."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
DIRECTORY_NAME = "pyccr-gpu-check"
BUILD_INPUTS = ("csrc", "CMakeLists.txt", "setup.py", "pyproject.toml")
IGNORE_OUTPUTS = shutil.ignore_patterns(".*", "__pycache__", "build", "runs", "*.so", "*.egg-info", DIRECTORY_NAME)


class Installation:
    """A directory with a copy of the source, the installed package, the compilers' caches and the logs.

    It can be reused: the extensions are built again only if `BUILD_INPUTS` or `settings` have changed.

    Args:
        parent_directory: Where to create or find the directory.
        settings: Environment variables for the build and for all later commands.
    """

    def __init__(self, parent_directory, settings):
        self.directory, self.settings = parent_directory.resolve() / DIRECTORY_NAME, settings
        self.source_directory, self.site_directory = self.directory / "source", self.directory / "site"
        self.log_directory, self.digest_path = self.directory / "logs", self.directory / "build_digest"

    def get_environment(self):
        search_path = [self.site_directory, self.source_directory, os.environ.get("PYTHONPATH")]
        defaults = {
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(self.directory / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # The parallelism comes from the number of processes.
        }
        overrides = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, search_path))),
            "PYTHONSAFEPATH": "1",
            "PYTHONUNBUFFERED": "1",
        }
        return defaults | os.environ | self.settings | overrides

    def compute_digest(self):
        digest = hashlib.sha256(repr((sys.version, self.settings, os.environ.get("PYCCR_CUDA"))).encode())
        for name in BUILD_INPUTS:
            for path in sorted([ROOT / name, *(ROOT / name).rglob("*")]):
                if path.is_file():
                    digest.update(str(path.relative_to(ROOT)).encode() + path.read_bytes())
        return digest.hexdigest()

    def copy_source(self):
        for directory in self.source_directory, self.log_directory:
            shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(ROOT, self.source_directory, ignore=IGNORE_OUTPUTS)
        self.log_directory.mkdir()

    def has_current_extensions(self):
        return self.digest_path.exists() and self.digest_path.read_text() == self.compute_digest()

    def remove_package(self):
        self.digest_path.unlink(missing_ok=True)
        shutil.rmtree(self.site_directory, ignore_errors=True)

    def get_install_command(self):
        # The machine's own Python may be older than the project's requires-python.
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-requires-python", "--no-compile"]
        return [sys.executable, "-m", "pip", "install", *options, "--target", self.site_directory, "."]

    def update_python_files(self):
        """Replace the installed package's Python files with the source's, and keep its extensions."""
        package_directory = self.site_directory / "pyccr"
        for path in list(package_directory.rglob("*.py*")):
            if path.is_file():
                path.unlink()
        shutil.copytree(self.source_directory / "pyccr", package_directory, dirs_exist_ok=True)
        shutil.copytree(self.source_directory / "kernels", package_directory / "kernels", dirs_exist_ok=True)

    def finish_installation(self):
        shutil.rmtree(self.source_directory / "pyccr")  # pytest would import it instead of the installed package.
        self.digest_path.write_text(self.compute_digest())
