"""Whether a sweep may go on under the config, the space and the data that it is given now."""

from collections.abc import Mapping
from typing import Any

from raytrain.config import Config
from raytrain.driver.finish import averaging_settings
from raytrain.driver.resume import differences, settings
from raytrain.errors import InputError


def check_unchanged(
    old: Mapping[str, Any], new: Mapping[str, Any], old_about: Mapping[str, Any], new_about: Mapping[str, Any]
) -> None:
    """`old` and `new` are contents of config.yaml. The others are result.json's `scheduler`, `search` and `data`."""
    changes = differences(_settings(old, old_about), _settings(new, new_about))
    changes += [
        f"data.{name}: the records are not those that the sweep began with"
        for name, fingerprint in old_about.get("data", {}).items()
        if fingerprint != new_about.get("data", {}).get(name, fingerprint)
    ]
    if new["sweep"]["samples"] < old["sweep"]["samples"]:
        changes.append(f"sweep.samples: was {old['sweep']['samples']}, is {new['sweep']['samples']}; it may only rise")
    if changes:
        raise InputError(
            f"{new['output']} holds a sweep that was set up otherwise:",
            *(f"  {change}" for change in changes),
            "To go on as before, change that back. To start anew, choose another output, or add --overwrite to delete "
            "this sweep.",
        )


def _settings(values: Mapping[str, Any], about: Mapping[str, Any]) -> dict[str, Any]:
    """A run may be made longer, but trials that differ in length or in their averaging cannot be compared."""
    config, sweep = Config.from_dict({**values, "sweep": None}), values["sweep"]
    found = {**settings(config), "train.epochs": config.train.last_epoch, "train.steps": config.train.steps}
    found |= {f"checkpoint.{key}": value for key, value in averaging_settings(config).items()}
    found |= {"sweep.by": sweep["by"], "sweep.scheduler": about.get("scheduler"), "sweep.search": about.get("search")}
    found |= {f"sweep.scheduler.{key}": value for key, value in (sweep["scheduler"] or {}).items() if key != "name"}
    return found | {f"sweep.space.{key}": entry for key, entry in sweep["space"].items()}
