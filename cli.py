"""The installed command: `uda gada ...` is `python gada.py ...`."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("wgan_asc", "gada", "dirtt", "predict", "report", "plot")
USAGE = f"usage: uda {{{','.join(SCRIPTS)}}} [flags]\n`uda SCRIPT --help` lists a script's flags."


def main() -> None:
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if name in ("-h", "--help"):
        print(USAGE)
        return
    if name not in SCRIPTS:
        sys.exit(USAGE)
    here = Path(__file__).parent
    sys.path.insert(0, str(here))  # the scripts say `import data, models`
    del sys.argv[0]
    runpy.run_path(str(here / f"{name}.py"), run_name="__main__")
