"""Sends and receives. No form relies on a send finishing before its receive is posted."""

import torch
import torch.distributed as dist

from integration.transports.like_gloo.cases import SHAPES, Forms

FORMS = Forms(draws=4, endings=("awaited",))
scenario = FORMS.scenario
_TAGS = (0, 1, 2, 77, 2**31 - 1)
#: Gloo cannot receive an empty tensor from any rank.
_NOT_EMPTY = tuple(shape for shape in SHAPES if 0 not in shape)


def _await(works):
    return [(work.wait(), work.is_completed()) for work in works]


def _others(c):
    return [rank for rank in range(c.size) if rank != c.root]


@scenario("dist.send", "dist.recv", draws=12)
def around_the_ring(c):
    tag, t, out = c.rng.choice(_TAGS), c.tensor(), c.tensor()
    steps = [lambda: dist.send(t, c.next, c.group, tag)]
    steps.insert(c.is_root, lambda: dist.recv(out, c.previous, c.group, tag))
    return [step() for step in steps]


@scenario("dist.isend", "dist.irecv", draws=12)
def all_send_before_any_receives(c):
    sending = dist.isend(c.tensor(), c.next, c.group)
    receiving = dist.irecv(c.tensor(), c.previous, c.group)
    return _await([sending, receiving]), receiving._source_rank()


@scenario("group.send", "group.recv")
def through_the_methods(c):
    tag = c.rng.choice(_TAGS)
    receiving = c.group.recv([c.tensor()], c.previous, tag)
    return _await([c.group.send([c.tensor()], c.next, tag), receiving])


def _messages(c):
    """Tags and shapes, with tags that repeat, in the order of sending and in that of receiving."""
    sent = [(tag, c.rng.choice([c.shape, (3,)])) for tag in c.rng.choices(_TAGS, k=6)]
    order = c.rng.sample(_TAGS, len(_TAGS))
    return sent, sorted(sent, key=lambda message: order.index(message[0]))


@scenario(draws=8)
def tags_received_one_by_one_in_another_order(c):
    sent, received = _messages(c)
    works = [dist.isend(c.tensor(shape), c.next, c.group, tag) for tag, shape in sent]
    sources = [dist.recv(c.tensor(shape), c.previous, c.group, tag) for tag, shape in received]
    return sources, _await(works)


@scenario(draws=8)
def tags_posted_in_another_order(c):
    sent, received = _messages(c)
    works = [dist.irecv(c.tensor(shape), c.previous, c.group, tag) for tag, shape in received]
    for tag, shape in sent:
        dist.send(c.tensor(shape), c.next, c.group, tag)
    return _await(c.rng.sample(works, len(works)))


@scenario()
def a_receive_posted_early_blocks_no_other_call(c):
    early_tag, tag = c.rng.sample(_TAGS, 2)
    early = dist.irecv(c.tensor(), c.previous, c.group, early_tag)
    for _ in range(2):
        sending = dist.isend(c.tensor(), c.next, c.group, tag)
        dist.recv(c.tensor(), c.previous, c.group, tag)
        sending.wait()
    pending = not early.is_completed()
    dist.all_reduce(c.tensor(), group=c.group)
    dist.barrier(c.group)
    dist.send(c.tensor(), c.next, c.group, early_tag)
    return pending, _await([early])


@scenario()
def a_send_posted_early_blocks_no_other_call(c):
    tag = c.rng.choice(_TAGS[:2])
    early = dist.isend(c.tensor(), c.next, c.group, tag)
    dist.broadcast(c.tensor(), c.root, c.group)
    dist.barrier(c.group)
    dist.recv(c.tensor(), c.previous, c.group, tag)
    return _await([early])


@scenario(draws=2, shapes=((2**20 + 1,),), dtypes=(torch.float32,))
def messages_larger_than_any_buffer_in_another_order(c):
    works = [dist.isend(c.tensor(), c.next, c.group, tag) for tag in (0, 1)]
    return [dist.recv(c.tensor(), c.previous, c.group, tag) for tag in (1, 0)], _await(works)


def _by_source(arrivals):
    """Sources come in any order, but each one's messages keep theirs."""
    return sorted(arrivals, key=lambda arrival: arrival[0])


@scenario(draws=8, shapes=_NOT_EMPTY)
def from_any_rank(c):
    tag = c.rng.choice(_TAGS)
    if not c.is_root:
        return [dist.send(c.tensor(), c.root, c.group, tag) for _ in range(2)]
    outs = [c.laid_out(c.values()) for _ in _others(c) * 2]
    return _by_source([(dist.recv(out, None, c.group, tag), out) for out in outs])


@scenario("group.recv_anysource", shapes=_NOT_EMPTY)
def posted_for_any_rank(c):
    tag = c.rng.choice(_TAGS)
    if not c.is_root:
        c.wait_for("posted")
        return dist.send(c.tensor(), c.root, c.group, tag)
    outs = [c.laid_out(c.values()) for _ in _others(c)]
    works = [dist.irecv(out, None, c.group, tag) for out in outs[1:]]
    works.insert(0, c.group.recv_anysource(outs[:1], tag))
    c.announce("posted")
    ended = _await(works)
    return ended, _by_source([(w._source_rank(), out) for w, out in zip(works, outs, strict=True)])


@scenario(shapes=_NOT_EMPTY)
def from_any_rank_by_tag(c):
    """Every rank but the root uses its own tag, so the order of arrival must not matter."""
    order = c.rng.sample(_others(c), c.size - 1)
    if not c.is_root:
        return dist.send(c.tensor(), c.root, c.group, tag=c.rank)
    return [dist.recv(c.tensor(), None, c.group, tag) for tag in order]


@scenario(shapes=_NOT_EMPTY)
def from_any_rank_between_named_receives(c):
    sources = []
    for turn, sender in enumerate(c.rng.choices(_others(c), k=6)):
        t, source = c.tensor(), c.rng.choice([sender, None])
        if c.is_root:
            sources.append(dist.recv(t, source, c.group))
            c.announce(f"turn {turn + 1}")
        elif c.rank == sender:
            if turn:
                c.wait_for(f"turn {turn}")
            dist.send(t, c.root, c.group)
    return sources


@scenario(sizes=(3,), shapes=_NOT_EMPTY)
def from_any_rank_beside_a_named_receive(c):
    """The named receive was posted first, so it gets its rank's message."""
    named = c.rng.choice(_others(c))
    if not c.is_root:
        c.wait_for("posted")
        return dist.send(c.tensor(), c.root, c.group)
    works = [dist.irecv(c.tensor(), source, c.group) for source in (named, None)]
    c.announce("posted")
    return _await(works), [work._source_rank() for work in works]


@scenario("dist.batch_isend_irecv", draws=8)
def in_a_batch(c):
    tags = c.rng.sample(_TAGS, 2) if c.rng.random() < 0.5 else [0, 0]
    batch = [
        dist.P2POp(op, c.tensor(), peer, c.group, tag)
        for tag, (to, source) in zip(
            tags, [(c.next, c.previous), (c.previous, c.next)], strict=True
        )
        for op, peer in [(dist.isend, to), (dist.irecv, source)]
    ]
    c.rng.shuffle(batch)
    return _await(dist.batch_isend_irecv(batch))


@scenario("dist.send_object_list", "dist.recv_object_list")
def objects(c):
    found = [None, None]
    if c.is_root:
        given = [{"to": c.size}, c.values()]
        return [dist.send_object_list(given, rank, c.group) for rank in _others(c)]
    return dist.recv_object_list(found, c.root, c.group), found
