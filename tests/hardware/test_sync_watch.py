"""The watch against torch's real path for warnings from C++, which a CPU can take too."""

import importlib
import inspect
import pickle
import warnings

import pytest
import torch

from stepmeter.callbacks.gpu_idle.sync_lines import sync_at
from stepmeter.callbacks.stacks import Line, stack_of
from stepmeter.hardware import sync_watch
from stepmeter.hardware.sync_watch import SyncWatch
from support.launch_queue import SimulatedGpu


def warn_from_cpp(values):
    return values[:1].std()


@pytest.fixture
def watch(monkeypatch):
    """It takes the warning about the deviation of one number for a sync."""
    SimulatedGpu().install(monkeypatch)
    monkeypatch.setattr(sync_watch, "_SYNC", "std(): degrees of freedom")
    heard = []
    watch = SyncWatch(lambda frame: heard.append(sync_at(stack_of(frame), "forward").where))
    watch.heard = heard
    yield watch
    watch.stop()


def test_every_warning_is_heard_at_its_line_and_none_is_shown_or_raised(watch):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        filters = list(warnings.filters)
        assert watch.start()
        for action in ("error", "always", "once", "ignore"):
            with warnings.catch_warnings():
                warnings.simplefilter(action)
                warn_from_cpp(torch.ones(2))
        with pytest.raises(UserWarning, match="the script's own"):
            warnings.warn("the script's own", stacklevel=1)
        watch.stop()
        assert (warnings.filters, shown) == (filters, [])
    assert watch.heard == [f"test_sync_watch.py:{warn_from_cpp.__code__.co_firstlineno + 1}"] * 4


def test_a_filter_that_the_script_adds_meanwhile_stays(watch):
    with warnings.catch_warnings():
        watch.start()
        warnings.resetwarnings()
        warnings.simplefilter("error", UserWarning)
        warn_from_cpp(torch.ones(2))
        sent = pickle.loads(pickle.dumps(warnings.filters))
        watch.stop()
        assert warnings.filters == sent[1:] == [("error", None, UserWarning, None, 0)]


def test_a_warning_that_was_shown_once_is_not_shown_again(watch):
    def warn():
        warnings.warn("only once", stacklevel=1)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for action in (watch.start, watch.stop, lambda: None):
            warn()
            action()
    assert len(shown) == 1


def test_compiled_code_is_neither_compiled_again_nor_given_our_frames(watch):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(values):
        values = values.sin()
        torch._dynamo.graph_break()
        for _ in iter(lambda: torch._dynamo.graph_break(), None):
            pass
        return warn_from_cpp(values.cos())

    frames = torch._dynamo.utils.counters["frames"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step(torch.ones(2))
        before = len(graphs), frames["total"]
        watch.start()
        step(torch.ones(2))
        watch.stop()
        step(torch.ones(2))
    assert (len(graphs), frames["total"]) == before
    assert len(watch.heard) == 1
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("module", "text", "setting"),
    [
        ("transformers.trainer", "gather(input_tokens)", "include_num_input_tokens_seen"),
        ("transformers.masking_utils", "mask.all()", "attention_mask"),
        ("accelerate.data_loader", "= send_to_device(", "non_blocking"),
        ("torch.amp.grad_scaler", "v.item() for v in", "GradScaler"),
        ("transformers.trainer", "def save_model", None),
    ],
)
def test_a_librarys_line_is_known_by_its_setting(module, text, setting):
    source = importlib.import_module(module)
    lines = enumerate(inspect.getsource(source).splitlines(), 1)
    library = Line(module, source.__file__, next(n for n, line in lines if text in line))
    sync = sync_at((library, Line("__main__", "/home/train.py", 7)), "forward")
    assert (sync.where, sync.setting) == ("train.py:7", setting)
    assert (sync.inside or "torch/").startswith(module.partition(".")[0])
