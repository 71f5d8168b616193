"""The order of the calls to the CUDA runtime, with that runtime mocked."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from operators.against_eager import agree

from lockstep import torch_private
from lockstep.errors import Rerun, Unsupported
from lockstep.kernels.triton import build
from lockstep.kernels.triton.code import Binary, Source
from lockstep.program.gpu import device as devices
from lockstep.program.gpu import driver
from lockstep.program.gpu.device import Cuda, Device

interpreted = Device._build
H100 = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, max_threads_per_multi_processor=2048)


@pytest.fixture
def runtime(monkeypatch):
    """Logs each call. The functions keep their real signatures."""
    log = mock.MagicMock()
    for name in "current_stream stream graph_pool_handle mem_get_info empty_cache is_current_stream_capturing".split():  # noqa: SIM905
        log.attach_mock(mock.create_autospec(getattr(torch.cuda, name), return_value=mock.MagicMock()), name)
        monkeypatch.setattr(torch.cuda, name, getattr(log, name))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: H100)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: log.side)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: log.graph)
    monkeypatch.setattr(torch_private, "stop_allocating_to_pool", log.stop_allocating)
    return log


def steps(log):
    watched = ("side.wait_stream", "graph.capture_begin", "work", "graph.capture_end", "stop_allocating")
    return [name for name, *_ in log.mock_calls if name in watched]


def test_a_capture_waits_for_the_current_stream_and_takes_its_neighbours_pool(runtime):
    device, beside = Cuda(torch.device("cpu")), mock.Mock()
    assert device.capture(runtime.work, beside) is runtime.graph
    assert steps(runtime) == ["side.wait_stream", "graph.capture_begin", "work", "graph.capture_end"]
    runtime.graph.capture_begin.assert_called_once_with(beside.pool(), capture_error_mode="thread_local")
    runtime.current_stream.return_value.wait_stream.assert_called_once_with(runtime.side)
    assert (device.capability, device.resident_threads) == (90, 132 * 2048)


def test_a_failed_capture_is_ended_and_followed_by_one_that_resets_the_generator(runtime):
    runtime.work.side_effect = RuntimeError("not permitted")
    runtime.stream.return_value.__exit__.return_value = False
    with pytest.raises(RuntimeError, match="not permitted"):
        Cuda(torch.device("cpu")).capture(runtime.work, None)
    again = ["side.wait_stream", "graph.capture_begin", "graph.capture_end"]
    assert steps(runtime)[2:] == ["work", "graph.capture_end", "stop_allocating", *again]


def test_cached_memory_is_given_back_before_a_capture_is_declined(runtime):
    runtime.mem_get_info.side_effect = [(10, 100), (50, 100), (10, 100), (10, 100)]
    device = Cuda(torch.device("cpu"))
    assert [device.has_room(40), device.has_room(40), runtime.empty_cache.call_count] == [True, False, 2]


def test_a_call_inside_the_callers_own_capture_runs_eagerly(runtime):
    runtime.is_current_stream_capturing.return_value = True
    with pytest.raises(Rerun, match="capturing"):
        Cuda(torch.device("cpu")).stream()


@pytest.fixture
def libcuda(runtime, monkeypatch):
    names = ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute")
    library = mock.Mock(**{f"{name}.return_value": 0 for name in names})
    runtime.current_stream.return_value.cuda_stream = 0x7F00_0000_0010
    monkeypatch.setattr(driver, "_library", lambda: library)
    return library


def test_a_launch_passes_a_pointer_to_every_parameter_of_the_cubin(libcuda):
    source = Source("two", "def two(frame, arena):\n    tl.store(frame.to(tl.pointer_type(tl.int64)), arena)\n", 8)
    entry = build.cubin(source, 90).asm["ptx"].partition(".entry")[2].partition(")")[0]
    seen = []

    def launch(function, *args):
        *shape, stream, pointers, _ = args
        seen.extend([shape, stream.value, [ctypes.c_int64.from_address(each).value for each in pointers]])

    libcuda.cuLaunchKernel = launch
    driver.Function(build.binary(source, 90))(5, (1 << 40, -7))
    assert seen[:2] == [[5, 1, 1, 256, 1, 1, 0], 0x7F00_0000_0010]
    assert seen[2][: entry.count(".param ")] == [1 << 40, -7, *[0] * (entry.count(".param ") - 2)]


def test_compiling_needs_no_c_compiler(libcuda, monkeypatch, tmp_path):
    """Triton builds a C extension, with Python's headers, as soon as its own driver is asked for."""
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: pytest.fail("Triton's driver")))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    sources = []
    monkeypatch.setattr(Device, "_build", lambda device, new: sources.extend(new) or interpreted(device, new))
    agree(lambda x: x.erf().softmax(-1), torch.randn(4, 8), backend="triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    assert [driver.Function(build.binary(source, 90)) for source in sources] and libcuda.cuModuleLoadData.called
    assert devices.what_is_missing() is None


def cannot_load():
    raise OSError


@pytest.mark.parametrize(
    ("owner", "name", "broken", "cause"),
    [
        (devices, "find_spec", lambda name: None, "the triton package"),
        (triton.knobs.NvidiaTool, "from_path", lambda path: None, "ptxas"),
        (driver, "_library", cannot_load, "libcuda.so.1"),
    ],
)
def test_what_is_missing_is_the_reason_for_running_eagerly(owner, name, broken, cause, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Unsupported, match=cause):
        devices.find(torch.device("cuda", 0))


def test_an_error_from_the_driver_names_the_call(libcuda):
    libcuda.cuModuleLoadData.return_value = 209
    with pytest.raises(RuntimeError, match="cuModuleLoadData"):
        driver.Function(Binary("kernel", b"", 4, 0))
