"""Whether a run may take its folder, and go on there under the config and the data that it is given now."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

from raytrain.config import Config
from raytrain.config.section import Role, all_keys
from raytrain.config.steps import StepSet, range_text
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.optim.build_scheduler import length_key
from raytrain.store.names import FROZEN, is_weights_file
from raytrain.task import Task, overrides

if TYPE_CHECKING:
    from raytrain.data.split import Data
    from raytrain.store.folder import RunFolder

_FREE = {key for key, field in all_keys(Config).items() if Role.FREE in field.metadata}
_STEERING_HOOKS = ("ema", "early_stop", "step_average")
_ABSENT = "absent"


def check_folder(folder: RunFolder, config: Config, overwrite: bool) -> None:
    """Refuse a folder that is not a run's, and an `overwrite` that would delete the new run's starting weights."""
    if not (folder.is_empty() or folder.is_run()):
        raise InputError(f"output: {folder.root} exists and is not a run; choose a new or empty folder")
    for init in config.train.init if overwrite else ():
        file = _resolved(Location.of(init.path))
        if (is_weights_file(file.name) or file.name == FROZEN) and file.parent == _resolved(folder.root):
            raise InputError(
                f"train.init: {init.path} belongs to the run that --overwrite would delete; copy it elsewhere, or "
                "choose another output"
            )


def check_from_epoch(epoch: object, overwrite: bool) -> None:
    if epoch is not None and (isinstance(epoch, bool) or not isinstance(epoch, Integral) or int(epoch) < 1):
        raise InputError(f"from_epoch must be an epoch's number, from 1, not {epoch!r}")
    if epoch is not None and overwrite:
        raise InputError("--overwrite would delete the epoch that --from-epoch goes back to; give one of them")


def _resolved(location: Location) -> Location:
    return Location.of(os.path.realpath(location.path)) if location.is_local else location


def check_resume(old: Config, new: Config, about: Mapping[str, Any], task: Task, data: Data) -> None:
    """Refuse to go on from the checkpoint that `about` describes if that would not give an unbroken run's result."""
    before, now = settings(old), settings(new)
    if ":" not in str(new.task):  # a registered name is stored as its class
        now["task"] = type(task).__qualname__
    for section, scheduler in old.train.schedulers.items():
        for values in (before, now) if (key := length_key(scheduler)) else ():  # a longer run may name a new length
            values.pop(f"{section}.{key}", None)
    was, behind = (_skipped_up_to(values.pop("train.skip_steps"), about["step"]) for values in (before, now))
    changes = differences(before, now)
    if was != behind:
        changes.append(
            f"train.skip_steps: up to step {about['step']}, where the run stands, was {was}, is {behind}; only later "
            "steps may change, unless --from-epoch goes back before these"
        )
    fingerprints = data.fingerprints()
    for name in {**about["data"], **fingerprints}:
        if about["data"].get(name) != fingerprints.get(name):
            changes.append(f"data.{name}: the records are not those that the run began with")
    for key, limit, reached in (("epochs", new.train.last_epoch, "epoch"), ("steps", new.train.steps, "step")):
        if limit is not None and limit < about[reached]:
            changes.append(f"train.{key}: is {limit}, but the run has reached {reached} {about[reached]}")
    if old.checkpoint.keep == "all" != new.checkpoint.keep:
        changes.append(f"checkpoint.keep: was all, is {new.checkpoint.keep}, which would delete epochs' weights")
    if changes:
        raise InputError(
            f"{new.output} holds a run that was trained otherwise:",
            *(f"  {change}" for change in changes),
            "To go on as before, change that back. To go on with the changes, add --accept-changes. To start anew, "
            "choose another output, or add --overwrite to delete this run.",
        )
    _check_length(new, about, task)


def _skipped_up_to(ranges: list[str], step: int) -> str:
    return f"[{', '.join(range_text(*ends) for ends in StepSet(ranges).ranges(1, step))}]"


def _check_length(new: Config, about: Mapping[str, Any], task: Task) -> None:
    if about["limits"] == {"epochs": new.train.last_epoch, "steps": new.train.steps}:
        return
    lengths = about.get("schedule_lengths") or {"": about["schedule_length"]}  # by optimizer, but for format 1
    for name, length in lengths.items():
        if length is None:
            continue
        if overrides(task, "build_scheduler"):
            raise InputError(
                f"{type(task).__name__}.build_scheduler was given the run's old length, {length} steps. Have it use "
                "the length that you want from now on, and add --accept-changes"
            )
        section = new.train.scheduler_key(name)
        if section in new.train.schedulers and (key := length_key(new.train.schedulers[section])):
            cure = f"-o {section}.{key}={length} keeps it as it was, and a larger number stretches it"
            if any(each != length for other, each in lengths.items() if new.train.scheduler_key(other) == section):
                cure = f"give each optimizer a scheduler with its own {key}, and add --accept-changes"
            raise InputError(
                f"the schedule took its length, {length}, from the run's old total. Say which length it has now: {cure}"
            )


def settings(config: Config) -> dict[str, Any]:
    """What decides a run's result, by dotted key. Files are named without their folders, so that a run can move."""
    values = config.to_dict()
    values["task"] = values["task"].rpartition(":")[2]
    values["checkpoint"]["best"] = [str(criterion) for criterion in config.criteria]
    values["hooks"] = {hook["name"]: hook for hook in values["hooks"] if hook["name"].lower() in _STEERING_HOOKS}
    values["data"]["train"] = {"weights": [source.weight for source in config.data.train if source.weight]}
    del values["data"]["valid"], values["data"]["side"]  # sources are compared by their content
    if config.train.optimizers:
        values["train"]["optimizers' order"] = list(config.train.optimizers)
    for init in values["train"]["init"]:
        init["path"] = posixpath.basename(init["path"])
    return dict(_flatten(values, ""))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each key whose value has changed."""
    return [
        f"{key}: was {before.get(key, _ABSENT)}, is {now.get(key, _ABSENT)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key) and repr(before.get(key)) != repr(now.get(key))  # NaN differs from itself
    ]


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in _FREE:
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{key}.")
        elif value is not None:
            yield key, value
