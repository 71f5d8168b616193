"""Pins what users build on: names, signatures, the command's flags, extras, entry points and environment variables.

After a deliberate addition, `python tests/test_public_surface.py` rewrites `public_surface.txt`.
"""

import argparse
import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path
from unittest import mock

import lockstep
from lockstep import cli, compiler, integrations

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_surface.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def names():
    public = [each.name for each in pkgutil.iter_modules(integrations.__path__) if not each.name.startswith("_")]
    for module in (lockstep, *(importlib.import_module(f"{integrations.__name__}.{name}") for name in public)):
        for name in module.__all__:
            value = getattr(module, name)
            if not isinstance(value, type):
                yield f"{module.__name__}.{name}{signature(value)}"
                continue
            yield f"class {module.__name__}.{name}({', '.join(base.__name__ for base in value.__bases__)})"
            for member, method in sorted(vars(value).items()):
                if inspect.isfunction(method) and (member == "__init__" or not member.startswith("_")):
                    yield f"  {member}{signature(method)}"


def options(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command.prog
                yield from options(command)
        elif action.dest != "help":
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            kind = type(action).__name__.strip("_").removesuffix("Action")
            yield f"  {' '.join(action.option_strings) or action.dest}{choices}: {kind}, default {action.default}"


def command_line():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value.run.return_value = "passed"
        cli.main([])
    yield from options(parse.call_args.args[0])
    yield f"exit codes: {cli._EXIT_CODES}"


def package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield f"distribution {project['name']}, extras: {', '.join(sorted(project['optional-dependencies']))}"
    for group, entries in {"scripts": project["scripts"], **project["entry-points"]}.items():
        yield f"{group}: {', '.join(entries)}"
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    yield "environment: " + ", ".join(sorted(set(re.findall(r"\bLOCKSTEP_[A-Z_]+", source))))


def surface():
    return [*names(), *command_line(), *package()]


def test_the_public_surface_is_as_pinned():
    assert surface() == PINNED.read_text().splitlines()


def test_the_integrations_compile_with_the_options_and_defaults_of_the_api():
    assert compiler.compile.__kwdefaults__ == lockstep.compile.__kwdefaults__


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
