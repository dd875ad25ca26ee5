"""The watchdog's timing. The user's `warn_after` and `abort_after` are in settings.py."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WatchdogTimeouts:
    """All values are in seconds."""

    # In a rank.

    #: How often the recorder's thread checks unfinished calls, and frees finished ones' tensors.
    recorder_poll: float = 0.2
    #: For a rank to connect to its monitor.
    monitor_connect: float = 2.0
    #: The longest that a failing rank delays its exit for the verdict. The manual promises 3 s.
    exit_delay: float = 2.7
    #: An exception that comes within this time of a failed call is attributed to that call.
    error_after_failed_call: float = 2.0
    #: How long an aborted rank waits before it exits. An immediate exit would break other ranks'
    #: calls, or their store, before they got the same order.
    abort_delay: float = 0.5
    #: A `Work` this old has reached the code that will hold it, if any will.
    work_handover: float = 0.1
    #: For a call's `Work` to show a failure that its future has raised already.
    failed_work: float = 0.25
    #: A call this old gets its timeout read again, and is polled even while a thread waits for it.
    long_call: float = 1.0
    #: For a call of `on_fault` to end before the next starts beside it.
    earlier_callback: float = 5.0

    # A monitor and its own ranks.

    #: How often the monitor samples the call logs of a healthy job.
    monitor_poll: float = 0.25
    #: The same, while a verdict is due.
    monitor_urgent_poll: float = 0.03
    #: For the rank that started the monitor to connect. It does so at once, unless it dies.
    first_rank: float = 5.0
    #: The most that one sample adds to a rank's wait, so that a suspended job does not count the
    #: time for which it was suspended.
    longest_sample: float = 1.0
    #: For a rank to report its stack when asked.
    stack_reply: float = 0.5
    #: If the recorder's thread has not run for this long, another thread holds the GIL.
    gil_held: float = 2.0
    #: For py-spy. A host must answer a survey within 2 s.
    py_spy: float = 0.8
    #: For py-spy to read native stacks, and the same when a failed rank is waiting to exit.
    native_stacks: float = 6.0
    native_stacks_after_failure: float = 1.0
    #: A stack this old still goes into the evidence, although the rank has made calls since.
    fresh_stack: float = 5.0
    #: For a write to the report or the evidence, whose file system may hang. Other monitors take
    #: over from a judge that is silent for `survey_end`.
    file_write: float = 4.0
    #: How often the metrics are written.
    metrics: float = 2.0
    #: For a write to a rank's standard error, which may be a full pipe.
    stderr_write: float = 0.5
    #: How often the count of out-of-memory kills is read.
    oom_poll: float = 2.0
    #: For aborted ranks to exit before they are killed.
    kill_delay: float = 2.0

    # Verdicts.

    #: The pause between a rank's failure and the survey, since related failures come close behind.
    after_failure: float = 0.15
    #: The pause before a second survey, if the first could not name a rank.
    second_survey: float = 0.7
    #: How long a rank that has only just begun to wait must stay at fault before it is named.
    confirmation: float = 1.0
    #: The shortest and the longest time between surveys of a hang that goes on.
    shortest_survey_interval: float = 2.0
    longest_survey_interval: float = 60.0
    #: The longest time between searches for stragglers, unless a search is costly.
    straggler_interval: float = 30.0

    # Between monitors.

    #: For the judge to begin a requested survey. After that, the requesting monitor takes over.
    survey_start: float = 1.0
    #: For the judge to finish a survey.
    survey_end: float = 8.0
    #: For the other monitors' answers to a survey.
    answers: float = 2.0
    #: The same, when a failed rank is waiting to exit.
    answers_after_failure: float = 1.0
    #: A monitor that is still running has answered by now. After that, the statuses that monitors
    #: left when they ended are used.
    final_statuses: float = 0.3
    #: Without a store: for another host to begin the evidence that this one has a part of.
    first_part: float = 1.2
    #: For the store to answer a call. After that, the connection is dropped.
    store_call: float = 2.0
    #: A monitor judges its own ranks once the store has been unreachable for this long.
    store_down: float = 3.0
    #: The shortest and the longest pause between attempts to connect to the store.
    shortest_reconnect: float = 0.1
    longest_reconnect: float = 2.0


TIMEOUTS = WatchdogTimeouts()
