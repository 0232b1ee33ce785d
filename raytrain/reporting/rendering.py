"""The templates. Everything that goes into one is escaped, but for the charts' own markup."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from raytrain import __version__
from raytrain.reporting import wording


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.j2").render(version=__version__, **values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raytrain.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else wording.shareable(str(value)),
    )
    environment.filters.update(
        number=wording.number, setting=wording.setting, duration=wording.duration, moment=wording.moment
    )
    return environment
