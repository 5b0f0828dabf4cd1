"""`python docs/sweep_picture.py` sweeps the pretrained hopper, and puts its figure and its sentences in the manual."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from metamodel import cli
from metamodel.report.sweep_plots import sweep_figures
from metamodel.report.sweep_tables import verdicts
from metamodel.run.sweeping import read_sweep

DOCS = Path(__file__).parent

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        cli.main(["sweep", "hopper_param", "--out", folder])
        sweep = read_sweep(Path(folder))
    assert sweep
    sweep_figures(sweep)["sweep"].savefig(DOCS / "sweep.png", dpi=100)
    said, page = "".join(f"> - {sentence}\n" for sentence in verdicts(sweep).values()), DOCS / "extrapolation.md"
    page.write_text(re.sub(r"(?m)(^> - .*\n)+", said, page.read_text(encoding="utf-8")), encoding="utf-8")
