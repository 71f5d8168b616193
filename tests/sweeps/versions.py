"""Runs the suite on the oldest versions that pyproject.toml allows, and on the newest of everything.

Each has a virtual environment of its own, which uv fills. Other arguments go to pytest.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

from lockstep.capture.interpreter.opcodes import NEWEST_VERSION

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
PYTHONS = {"oldest": PROJECT["requires-python"].removeprefix(">="), "newest": ".".join(map(str, NEWEST_VERSION))}
REQUIREMENTS = [*PROJECT["dependencies"], *chain(*PROJECT["optional-dependencies"].values())]
ALSO_WITH_THE_OLDEST = ["pyarrow<26"]  # for `datasets`. The latest needs NumPy 2, and does not declare that


def install(name, folder):
    """Exact pins, so that a minimum which can't be installed with the others is an error."""
    uv, python = [sys.executable, "-m", "uv"], folder / "bin/python"
    if not python.exists():
        subprocess.run([*uv, "venv", "--seed", "--python", PYTHONS[name], folder], check=True)
    oldest = [*(each.replace(">=", "==") for each in REQUIREMENTS), *ALSO_WITH_THE_OLDEST]
    wanted = oldest if name == "oldest" else REQUIREMENTS
    subprocess.run([*uv, "pip", "install", "--python", python, "--upgrade", "--editable", ROOT, *wanted], check=True)
    subprocess.run([python, "--version"], check=True)
    names = {re.match(r"[\w-]+", each)[0] for each in REQUIREMENTS}
    frozen = subprocess.check_output([*uv, "pip", "freeze", "--python", python], text=True).split()
    print(f"{name}:", *(each for each in frozen if each.partition("==")[0] in names), flush=True)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=PYTHONS)
    parser.add_argument("--folder", type=Path, default=ROOT / "runs/versions", help="for the environments")
    options, for_pytest = parser.parse_known_args()
    failed = []
    for name in [options.only] if options.only else PYTHONS:
        python = install(name, options.folder.absolute() / name)
        if subprocess.run([python, "-m", "pytest", *for_pytest], cwd=ROOT).returncode:
            failed.append(name)
    sys.exit(f"failed on the {' and the '.join(failed)} versions" if failed else 0)


if __name__ == "__main__":
    main()
