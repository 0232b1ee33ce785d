from typing import Annotated

import typer

from raytrain.commands.arguments import ConfigFile, Overrides, load_config
from raytrain.commands.check import check_config
from raytrain.commands.evaluate import evaluate
from raytrain.commands.export import export


def train(
    config: ConfigFile,
    override: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Delete the run in `output` and start anew.")] = False,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume although the config or the data has changed.")
    ] = False,
    from_epoch: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Go back to an epoch that checkpoint.full_every kept. Later files are set aside."
        ),
    ] = None,
) -> str:
    """Train, or resume, then average the n best epochs."""
    loaded, action = load_config(config, override)
    if action.command == "check":
        return check_config(loaded)
    if action.command == "evaluate":
        return evaluate(loaded.output, action.weights)
    if action.command == "export":
        return export(loaded.output, action.format, action.weights)
    from raytrain.cluster.session import started_early

    with started_early(loaded.cluster, loaded.output):
        from raytrain.driver.fit import Trainer

        trainer = Trainer(loaded, overwrite=overwrite, accept_changes=accept_changes, from_epoch=from_epoch)
        return trainer.fit().summary()
