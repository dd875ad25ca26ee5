/* Collectives run in steps. In each step a member fills a slot, waits until all members have filled
 * theirs, and reads those.
 *
 * Each member alternates between two slots. By the time it fills one again, all members have
 * reached the step in between, and so have finished reading it. */
#include <string.h>

#include "group.h"

/* Up to this many bytes in total, every member reduces the whole tensor, which saves a step. The
 * limit must not exceed a slot's size. */
enum { REDUCED_BY_ALL = 64 << 10 };

#define EACH_MEMBER(member) for (int member = 0; member < group->size; member++)
#define EACH_OTHER(member) EACH_MEMBER(member) if (member != group->rank)
#define STEP(call, sig)                                                                            \
    do {                                                                                           \
        enum outcome outcome = step(call, sig);                                                    \
        if (outcome != DONE) return outcome;                                                       \
    } while (0)

static struct slot *slot_of(const struct group *group, int member, uint32_t step) {
    return (struct slot *)(group->slots + (2 * (size_t)member + step % 2) * group->slot_stride);
}

/* This member's data for the coming step. */
static char *outbox(const struct group *group) {
    return slot_of(group, group->rank, group->steps + 1)->data;
}

/* A member's data of the last step. */
static char *inbox(const struct group *group, int member) {
    return slot_of(group, member, group->steps)->data;
}

struct signature last_signature(const struct group *group, int member) {
    return slot_of(group, member, group->steps)->sig;
}

/* Waits for all members. In a collective's first step, they also compare their signatures. */
static enum outcome step(struct call *call, const struct signature *sig) {
    struct group *group = call->group;
    uint32_t everyone = ++group->steps * (uint32_t)group->size;
    if (sig) slot_of(group, group->rank, group->steps)->sig = *sig;
    advance(group->arrivals, 1, everyone);
    if (!await_count(&call->waiter, group->arrivals, everyone, ANY_MEMBER)) return GAVE_UP;
    if (sig) EACH_OTHER(member) {
        if (memcmp(sig, &slot_of(group, member, group->steps)->sig, sizeof *sig))
            return SIGNATURES_DIFFER;
    }
    return DONE;
}

/* How much of `total` bytes lies in the `most` that begin at `at`. */
static size_t overlap(size_t total, size_t at, size_t most) {
    return at < total ? smaller(total - at, most) : 0;
}

/* Reduces this member's own bytes with what lies at `offset` in the others' slots. */
static void fold_inboxes(const struct group *group, struct signature sig, char *out, char *copy,
                         const char *own, size_t offset, size_t bytes) {
    const char *parts[MOST_MEMBERS];
    EACH_MEMBER(member) parts[member] = member == group->rank ? own : inbox(group, member) + offset;
    fold((struct reduction){sig.type, sig.op}, out, copy, parts, group->size, bytes);
}

enum outcome barrier(struct call *call, struct signature sig) { return step(call, &sig); }

enum outcome broadcast(struct call *call, struct signature sig, char *data) {
    struct group *group = call->group;
    for (size_t at = 0; at < sig.bytes; at += group->chunk) {
        size_t length = overlap(sig.bytes, at, group->chunk);
        if (group->rank == sig.root) memcpy(outbox(group), data + at, length);
        STEP(call, at ? NULL : &sig);
        if (group->rank != sig.root) memcpy(data + at, inbox(group, sig.root), length);
    }
    return DONE;
}

enum outcome gather(struct call *call, struct signature sig, char *out, const char *in) {
    struct group *group = call->group;
    for (size_t at = 0; at < sig.bytes; at += group->chunk) {
        size_t length = overlap(sig.bytes, at, group->chunk);
        if (group->rank != sig.root) memcpy(outbox(group), in + at, length);
        STEP(call, at ? NULL : &sig);
        if (out) EACH_MEMBER(member) {
            const char *source = member == group->rank ? in + at : inbox(group, member);
            memcpy(out + (size_t)member * sig.bytes + at, source, length);
        }
    }
    return DONE;
}

/* Puts a piece of each other member's part of `in` into that member's share of the slot. */
static void deal(const struct group *group, const char *in, size_t part, size_t at, size_t length) {
    EACH_OTHER(member) {
        memcpy(outbox(group) + (size_t)member * group->share, in + (size_t)member * part + at,
               length);
    }
}

enum outcome scatter(struct call *call, struct signature sig, char *out, const char *in) {
    struct group *group = call->group;
    size_t rank = (size_t)group->rank;
    for (size_t at = 0; at < sig.bytes; at += group->share) {
        size_t length = overlap(sig.bytes, at, group->share);
        if (in) deal(group, in, sig.bytes, at, length);
        STEP(call, at ? NULL : &sig);
        memcpy(out + at,
               in ? in + rank * sig.bytes + at : inbox(group, sig.root) + rank * group->share,
               length);
    }
    return DONE;
}

enum outcome reduce_scatter(struct call *call, struct signature sig, char *out, const char *in) {
    struct group *group = call->group;
    size_t rank = (size_t)group->rank;
    if (group->size == 1) return gather(call, sig, out, in);
    for (size_t at = 0; at < sig.bytes; at += group->share) {
        size_t length = overlap(sig.bytes, at, group->share);
        deal(group, in, sig.bytes, at, length);
        STEP(call, at ? NULL : &sig);
        fold_inboxes(group, sig, out + at, NULL, in + rank * sig.bytes + at,
                     rank * group->share, length);
    }
    return DONE;
}

/* Prefetches the next slot's first cache lines for writing, while the caller runs Python. */
static void reclaim_outbox(const struct group *group, size_t bytes) {
    for (char *line = outbox(group) - LINE; line < outbox(group) + smaller(bytes, 2048);
         line += LINE)
#ifdef __x86_64__
        __asm__ volatile("prefetchw %0" : : "m"(*line));
#else
        __builtin_prefetch(line, 1);
#endif
}

static enum outcome reduce_everything(struct call *call, struct signature sig, char *data) {
    struct group *group = call->group;
    if (group->rank != sig.root) memcpy(outbox(group), data, sig.bytes);
    STEP(call, &sig);
    if (sig.root == EVERY_MEMBER || sig.root == group->rank)
        fold_inboxes(group, sig, data, NULL, data, 0, sig.bytes);
    reclaim_outbox(group, sig.bytes);
    return DONE;
}

/* Each member reduces one share of each chunk. In a step, its slot holds the other members'
 * operands for this chunk and, in its own share, its result for the previous chunk. */
static enum outcome reduce_in_shares(struct call *call, struct signature sig, char *data) {
    struct group *group = call->group;
    size_t members = (size_t)group->size, total = sig.bytes;
    size_t share = smaller(group->share, whole_lines((total + members - 1) / members));
    size_t chunk = share * members, own = (size_t)group->rank * share;
    bool wanted = sig.root == EVERY_MEMBER || sig.root == group->rank;
    for (size_t at = 0; at < total + chunk; at += chunk) {
        EACH_OTHER(member) {
            size_t offset = (size_t)member * share, length = overlap(total, at + offset, share);
            if (length) memcpy(outbox(group) + offset, data + at + offset, length);
        }
        STEP(call, at ? NULL : &sig);
        if (at && wanted) EACH_OTHER(member) {
            size_t offset = (size_t)member * share, from = at - chunk + offset;
            size_t length = overlap(total, from, share);
            if (length) memcpy(data + from, inbox(group, member) + offset, length);
        }
        size_t length = overlap(total, at + own, share);
        if (length) {
            char *operand = data + at + own;
            fold_inboxes(group, sig, operand, outbox(group) + own, operand, own, length);
        }
    }
    return DONE;
}

/* With two members, nearly all the time goes into moving cache lines between cores. So each member
 * writes its result over the other's operand, and the other writes its next operand over that
 * result. Every transfer of a line then carries useful data. */
static enum outcome reduce_in_pair(struct call *call, struct signature sig, char *data) {
    struct group *group = call->group;
    size_t total = sig.bytes, half = group->share, chunk = 2 * half, at = 0;
    size_t own = (size_t)group->rank * half, other = half - own;
    for (; at < total + chunk; at += chunk) {
        /* The slot holds the result for the chunk before last. */
        size_t operand = overlap(total, at + other, half);
        size_t result = at < 2 * chunk ? 0 : overlap(total, at - 2 * chunk + other, half);
        if (result && operand == half) {
            relay(data + at - 2 * chunk + other, outbox(group), data + at + other, half);
        } else {
            if (result) memcpy(data + at - 2 * chunk + other, outbox(group), result);
            if (operand) memcpy(outbox(group), data + at + other, operand);
        }
        STEP(call, at ? NULL : &sig);
        size_t length = overlap(total, at + own, half);
        char *theirs = inbox(group, 1 - group->rank);
        if (length) fold_inboxes(group, sig, data + at + own, theirs, data + at + own, 0, length);
    }
    size_t last = at - 2 * chunk + other;
    if (last < total) memcpy(data + last, outbox(group), overlap(total, last, half));
    return DONE;
}

enum outcome reduce(struct call *call, struct signature sig, char *data) {
    const struct group *group = call->group;
    if (group->size == 1) return DONE;
    if (sig.bytes <= REDUCED_BY_ALL / (size_t)group->size)
        return reduce_everything(call, sig, data);
    bool long_pair = group->size == 2 && sig.bytes > 2 * group->chunk;
    return (long_pair ? reduce_in_pair : reduce_in_shares)(call, sig, data);
}

/* The sizes that a member expects from each member, followed by the sizes that it sends. */
static uint64_t *sizes_in(const struct group *group, char *data) {
    return (uint64_t *)(data + group->chunk);
}

/* Checks the sizes of all pairs, so that every member reaches the same result. */
static enum outcome find_longest(struct call *call, uint64_t *longest) {
    const struct group *group = call->group;
    EACH_MEMBER(sender) EACH_MEMBER(receiver) {
        uint64_t sent = sizes_in(group, inbox(group, sender))[group->size + receiver];
        uint64_t expected = sizes_in(group, inbox(group, receiver))[sender];
        if (sent != expected) {
            call->sender = sender, call->receiver = receiver;
            call->sent = sent, call->expected = expected;
            return SIZES_DIFFER;
        }
        if (sent > *longest) *longest = sent;
    }
    return DONE;
}

enum outcome all_to_all(struct call *call, char *out, const char *in, const uint64_t *out_bytes,
                        const uint64_t *in_bytes) {
    struct group *group = call->group;
    const struct signature sig = {0, ALL_TO_ALL, EVERY_MEMBER, -1, -1};
    size_t share = group->share, own = (size_t)group->rank * share, own_start = 0;
    memcpy(sizes_in(group, outbox(group)), out_bytes, (size_t)group->size * sizeof *out_bytes);
    memcpy(sizes_in(group, outbox(group)) + group->size, in_bytes,
           (size_t)group->size * sizeof *in_bytes);
    for (uint64_t at = 0, longest = 1; at < longest; at += share) {
        size_t start = 0;
        EACH_MEMBER(member) {
            size_t length = overlap(in_bytes[member], at, share);
            if (member == group->rank) own_start = start;
            else if (length)
                memcpy(outbox(group) + (size_t)member * share, in + start + at, length);
            start += in_bytes[member];
        }
        STEP(call, at ? NULL : &sig);
        if (!at && find_longest(call, &longest) != DONE) return SIZES_DIFFER;
        start = 0;
        EACH_MEMBER(member) {
            size_t length = overlap(out_bytes[member], at, share);
            if (length)
                memcpy(out + start + at,
                       member == group->rank ? in + own_start + at : inbox(group, member) + own,
                       length);
            start += out_bytes[member];
        }
    }
    return DONE;
}
