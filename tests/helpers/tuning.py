"""Takes costs that check nothing out of a process that runs tests."""

import gc
import logging

import torch
import torch._dynamo.guards
import torch._dynamo.symbolic_convert


def tune_process():
    """Call it once, after the imports."""
    # The tensors are small, and the other cores run other tests.
    torch.set_num_threads(1)

    # Tracing allocates fast, and each full collection would walk every object that torch and transformers import.
    gc.freeze()
    gc.set_threshold(1_000_000, 10, 100)
    torch._dynamo.config.run_gc_after_compile = False

    # Models of a layer or two repeat too few ops to pay for this cache's keys and entries.
    torch._dynamo.config.fake_tensor_cache_enabled = False

    # For its logs, Dynamo tokenizes each file that it traces, and describes every side effect. `decode` must find
    # those all the same.
    torch._dynamo.symbolic_convert.get_funcname = lambda *_: None
    torch._dynamo.config.side_effect_replay_policy = "silent"

    # After each trace, Dynamo flushes the CPU's caches to log how long its guards take.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0

    # pytest adds handlers to every logger that it finds, and with one on this logger torch serialises each graph.
    del logging.root.manager.loggerDict["torch.__trace"]
