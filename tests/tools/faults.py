"""Plants faults in the compiler, for the tests of the tools that have to find them."""

from lockstep.graph.sizes import Size
from lockstep.passes import decompose


def plant(monkeypatch, operator, only_symbolic=False):
    """Make an operator's fused result 1% too large."""

    def rule_for(node, sound=decompose.rule_for):
        if node.op.overloadpacket.__name__ != operator or (only_symbolic and type(node.args[0].shape[0]) is not Size):
            return sound(node)
        return lambda *args: sound(node)(*args) * 1.01

    monkeypatch.setattr(decompose, "rule_for", rule_for)
