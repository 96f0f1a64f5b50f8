"""A comparison as one HTML page, which loads nothing and runs no script. All its text goes through `escaped`."""

from collections.abc import Sequence

from rollick import catalogue
from rollick.experiments.comparison.charts import curves_chart, escaped, scores_chart, swatch
from rollick.experiments.comparison.report import Comparison
from rollick.experiments.comparison.wording import counted, failure_in_words, number

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2127; background: #fff; max-width: 1160px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.6em } h2 { font-size: 1.15em; margin-top: 1.8em }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .35em .8em; border-bottom: 1px solid #dde1e6; text-align: right; white-space: nowrap }
th:first-child, td:first-child, .runs td:last-child, .runs th:last-child { text-align: left; white-space: normal;
  min-width: 7em }
.charts { display: flex; flex-wrap: wrap; gap: 1em 2em } .charts > svg { flex: 1 1 420px; max-width: 560px }
.legend { display: flex; flex-wrap: wrap; gap: 0 1.5em } .swatch { width: 28px; height: 10px; margin-right: .5em }
svg text { font-size: 13px; fill: #4a535e } svg .name { fill: #1c2127 } .grid { stroke: #e6e9ed }
.threshold { stroke: #4a535e; stroke-dasharray: 3 4 } .aside { color: #4a535e }
"""


def page(comparison: Comparison) -> str:
    """The text of report.html."""
    entrants = comparison.ranked
    title = escaped(
        f"{comparison.env}: {counted(len(entrants), 'entrant')} on {counted(len(entrants[0].runs), 'seed')}"
    )
    head, *rows = comparison.table()
    cells = [[swatch(index) + escaped(row[0]), *map(escaped, row[1:])] for index, row in enumerate(rows)]
    parts = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title>\n<style>{_STYLE}</style>\n</head>\n<body>\n<h1>{title}</h1>",
        _aside(" ".join(comparison.legend().splitlines())),
        _table(head, cells, "entrants"),
        _list([*map(str, comparison.pairs), *comparison.notes()]),
        *_charts(comparison),
        "<h2>Runs</h2>",
        _list([f"{entrant.name}: settings from {entrant.origin}." for entrant in entrants]),
        _runs_table(comparison),
        _aside(f"Made by Rollick {catalogue.VERSION}."),
        "</body>\n</html>\n",
    ]
    return "\n".join(parts)


def _charts(comparison: Comparison) -> list[str]:
    entrants = comparison.ranked
    parts = []
    against_steps = curves_chart(entrants, "steps")
    if against_steps is not None:
        caption = (
            f"The mean return of the {comparison.averaged_episodes()}: the IQM over the seeds, in its 95% interval."
        )
        if comparison.threshold is not None:
            caption += " The dotted line is the threshold."
        drawn = {index: each.name for index, each in enumerate(entrants) if any(run.curve for run in each.runs)}
        legend = "".join(f"<span>{swatch(index)}{escaped(name)}</span>" for index, name in drawn.items())
        parts += ["<h2>Learning curves</h2>", _aside(caption), f'<div class="legend">{legend}</div>']
        parts.append(f'<div class="charts">\n{against_steps}\n{curves_chart(entrants, "seconds")}\n</div>')
    scores = scores_chart(entrants)
    if scores is not None:
        parts += ["<h2>Scores</h2>", _aside("A dot is a run. The upright line is the IQM, and the bar its interval.")]
        parts.append(f'<div class="charts">\n{scores}\n</div>')
    return parts


def _runs_table(comparison: Comparison) -> str:
    rows = []
    for entrant in comparison.ranked:
        for run in entrant.runs:
            score = "-" if run.score is None else number(run.score)
            seconds = f"{run.curve[-1].seconds:,.1f}" if run.curve else "-"
            place = run.folder.relative_to(comparison.folder).as_posix()
            if run.error is not None:
                place += f" (failed: {failure_in_words(run.error)})"
            rows.append([escaped(cell) for cell in (entrant.name, str(run.seed), score, seconds, place)])
    return _table(["entrant", "seed", "score", "seconds", "folder"], rows, "runs")


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], kind: str) -> str:
    """A table whose `head` is text, and whose `rows` are HTML."""
    lines = ["".join(f"<th>{escaped(cell)}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="wide"><table class="{kind}">\n{body}\n</table></div>'


def _list(sentences: Sequence[str]) -> str:
    return "\n".join(["<ul>", *(f"<li>{escaped(sentence)}</li>" for sentence in sentences), "</ul>"])


def _aside(text: str) -> str:
    return f'<p class="aside">{escaped(text)}</p>'
