"""Shows a command's findings, in the terminal and as one self-contained HTML page.

Every string here may come from a user, so the page escapes them and the terminal and the plots read no markup in them.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import rich.console
import rich.progress
import rich.table

from lockstep.tools.results import write_whole

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#555555"


@dataclass(frozen=True)
class Table:
    """The first `text_columns` are set flush left, and the figures after them flush right."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Page:
    """`findings` are what needs attention, and `summary` is the rest of what was found."""

    title: str
    verdict: str
    findings: Sequence[str]
    summary: Sequence[str] = ()
    tables: Sequence[Table] = ()
    plots: list[Plot] = field(default_factory=list)

    @contextmanager
    def plot(self, title: str, caption: str, height: float = 3.2) -> Iterator[Axes]:
        """Add the plot that is drawn on the axes given."""
        import matplotlib
        from matplotlib.figure import Figure

        style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
        with matplotlib.rc_context(style):
            canvas = Figure(figsize=(6.4, height), dpi=160, layout="constrained")
            axes = canvas.subplots()
            axes.set_axisbelow(True)
            yield axes
            canvas.legend(loc="outside lower center", ncols=3, frameon=False)
            png = io.BytesIO()
            canvas.savefig(png, format="png")
        self.plots.append(Plot(title, caption, png.getvalue()))


def figure(value: object, layout: str = "{}") -> str:
    """A table's cell, with a dash for what was not measured."""
    return "-" if value is None else layout.format(value)


def console(*, stderr: bool = False) -> rich.console.Console:
    terminal = rich.console.Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not terminal.is_terminal:
        terminal.width = 200  # a log has no edge to wrap a table at
    return terminal


@contextmanager
def progress(total: int) -> Iterator[Callable[[str], None]]:
    """Yields `advance(text)`. A terminal gets a bar, and a log gets about ten lines."""
    terminal = console(stderr=True)
    columns = (
        rich.progress.BarColumn(20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    # Drawing only between steps keeps a second thread out of the timings.
    with rich.progress.Progress(
        *columns, console=terminal, auto_refresh=False, transient=True, disable=not terminal.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)

        def advance(text: str) -> None:
            bar.update(task, advance=1, description=text, refresh=True)
            done = int(bar.tasks[0].completed)
            if not terminal.is_terminal and (done == 1 or done % max(1, total // 10) == 0):
                terminal.print(f"{done}/{total}  {text}")

        yield advance


def show(page: Page) -> None:
    terminal = console()
    terminal.print()
    for table in page.tables:
        grid = rich.table.Table(title=table.title, title_justify="left", box=None, pad_edge=False)
        for i, column in enumerate(table.columns):
            grid.add_column(column, justify="left" if i < table.text_columns else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*row)
        terminal.print(grid, "", soft_wrap=False)
    for line in page.summary:
        terminal.print(line)
    terminal.print(page.verdict.upper(), style="bold green" if page.verdict == "passed" else "bold red")
    for finding in page.findings:
        terminal.print(f"  {finding}")


def write_page(folder: Path, page: Page, result: dict[str, Any]) -> None:
    """Write `report.html`, which ends with the settings, hardware and versions of `result`."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("lockstep.tools", ""), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    facts = {
        "Settings": result["settings"] | {"seed": result["seed"], "started": result["started"]},
        "Hardware": result["hardware"],
        "Versions": result["versions"],
    }
    write_whole(folder / "report.html", templates.get_template("page.html").render(page=page, facts=facts))
