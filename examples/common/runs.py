"""Training that shows its progress, and resumes where it was stopped."""

import hashlib
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

from examples.common import report

SEGMENT = 25  # steps. Each segment seeds the generators afresh, so a checkpoint needs no random state from any rank.
SECONDS_BETWEEN_SAVES = 20
PROGRESS = "done", "log", "all_scores", "step_times"


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def seed_with(*parts):
    torch.manual_seed(int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7]))


class Run:
    """One training run. Its folder's name ends in a digest of the settings, so that no run continues another's.

    Creating it seeds torch, so build the networks afterwards. Runs with one `seed` see the same random numbers.
    `scoring` names the way of scoring: with another one, a finished run is scored again, not trained again.
    """

    def __init__(self, out, name, seed, settings, scoring=""):
        self.seed, self.scoring = seed, scoring
        text = json.dumps({"seed": seed, **settings}, indent=1, sort_keys=True)
        self.folder = Path(out, "training", f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:8]}")
        self.folder.mkdir(parents=True, exist_ok=True)
        if rank() == 0:
            (self.folder / "settings.json").write_text(text + "\n")
        self.done = 0
        self.log = {}  # name: a value for each step
        self.all_scores = {}  # scoring: {step: what `score` returned}
        self.step_times = []  # a mean for each segment, in seconds
        seed_with(seed)

    @property
    def scores(self):
        return self.all_scores.setdefault(self.scoring, {})

    @property
    def last_scores(self):
        return self.scores[self.done]

    @property
    def milliseconds(self):
        return 1000 * statistics.median(self.step_times)

    def train(self, step, steps, state, score=None, evaluations=1):
        """Calls step(t) for each t that is left below `steps`. It returns a dict of scalar tensors to log.

        `state` lists all that changes, each with a `state_dict`. `score()` returns a dict of numbers; it is called
        about `evaluations` times, the last time at the end.
        """
        self._restore(state)
        if self.done < steps:
            self._continue(step, steps, state, score, evaluations)
        elif not score or steps in self.scores:
            return
        if rank() == 0:
            self._save(state)
            if score:
                self._score(score)
                self._save(state)
            self._plot()

    def _continue(self, step, steps, state, score, evaluations):
        saved_at = time.monotonic()
        with tqdm(desc=self.folder.name, total=steps, initial=self.done, mininterval=1, disable=rank() > 0) as bar:
            while self.done < steps:
                start, end = self.done, min(steps, self.done + SEGMENT)
                self._segment(step, end, bar)
                if rank() > 0 or end == steps:
                    continue
                if score and start * evaluations // steps < end * evaluations // steps:
                    self._score(score)
                if time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
                    self._save(state)
                    saved_at = time.monotonic()

    def _score(self, score):
        seed_with("score", self.seed)
        self.scores[self.done] = score()

    def _segment(self, step, end, bar):
        seed_with(self.seed, rank(), self.done)
        rows, started = [], time.perf_counter()
        for t in range(self.done, end):
            values = step(t)
            rows.append(torch.stack([value.detach().float() for value in values.values()]))
            bar.update()
        columns = dict(zip(values, torch.stack(rows, 1).cpu()))  # the one wait for a GPU
        self.step_times.append((time.perf_counter() - started) / len(rows))
        for name, column in columns.items():
            if not column.isfinite().all():
                raise SystemExit(f"{self.folder}: {name!r} stopped being finite before step {end}; lower the rates")
            self.log[name] = torch.cat([self.log.get(name, column[:0]), column])
        bar.set_postfix({name: f"{column.mean():.2g}" for name, column in columns.items()}, refresh=False)
        self.done = end

    def _plot(self):
        curves = {name: {"": report.smoothed(values)} for name, values in self.log.items()}
        for name in self.scores.get(self.done, ()):
            curves[name] = {"": report.mean_curve([self], name)}
        report.save_curves(curves, self.folder / "curves.png")

    def _save(self, state):
        progress = {name: getattr(self, name) for name in PROGRESS}
        partial = self.folder / "checkpoint.partial"
        with partial.open("wb") as file:
            torch.save((progress, [part.state_dict() for part in state]), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / "checkpoint.pt")

    def _restore(self, state):
        path = self.folder / "checkpoint.pt"
        if not path.exists():
            return
        try:
            progress, saved = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch has no one type for a damaged file
            raise SystemExit(f"cannot read {path}: {error}\nDelete it to start this run again.") from error
        vars(self).update(progress)
        for part, values in zip(state, saved, strict=True):
            part.load_state_dict(values)
        if rank() == 0:
            print(f"{self.folder.name}: loaded step {self.done:,}")
