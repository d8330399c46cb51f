"""Concurrent classes and sessions, and the lifetime of device arrays."""

import gc
import itertools
import threading

import pytest
from support.demo import TAINTED_MODEL_PATH, draw_labeled_scenes
from support.runs import SMALL_SETTINGS, dump_findings

from conceptrt.engine import InputError, Model, audit
from conceptrt.engine.context.progress import ProgressReporter
from conceptrt.engine.runtime.device_array import DeviceArray
from conceptrt.engine.runtime.session import Session


@pytest.mark.parametrize("method", ["regions", "ace"])
def test_concurrent_classes_match_sequential_classes(mock_gpu, monkeypatch, method):
    events, model = [], Model(TAINTED_MODEL_PATH)

    def run_audit(**options):
        settings = SMALL_SETTINGS | {"levels": [15]}
        return audit(model, draw_labeled_scenes(), method=method, settings=settings, tolerance=0.5, **options)

    concurrent = run_audit(progress=lambda event: events.append((threading.get_ident(), event.subject)))
    monkeypatch.setattr(ProgressReporter, "map_concurrently", lambda _, function, items, __: map(function, items))
    sequential = run_audit()
    assert (dump_findings(concurrent), concurrent.pictures) == (dump_findings(sequential), sequential.pictures)
    assert {thread_id for thread_id, _ in events} == {threading.get_ident()}
    assert len(list(itertools.groupby(subject for _, subject in events if subject in model.network.labels))) > 4


def test_failing_class_stops_the_others_and_raises_its_error():
    reporter = ProgressReporter(None, None)

    def run_task(index):
        while index:
            reporter.report("waiting", "", 0, None)
        raise InputError("task 0")

    with pytest.raises(InputError, match="task 0"):
        list(reporter.map_concurrently(run_task, range(50), 3))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("conceptrt-class")]


def test_warm_up_opens_a_session_once_without_blocking_others(mock_gpu, monkeypatch):
    model, opened_outputs, release_event = Model(TAINTED_MODEL_PATH), [], threading.Event()
    blocked_output, initialize = f"mean:{model.resolve_layers()[0].name}", Session.__init__

    def initialize_and_block(session, *arguments, **options):
        initialize(session, *arguments, **options)
        opened_outputs.extend(session.output_names if session.device.is_cuda else [])
        assert session.output_names != [blocked_output] or release_event.wait(60)

    monkeypatch.setattr(Session, "__init__", initialize_and_block)
    model.warm_up([blocked_output])
    model.predict(draw_labeled_scenes(1)[0][0])
    release_event.set()
    model.get_batcher([blocked_output])
    assert sorted(opened_outputs) == ["logits", blocked_output]


def count_device_arrays():
    return sum(type(instance) is DeviceArray for instance in gc.get_objects())


@pytest.mark.parametrize("method", ["regions", "ace"])
def test_device_arrays_are_freed_without_garbage_collection(method):
    images = draw_labeled_scenes()
    gc.collect()
    gc.disable()
    try:
        initial_count = count_device_arrays()
        audit(TAINTED_MODEL_PATH, images, method=method, classes="boat", settings=SMALL_SETTINGS, tolerance=0.5)
        assert count_device_arrays() == initial_count
    finally:
        gc.enable()
