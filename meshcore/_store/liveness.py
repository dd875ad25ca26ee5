"""`Liveness`: what is known about a rank that has not answered."""

from enum import StrEnum


class Liveness(StrEnum):
    #: Nothing more is known. It may be frozen, cut off or dead.
    NO_ANSWER = "no answer"
    NEVER_JOINED = "never joined"
    #: Its process is stopped, as by SIGSTOP or a debugger.
    STOPPED = "stopped"
    #: Its process runs, but one thread holds the GIL.
    GIL = "gil"
    #: It cannot be asked, which is no sign of a fault.
    UNWATCHED = "unwatched"
    #: Its port refuses connections. It has probably died, but a firewall does the same.
    REFUSED = "refused"
    #: It is proved that its process has ended, or has closed its world.
    DEAD = "dead"
