"""Gives the summary the facts about the loader and the machine that its advice depends on."""

import os

from torch.utils.data import DataLoader, IterableDataset

from stepmeter.callbacks.run_log.facts import sources
from stepmeter.engine.callback import Callback
from stepmeter.engine.counting import length_of
from stepmeter.engine.run import Run
from stepmeter.hardware.cores import cores_for_each_rank
from stepmeter.records.setup import Setup
from stepmeter.records.types import Step


def record_setup(run: Run) -> None:
    plan, described = run.plan, run.trainer.describe()
    _, source = next(sources(described["loaders"]["train"]), ("", None))
    loader = source if isinstance(source, DataLoader) else None
    dataset = source if loader is None else loader.dataset
    is_stream = isinstance(dataset, IterableDataset) or length_of(dataset) is None
    shards = getattr(dataset, "num_shards", None) if is_stream else None
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE") or described["options"].get("num_devices", 1)
    setup = Setup(
        total_steps=plan.total_steps,
        steps_per_epoch=plan.steps_per_epoch,
        cores=cores_for_each_rank(int(local_ranks)),
        has_data_loader=loader is not None,
        is_stream=is_stream,
        shards=shards if isinstance(shards, int) else None,
        restarts_workers=plan.total_epochs != 1 and not getattr(loader, "persistent_workers", True),
    )
    workers = None if loader is None else loader.num_workers
    run.record_summary(setup=setup, loader_workers=workers)
    if workers and setup.restarts_workers:
        run.add_callback(_WorkerStarts())


class _WorkerStarts(Callback):
    """Adds up the wait for data in the first step of each epoch but the launch's first."""

    passive = True
    _epoch: int | None = None

    def on_step_end(self, step: Step) -> None:
        if step.epoch != self._epoch:
            if self._epoch is not None:
                seconds = self.run.totals.worker_start_seconds + (step.data_ms or 0.0) / 1e3
                self.run.record_summary(worker_start_seconds=seconds)
            self._epoch = step.epoch
