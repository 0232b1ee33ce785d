"""The steps that were not finite or whose loss spiked, from a run's events."""

from dataclasses import dataclass

from raytrain.reporting.timeline import Events, not_undone

MAX_SHOWN = 100


@dataclass(frozen=True)
class OddStep:
    step: int
    epoch: int
    problem: str
    ids: list[str]
    more_records: int
    limited: bool  # so many came that some after it may not have been named


def odd_steps(events: Events) -> list[OddStep]:
    return [
        OddStep(
            event["step"],
            event["epoch"],
            event["problem"],
            event["ids"],
            event["records"] - len(event["ids"]),
            event["limited"],
        )
        for event in not_undone(events, "odd_step")
    ]
