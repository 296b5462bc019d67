"""When a stream may be captured."""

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
