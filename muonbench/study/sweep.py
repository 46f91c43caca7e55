"""A study as a list of tasks: tuning trials, and then each run with its attacks."""

import logging
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from muonbench.data.catalog import dataset_name, first_samples, open_split
from muonbench.errors import Diverged, MuonbenchError
from muonbench.evaluation.job import attack_all
from muonbench.evaluation.request import Request
from muonbench.formats.manifest import RUN, RunInfo
from muonbench.formats.recipe import gather_options, make_recipe, normalise
from muonbench.formats.record import Record
from muonbench.reporting.sources import Sources, collect
from muonbench.runtime.device import Runtime
from muonbench.store import digest
from muonbench.study.expected import Expected, refuse
from muonbench.study.grid import Cell, cells
from muonbench.study.spec import AttackTable, Study
from muonbench.study.tasks import Task
from muonbench.study.tuning import Tuner
from muonbench.training.folder import Run
from muonbench.training.learner import Learner
from muonbench.training.plan import complete_recipe, make_plan
from muonbench.training.preview import estimate_seconds
from muonbench.training.run import resolve_recipe, train

log = logging.getLogger(__name__)

_FOLLOWS_FROM = {
    "norms": ("attack_steps", "select", "val_norms"),
    "arch": ("arch_opt",),
    "objective": ("objective_opt", "select", "val_norms"),
    "select": ("val_norms",),
    "adversary": ("adversary_opt",),
    "optimizer": ("schedule", "base"),
    "trades": ("objective", "objective_opt"),
    "logit_pairing": ("objective", "objective_opt"),
    "opt.lr": ("lr",),
    "init": ("init_sha256",),
    "extra_data": ("extra_sha256",),
    "mask": ("mask_sha256",),
}
"""The settings whose defaults depend on an option."""


@dataclass
class Sweep:
    path: Path
    out: Path
    """For records and tuning results, which are small enough to commit."""
    runs: Path
    runtime: Runtime
    data_dir: Path | None = None
    workers: int = 4
    trust_code: bool = False
    _estimates: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.study = Study.load(self.path)
        self.expected = Expected(self.data_dir, self.trust_code)
        self.cells = cells(self.study, self.path)
        for cell in self.cells:
            for trial in cell.trials or [{}]:
                complete_recipe(cell.recipe(self.study.tuning.recipe, cell.as_options(trial)))
        for table in self.study.attack:
            request = self._request(table)
            for recipe in (complete_recipe(cell.recipe()) for cell in self.cells if "init" not in cell.options):
                request.resolve(request.dataset(recipe.dataset), recipe.eps, bool(request.options.surrogates))
            if not any(cell.wanted_by(table, seed) for cell in self.cells for seed in self.study.seeds):
                raise MuonbenchError(f"{self.path}: no run of the grid matches only = {table.only}")

    def check_test_images(self) -> None:
        """So that an attack is not refused only after days of training."""
        for attack in (self._request(table).options for table in self.study.attack):
            own = {(each.dataset, (*each.columns.items(),)) for each in (cell.recipe() for cell in self.cells)}
            for dataset, columns in {(attack.dataset, ())} if attack.dataset else own:
                split = open_split(
                    dataset_name(dataset), attack.data_dir, "test", columns=attack.columns or dict(columns)
                )
                first_samples(split, attack.samples)

    def check_out_folder(self) -> None:
        """The report takes all that lies in `out`, so all of it must be this study's.

        A record that the study no longer asks for may stay, if it differs only in its seed, its attack or the grid.
        """
        tuned = {"optimizer", "opt", "lr", *(name for own in self.study.options.values() for name in normalise(own))}
        axes = {*self.study.grid, *(axis.target for cell in self.cells for axis in cell.tuned.values())}
        varied = {
            "seed",
            *(axis.partition(".")[0] for axis in axes),
            *(tuned if "optimizer" in self.study.grid else ()),
        }
        varied |= {"opt", "lr"} if self.study.tuning.trials else set()
        varied |= {implied for axis in axes for implied in _FOLLOWS_FROM.get(axis, ())}
        found = collect([self.out]) if self.out.is_dir() else Sources()
        runs = {path: record.training for path, record in found.records.items()}
        for path, run in (runs | {self.out / "diverged" / name: run for name, run in found.diverged.items()}).items():
            if run is None:
                refuse(path, ["a model that was not trained here"])
            else:
                refuse(path, min((self.expected.run_differences(run, c.options, varied) for c in self.cells), key=len))

    def tasks(self, attack: bool = True) -> list[Task]:
        """Seed by seed, so that a study stopped early has compared every cell alike.

        A run is attacked before the next is trained, so a machine that is lost takes few runs without records with it.
        """
        tuned = {cell.name: self._tuning_tasks(cell) for cell in self.cells}
        tasks = [task for own in tuned.values() for task in own]
        surrogate = self._surrogate_task()
        tasks += surrogate
        for seed in self.study.seeds:
            for cell in self.cells:
                tasks.append(run := self._run_task(cell, seed, tuned[cell.name]))
                for table, checkpoint, record in self._records(cell, seed) if attack else ():
                    action = partial(self._attack, cell, seed, table, checkpoint, record)
                    needs = [run, *(surrogate if table.suite == "full" else ())]
                    done = partial(self._judged, cell, seed, table, checkpoint, record)
                    tasks.append(Task(f"attack {record.stem}", done, action, needs))
        return tasks

    def warnings(self) -> list[str]:
        results = (self._tuner(cell).result() for cell in self.cells)
        return [warning for result in results if result for warning in result.warnings]

    def _train(self, options: dict[str, Any], run: Run) -> None:
        try:
            train(
                out=run.path,
                data_dir=self.data_dir,
                workers=self.workers,
                trust_code=self.trust_code,
                compare=False,
                **self.runtime.keywords(),
                **options,
            )
        except Diverged as error:
            log.warning("%s", error)

    def _ended(self, options: dict[str, Any], run: Run) -> bool:
        if not (run.path / RUN).is_file():
            return False
        info = run.info
        refuse(run.path, self.expected.run_differences(info, options))
        return info.status != "running"

    def _estimate(self, options: dict[str, Any]) -> float:
        """Runs that differ only in their seed and rate share one timing."""
        key = str({name: value for name, value in options.items() if name not in ("seed", "lr")})
        if key not in self._estimates:
            plan = make_plan(
                resolve_recipe(None, options, self.data_dir, self.trust_code), self.data_dir, self.trust_code
            )
            self._estimates[key] = estimate_seconds(plan, Learner(plan, self.runtime))
        return self._estimates[key]

    def _tuner(self, cell: Cell) -> Tuner:
        shared = cell.with_options(self.study.tuning.recipe, {"seed": self.study.seeds[0]})
        return Tuner(
            cell,
            shared,
            self.out / "tuning" / f"{cell.name}.json",
            self.runs / "tuning",
            self._ended,
            self.expected.code,
        )

    def _tuning_tasks(self, cell: Cell) -> list[Task]:
        tuner = self._tuner(cell)

        def action(number: int) -> None:
            self._train(tuner.trial_recipe(number) or {}, tuner.run(number))

        tasks: list[Task] = []
        for number in range(len(tuner.stored()), tuner.count) if cell.trials else ():
            name = f"tune {tuner.run(number).path.name}" + ("" if cell.budget else f" {cell.trials[number]}")
            after = tasks[-1:] if cell.budget else []
            estimate = partial(self._estimate, tuner.recipe(cell.trials[0 if cell.budget else number]))
            tasks.append(Task(name, partial(tuner.has_tried, number), partial(action, number), after, estimate))
        choose = Task(f"choose {cell.name}", lambda: tuner.result() is not None, tuner.conclude, tasks)
        return [*tasks, choose] if tasks else []

    def _surrogate_task(self) -> list[Task]:
        if self.study.surrogate is None:
            return []
        given, run = normalise(self.study.surrogate), Run(self.runs / "surrogate")
        parent = given.pop("extends", None)
        first = self.cells[0].recipe()
        options = {"dataset": first.dataset, "arch": first.arch, "optimizer": "sgd"}
        options |= gather_options(parent, given, self.path.parent) | {"norms": "none"}
        complete_recipe(make_recipe(options, f"{self.path}: surrogate"))
        users = [
            (cell, seed, *wanted)
            for cell in self.cells
            for seed in self.study.seeds
            for wanted in self._records(cell, seed)
            if wanted[0].suite == "full"
        ]

        def done() -> bool:
            return all(self._judged(*user) for user in users) or self._ended(options, run)

        return [Task("train surrogate", done, partial(self._train, options, run), [], partial(self._estimate, options))]

    def _options(self, cell: Cell, seed: int) -> dict[str, Any] | None:
        """None until the cell is tuned, and if every trial diverged."""
        result = self._tuner(cell).result()
        chosen = result.chosen if result else None if cell.trials else {}
        if chosen and cell.decay and self.study.tuning.scale_decay:
            share = cell.recipe(self.study.tuning.recipe).epochs / cell.recipe().epochs
            chosen = chosen | {cell.decay: share * chosen[cell.decay]}
        return None if chosen is None else cell.with_options(cell.as_options(chosen), {"seed": seed})

    def _run(self, cell: Cell, seed: int) -> Run:
        return Run(self.runs / f"{cell.name}-s{seed}")

    def _divergence_path(self, cell: Cell, seed: int) -> Path:
        return self.out / "diverged" / self._run(cell, seed).path.name / RUN

    def _abandoned(self, cell: Cell, seed: int) -> bool:
        untunable = self._tuner(cell).result() is not None and self._options(cell, seed) is None
        path, options = self._divergence_path(cell, seed), self._options(cell, seed)
        if path.is_file() and options:
            refuse(path, self.expected.run_differences(RunInfo.load(path), options))
        return untunable or path.is_file()

    def _records(self, cell: Cell, seed: int) -> list[tuple[AttackTable, str, Path]]:
        """Where two tables would share a file's name, the later one adds a hash of its settings."""
        found: dict[Path, tuple[AttackTable, str, Path]] = {}
        for table in (each for each in self.study.attack if cell.wanted_by(each, seed)):
            for checkpoint in table.checkpoints:
                run, suite = self._run(cell, seed).path.name, table.suite or "custom"
                path = self.out / f"{run}-{checkpoint}-{suite}-{table.samples or 'all'}.json"
                if path in found and found[path][0].settings != table.settings:
                    path = path.with_stem(f"{path.stem}-{digest(table.settings)[:6]}")
                found[path] = (table, checkpoint, path)
        return list(found.values())

    def _judged(self, cell: Cell, seed: int, table: AttackTable, checkpoint: str, path: Path) -> bool:
        options = self._options(cell, seed)
        if options is None or not path.is_file():
            return self._abandoned(cell, seed)
        record = Record.load(path)
        refuse(path, self.expected.record_differences(record, options, checkpoint, self._request(table)))
        return record.complete

    def _run_task(self, cell: Cell, seed: int, after: list[Task]) -> Task:
        run, records = self._run(cell, seed), self._records(cell, seed)

        def done() -> bool:
            options = self._options(cell, seed)
            if self._abandoned(cell, seed) or (records and all(self._judged(cell, seed, *each) for each in records)):
                return True
            return options is not None and self._ended(options, run) and run.info.status == "finished"

        def action() -> None:
            self._train(self._options(cell, seed) or {}, run)
            if run.info.status == "diverged":
                run.info.save(self._divergence_path(cell, seed))

        return Task(f"train {run.path.name}", done, action, after, partial(self._estimate, cell.options))

    def _request(self, table: AttackTable) -> Request:
        surrogates = list(table.surrogates)
        if self.study.surrogate is not None and table.suite == "full":
            surrogates.append(self.runs / "surrogate" / "last")
        own = {"surrogates": surrogates, "data_dir": table.data_dir or self.data_dir}
        # A study file can't vouch for itself.
        return Request(table.model_copy(update=own | {"trust_code": self.trust_code}), self.runtime)

    def _attack(self, cell: Cell, seed: int, table: AttackTable, checkpoint: str, record: Path) -> None:
        attack_all(self._request(table), [self._run(cell, seed).path / checkpoint], record)

    def require_complete(self) -> None:
        paths = (path for cell in self.cells for seed in self.study.seeds for *_, path in self._records(cell, seed))
        if incomplete := [str(path) for path in paths if path.is_file() and not Record.load(path).complete]:
            raise MuonbenchError(f"some attacks failed, so these records are incomplete: {', '.join(incomplete)}")
