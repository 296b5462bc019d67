"""Recording our launches, and replaying them from a CUDA graph that is built with no stream capture."""

import threading

import pytest
import torch
from support import compiled

from vdc_compiler.runtime.replay import Replay, record


def step(state, weight):
    state.add_(1)
    return (state * weight)[1:]


def total(values, sums):
    sums.add_(values.sum())


def test_a_replay_repeats_the_launches_of_several_calls(device):
    first, second = compiled(step, device), compiled(total, device)
    state, weight, sums = torch.zeros(4, device=device), torch.ones(4, device=device), torch.zeros(1, device=device)

    def recorded(weight, between=lambda values: values):
        with record() as recording:
            values = first(state, weight)
            second(between(values), sums)
        return recording, values

    recording, values = recorded(weight)
    replay = Replay(recording)
    weight.fill_(2)
    replay(), replay()
    assert values.tolist() == [6] * 3 and sums.item() == 3 + 12 + 18

    copied, _ = recorded(weight, torch.clone)
    assert "temporary" in copied.obstacle()
    with pytest.raises(ValueError, match="cannot be replayed"):
        Replay(copied)


def test_an_op_on_aten_is_an_obstacle(device):
    with record() as recording:
        assert recording.obstacle() == "it makes no launch"
        compiled(lambda x: x.mode(0).values, device, fallback="aten")(torch.ones(4, device=device))
    assert "mode" in recording.obstacle() and "test_replay.py" in recording.obstacle()


@pytest.mark.gpu
def test_graphs_are_built_while_another_thread_synchronises_and_draws():
    run, weight, done, errors = compiled(step, "cuda"), torch.ones(4, device="cuda"), threading.Event(), []
    states = [torch.zeros(4, device="cuda") for _ in range(200)]  # each needs a graph of its own
    run(states[0].clone(), weight)

    def disturb():
        try:
            while not done.is_set():
                torch.randn(8, device="cuda")
                torch.cuda.synchronize()
        except RuntimeError as error:
            errors.append(error)

    other = threading.Thread(target=disturb)
    other.start()
    try:
        for state in states:
            for _ in range(20):
                run(state, weight)
            with record() as recording:
                values = run(state, weight)
            replay = Replay(recording)
            replay()
            assert values.tolist() == [22] * 3
    finally:
        done.set()
        other.join()
    assert not errors
