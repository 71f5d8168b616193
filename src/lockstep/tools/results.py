"""Writes a command's output folder. `docs/formats.md` describes `result.json`, which is a stored format."""

from __future__ import annotations

import json
import math
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lockstep.tools.usage import UsageError

FORMAT = 1
_FILES = ("result.json", "report.html")
_PACKAGES = {"lockstep": "torch-lockstep", "llvmlite": "llvmlite", "transformers": "transformers", "timm": "timm"}


def output_folder(asked: Path | None, command: str, files: Sequence[str] = _FILES) -> Path:
    """Create the folder and try writing there now, so that no run is lost for want of a place to put it."""
    folder = asked or Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"can't make the output folder {folder}: {error.strerror}") from error
    for name in files:
        require_writable(folder / name)
    return folder


def require_writable(path: Path) -> None:
    """Permissions don't tell: root has them all, and a disk may be full or read-only."""
    if path.is_dir():
        raise UsageError(f"can't write {path}: it is a folder")
    with _writing(path) as partial:
        partial.write_text("\n")


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Gives a temporary name beside `path`."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def header(command: str, seed: int, device: torch.device) -> dict[str, Any]:
    """The fields that every result starts with."""
    return {
        "format": FORMAT,
        "command": command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "versions": _versions(),
        "hardware": {
            "cpu": _cpu_name(),
            "vectors": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "system": f"{platform.system()} {platform.machine()}",
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        },
    }


def write_result(folder: Path, result: dict[str, Any]) -> None:
    write_whole(folder / "result.json", json.dumps(_finite(result), indent=1, allow_nan=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    """Replace the file in one move, so that an interruption leaves the old text or the new."""
    with _writing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        partial.replace(path)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name, distribution in _PACKAGES.items():
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(distribution)
    return versions


def _cpu_name() -> str:
    """PyTorch shortens an x86 processor's name. On ARM and on macOS it is the only source."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return named[1] if named else torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
