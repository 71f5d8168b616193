"""A script starts and ends as it does under `python`. None of these imports torch."""

import pytest
from tools.run.commands import both, python

NOTHING = "lockstep: found no training or evaluation loop in this process, so nothing was compiled.\n"
WHO_AM_I = """
import pickle, sys
class Point: pass
for i in range(2):
    Point()
print(sys.argv, sys.path, list(globals()), __file__, __package__, __spec__ and __spec__.name, type(__loader__))
print(type(pickle.loads(pickle.dumps(Point()))) is Point, type(__builtins__), "torch" in sys.modules)
"""


@pytest.mark.parametrize("target", ["pkg/tool.py", "-m pkg.tool", "-m pkg", "pkg"])
def test_a_script_sees_what_python_shows_it(tmp_path, target):
    (tmp_path / "pkg").mkdir()
    for name in ("tool", "__main__"):
        (tmp_path / "pkg" / f"{name}.py").write_text(WHO_AM_I)
    eager, run = both(tmp_path, *target.split(), "--check", "-h", "--", "-m", "x", "--report=a", options=["--check", 3])
    assert (run.returncode, run.stdout, run.stderr) == (0, eager.stdout, NOTHING) and eager.stdout


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(7)",
        "sys.exit('no data')",
        "raise KeyboardInterrupt",
        "open('missing.txt')",
        "import broken",
        "sys.excepthook = lambda kind, error, tb: print(len(traceback.extract_tb(tb))); 1 / 0",
        "x = (",
    ],
)
@pytest.mark.parametrize("target", ["script.py", "-m script"])
def test_a_script_ends_as_under_python(tmp_path, ending, target):
    (tmp_path / "broken.py").write_text("def (:")
    (tmp_path / "script.py").write_text(
        f"import sys, traceback\ndef main():\n    {ending}\nfor i in [1]:\n    main()\n"
    )
    eager, run = both(tmp_path, *target.split())
    assert eager.returncode and (run.returncode, run.stdout) == (eager.returncode, eager.stdout)
    assert run.stderr == eager.stderr + NOTHING


def test_a_run_with_no_training_still_writes_its_report(tmp_path):
    (tmp_path / "script.py").write_text("import os\nos.chdir('/')")
    run = python(tmp_path, "-m", "lockstep", "run", "--report", "page.html", "script.py")
    assert run.stderr.startswith(NOTHING) and "Nothing was compiled" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("missing.py", "can't use missing.py"),
        ("--check -1 script.py", "not a number of calls"),
        ("--memory-budget lots script.py", "not 'lots'"),
        ("--report nowhere/page.html script.py", "a folder that exists"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(tmp_path, arguments, cause):
    (tmp_path / "script.py").write_text("print('started')")
    run = python(tmp_path, "-m", "lockstep", "run", *arguments.split())
    assert (run.returncode, run.stdout) == (2, "") and cause in run.stderr and "Traceback" not in run.stderr


def test_a_bad_interval_in_the_environment_is_refused_before_the_script_starts(tmp_path):
    (tmp_path / "script.py").write_text("print('started')")
    run = python(tmp_path, "-m", "lockstep", "run", "script.py", env={"LOCKSTEP_CHECK": "often"})
    assert (run.returncode, run.stdout) == (2, "") and "LOCKSTEP_CHECK must be a number of calls" in run.stderr
