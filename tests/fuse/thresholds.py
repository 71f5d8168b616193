"""Lowers every size threshold, so that toy programs take the paths that real models do, and notes which passes fire."""

from weakref import WeakValueDictionary

from lockstep.fuse import assemble, chunks, fusion, hoist, waves
from lockstep.kernels.cpu import attention, blas, generate, products, routines, schedule
from lockstep.passes import emitter, live_rows, padding, recompute, sparse_rows
from lockstep.passes.rules import convolution, pooling, winograd
from lockstep.program import memory, native, runner

LOWERED = {
    assemble: {"LONG": 16 * 100},  # a varying size of 100 counts as long
    attention: {"_WORK_PER_THREAD": 64},
    blas: {"_SMALL": 512, "_FLOPS_PER_THREAD": 512},
    chunks: {"_FEWEST_ROWS": 5, "_FEWEST_ELEMENTS": 0},
    convolution: {"_FEWEST_IN_GROUP": 2, "_SMALL_WEIGHTS": 100, "_LARGE_IMAGE": 16},
    emitter: {"_LONG_ROW": 96, "_PART_OF_ROW": 64, "_MOST_BAND_ROWS": 4},
    generate: {"BLOCK": 48, "_MOST_ON_STACK": 16},
    hoist: {"_SHRINKING": 4},
    live_rows: {"_FEWEST_CLASSES": 2, "_FEWEST_TOKENS": 2},
    memory: {"_WORTH_POOLING": 64},
    padding: {"_FEWEST_TOKENS": 0, "_FEWEST_PACKED": 0},
    pooling: {"_FEWEST_LANES": 2},
    products: {"_WORK_PER_THREAD": 512},
    recompute: {"_FEWEST_BYTES": 0, "_NEGLIGIBLE": 2},
    schedule: {"BLOCK": 48, "_WORK_PER_THREAD": 64},
    sparse_rows: {"_FEWEST_ELEMENTS": 0, "_SPARSITY": 0},
    waves: {"_FEWEST_THREADS": 0},
    winograd: {"_FEWEST": {2: (8, 1), 1: (4, 1)}},
}


def lower_thresholds(monkeypatch):
    for module, constants in LOWERED.items():
        for name, value in constants.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(routines, "_kernels", WeakValueDictionary())  # their code has the size of a block in it


def watch_passes(monkeypatch):
    """Returns a set that gains the name of each pass that changes a graph."""
    fired = set()

    def spy(module, name, label=None):
        real = getattr(module, name)

        def watched(*args):
            result = real(*args)
            before = args[1] if name in ("run_pass", "hoist") else args[0]
            if contents(result) != contents(before):
                fired.add(label or runner.name_of(args[0]))
            return result

        monkeypatch.setattr(module, name, watched)

    def contents(graph):
        """A pass may make a new loop that is equal to the old one."""
        return [
            (node.reads, node.defines, type(node), getattr(node, "body", None))
            for node in getattr(graph, "nodes", graph)
        ]

    spy(runner, "run_pass")
    spy(fusion, "hoist", "hoist")
    spy(native, "in_chunks", "in_chunks")
    return fired
