"""When a stream may be captured, and what a failed capture leaves behind."""

import gc
import threading

import pytest
import torch

from vdc_compiler.runtime import stream_capture


@pytest.mark.parametrize(
    ("allocator", "no_caching", "other_threads", "is_safe"),
    [("native", "0", 0, True), ("native", "0", 1, False), ("native", "1", 0, False), ("pluggable", "0", 0, False)],
)
def test_it_takes_one_thread_and_torchs_own_cache(monkeypatch, allocator, no_caching, other_threads, is_safe):
    threads = [threading.current_thread(), *[threading.Thread()] * other_threads]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: allocator)
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", no_caching)
    assert stream_capture.is_safe() == is_safe


@pytest.mark.gpu
def test_captures_share_a_pool_and_go_on_after_one_has_run_out_of_memory():
    capture, total = stream_capture.StreamCapture(torch.cuda.current_device()), torch.zeros(4, device="cuda")

    def add_one():
        total.add_(torch.ones_like(total))

    def run_out():
        add_one()
        raise torch.OutOfMemoryError

    graphs = []
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            capture([[run_out]])
        gc.collect()
        graphs += capture([[add_one]])
    for replay in graphs:
        replay()
    assert total.tolist() == [2] * 4
    assert len({replay.__self__.pool() for replay in graphs}) == 1
