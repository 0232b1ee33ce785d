"""The training loop that every worker runs."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, nullcontext, suppress
from copy import copy
from time import perf_counter
from typing import NoReturn

from raytrain.data.feed import Batch
from raytrain.determinism import numerics
from raytrain.display import Event, show_nothing
from raytrain.loop.checkpointer import Attribute, Checkpointer, Stateful
from raytrain.loop.cursor import Cursor
from raytrain.loop.evaluator import Evaluator, set_scorer
from raytrain.loop.guards import check_new_scores, check_phase, check_skipped
from raytrain.loop.hook import Leave
from raytrain.loop.hook_list import HookList, HookStates
from raytrain.loop.job import Job, Worker
from raytrain.loop.loader import Loader
from raytrain.loop.odd_steps import OddSteps
from raytrain.loop.run import Run
from raytrain.loop.skipping import training_batches
from raytrain.loop.timetable import Timetable
from raytrain.loop.votes import Votes
from raytrain.metrics.joining import join_outputs
from raytrain.metrics.meter import Meter
from raytrain.metrics.outputs import numbers_in
from raytrain.metrics.summaries import history_line, training_values
from raytrain.metrics.throughput import Throughput
from raytrain.model.initial_weights import Frozen
from raytrain.model.modes import Modes
from raytrain.optim.optimizers import build_optimizers
from raytrain.optim.task_step import TaskStep
from raytrain.optim.turns import turn_names
from raytrain.optim.update import Update
from raytrain.parallel.dtensors import ModelState
from raytrain.parallel.extra_state import ExtraState
from raytrain.parallel.finding import newest_checkpoint
from raytrain.parallel.lost_peer import PeerLost, is_lost_peer
from raytrain.parallel.parallelize import is_sharded, parallelize
from raytrain.parallel.saving import Saver
from raytrain.parallel.trainable_only import TrainableOnly
from raytrain.phase import TRAIN, Phase
from raytrain.prediction.predictor import Stopped
from raytrain.prediction.samples import write_samples
from raytrain.store.checkpoints import Checkpoint
from raytrain.store.folder import RunFolder
from raytrain.store.history import HistoryPart
from raytrain.store.writer import Writer


def train(job: Job, worker: Worker, said: Container[Event] = ()) -> None:
    """Train from the run folder's newest checkpoint until the end, or until any worker's `interrupted()` is true.

    `said` is what the driver has shown about damaged checkpoints. A retry may find more.
    """
    folder, group = RunFolder(job.config.output), worker.group

    def show(line: Event) -> None:
        if line not in said:
            worker.show(line)

    try:
        with ExitStack() as loading:
            checkpoint = loading.enter_context(newest_checkpoint(folder, group, is_sharded(job.config, group), show))
            about = checkpoint.about if checkpoint else {}
            threads = about["threads"] if about.get("workers") == group.world_size else None
            with numerics(job.config.train, threads), Writer() as writer:
                Loop(job, worker, folder, writer, resumed=bool(checkpoint)).fit(checkpoint, loading.close)
    except RuntimeError as error:
        if is_lost_peer(error):
            raise PeerLost(str(error)) from error
        raise


class Loop:
    def __init__(self, job: Job, worker: Worker, folder: RunFolder, writer: Writer, resumed: bool) -> None:
        config, task, group = job.config, job.task, worker.group
        self.data = job.data
        self.timetable = Timetable(config.train, job.data, job.variants)
        show = show_nothing if group.rank else worker.show
        self.reducer = reducer = parallelize(config, task, group, show, resumed)
        model = reducer.model
        optimizers = build_optimizers(config.train, task, model, group.device)
        self.task_step = TaskStep(config, task, reducer, turn_names(task, optimizers))
        self.update = update = Update(config, task, self.task_step, optimizers, self.timetable.length, show)
        self.modes = Modes(model, list(optimizers.values()))
        self.loader = Loader(worker.feed, self.timetable, reducer.share, group.device)
        schedulers, meter = update.schedulers, Meter(group)
        self.run = run = Run(config, task, model, optimizers, schedulers, folder, writer, worker.show, group, meter)
        self.hooks = HookList(job.hooks, run)
        self.votes = Votes(run, worker.interrupted, may_lag=self.hooks.all_built_in)
        self.throughput = Throughput(config, job.data.split(TRAIN), group, meter)
        self.odd_steps = meter.watcher = OddSteps(run, job.data.split(TRAIN), self.task_step.turn_names)
        self.evaluator = Evaluator(self.task_step, meter, worker.show, set_scorer(job, worker, reducer))
        self.hook_states = HookStates(self.hooks, group)
        saver = Saver(folder, writer, group)
        parts: dict[str, Stateful] = {
            "model": TrainableOnly(ModelState(model), group, folder, saver, config.checkpoint.trainable_only),
            "extra_state": ExtraState(model, group),
            **update.state,
            "carry": self.task_step.carry,
            "frozen": Frozen(model),
            "meter": meter,
            "throughput": self.throughput,
            "odd_steps": self.odd_steps,
            "set_scores": Attribute(self.evaluator, "set_scores"),
            "metrics": Attribute(run, "metrics"),
            "history": HistoryPart(run),
            "hooks": self.hook_states,
        }
        about = {"schedule_lengths": update.schedule_lengths, "data": job.data.fingerprints()}
        self.checkpointer = Checkpointer(run, self.hooks, self.modes, saver, parts, about)

    def fit(self, checkpoint: Checkpoint | None, loaded: Callable[[], None]) -> None:
        run = self.run
        try:
            if checkpoint:
                self.resume(checkpoint)
            else:
                self.hooks.call_seeded("before_run")
            loaded()
            with suppress(Leave):
                while not (run.cursor.finished(run.config.train) or run.interrupted):
                    self.epoch()
            run.interrupted = not run.cursor.finished(run.config.train)
            run.writer.wait()
        except BaseException as error:
            run.exception = error
            self.hooks.call("on_exception")
            raise
        finally:
            self.loader.close()
        self.hooks.call_seeded("after_run")

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore, then replay the stages that the run was inside, so that hooks can set up what they did there."""
        run, state = self.run, checkpoint.load(lazy=True)
        if "update" in state:  # format 1 has the optimizer's, the scheduler's and the scaler's state in one
            state |= dict.fromkeys(self.update.state, state["update"])
        cursor = Cursor.restored(checkpoint.about, run.config.train)
        check_phase(cursor, self.timetable.valid_phases)
        run.cursor, run.resumed = copy(cursor), True
        self.checkpointer.restore(state)
        self.checkpointer.tidy_epochs()
        self.hooks.call_seeded("before_run")
        requests = set(run.requests)
        if cursor.under_way:
            run.cursor.step = run.history[-1]["step"] if run.history else 0
            self.begin_training()
        if cursor.validating:
            run.cursor.step = cursor.step
            self.begin_validation()
        run.cursor, run.requests = cursor, requests
        switched = cursor.validating and self.modes.may_rewrite
        if switched or self.hooks.users_take_part("before_run", "before_train_epoch", "before_val_epoch"):
            self.checkpointer.restore(state)  # a hook that halves the rate or prunes there must not do so twice
        else:
            self.hook_states.load_state_dict(state["hooks"])
        self.update.settle()

    def epoch(self) -> None:
        run, cursor = self.run, self.run.cursor
        if cursor.under_way is None:
            cursor.epoch += 1
            self.hooks.begin_windows()
            self.begin_training()
            self.votes.take()
            if cursor.stopping:  # before the epoch's first step, so there is no such epoch
                cursor.epoch -= 1
                cursor.enter(None)
                self.checkpointer.save(epoch_weights=bool(run.history) and not run.history[-1].pop("saved", True))
                return
        if cursor.under_way == TRAIN:
            self.train_epoch()
            if self.timetable.validates(cursor.epoch, cursor.step, cursor.stopping):
                self.begin_validation()
        if cursor.validating:
            self.validate()
        self.end_epoch()

    def begin_training(self) -> None:
        run = self.run
        run.cursor.enter(TRAIN)
        run.epoch_steps = self.timetable.epoch_steps(run.epoch, run.step)
        self.modes.train()
        self.hooks.call_seeded("before_train_epoch")

    def train_epoch(self) -> None:
        run, cursor, hooks, meter = self.run, self.run.cursor, self.hooks, self.run.meter
        self.update.begin_epoch()
        self.throughput.begin(cursor.epoch, cursor.position, run.epoch_steps)
        asked = perf_counter()
        for batch in training_batches(run, self.loader, self.timetable.skipped):
            if batch is None:
                self.pass_over()
            else:
                self.train_step(batch, asked)
            self.votes.after_step()
            if cursor.stopping:
                hooks.log_partial_windows()
            if run.interrupted:
                self.pause()
            if cursor.saving:
                self.checkpointer.save()
            if cursor.stopping:
                break
            asked = perf_counter()
        meter.sync()
        run.metrics = training_values(meter.since("epoch"), run.optimizers, run.device)
        check_skipped(run, self.timetable.skipped, self.update.scale_is_settling)
        self.reducer.buffers.follow_main(run.process_group, statistics=True)
        hooks.call_seeded("after_train_epoch")
        self.votes.take()

    def train_step(self, batch: Batch, asked: float) -> None:
        run, cursor, hooks, meter = self.run, self.run.cursor, self.hooks, self.run.meter
        arrived, run.batch, run.outputs = perf_counter(), batch.fields, None
        hooks.call_seeded("before_train_iter")
        self.odd_steps.begin_step()
        with self.throughput.step():
            meter.add_scores("train", *self.update.step(batch, cursor.step))
        if self.update.turn_norms:
            meter.add_scores("grad_norm", self.update.turn_norms)
        cursor.step += 1
        cursor.position += 1
        run.outputs, done = join_outputs(self.task_step.outputs), perf_counter()
        meter.add_timing(batch.rows, arrived - asked, done - asked)
        hooks.after_train_iter()

    def pass_over(self) -> None:
        """A step of `train.skip_steps`."""
        run = self.run
        run.batch, run.outputs = {}, None
        self.throughput.pass_over()
        self.update.pass_over(run.step)
        run.cursor.step += 1
        run.cursor.position += 1
        self.hooks.after_skipped_iter()

    def begin_validation(self) -> None:
        self.enter(self.timetable.valid_phases[0])
        self.modes.eval()
        self.hooks.call_seeded("before_val_epoch")

    def validate(self) -> None:
        run, phases, started = self.run, self.timetable.valid_phases, perf_counter()
        assert run.phase is not None
        for phase in phases[phases.index(run.phase) :]:
            self.enter(phase)
            with self.modes.swapped(self.hooks.swapped(phase.variant)) if phase.variant else nullcontext():
                self.evaluator.run(phase, self.validation_batches())
                if phase == self.timetable.validation[phase.variant][-1] and not run.interrupted:
                    self.predict(phase)
            if run.interrupted:  # outside the swap, so that the model's own weights are saved
                self.pause()
        run.meter.add_seconds("time.valid", perf_counter() - started)
        run.metrics |= self.evaluator.scores(phases)
        run.metrics["time.valid"] = run.meter.since("epoch").total("time.valid")
        self.hooks.call_seeded("after_val_epoch")

    def predict(self, phase: Phase) -> None:
        """Score whole sets with the weights of `phase`, if that is due. After a pause it begins again."""
        run, settings = self.run, self.run.config.predict
        if settings is None:
            return
        if not self.timetable.is_due(settings.every, run.epoch, run.step, run.cursor.stopping):
            run.metrics["predicted"] = 0
            return
        try:
            samples = self.evaluator.predict(phase)
        except Stopped:
            run.interrupted = True
            return
        if run.is_main and phase.variant is None:
            run.writer.submit(write_samples, run.folder, run.epoch, samples)

    def enter(self, phase: Phase) -> None:
        if phase != self.run.phase:  # else a resume goes on inside it
            self.run.cursor.enter(phase)
        self.run.epoch_steps = self.data.split(phase).steps(self.run.epoch)

    def validation_batches(self) -> Iterator[Batch]:
        """The rest of the phase under way, with the hooks' stages around each batch."""
        run, asked = self.run, perf_counter()
        for batch in self.loader.read(run.cursor, run.epoch_steps):
            run.batch, run.outputs = batch.fields, None
            run.meter.add_seconds("time.valid_data", perf_counter() - asked)
            self.hooks.call_seeded("before_val_iter")
            yield batch
            run.cursor.position += 1
            run.outputs = join_outputs(self.task_step.outputs)
            self.hooks.call("after_val_iter")
            self.votes.after_step()
            if run.interrupted:
                return
            asked = perf_counter()

    def end_epoch(self) -> None:
        run, cursor = self.run, self.run.cursor
        # A hook may have added a score on the main worker alone, and a schedule must move alike on all.
        run.metrics = run.process_group.from_main(numbers_in(run.metrics))
        line = history_line(run.epoch, run.step, run.metrics)
        check_new_scores(run, line)
        run.history.append(line)
        self.update.end_epoch(run.metrics)
        cursor.enter(None)
        self.modes.set_optimizers(training=False)
        self.hooks.call_seeded("after_epoch")
        self.votes.take()
        if cursor.saving or cursor.finished(run.config.train):
            self.checkpointer.save(epoch_weights=True)
        else:
            line["saved"] = False
            if run.interrupted:
                self.pause()

    def pause(self) -> NoReturn:
        self.checkpointer.save()
        raise Leave
