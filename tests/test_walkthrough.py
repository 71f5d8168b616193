"""Runs the step in `docs/walkthrough.md`, and compares each printed block there with what the compiler prints now.

After a deliberate change, `python tests/test_walkthrough.py` rewrites the blocks. Check the prose around them too.
"""

import logging.handlers
import os
import re
from pathlib import Path
from unittest import mock

import lockstep
from lockstep import wrappers
from lockstep.capture.expressions import Guard, Ref, describe
from lockstep.fuse.text import fused_text
from lockstep.graph.text import Names, graph_text
from lockstep.plan.memory import Region, plan_memory
from lockstep.program import pipeline
from lockstep.trace.text import format_trace

DOC = Path(__file__).parents[1] / "docs/walkthrough.md"
BLOCK = re.compile(r"(<!-- printed: (.+?) -->\n```text\n).*?(```\n)", re.DOTALL)
# PyTorch fills in the later arguments of these calls, and its versions may differ in them.
SETTINGS = r"(?m)((?:^backward|ones_like\.default)\([^,]*),.*\)"


def guards_and_effects(compiled):
    """Only those about the step's own objects, because the rest follow PyTorch's source."""
    (segment,) = wrappers.dispatcher_of(compiled).entry.variants
    guards = [step for step in segment.script.guards if isinstance(step, Guard) and not step.explain]
    tests = [f"{describe(each)} {'==' if each.by_value else 'is'} {each.expected!r}" for each in guards]
    own = r"the type of (x|layer|losses) is <class '(?!dict)|\['weight'\]\.grad is|\['momentum'\] != 0|\['lr'\] is"
    calls = [getattr(step, "source", step) for step in segment.script.effects]
    next(step for step in segment.script.effects if isinstance(step, Ref)).alias = "results"
    effects = list(map(describe, calls))
    return {
        "guards": "\n".join(dict.fromkeys(test for test in tests if re.search(own, test))),
        "effects": "\n".join(effect for effect in effects if "['lr']" in effect or "losses" in effect),
    }


def plan_text(graph):
    """Values are named in the order of the launches' text."""
    plan, names = plan_memory(graph), Names(graph)
    lines = []
    for value in (value for node in graph.nodes for value in node.defines):
        region, where = plan.places[value]
        if region is Region.ARENA:
            place = f"the arena, from byte {where}"
        else:
            place = f"the input t{where}" if where < len(graph.tensors) else "a new tensor"
        lines.append(f"{names.text(value)}: {value.nbytes:2} bytes in {place}")
    return "\n".join([*lines, f"arena: {plan.arena_bytes} bytes"])


def printed():
    """Each block's text by its name."""
    source = re.search(r"```python\n(.*?)```", DOC.read_text(), re.DOTALL)[1]
    scope, compiled, compile_trace = {"__name__": "step"}, [], pipeline.compile_through_cache
    logger, log = logging.getLogger("lockstep.passes"), logging.handlers.BufferingHandler(1000)

    def watched(trace, *options):
        compiled.append((trace, compile_trace(trace, *options)))
        return compiled[-1][1]

    level = logger.level
    logger.setLevel(logging.DEBUG)
    try:
        with (
            mock.patch.object(pipeline, "compile_through_cache", watched),
            mock.patch("torch.get_num_threads", lambda: 1),  # more would put the launches in waves
            mock.patch.object(logger, "handlers", [log]),
            mock.patch.dict(os.environ, LOCKSTEP_CACHE_MB="0", LOCKSTEP_CHECK=""),
        ):
            exec(compile(source, "step.py", "exec"), scope)
    finally:
        logger.setLevel(level)
    ((trace, program),) = compiled
    after = dict(record.args for record in log.buffer)  # a pass that runs again replaces its earlier graph
    launches, *kernels = fused_text(program.graph).split("\n\n")
    stats = lockstep.stats(scope["compiled"])
    return guards_and_effects(scope["compiled"]) | {
        "trace": re.sub(SETTINGS, r"\1, ...)", format_trace(trace)),
        "lowered": re.sub(SETTINGS, r"\1, ...)", graph_text(program.lowered.graph)),
        "decomposed": re.sub(r"  # .*", "", after["decompose"]),
        "pruned": re.sub(r"  # .*", "", after["prune"]),
        "kernels": "\n\n".join(kernels),
        "launches": launches,
        "plan": plan_text(program.graph),
        "stats": str(stats),
    }


def regenerated():
    blocks = printed()
    text = BLOCK.sub(lambda found: f"{found[1]}{blocks.pop(found[2]).strip()}\n{found[3]}", DOC.read_text())
    assert not blocks, "these have no place in the page"
    return text


def test_the_printed_blocks_are_what_the_compiler_prints():
    assert DOC.read_text() == regenerated(), "update the page with `python tests/test_walkthrough.py`"


if __name__ == "__main__":
    DOC.write_text(regenerated())
