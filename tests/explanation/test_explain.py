"""The summary, the details and the page."""

import copy
import os
import re
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import lockstep
from lockstep import explanation, wrappers
from lockstep.explanation import findings

pytestmark = pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")


def gathered(compiled):
    return findings.gather("step", wrappers.dispatcher_of(compiled))


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def two_layers(x, first, second):
    wide = torch.tanh(x @ first)
    narrow = wide @ second
    narrow.square().mean().backward()


def weights():
    return torch.randn(8, 512, requires_grad=True), torch.randn(512, 5, requires_grad=True)


def test_the_peak_and_what_is_alive_follow_the_latest_sizes():
    step, parameters = lockstep.compile(two_layers), weights()
    for rows in (64, 32, 48, 100, 200):
        step(torch.randn(rows, 8), *parameters)
        if rows >= 100:
            found, wide = gathered(step), rows * 512 * 4
            assert lockstep.stats(step).compiled
            assert 2 * wide <= found.memory.peak < 2.2 * wide  # the activation and its gradient
            assert {each.line.line for each in found.memory.alive[:2]} == {
                line_of(two_layers, 1),
                line_of(two_layers, 3),
            }
            assert sum(each.bytes for each in found.memory.alive) == found.memory.peak
            assert sum(found.time_by_line.values()) == pytest.approx(1)


def test_the_peak_fits_the_arena_and_nearly_fills_it():
    step, parameters = lockstep.compile(two_layers), weights()
    for _ in range(3):
        step(torch.randn(100, 8), *parameters)
    arena = int(re.findall(r"arena: (\d+)", lockstep.explain(step, details=True))[0])
    assert 0.9 * arena <= gathered(step).memory.peak <= arena


def test_what_a_forward_saves_is_alive_during_its_backward():
    model = lockstep.compile(nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 4)))
    for _ in range(3):
        model(torch.randn(100, 8)).sum().backward()
    assert lockstep.stats(model).compiled and gathered(model).memory.peak >= 2 * 100 * 512 * 4


@pytest.fixture(scope="module")
def troubled():
    first, second = weights()
    settings = {"name": "sum"}

    def step(x):
        os.getppid()
        wide = torch.tanh(x @ first)
        os.getpid()  # </code><script>alert("&amp;")</script>
        loss = getattr(wide @ second, settings["name"])()
        loss.backward()

    compiled = lockstep.compile(step)
    for settings["name"] in ("sum", "sum", "mean", "mean"):
        compiled(torch.ones(100, 8))
    assert lockstep.stats(compiled).compiled
    return compiled, step


def test_the_summary_is_a_string_that_fits_a_screen(troubled):
    compiled, step = troubled
    text = lockstep.explain(compiled)
    assert isinstance(text, str) and copy.deepcopy(text) == text and len(text.splitlines()) <= 36
    in_order = (
        "4 calls, 3 compilations",
        "ran compiled: 2 graphs, 3 breaks",
        f"test_explain.py:{line_of(step, 3)}  os.getpid()",
        "Separates the forward pass from backward",
        "Move it",
        "Costs next to nothing",
        f"test_explain.py:{line_of(step, 4)}  loss =",
        "was 'sum', and is now 'mean'",
        "Intermediate values peak at",
        "Slowest kernels, estimated",
    )
    assert re.search(".*".join(map(re.escape, in_order)), text, re.DOTALL), text
    details = lockstep.explain(compiled, details=True)
    assert all(part in details and part not in text for part in ("guard: ", "arena: ", "| kernel "))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_no_other_file_and_keeps_source_as_text(troubled, tmp_path):
    text = lockstep.explain(troubled[0])
    text.save(tmp_path / "page.html")
    saved, cell = Page((tmp_path / "page.html").read_text()), Page(text._repr_html_())
    assert "html" in saved.tags and "html" not in cell.tags
    for page in (saved, cell):
        assert "svg" in page.tags and not page.tags & {"script", "link"} and not page.attributes & {"src", "href"}
        assert '        os.getpid()  # </code><script>alert("&amp;")</script>' in page.text


def test_one_page_for_several_steps_of_which_one_has_not_run(troubled):
    page = Page(explanation.page_of({"<train>": troubled[0], "evaluate": lockstep.compile(abs)}))
    assert re.search("<train>.*4 calls.*evaluate.*0 calls", page.text, re.DOTALL)
