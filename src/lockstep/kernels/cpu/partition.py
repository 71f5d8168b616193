"""The routine for a `Partition` node."""

from __future__ import annotations

from lockstep.native.ir import I8, I64, PTR, VOID, Module, Variable

NAME = "partition"


def write(module: Module) -> None:
    """The arguments are the addresses of the flags, the order, the ranks and the count, and then the length."""
    f = module.function(NAME, VOID, I64, I64, PTR)
    arguments = f.parameters[2]
    flags, order, ranks, count = (arguments.load(PTR, n) for n in range(4))
    length = arguments.load(I64, 4)
    front, back = Variable(f.constant(0)), Variable(length - 1)
    with f.loop(0, length) as index:
        flagged = flags.load(I8, index).test("ne", 0)
        rank = flagged.select(back.get(), front.get())
        order.store(index, rank)
        ranks.store(rank, index)
        front.set(front.get() + (~flagged).cast("zext", I64))
        back.set(back.get() - flagged.cast("zext", I64))
    count.store(front.get())
