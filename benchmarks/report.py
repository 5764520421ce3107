"""Turns measured times into JSON, a Markdown table and plots."""

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

OURS = "pallasnorm"
_PASSES = ("forward", "backward", "both")


def entry(
    case: Case,
    suite: str,
    times: dict[str, dict[str, float]],
    failures: dict[str, str],
    roof: float,
) -> dict[str, Any]:
    def figures(which: str, microseconds: float) -> dict[str, float]:
        speed = case.bytes[which] / microseconds / 1e6
        return {
            "us": round(microseconds, 2),
            "tb_per_s": round(speed, 3),
            "of_roof": round(speed / roof, 3),
        }

    return {
        "case": str(case),
        "suite": suite,
        "bytes": case.bytes,
        "forward_flops": case.flops,
        "contenders": {
            name: {p: figures(p, us) for p, us in own.items()} for name, own in times.items()
        },
        "failures": failures,
    }


def save(run: dict[str, Any], folder: Path) -> None:
    """Writes the cases so far, so that a run that is stopped keeps them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernels.json").write_text(as_json(run))


def write(run: dict[str, Any], folder: Path) -> str:
    """Returns the table."""
    save(run, folder)
    (folder / "kernels.md").write_text(text := table(run))
    _plot_widths(run, folder / "bandwidth.png")
    _plot_headline(run, folder / "headline.png")
    return text


def as_json(run: dict[str, Any]) -> str:
    """With a line for each case, so that a new run changes few lines."""
    head = json.dumps({name: value for name, value in run.items() if name != "cases"})
    rows = ",\n".join(map(json.dumps, run["cases"]))
    return f'{head[:-1]}, "cases": [\n{rows}\n]}}\n'


def table(run: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        "# Kernel times",
        "",
        f"{run['device']}, with a roof of {run['roof_tb_per_s']:.2f} TB/s. {versions}.",
        f"Written by `{run['command']}`.",
        "",
        "Times are microseconds, forward / forward + backward. Our bandwidth and share of the roof",
        "are forward / backward / both. The last column is the fastest peer's time over ours.",
    ]
    for suite in dict.fromkeys(row["suite"] for row in run["cases"]):
        rows = [row for row in run["cases"] if row["suite"] == suite]
        names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
        header = ["case", *names, "TB/s", "% of roof", "speed-up"]
        lines += ["", f"## {suite}", "", _row(header), _row(["---"] * len(header))]
        lines += [_row([row["case"], *_cells(row, names)]) for row in rows]
        if means := _geometric_means(rows, names):
            lines += ["", f"Geometric mean of the speed-up, forward / backward / both: {means}."]
    problems = [(n, why, row["case"]) for row in run["cases"] for n, why in row["failures"].items()]
    if problems:
        lines += ["", "## Missing or failed", ""]
        for name, why in dict.fromkeys(problem[:2] for problem in problems):
            cases = [problem[2] for problem in problems if problem[:2] == (name, why)]
            lines.append(
                f"- {name}, {cases[0] if len(cases) == 1 else f'{len(cases)} cases'}: {why}"
            )
    return "\n".join(lines) + "\n"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cells(row: dict[str, Any], names: list[str]) -> list[str]:
    found, shown = row["contenders"], ("forward", "both")
    ours, peers = found.get(OURS, {}), [own for name, own in found.items() if name != OURS]
    times = [[f"{found[n][p]['us']:.1f}" for p in shown if p in found.get(n, {})] for n in names]
    speeds = [f"{ours[p]['tb_per_s']:.2f}" for p in _PASSES if p in ours]
    shares = [f"{100 * ours[p]['of_roof']:.0f}" for p in _PASSES if p in ours]
    gains = [
        f"{min(own[p]['us'] for own in peers) / ours[p]['us']:.2f}"
        for p in shown
        if p in ours and peers
    ]
    return [" / ".join(cell) for cell in (*times, speeds, shares, gains)]


def _geometric_means(rows: list[dict[str, Any]], names: list[str]) -> str:
    def over(name: str) -> str:
        pairs = [
            (c[name], c[OURS]) for row in rows if {name, OURS} <= (c := row["contenders"]).keys()
        ]
        ratios = [[max(a[p]["us"], 0.01) / b[p]["us"] for a, b in pairs if p in b] for p in _PASSES]
        return " / ".join(f"{statistics.geometric_mean(r):.2f}" for r in ratios if r)

    return "; ".join(
        f"{means} over {name}" for name in names if name != OURS and (means := over(name))
    )


def _figure(rows: int, columns: int, size: tuple[float, float]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _plot_widths(run: dict[str, Any], path: Path) -> None:
    """Bandwidth against width, for nvFuser's RMSNorm grid."""
    grid = [
        (Case.parse(r["case"]), r["contenders"]) for r in run["cases"] if "row_grid" in r["suite"]
    ]
    if not (panels := sorted({(case.shape[0], case.dtype) for case, _ in grid})):
        return
    figure, axes = _figure(2, len(panels), (3.4 * len(panels), 6))
    for column, (rows, dtype) in enumerate(panels):
        own = [(c.shape[1], found) for c, found in grid if (c.shape[0], c.dtype) == (rows, dtype)]
        for ax, which in zip(axes[:, column], ("forward", "backward"), strict=True):
            for name in dict.fromkeys(name for _, found in grid for name in found):
                points = [(w, found[name][which]["tb_per_s"]) for w, found in own if name in found]
                style = {"color": "black", "linewidth": 2.5} if name == OURS else {"linewidth": 1}
                ax.plot(*zip(*sorted(points), strict=True), marker=".", label=name, **style)
            ax.axhline(run["roof_tb_per_s"], color="grey", linestyle=":")
            ax.set(
                title=f"{which}, {rows} rows, {dtype}", xlabel="width", ylabel="TB/s", xscale="log"
            )
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.suptitle(f"RMSNorm on an {run['device']}; the dotted line is the roof")
    figure.savefig(path, dpi=80)


def _plot_headline(run: dict[str, Any], path: Path) -> None:
    """The first case of each op that has a backward pass."""
    first: dict[str, Any] = {}
    for row in run["cases"]:
        if {OURS, "xla"} <= row["contenders"].keys() and "both" in row["contenders"][OURS]:
            first.setdefault(row["case"].split(":")[0], row["contenders"])
    if not first:
        return
    shares = [{n: 100 * own["both"]["of_roof"] for n, own in c.items()} for c in first.values()]
    bars = {
        OURS: ("#0b5394", [s[OURS] for s in shares]),
        "fastest peer": ("#9fc5e8", [max(v for n, v in s.items() if n != OURS) for s in shares]),
        "XLA": ("#b7b7b7", [s["xla"] for s in shares]),
    }
    figure, [[ax]] = _figure(1, 1, (11, 4))
    for i, (label, (colour, heights)) in enumerate(bars.items()):
        ax.bar(
            [x + 0.27 * (i - 1) for x in range(len(first))],
            heights,
            0.27,
            color=colour,
            label=label,
        )
    ax.set_xticks(range(len(first)), list(first), rotation=50, ha="right", rotation_mode="anchor")
    ax.margins(x=0.01)
    ax.set(
        ylabel="% of the memory roof",
        ylim=(0, 115),
        title=f"Forward + backward on an {run['device']}",
    )
    ax.legend(ncols=3, loc="upper right")
    figure.savefig(path, dpi=90)
