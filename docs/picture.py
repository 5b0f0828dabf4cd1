"""`python docs/picture.py` draws the manual's plots from results/."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure
from refresh import RESULTS, ROOT, groups_of

from metamodel.report.drawing import GREY, ORACLE, WIDE, label, legend, looks, panels
from metamodel.report.statistics import mean_over_seeds
from metamodel.report.study_cells import Group, by_family
from metamodel.report.study_plots import draw_learning
from metamodel.storage import read_json


def learning(groups: list[Group]) -> Figure:
    figure, axes = panels(WIDE if groups[1:] else 0.6 * WIDE, 3.2, len(groups))
    sac = read_json(RESULTS / "benchmarks.json", "benchmarks")["scratch"]["figures"]
    for ax, group in zip(axes, groups, strict=True):
        draw_learning(ax, [replace(group, variant="metamodel")], ["metamodel"])
        means = [figure[0] for name, figure in sac.items() if name.startswith(f"{group.env},")]
        ax.plot(means, ".:", color=GREY, label="SAC from scratch")
    legend(figure, columns=3)
    return figure


def baselines() -> Figure:
    """A dot is the mean over runs, and a line its 95% interval."""
    groups = groups_of("default+methods")
    families = {name: some for name, some in by_family(groups).items() if len(some) > 1}
    figure, axes = panels(WIDE, 8.5, 3, 3)
    styles = looks({name for group in groups for name in group.conditions})
    for ax, (family, some) in zip(axes, families.items(), strict=False):
        for shift, (condition, look) in enumerate(styles.items()):
            for place, group in enumerate(some):
                if runs := group.rows(condition):
                    mean, low, high = mean_over_seeds([row["return"] for row in runs])
                    ax.plot(
                        mean, y := place + 0.2 * shift - 0.25, look.marker, color=look.colour, ms=4, label=look.label
                    )
                    ax.plot([low, high], [y, y], color=look.colour, alpha=0.4, scalex=False)
            if condition != "behavior_ood" and (runs := some[-1].rows(condition)):
                ax.axvline(np.mean([row["oracle_return"] for row in runs]), ls="--", **ORACLE | {"color": look.colour})
        ax.set_yticks(range(len(some)), [g.cells[0]["method"] if g.cells[0]["model_free"] else "ours" for g in some])
        ax.invert_yaxis()
        ax.locator_params("x", nbins=4)
        label(ax, family, "return")
    legend(figure, columns=4)
    return figure


if __name__ == "__main__":
    curves = {group.env: group for group in groups_of("default") if len(group.episodes) > 1}
    figures = {"curves": learning([*curves.values()]), "crippled": learning([curves["cheetah_crippled"]])}
    figures["baselines"] = baselines()
    for name, figure in figures.items():
        figure.savefig(ROOT / "docs" / f"{name}.png", dpi=100)
