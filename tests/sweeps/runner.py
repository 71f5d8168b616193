"""Runs a long list of cases in a child process, so that a crash costs one case, and logs each so that it can resume."""

import argparse
import json
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

FAILURES = ("wrong", "error", "crash")
_BUSY_SECONDS, _WAITING_SECONDS = 300, 3600  # for a case. On a loaded machine the clock says little


def parser(description, log):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--log", type=Path, default=Path("runs") / log, help="cases already in it are not run again")
    options.add_argument("--only", default="", metavar="REGEX", help="run the cases whose names match")
    options.add_argument("--again", default="", metavar="REGEX", help="run again the cases whose log lines match")
    options.add_argument("--seconds", type=float, default=float("inf"), help="start no case after this long")
    return options


def verdict(run):
    """What `run` returns, or the failure that it raises."""
    try:
        return run()
    except AssertionError as error:
        inside = "lockstep" in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts[-4:]
        return {"outcome": "error" if inside else "wrong", "detail": _describe(error)}
    except Exception as error:
        return {"outcome": "error", "detail": _describe(error)}


def _describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:400]} ({Path(frame.filename).name}:{frame.lineno})"


def read(log):
    """The latest record of each case. One that was started and never finished has crashed."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {record["case"]: record for record in map(json.loads, lines)}


def sweep(cases, options):
    """`cases` maps names to functions that return a JSON object. Returns the records of those that have been run."""
    cases = {name: run for name, run in cases.items() if re.search(options.only, name)}
    deadline = time.monotonic() + options.seconds
    options.log.parent.mkdir(parents=True, exist_ok=True)
    if options.again:
        records = read(options.log).items()
        lines = [(name, json.dumps(record) + "\n") for name, record in records]
        options.log.write_text(
            "".join(line for name, line in lines if not (name in cases and re.search(options.again, line)))
        )
    while True:
        done = read(options.log)
        pending = [name for name in cases if name not in done]
        if not pending or time.monotonic() > deadline:
            print(f"{len(cases) - len(pending)} of {len(cases)} cases are in {options.log}", flush=True)
            return {name: done[name] for name in cases if name in done}
        if (child := os.fork()) == 0:
            try:
                _work({name: cases[name] for name in pending}, options.log, deadline)
            finally:
                os._exit(0)
        os.waitpid(child, 0)


def _work(cases, log, deadline):
    with log.open("a", buffering=1) as lines:
        for name, run in cases.items():
            if time.monotonic() > deadline:
                return
            print(json.dumps({"case": name, "outcome": "crash", "detail": "the process died or hung"}), file=lines)
            signal.setitimer(signal.ITIMER_PROF, _BUSY_SECONDS)
            signal.alarm(_WAITING_SECONDS)
            print(json.dumps({"case": name, **verdict(run)}), file=lines)


def finish(failures):
    for failure in failures:
        print(failure)
    print(f"{len(failures)} failures")
    sys.exit(1 if failures else 0)
