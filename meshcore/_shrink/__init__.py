"""Finding out which ranks go on after a fault. It needs no world, and outlives the world's store.

The ranks that call `shrink` vote on the TCPStore of one candidate, which decides. A rank may move
its vote to a later candidate, so two may decide. But a decision makes a world only once all who
voted for it have confirmed it on the new world's store, and each rank confirms one at most. Since
every decision needs a majority, at most one becomes a world.
"""
