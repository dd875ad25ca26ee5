"""The control plane's timeouts. The timeout of a job's own calls comes from the user."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """All values are in seconds."""

    # The store.

    #: The least time that a store gets to answer, even when the caller's own time has run out.
    store_call: float = 5.0
    #: The same once a shrink has begun, which does not need the store.
    store_call_in_shrink: float = 0.5
    #: For one attempt to connect to the store.
    store_connect: float = 10.0
    #: Added to the store's own timer, which must not fire while a timeout of ours is explained.
    store_wait_margin: float = 60.0
    #: For whatever has rank 0's port to show that it is a meshcore store.
    port_holder: float = 1.0
    #: Once a start-up has failed, rank 0 waits this long after each rank for another to come.
    late_arrivals: float = 3.0

    # Diagnosis.

    #: A rank that takes longer to answer counts as dead or frozen.
    survey: float = 2.0
    #: Added to that for each rank that is asked.
    survey_per_rank: float = 0.001
    #: For another rank's verdict on the same failure. After that, this rank makes its own.
    shared_verdict: float = 12.0

    # Backends.

    #: For a backend to abort or to close.
    backend_close: float = 10.0
    #: For a device to finish with a group's tensors after an abort.
    device_release: float = 2.0
    #: A call that the device has not finished after this long is reported as the current call.
    stuck_on_device: float = 1.0
    #: A stuck call on a stream is logged this long before NCCL's watchdog would end the process.
    stream_warning_lead: float = 20.0
    #: A barrier on a stream raises this long before that watchdog would end the process.
    barrier_lead: float = 3.0

    # Shrinking and growing.

    #: For a coordinator, or the new rank 0, to answer. A coordinator is then passed over.
    shrink_answer: float = 2.0
    #: Added to that for each rank of the world.
    shrink_answer_per_rank: float = 0.001
    #: For a rank to answer one probe.
    shrink_probe: float = 1.0
    #: Before the other ranks' calls are aborted. With no fault, those are about to succeed.
    shrink_grace: float = 1.0
    shrink_grace_after_death: float = 0.1
    #: The least time that a rank gets to come from an aborted call to `shrink`.
    shrink_after_abort: float = 1.0
    #: For a coordinator that closes its world to deliver its decision.
    shrink_close: float = 5.0
    #: For the other ranks to open their ports after the join. Until then a refusal means nothing.
    listener_start: float = 2.0
    #: For a connection to a rank's port to send its question, and to take the answer.
    listener_idle: float = 5.0
    listener_send: float = 0.5
    #: The least time between a newcomer's applications.
    application: float = 0.25
    #: Between attempts to take the first store's port, for the job's address.
    signpost: float = 1.0
    #: A newcomer that is silent for this long is dropped, and the job goes on without it.
    newcomer_answer: float = 10.0

    # Elastic training.

    #: How often a rank checks the next for its death: on its own host, and on another.
    local_death: float = 0.1
    remote_death: float = 1.0
    #: For a silent rank, in the shrink that follows the watchdog's verdict.
    shrink_after_eviction: float = 5.0
    #: For the spares to find the rank 0 of a new world.
    spares_return: float = 3.0
    #: How often `--respawn` checks whether the job has left its child out.
    child_check: float = 1.0
    #: For such a child to notice it. After that, it is killed.
    left_out_child: float = 2.0

    # Closing.

    #: For the calls that are in flight at exit. An explicit close waits for the world's timeout.
    close_at_exit: float = 5.0
    #: Rank 0 keeps the store up this long at exit or after a failure, for ranks that still need it.
    store_linger: float = 3.0
    #: After this long, rank 0 begins to look for ranks that wait for it in a call, and wakes them.
    wake_peers: float = 2.0
    #: For a backend's own thread to notice that its calls have finished.
    backend_poll: float = 1.0
    #: For meshcore's threads to end at exit.
    threads_at_exit: float = 2.0


TIMEOUTS = Timeouts()
