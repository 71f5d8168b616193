"""The `lockstep` command: its options and exit codes. The work is in `lockstep.tools`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from lockstep.tools.usage import UsageError, require

_EXIT_CODES = {"passed": 0, "failed": 1, "bad input": 2, "interrupted": 130}
_LARGEST = {int: 10**9, float: 2 * 10**6}  # the system can't wait for more than 2**31 milliseconds


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lockstep",
        description="Speed up a training script, test the compiler on a model or a machine, or manage its cache.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, add_options, summary in (
        ("run", _run_options, "run a script as python would, with its training and evaluation compiled"),
        ("converge", _converge_options, "train eagerly and compiled from one seed, and compare the loss curves"),
        ("bench", _bench_options, "measure speed, start-up, memory and accuracy against eager and torch.compile"),
        ("doctor", _doctor_options, "describe this machine, and check that a step compiles on it"),
        ("cache", _cache_options, "show or empty the disk cache of compiled programs"),
    ):
        add_options(commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False))
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and options.command != "run":
        sys.stdout.reconfigure(errors="replace")  # a name that the terminal can't show must not cost the report
    try:
        outcome = options.run(options)
    except UsageError as error:
        print(f"lockstep {options.command}: {error}", file=sys.stderr)
        return _EXIT_CODES["bad input"]
    except OSError as error:
        if error.filename is None:
            raise
        print(f"lockstep {options.command}: can't use {error.filename}: {error.strerror}", file=sys.stderr)
        return _EXIT_CODES["bad input"]
    except KeyboardInterrupt:
        return _EXIT_CODES["interrupted"]
    if callable(outcome):  # a script, whose exceptions and exit code are its own
        outcome()
        return 0
    return _EXIT_CODES[outcome]


def _run_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.usage = "%(prog)s [--check N] [--memory-budget SIZE] [--report FILE] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("--check", metavar="N", type=_calls, help="compare each program's first call, and every Nth, with ATen's")
    add("--memory-budget", metavar="SIZE", help='the most memory that a step may use, such as "2GB"')
    add("--report", metavar="FILE", type=Path, help="write a page with the source, its breaks, time and memory")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, and pass it all that follows")
    add("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the script, and its own arguments")


def _run(options: argparse.Namespace) -> Callable[[], None]:
    from lockstep.tools.run import command

    is_module = options.module is not None
    argv = [*options.module, *options.script] if is_module else options.script[options.script[:1] == ["--"] :]
    given = {"check": options.check, "memory_budget": options.memory_budget}
    return command.load(argv, is_module, {k: v for k, v in given.items() if v is not None}, options.report)


def _converge_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_converge)
    add = parser.add_argument
    add(
        "--task",
        choices=("pretrain", "finetune"),
        default="pretrain",
        help="language modelling or classification (default: pretrain)",
    )
    add("--model", metavar="NAME", default="small-bert", help="a Hugging Face name or folder (default: small-bert)")
    add(
        "--data", metavar="PATH", type=Path, help="text, CSV, TSV, JSON or JSON Lines (default: Python's documentation)"
    )
    add("--text-column", metavar="NAME", help="the column with the text (default: found by its name)")
    add("--label-column", metavar="NAME", help="the column with the label (default: found by its name)")
    add("--steps", metavar="N", type=_above_zero(int), default=500, help="training steps (default: 500)")
    add("--batch-size", metavar="N", type=_above_zero(int), help="(default: 32 to pretrain, 16 to finetune)")
    add("--optimizer", type=str.lower, choices=("adamw", "adam", "sgd"), default="adamw", help="(default: adamw)")
    add("--lr", metavar="RATE", type=_above_zero(float), help="peak learning rate (default: by model and optimizer)")
    add("--seed", metavar="N", type=_seed, default=0, help="for weights, batches and dropout (default: 0)")
    _shared_options(parser, "a Lockstep backend, torch.compile or reduce-overhead. Can repeat (default: fuse)")


def _converge(options: argparse.Namespace) -> str:
    require("transformers", "plots")
    from lockstep.tools.converge.settings import Settings

    settings = Settings(
        task=options.task,
        model=options.model,
        data=options.data,
        text_column=options.text_column,
        label_column=options.label_column,
        steps=options.steps,
        batch_size=options.batch_size,
        optimizer=options.optimizer,
        lr=options.lr,
        backends=tuple(dict.fromkeys(options.backend or ["fuse"])),
        amp=options.amp,
        device=options.device,
        seed=options.seed,
    )
    from lockstep.tools.converge.command import converge

    return converge(settings, options.out)


def _bench_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench)
    add = parser.add_argument
    add(
        "targets",
        metavar="TARGET",
        nargs="*",
        help="huggingface, timm, small, file.py:function, or file.py for its jobs (default: the three suites)",
    )
    add("--only", metavar="NAME", action="append", help="run only these models. Can repeat, or list with commas")
    add("--inference", action="store_true", help="run the forward pass alone (default: a whole training step)")
    add("--accuracy", action="store_true", help="also compare outputs, gradients and weights with a float64 run")
    add("--expected", metavar="FILE.csv", type=Path, help="fail if a figure fell past a margin from this file's")
    add("--update", action="store_true", help="write this run's figures to the --expected file")
    add("--rounds", metavar="N", type=_above_zero(int), default=7, help="turns that each runner takes (default: 7)")
    add("--rival-cache", metavar="DIR", type=Path, help="keep torch.compile's caches here, to compile each model once")
    add("--timeout", metavar="S", type=_above_zero(float), default=1800, help="seconds for a process (default: 1800)")
    _shared_options(
        parser,
        "tuned, torch.compile, reduce-overhead or a Lockstep backend. Can repeat "
        "(default: the first two, on CUDA the third, and fuse)",
    )


def _bench(options: argparse.Namespace) -> str:
    require("plots")
    from lockstep.tools.bench.command import Settings, bench, default_backends
    from lockstep.tools.bench.job import Mode

    settings = Settings(
        targets=options.targets,
        only=[name.strip() for names in options.only or [] for name in names.split(",")],
        backends=tuple(dict.fromkeys(options.backend or default_backends(options.device))),
        mode=Mode(options.inference, options.amp, options.device),
        rounds=options.rounds,
        timeout=options.timeout,
        accuracy=options.accuracy,
        expected=options.expected,
        update=options.update,
        rival_cache=options.rival_cache,
    )
    return bench(settings, options.out)


def _doctor_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_doctor)


def _doctor(_: argparse.Namespace) -> str:
    from lockstep.tools.doctor import doctor

    return doctor()


def _cache_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_cache)
    parser.add_argument("action", choices=("info", "clear"))


def _cache(options: argparse.Namespace) -> str:
    from lockstep.tools import cache

    print(cache.info() if options.action == "info" else cache.clear())
    return "passed"


def _shared_options(parser: argparse.ArgumentParser, backend_help: str) -> None:
    add = parser.add_argument
    add("--backend", metavar="NAME", action="append", help=backend_help)
    add("--amp", choices=("bf16", "fp16"), help="autocast to this type (default: float32 throughout)")
    add("--device", metavar="D", default="cpu", help="a torch device (default: cpu)")
    add("--out", metavar="DIR", type=Path, help="for result.json and report.html (default: a new folder in runs/)")


def _above_zero(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value <= _LARGEST[kind]:
            raise argparse.ArgumentTypeError(f"{text} is not a number above zero and at most {_LARGEST[kind]:,}")
        return value

    number.__name__ = kind.__name__  # argparse names the type in its message
    return number


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 to 2**63 - 1")
    return int(text)


def _calls(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a number of calls, or 0 for no checks")
    return int(text)
