"""The training or validation data of a run: its corpora, its plan and the task's transform."""

from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from hashlib import blake2b
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from raytrain import __version__
from raytrain.config import Config
from raytrain.data.batch.batching import Batching
from raytrain.data.batch.blocks import Block, pooled
from raytrain.data.batch.layout import Layout
from raytrain.data.batch.padding import LengthRule
from raytrain.data.batch.read import Steps, measure, read, row_bytes
from raytrain.data.batch.transform import SMALLEST_SAMPLE, Transform
from raytrain.data.feed import Batch, Share, Span
from raytrain.data.index.build import open_corpus
from raytrain.data.index.cache import VERSION
from raytrain.data.index.concat import Corpora, differences
from raytrain.data.index.moments import add_statistics
from raytrain.data.parallel_map import ParallelMap, serial_map
from raytrain.data.plan.epochs import Epochs
from raytrain.data.plan.protocol import Rules, Sharing, unshared
from raytrain.data.read_ahead import ReadAhead
from raytrain.data.shared_arrays import release_memory, shared
from raytrain.data.side import Side, load_side
from raytrain.data.summary import Summary
from raytrain.display import Line, Show, show_nothing
from raytrain.files import Location
from raytrain.phase import TRAIN, VALID, Phase
from raytrain.task import Task, overrides

BLOCK_BYTES = 8 << 20  # for blocks that stay in this process: fewer cost less, and larger would leave the cache
# Reading mapped shards is only copying, which is quickest into a block that stays in the cache. But each block checks
# the shards that it touches, so with many of those, fewer blocks gain more.
MAPPED_BLOCK_BYTES, _FEW_SHARDS = 4 << 20, 32
_BLOCK_ROWS = 1 << 14
_TRANSFORMED_BLOCK_ROWS = 512  # a transform takes time that bytes do not show, and a block's first step waits for all
_SAMPLED_STEPS = 1024
SHARED_FROM = 1 << 16  # records; the plans of fewer are not worth a file
_EPOCHS: WeakValueDictionary[str, Epochs] = WeakValueDictionary()  # the copies of a Split in a process share them


class Split:
    """Pickles small: the arrays behind its plans are computed once on each node, and mapped by its processes."""

    def __init__(self, corpora: Corpora, config: Config, task: Task | None, training: bool) -> None:
        data = config.data
        self.training, self.corpora, self.layout = training, corpora, Layout(corpora, data, training)
        self.batching = Batching(self.layout, config, training)
        self.rules = self.batching.rules
        self.fingerprint = _fingerprint(corpora, training)
        self._token = _plan_key(corpora, config, self.rules)
        self._varying_lengths = data.varying_lengths
        self._transform = None
        if task is not None and overrides(task, "transform"):
            self._transform = Transform(task, self.layout, training, config.train.exact)
        self._fetched = any(part.is_fetched() for part in corpora.parts)
        shards = sum(len(part.index.shard_locations) for part in corpora.parts)
        small = shards <= _FEW_SHARDS and all(part.is_mapped() for part in corpora.parts)
        self._block_bytes = MAPPED_BLOCK_BYTES if small else BLOCK_BYTES
        weighted = self.rules.weights or (self.rules.temperature and not self.rules.temperature_column)
        self.layout.refuse_unusable(self.epochs.catalog, each_corpus=bool(weighted))
        self.batching.refuse_too_large(self.epochs.catalog)
        self.epochs.refuse_too_small(config.train.last_epoch, config.train.steps)
        # Under `order: sequential`, the rows with which every epoch begins.
        self.lanes = min(self.rules.batch_size, len(self.epochs.round(0).visits)) if self.rules.sequential else None

    @cached_property
    def epochs(self) -> Epochs:
        if (epochs := _EPOCHS.get(self._token)) is None:
            share: Sharing = partial(shared, self._token) if len(self.corpora) >= SHARED_FROM else unshared
            epochs = _EPOCHS[self._token] = Epochs(share("catalog", self.batching.catalog), self.rules, share=share)
        return epochs

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "epochs"}

    def steps(self, epoch: int) -> int:
        """Validation has the same steps whatever the epoch."""
        return self.epochs.steps(epoch)

    def summary(self) -> Summary:
        return Summary.of(self.layout, self.epochs)

    def step_bytes(self) -> int:
        """An estimate of one global batch's size, before the transform."""
        steps = next(self.measured(1, 0, self.steps(1)))
        return int((row_bytes(self.layout, steps) * np.diff(steps.chunks.edges)).mean())

    def measured(self, epoch: int, start: int, stop: int) -> Iterator[Steps]:
        return (measure(self.layout, chunks) for chunks in self.epochs.chunks(epoch, start, stop))

    def blocks(self, span: Span, share: Share, block_bytes: int | None = None) -> Iterator[Block]:
        """One worker's batches for every step of `span`. No chunk of an earlier step is read."""
        block_bytes = block_bytes or self._block_bytes
        first, (rule, ruled) = span.start, self._length_rule(span, share)
        most_rows = _TRANSFORMED_BLOCK_ROWS if self._transform else _BLOCK_ROWS
        deal = cache(lambda rows, size: (size, share.deal(rows, size, self.lanes)))
        ahead = ReadAhead(self, span, share) if self._fetched else None
        for steps in self.measured(span.epoch, span.start, span.stop):
            deals = list(map(deal, np.diff(steps.chunks.edges).tolist(), self.batching.micro_batch_sizes(steps)))
            slots = [shares[share.rank] for _, shares in deals]
            costs = np.maximum(row_bytes(self.layout, steps), block_bytes // most_rows)
            blocks = _packed(costs * [max(len(taken), 1) for taken in slots], block_bytes)
            reading = read(self.layout, steps, slots, blocks)
            for block in blocks:
                if ahead:
                    ahead.before(first + block.stop)
                contents = next(reading)
                if transform := self._transform:
                    contents = pooled(
                        [
                            transform(steps.pick(at, at + 1), slots[at], rows, rule if first + at in ruled else None)
                            for at, rows in zip(block, contents, strict=True)
                        ]
                    )
                yield Block(first + block.start, share.rank, deals[block.start : block.stop], contents)
            first += len(slots)

    def batch(self, step: int, share: Share) -> Batch:
        """One step of the first epoch."""
        return next(next(self.blocks(Span(TRAIN if self.training else VALID, 1, step, step + 1), share)).batches())

    def pass_rows(self, rows: int, workers: int) -> int:
        """The most rows that one of `workers` has of a step of `rows`, or of the full batch that it falls short of."""
        by_length = self.rules.budget or self.rules.width_rows
        return -(-(self.lanes or (rows if by_length else self.rules.batch_size)) // workers)

    def _length_rule(self, span: Span, share: Share) -> tuple[LengthRule | None, range]:
        """The rule, and the steps that it is for. Its sample is the same wherever the span starts.

        That is validation's first step with enough rows, and training's last, which a resume must not have behind it.
        """
        if not self._transform or self._varying_lengths or share.world_size == 1 or span.start == span.stop:
            return None, range(0)
        total = self.steps(span.epoch)
        for most in (1, _SAMPLED_STEPS):
            start, stop = (max(total - most, 0), total) if self.training else (0, min(most, total))
            rows = np.concatenate([np.diff(each.edges) for each in self.epochs.chunks(span.epoch, start, stop)])
            if len(enough := np.flatnonzero(rows >= SMALLEST_SAMPLE)):
                step = start + int(enough[-1 if self.training else 0])
                if span.start in (ruled := range(step + 1 if self.training else total)):
                    return self._transform.length_rule(next(self.measured(span.epoch, step, step + 1))), ruled
                break
        return None, range(0)


@dataclass(frozen=True)
class Data:
    """The training set, if it was asked for, and then each validation set."""

    splits: dict[Phase, Split]
    side: Side = field(default_factory=Side)

    def valid_phases(self) -> list[Phase]:
        """One for each validation set."""
        return [phase for phase in self.splits if not phase.training]

    def split(self, phase: Phase) -> Split:
        return self.splits[replace(phase, variant=None)]

    def fingerprints(self) -> dict[str, str | None]:
        """What a resume compares. That of named sets holds their names too."""
        sets = [(phase.set, self.splits[phase].fingerprint) for phase in self.valid_phases()]
        valid = ",".join(f"{name}:{fingerprint}" if name else fingerprint for name, fingerprint in sets)
        train = self.splits[TRAIN].fingerprint if TRAIN in self.splits else None
        side = {f"side.{name}": corpus.fingerprint for name, corpus in self.side.items()}
        return {"train": train, "valid": valid or None} | side

    def locations(self) -> list[str]:
        """A few files that every node must be able to see."""
        used = [split.corpora for split in self.splits.values()] + [side.corpora for side in self.side.values()]
        return [file for corpora in used for part in corpora.parts for file in part.locations()]

    def summaries(self) -> dict[str, Summary]:
        summaries = {label(phase): split.summary() for phase, split in self.splits.items()}
        release_memory()
        return summaries

    def feed(self, spans: Sequence[Span], share: Share) -> Generator[Batch, None, None]:
        """The Feed that reads in this process."""
        for span in spans:
            for block in self.split(span.phase).blocks(span, share):
                yield from block.batches()


def load_data(
    config: Config,
    task: Task | None,
    *,
    cache: Location,
    parallel_map: ParallelMap = serial_map,
    show: Show = show_nothing,
    train: bool = True,
) -> Data:
    """Index the config's sources; without `train`, only those of validation, and no statistics are computed."""
    corpus = partial(open_corpus, data=config.data, task=task, cache=cache, parallel_map=parallel_map, show=show)
    side = load_side(config.data, partial(corpus, task=None), show, required=train)
    if task is not None and config.data.side:
        vars(task).pop("side", None)  # an earlier run's, which would count as an input of `prepare`
    wanted = {TRAIN: config.data.train} if train else {}
    for source in config.data.valid:
        wanted.setdefault(Phase("valid", source.name), []).append(source)
    splits: dict[Phase, Split] = {}
    for phase, sources in wanted.items():
        key = f"data.{phase.kind}" + (f" ({phase.set})" if phase.set else "")
        corpora = Corpora([corpus(source, key=key) for source in sources], key)
        side.require_rate_of(corpora)
        notes = differences(splits[TRAIN].corpora, corpora) if TRAIN in splits else []
        if corpora.left_out:
            notes.append(f"{key}: left out, since not every corpus has it: {', '.join(corpora.left_out)}")
        for note in notes:
            show(Line(note, warning=True))
        splits[phase] = Split(corpora, config, task, phase.training)
    if task is not None and config.data.side:
        task.side = side
    if train and task is not None:
        add_statistics(task, splits[TRAIN].corpora, config.data, cache, parallel_map, show)
    release_memory()
    return Data(splits, side)


def label(phase: Phase) -> str:
    """`train`, `valid`, or for a named set `valid.clean`."""
    return f"{phase.kind}.{phase.set}" if phase.set else phase.kind


def _packed(sizes: np.ndarray, most: int) -> list[range]:
    """Runs of steps whose `sizes` add up to `most` or less, or of one step."""
    ends, runs, start = [0, *np.cumsum(sizes).tolist()], [], 0
    while start < len(sizes):
        runs.append(range(start, start := max(start + 1, bisect_right(ends, ends[start] + most) - 1)))
    return runs


def _plan_key(corpora: Corpora, config: Config, rules: Rules) -> str:
    """All that the plans follow from. An index is named by its content."""
    settings = config.data.model_dump(exclude={"train", "valid", "side", "cache"})
    known = __version__, VERSION, [part.index_file.name for part in corpora.parts], settings, rules
    return blake2b(repr(known).encode(), digest_size=16).hexdigest()


def _fingerprint(corpora: Corpora, training: bool) -> str:
    """Row groups and neighbourhoods steer the shuffle, so the same records stored otherwise count as other data."""
    digest = blake2b("\n".join(part.fingerprint for part in corpora.parts).encode(), digest_size=16)
    if training and (locality := corpora.locality()) is not None:
        digest.update(locality.astype("<i8").data)
    return digest.hexdigest()
