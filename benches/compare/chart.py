"""The results as an SVG chart and as a Markdown table."""

from collections.abc import Iterator
from html import escape

from harness import Report

# A measured value, or the reason why there is none.
type Value = float | str
type Panel = tuple[str, str, str, dict[str, Value]]

# A peer with two configurations is shown with the better one for each figure.
ROWS = {
    "haip-gateway": ["haip"],
    "NATS JetStream": ["jetstream", "jetstream-split"],
    "Nchan": ["nchan", "nchan-http"],
    "Socket.IO": ["socketio"],
    "NATS core*": ["nats"],
}
PANELS = [
    ("tokens", "cpu_us_per_frame", "500 token streams", "CPU per frame", "µs"),
    ("tokens", "p99_ms", "500 token streams", "p99 latency", "ms"),
    ("voice", "cpu_us_per_frame", "200 two-way calls", "CPU per chunk", "µs"),
    ("voice", "p99_ms", "200 two-way calls", "p99 latency", "ms"),
    ("burst", "cpu_us_per_frame", "200 streams flat out", "CPU per frame", "µs"),
    ("tokens", "rss_mib", "500 token streams", "memory", "MiB"),
    ("resume", "server_cpu_s", "1,000 clients resume", "CPU", "s"),
    ("idle", "kib_per_connection", "10,000 idle clients", "memory each", "KiB"),
]
MARGIN, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 24, 410, 118, 200, 21
# The chart has its own background, so it stays readable when a page's theme is not the system's.
COLOURS = ".paper {{ fill: {} }} text {{ fill: {} }} .faint {{ fill: {} }} .bar {{ fill: {} }} .bar.ours {{ fill: {} }}"
STYLE = f"""
text {{ font-family: system-ui, sans-serif; font-size: 13px }}
.title, .ours {{ font-weight: 600 }} .faint {{ font-weight: 400 }}
{COLOURS.format("#fff", "#1f2328", "#59636e", "#afb8c1", "#0969da")}
@media (prefers-color-scheme: dark) {{ {COLOURS.format("#0d1117", "#f0f6fc", "#9198a1", "#545d68", "#4493f8")} }}
"""


def build_panels(results: Report) -> Iterator[Panel]:
    """Each measured panel, with every row's value, or the reason why it has none."""
    for workload, figure, title, measure, unit in PANELS:
        if workload in results:
            peers = results[workload]["peers"]
            yield title, measure, unit, {row: find_best_value(peers, names, figure) for row, names in ROWS.items()}


def find_best_value(peers: Report, names: list[str], figure: str) -> Value:
    measured = [peers[name] for name in names if name in peers]
    return min((run[figure] for run in measured if run["sound"]), default="failed" if measured else "not run")


def format_value(value: Value, unit: str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def render_table(results: Report) -> str:
    lines = [["", *ROWS], ["---"] * (len(ROWS) + 1)]
    for title, measure, unit, values in build_panels(results):
        lines.append([f"{title}: {measure}", *(format_value(value, unit) for value in values.values())])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render_chart(results: Report) -> str:
    shown, panel_height = list(build_panels(results)), ROW_HEIGHT * len(ROWS) + 44
    width, bottom = 2 * (MARGIN + PANEL_WIDTH), MARGIN + panel_height * ((len(shown) + 1) // 2)
    machines = "; ".join(sorted({result["machine"] for result in results.values()}))
    notes = [
        "Shorter is better. *Core NATS keeps nothing, so a client that drops loses frames.",
        f"Medians on loopback, with one core for the server: {machines}.",
    ]
    height = bottom + ROW_HEIGHT * len(notes) + MARGIN // 2
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        "<title>The gateway and its peers under the same workloads</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="paper" width="{width}" height="{height}" rx="8"/>',
    ]
    for index, panel in enumerate(shown):
        parts += render_panel(MARGIN + PANEL_WIDTH * (index % 2), MARGIN + 12 + panel_height * (index // 2), *panel)
    parts += [render_text(MARGIN, bottom + 8 + ROW_HEIGHT * line, note, "faint") for line, note in enumerate(notes)]
    return "\n".join([*parts, "</svg>\n"])


def render_panel(x: int, y: int, title: str, measure: str, unit: str, values: dict[str, Value]) -> Iterator[str]:
    yield f'<text class="title" x="{x}" y="{y}">{title}<tspan class="faint"> · {measure}</tspan></text>'
    longest = max((value for value in values.values() if not isinstance(value, str)), default=0) or 1
    for index, (row, value) in enumerate(values.items()):
        baseline, style = y + 4 + ROW_HEIGHT * (index + 1), "" if index else "ours"
        yield render_text(x, baseline, row, style)
        if isinstance(value, str):
            yield render_text(x + LABEL_WIDTH, baseline, value, "faint")
            continue
        length = max(1, round(BAR_WIDTH * value / longest))
        yield f'<rect class="bar {style}" x="{x + LABEL_WIDTH}" y="{baseline - 12}" width="{length}" height="15"/>'
        yield render_text(x + LABEL_WIDTH + length + 6, baseline, format_value(value, unit), style)


def render_text(x: int, y: int, content: str, style: str) -> str:
    return f'<text class="{style}" x="{x}" y="{y}">{escape(content)}</text>'
