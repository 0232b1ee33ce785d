"""report.html: one self-contained page for a run or a sweep. matplotlib and jinja2 are imported only to draw it."""

import os

from raytrain.display import Line, Show
from raytrain.errors import InputError
from raytrain.files import Location
from raytrain.store.folder import RunFolder

PAGE = "report.html"


def report(folder: str | os.PathLike[str] | Location) -> str:
    """Write the page of a run or a sweep into its folder, and return its path. It takes no lock.

    >>> report("exp/digits")
    '/home/me/exp/digits/report.html'
    """
    opened = RunFolder(folder)
    if not opened.root.exists():
        raise InputError(f"'{opened.root.name}' not found (looked in {opened.root.parent})")
    result = opened.read_result() or {}
    if "trials" in result:
        from raytrain.reporting.sweep_page import sweep_page

        page = sweep_page(opened, result)
    elif opened.is_run():
        from raytrain.reporting.run_page import run_page

        page = run_page(opened, result)
    else:
        raise InputError(f"{opened.root} is neither a run nor a sweep; give the folder that the config's output names")
    data = page.encode(errors="replace")
    if opened.read_bytes(PAGE) != data:  # running a finished run again changes nothing in its folder
        opened.write_bytes(PAGE, data)
    return str(opened.root / PAGE)


def report_or_warn(folder: str | Location, show: Show) -> None:
    """The end of a run or sweep. Its models are safe by now, so nothing that goes wrong here may fail it."""
    try:
        show(Line(f"report: {report(folder)}"))
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        show(Line(f"{PAGE} was not written ({reason}); `raytrain report` tries again", warning=True))
