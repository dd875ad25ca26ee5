"""What the stand-in assumes about CUDA, as plain torch tests that a real GPU can refute."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.on_nccl import fail_device, needs_cuda
from support.ranks import on_ranks, run

pytestmark = needs_cuda


def keep_stream_busy():
    """For about a second."""
    torch.cuda._sleep(2_000_000_000)


def finished_event():
    event = torch.cuda.Event()
    event.record()
    event.synchronize()
    return event


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@on_ranks(1)
def test_the_host_runs_ahead_until_it_reads_a_value(rank):
    t = torch.ones(2, device="cuda")
    for _ in range(2):  # The first round loads the kernels, which blocks.
        torch.cuda.synchronize()
        keep_stream_busy()
        total = t.mul_(2).sum()
    assert not torch.cuda.current_stream().query()
    assert total.item() == 8
    assert torch.cuda.current_stream().query()


@on_ranks(1)
def test_streams_are_ordered_only_by_events(rank):
    t, early, late = (torch.zeros(1, device="cuda") for _ in range(3))
    slow = torch.cuda.Stream()
    torch.cuda._sleep(1)
    early.copy_(t)
    torch.cuda.synchronize()
    with slow:
        keep_stream_busy()
        t.fill_(1)
    early.copy_(t)
    torch.cuda.current_stream().wait_event(slow.record_event())
    late.copy_(t)
    assert (early.item(), late.item()) == (0, 1)


@on_ranks(1)
def test_a_copy_to_pinned_memory_does_not_block(rank):
    t, pinned = torch.ones(1, device="cuda"), torch.zeros(1, pin_memory=True)
    keep_stream_busy()
    pinned.copy_(t, non_blocking=True)
    assert pinned.item() == 0
    torch.cuda.synchronize()
    assert pinned.item() == 1


@on_ranks(1)
def test_tensors_of_the_cpu_and_of_a_device_do_not_mix(rank):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    assert (torch.ones(2, device="cuda") + torch.tensor(1.0)).tolist() == [2, 2]


@on_ranks(1)
def test_a_fork_cannot_use_cuda_after_its_parent(rank):
    t = torch.ones(1, device="cuda")
    if not (child := os.fork()):
        try:
            t.add_(1)
        except RuntimeError as error:
            os._exit(0 if "initialization error" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_visible_devices_are_numbered_from_zero():
    def uuids(rank):
        return [str(torch.cuda.get_device_properties(i).uuid) for i in range(count if rank else 1)]

    count = torch.cuda.device_count()
    last = os.environ.get("CUDA_VISIBLE_DEVICES", str(count - 1)).split(",")[-1]
    one, every = run(2, uuids, env=lambda rank: {} if rank else {"CUDA_VISIBLE_DEVICES": last})
    assert one == every[-1:]
    assert len(set(every)) == count


@on_ranks(1)
def test_a_capture_runs_nothing_and_each_replay_runs_all(rank):
    t, graph, side = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        t.mul_(2)
        side.wait_stream(torch.cuda.current_stream())
        with side:
            assert torch.cuda.is_current_stream_capturing()
            t.add_(1)
        torch.cuda.current_stream().wait_stream(side)
    assert t.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert t.tolist() == [7, 7]


def assert_invalidates_a_capture(action, message):
    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
            action()

    with pytest.raises(RuntimeError, match="previous error during capture"):
        capture()


@on_ranks(1)
def test_an_event_query_invalidates_a_capture(rank):
    assert_invalidates_a_capture(finished_event().query, "not permitted when stream is capturing")


@on_ranks(1)
def test_an_event_query_on_another_thread_invalidates_a_capture(rank):
    event = finished_event()
    assert_invalidates_a_capture(lambda: on_another_thread(event.query), "not permitted")


@on_ranks(1)
def test_random_numbers_depend_on_the_devices_generator_alone(rank):
    on_cpu, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(4, device="cuda").tolist() for _ in range(2))
    torch.cuda.set_rng_state(on_device)
    assert torch.rand(4, device="cuda").tolist() == first != second
    assert torch.equal(torch.get_rng_state(), on_cpu)


@on_ranks(1)
def test_after_a_failed_assertion_even_queries_fail(rank):
    event = finished_event()
    fail_device()
    for call in (event.query, event.record, torch.cuda.is_current_stream_capturing):
        with pytest.raises(torch.AcceleratorError, match="assert"):
            call()


@on_ranks(1)
def test_a_captured_event_cannot_be_queried(rank):
    assert_invalidates_a_capture(
        lambda: torch.cuda.current_stream().record_event().query(), "not permitted"
    )


@on_ranks(1)
def test_reading_a_value_invalidates_a_capture(rank):
    t = torch.ones(1, device="cuda")
    assert_invalidates_a_capture(t.item, "not permitted")


@on_ranks(1)
def test_a_thread_local_capture_lets_other_threads_query(rank):
    t, event, graph = torch.ones(1, device="cuda"), finished_event(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        assert on_another_thread(event.query)
        t.mul_(2)
    graph.replay()
    assert t.item() == 2
