from typing import Annotated, Any

import typer

from raytrain.commands.arguments import Overrides, Prefix, TaskClass
from raytrain.display import Display
from raytrain.errors import escaped


def average(
    inputs: Annotated[list[str], typer.Argument(metavar="RUN | FILE...", help="A run, or weight files, best first.")],
    by: Annotated[list[str] | None, typer.Option(metavar="CRITERION", help="Such as valid.loss:min.")] = None,
    n: Annotated[str | None, typer.Option("--n", metavar="3,5", help="How many epochs each average takes.")] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Where the average goes.")] = None,
    prefix: Prefix = None,
    search: Annotated[bool, typer.Option("--search", help="Find the average that validates best.")] = False,
    window: Annotated[str | None, typer.Option(metavar="5-12", help="The mean over these epochs' steps.")] = None,
    task: TaskClass = None,
    override: Overrides = None,
) -> str:
    """Average a run's n best epochs or weight files, or search a run for its best average."""
    from raytrain.driver.average import average

    with Display() as show:
        more: dict[str, Any] = {"search": search, "window": window, "task": task, "overrides": override or ()}
        return "\n".join(map(escaped, average(inputs, out, by=by, n=n, prefix=prefix, show=show, **more)))
