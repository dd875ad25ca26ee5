"""Decides which ranks go on after a fault. It needs neither a world nor the world's store.

The ranks that call `shrink` send their votes to one candidate, the coordinator, which decides. A
rank may move on to a later candidate, so two may decide. But a decision becomes a world only when
all its voters have confirmed it, a rank confirms only one, and each decision needs a majority.
tests/models/election.pml checks that at most one world results.

`grow` holds the same election. Newcomers wait in rank 0's `Lobby` until it is confirmed.

Every world loads `enrolment` and what that imports. The rest is loaded when a shrink begins.
"""
