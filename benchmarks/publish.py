"""Writes a run's figures, and their chart, into the manual."""

from pathlib import Path

from benchmarks.pools import SUBJECT
from benchmarks.report import Figure, Result, number

PAGE = Path(__file__).parent.parent / "docs/reference/performance.md"


def replace_figures(page: Path, text: str, mark: str = "figures") -> None:
    """Put the text between `<!-- figures -->` and the next `<!-- end -->`."""
    before, opening, rest = page.read_text().partition(f"<!-- {mark} -->\n")
    page.write_text(before + opening + text + rest[rest.index("<!-- end -->") :])


def publish(results: list[Result], setting: str) -> None:
    lines = ["| row | Yatta | against | ratio | also |", "|---|---|---|---|---|"]
    bars = {}
    for result in results:
        baseline = next((each for each in result.figures if each.name == result.baseline), None)
        asides = [each for each in result.figures if each.name[0] == "(" and each is not baseline]
        for ours in (each for each in result.figures if each.name.startswith(SUBJECT)):
            variant = ours.name.removeprefix(SUBJECT).lstrip(",. ")
            title = f"{result.title} ({variant})" if variant else result.title
            against = f"{baseline.name.strip('()')}: {_spread(baseline)}" if baseline else ""
            also = [
                f"{unit}: {number(value)}"
                + (f" against {number(baseline.also[unit])}" if baseline else "")
                for unit, value in ours.also.items()
            ] + [f"{each.name.strip('()')}: {number(each.median)}" for each in asides]
            ratio = f"**{ours.ratio:.2f}x**" if ours.ratio else ""
            cells = f"{title}, {result.unit}", _spread(ours), against, ratio, "; ".join(also)
            lines.append(f"| {' | '.join(cells)} |")
            if ours.ratio and baseline and baseline.name[0] != "(":
                bars[title] = ours.ratio
    text = "\n".join([*lines, "", f"{setting}.", ""])
    replace_figures(PAGE, text)
    _chart(bars)


def _spread(figure: Figure) -> str:
    return f"{number(figure.median)} ({number(figure.least)} to {number(figure.most)})"


def _chart(ratios: dict[str, float]) -> None:
    from matplotlib.figure import Figure as Canvas

    names = sorted(ratios, key=ratios.__getitem__)
    canvas = Canvas(figsize=(9, 0.34 * len(names) + 0.8), layout="constrained")
    axes = canvas.subplots()
    colours = ["#2a7f62" if ratios[name] >= 1 else "#c4453c" for name in names]
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1, color=colours)
    axes.bar_label(bars, [f"{ratios[name]:.2f}x" for name in names], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times as good as the best peer")
    axes.set_xlim(min(1, *ratios.values()) / 4, max(ratios.values()) * 2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(PAGE.with_suffix(".png"), dpi=110, metadata={"Software": None})
