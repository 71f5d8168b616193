"""The native table skips the reads whose word is as it was. No change may get past that."""

import builtins
import gc
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict

import pytest

from lockstep.capture.dispatch import Dispatcher
from lockstep.capture.expressions import Apply, Attribute, Guard, Item, TypeOf
from lockstep.capture.script import Script
from lockstep.native import objects

pytestmark = pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")

PROGRAM = """
class Base:
    gain = 2
    def scale(self, x, by=3, *, plus=1):
        return x * by * self.gain + plus
class OtherBase:
    gain = 7
    def scale(self, x):
        return -x
class Layer(Base):
    pass
class OtherLayer(Base):
    gain = 11
def closure(k):
    return lambda: k
def assign(obj, value):
    obj.size = value

layer = Layer()
layer.size, layer.hooks, layer.table, layer.items = 4, OrderedDict(), {"a": 1, "b": 2}, [1, 2]
layer.order, layer.constant, layer.library = OrderedDict(x=1, y=2), closure(5), ModuleType("library")
layer.library.rate, layer.bound, layer.by_number = 3, layer.scale, {1: None}
counter = layer if BUSY else Layer()  # a dict that every call writes is never skipped
offset, counter.calls = 1, 0

def step(layer):
    counter.calls += 1
    found = [layer.scale(layer.size) + offset, layer.bound(1), layer.constant(), layer.library.rate, abs(-2)]
    found += [hook() for hook in layer.hooks.values()] if layer.hooks else []
    found += [list(layer.table.items()), layer.table.get("c"), list(layer.items), list(layer.order)]
    return [*found, 2 in layer.by_number, getattr(layer, "extra", None), isinstance(layer, Base), counter.calls]
"""

SPECIALISED = "assign(layer, layer.size + 1)"  # after the interpreter has rewritten that store
CHANGES = [
    "layer.size += 1",
    "layer.size = 2.5",
    SPECIALISED,
    "del layer.by_number; Base.by_number = {2: None}",
    "vars(layer)['size'] = 9",
    "vars(layer).update(size=10)",
    "del layer.size; layer.size = 12",
    "layer.extra = 1",
    "vars(layer).pop('extra', None)",
    "layer.__dict__ = vars(layer) | {'size': 13}",
    "kept = vars(layer) | {'size': 14}; layer.__dict__ = {}; layer.__dict__ = dict(kept)",  # reuses its address
    "kept = vars(layer) | {'size': 15}; vars(layer).clear(); vars(layer).update(kept)",
    "layer.__class__ = OtherLayer",
    "layer.gain = 17",
    "layer.scale = abs",
    "Base.gain += 1",
    "Layer.gain = 19",
    "Layer.extra = 2",
    "Layer.__getattr__ = lambda self, name: 3",
    "Layer.size = property(lambda self: 21, lambda self, value: None)",
    "Layer.__bases__ = (OtherBase,)",
    "Base.scale.__defaults__ = (4,)",
    "Base.scale.__kwdefaults__ = {'plus': 5}",
    "Base.scale.__kwdefaults__['plus'] += 1",
    "Base.scale.__code__ = (lambda self, x, by=0, *, plus=0: 23).__code__",
    "layer.bound = OtherLayer().scale",
    "layer.constant.__closure__[0].cell_contents += 1",
    "layer.constant = None; layer.constant = closure(6)",
    "layer.library.rate += 1",
    "layer.library.__class__ = type('Lazy', (ModuleType,), {'__getattribute__': lambda *_: 25})",
    "offset += 1",
    "abs = str",
    "layer.hooks[len(layer.hooks)] = lambda: 1",
    "layer.hooks.clear()",
    "layer.table['a'] = 'text'",
    "layer.table['a'] = layer.table.pop('a', 0)",
    "layer.table.setdefault('c', 3)",
    "layer.table |= {'b': 5}",
    "layer.table and layer.table.popitem()",
    "layer.table.clear()",
    "layer.table = None; layer.table = {'a': 1, 'c': 2}",
    "layer.by_number[2.0] = None",
    "layer.order.move_to_end('x')",
    "layer.items.append(3)",
    "layer.items[0] += 1",
    "layer.items.reverse()",
]


def check(changes, apply=exec, busy=False):
    """Returns the result of each call. The last one after each change is a replay."""
    given = {"OrderedDict": OrderedDict, "ModuleType": types.ModuleType, "BUSY": busy, "__builtins__": builtins}
    plain, compiled, dispatcher, results = dict(given), dict(given), Dispatcher(), []
    dispatcher.may_prefer_eager = False
    module = sys.modules["program_under_test"] = types.ModuleType("program_under_test")  # so classes are constants
    try:
        for change in [PROGRAM, *changes]:
            for world in (plain, compiled):
                world["__name__"] = module.__name__
                apply(change, world)
            vars(module).update(compiled)
            for _ in range(5):
                results.append(dispatcher.run(compiled["step"], (compiled["layer"],), {}))
                assert results[-1] == plain["step"](plain["layer"]), change
            assert dispatcher.latest.compiled and all(segment.script._table for segment in dispatcher.latest.ran)
    finally:
        del sys.modules[module.__name__]
    return results


@pytest.fixture(autouse=True)
def always_a_table(monkeypatch):
    monkeypatch.setattr("lockstep.capture.script._TABLE_FROM", 1)


def on_another_thread(change, world):
    thread = threading.Thread(target=exec, args=(change, world))
    thread.start()
    thread.join()


@pytest.mark.parametrize(("apply", "busy"), [(exec, False), (exec, True), (on_another_thread, False)])
@pytest.mark.parametrize("change", CHANGES)
def test_one_change(change, apply, busy):
    before = {"vars(layer).pop('extra', None)": ["layer.extra = 1"], "layer.hooks.clear()": ["layer.hooks[0] = int"]}
    before[SPECIALISED] = ["for _ in range(100): assign(layer, 4)"]
    results = check([*before.get(change, []), change], apply, busy)
    assert results[-1][:-1] != results[-6][:-1]


@pytest.mark.parametrize("seed", range(20))
def test_random_changes(seed):
    check(random.Random(seed).choices([each for each in CHANGES if "del " not in each and "abs" not in each], k=6))


def reader(key, between=None):
    """A table that reads `root.table[key]`, and the function that gives what it found."""
    script = Script()
    value = script.roots[0]
    for kind, source in ((types.SimpleNamespace, "__dict__"), (dict, "table"), (dict, key)):
        script.guards.append(Guard(TypeOf(value), kind))
        value = script.variable((Item if kind is dict else Attribute)(value, source))
        script.guards += [value, *([Guard(Apply(between, value), None)] if between else [])]
    script.result = value
    run = script.link()
    return lambda root: run(root, None, None)


def test_an_unchanged_dict_is_not_searched_again_for_a_constant():
    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            searches.append(other)
            return str.__eq__(self, other)

    script, table, searches, has_versions = Script(), {Key("a"): None}, [], sys.version_info < (3, 13)
    script.guards += [Guard(TypeOf(script.roots[0]), dict), Guard(Item(script.roots[0], "a"), None)]
    assert all(script.matches(table, None, None) for _ in range(3)) and len(searches) == (1 if has_versions else 3)
    table["b"] = 2
    assert all(script.matches(table, None, None) for _ in range(3)) and len(searches) == (2 if has_versions else 6)


def test_a_read_while_a_replaced_value_is_being_freed():
    """A specialised store frees the old value before it gives the dict a new version."""

    class Value:
        def __del__(self):
            found.append(read(root) is root.table["a"])

    def replace():
        owner.a = Value()

    read, owner, found = reader("a"), Value(), []
    root = types.SimpleNamespace(table={"a": None})
    owner.__dict__ = root.table
    for _ in range(100):
        replace()
        read(root)
    assert found == [True] * 99


def test_this_pythons_fields_are_found():
    names = {types.FunctionType: "__code__", types.MethodType: "__self__", types.CellType: "cell_contents"}
    names |= {type: "__mro__", type("Plain", (), {}): "__dict__", types.ModuleType: "__dict__"}
    assert all(objects.attribute(*pair) for pair in names.items()) and objects.length(OrderedDict)


def test_what_is_remembered_is_not_kept_alive_or_used_after_it_has_gone():
    class Value:
        pass

    read = reader("a")
    for _ in range(50):
        root = types.SimpleNamespace(table={"a": Value()})
        watched = weakref.ref(root.table["a"])
        assert read(root) is read(root) is watched()
        count = sys.getrefcount(root.table)
        read(root)
        leaked = sys.getrefcount(root.table) - count
        assert leaked == 0
        del root
        assert watched() is None


def test_a_walk_that_starts_in_the_middle_of_another():
    """As a second thread's does, wherever a guard runs Python."""
    outer, inner, depth = types.SimpleNamespace(table={"a": 1}), types.SimpleNamespace(table={"a": 2}), []

    def between(_):
        if not depth:
            depth.append(1)
            gc.collect(0)
            assert read(inner) == 2
            depth.clear()

    read = reader("a", between)
    assert [read(outer) for _ in range(3)] == [1, 1, 1]


def test_ctrl_c_in_a_guard_is_not_a_failed_guard():
    def interrupted(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reader("a", interrupted)(types.SimpleNamespace(table={"a": 1}))
