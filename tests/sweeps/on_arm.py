"""Runs an aarch64 Linux Python under QEMU, with this script's arguments: `python3 tests/sweeps/on_arm.py -m pytest`.

The first run installs that Python from conda-forge and the packages from PyPI, about 6 GB in all, into the folder that
`LOCKSTEP_TEST_ARM_HOME` names. This script needs only the standard library.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("LOCKSTEP_TEST_ARM_HOME", "~/.cache/lockstep-arm")).expanduser().resolve()
PREFIX, PACKAGES = HOME / "env", HOME / "site"
SYSTEM = PREFIX / "aarch64-conda-linux-gnu" / "sysroot"  # QEMU looks here first for any absolute path
PYTHON, GLIBC_MINOR = "3.11", 28
FOR_TESTS = ["transformers>=5", "pytest>=8"]
SOURCES = {"qemu-aarch64": "the package qemu-user of Debian or Ubuntu", "micromamba": "https://mamba.readthedocs.io"}

# A Neoverse N1, as in Graviton2: the main ID register, and what Linux says of it.
CPU, IDENTITY = "neoverse-n1", 0x414FD0C1
DESCRIPTION = {
    "Features": "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp",
    "CPU implementer": hex(IDENTITY >> 24),
    "CPU architecture": 8,
    "CPU variant": hex(IDENTITY >> 20 & 0xF),
    "CPU part": hex(IDENTITY >> 4 & 0xFFF),
    "CPU revision": IDENTITY & 0xF,
}


def tool(name):
    return shutil.which(name) or sys.exit(f"Emulating ARM needs {name}, which is not on PATH: see {SOURCES[name]}")


def install(requirements):
    print(f"Installing an aarch64 Python and its packages into {HOME}", flush=True)
    system = [f"python={PYTHON}", f"sysroot_linux-aarch64=2.{GLIBC_MINOR}", "libstdcxx", "libgomp"]
    conda = [tool("micromamba"), "create", "--yes", "--quiet", "--no-pyc", "--prefix", PREFIX]
    conda += ["--platform=linux-aarch64", "--override-channels", "--channel=conda-forge"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", "--upgrade"]
    pip += [f"--target={PACKAGES}", f"--python-version={PYTHON}", "--platform=manylinux2014_aarch64"]
    pip += [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, GLIBC_MINOR + 1)]
    for command in (conda + system, pip + requirements):
        if subprocess.run(command, env=os.environ | {"CONDA_OVERRIDE_GLIBC": f"2.{GLIBC_MINOR}"}).returncode:
            sys.exit(f"Could not install the aarch64 environment: {' '.join(map(str, command))}")


def describe_processors():
    """PyTorch and LLVM read these files, and would otherwise be given the host's."""
    lines = "".join(f"{key}\t: {value}\n" for key, value in DESCRIPTION.items())
    numbers = range(os.cpu_count())
    files = {f"sys/devices/system/cpu/cpu{n}/regs/identification/midr_el1": f"{IDENTITY:#018x}\n" for n in numbers}
    files["proc/cpuinfo"] = "".join(f"processor\t: {n}\n{lines}\n" for n in numbers)
    for name, text in files.items():
        (SYSTEM / name).parent.mkdir(parents=True, exist_ok=True)
        (SYSTEM / name).write_text(text)


def main():
    qemu = tool("qemu-aarch64")
    requirements = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"] + FOR_TESTS
    record = HOME / "installed.txt"
    if not record.exists() or record.read_text().splitlines() != requirements:
        install(requirements)
        record.write_text("\n".join(requirements))
    describe_processors()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling torch's sources in each run would take minutes
    os.environ["PYTHONPYCACHEPREFIX"] = str(HOME / "pyc")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (PROJECT / "src", PROJECT / "tests", PACKAGES)))
    guest = ["-cpu", CPU, "-L", SYSTEM, "-E", f"LD_LIBRARY_PATH={PREFIX / 'lib'}", PREFIX / "bin" / f"python{PYTHON}"]
    os.execv(qemu, [qemu, *guest, *sys.argv[1:]])


if __name__ == "__main__":
    main()
