"""The arguments that several commands take."""

import atexit
import gc
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain.errors import InputError

if TYPE_CHECKING:
    from raytrain.config import Config
    from raytrain.config.compat.paddlex import Action

# A list, so that `load_config` can name the cure for a `key=value` that lacks its -o.
ConfigFile = Annotated[list[str], typer.Argument(metavar="CONFIG", help="A YAML or JSON config.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("-o", "--override", metavar="KEY=VALUE", help="Change a config key, such as train.epochs=5."),
]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Prefix = Annotated[str | None, typer.Option(metavar="MODULE", help="Only this part of the model, such as gen.")]
Weights = Annotated[str | None, typer.Option(metavar="FILE", help="Default: the weights that the run ended with.")]
TaskClass = Annotated[str | None, typer.Option(metavar="FILE:CLASS", help="The task, if its file has moved.")]


def load_config(paths: list[str], overrides: list[str] | None) -> "tuple[Config, Action]":
    """The config that `ConfigFile` and `Overrides` give, and what its file asks `raytrain train` to do."""
    if len(paths) > 1:
        raise InputError(f"'{paths[1]}' is one argument too many; give one config, and -o before each key=value")
    from raytrain.config.loading import read_file
    from raytrain.config.schema import Config, checked

    try:
        config = read_file(Config, paths[0], overrides or ())
        return checked(Config, config), config.action
    except InputError:
        # Python's last collections take a tenth of this answer's time, and no code of the user's has left any work.
        atexit.register(gc.freeze)
        raise
