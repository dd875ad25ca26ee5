/* A group's shared memory, and the operations on it. Nothing here depends on Python.
 *
 * Every length and offset comes from the calling member's own arguments and the group's size, never
 * from shared memory. Members that disagree therefore cannot cause an out-of-bounds access. */
#pragma once

#include <stddef.h>

#include "reductions.h"
#include "waiting.h"

enum { MOST_MEMBERS = 256, LINE = 64, EVERY_MEMBER = -1 };

/* _codes.py lists them in the same order. */
enum operation {
    BARRIER, BROADCAST, ALL_REDUCE, REDUCE, ALL_GATHER, GATHER, REDUCE_SCATTER, SCATTER, ALL_TO_ALL
};

/* Describes a member's collective call. It must be the same on all members. */
struct signature {
    uint64_t bytes;
    int32_t operation, root, type, op;
};

/* Where a member puts its data for one step of a collective. */
struct slot {
    struct signature sig;
    _Alignas(LINE) char data[];
};

/* The messages from one member to another. */
struct ring {
    struct counter written, read;
    char data[];
};

/* One member's view. The memory holds the count of arrivals, two slots for each member, and a ring
 * for each ordered pair. */
struct group {
    int rank, size;
    /* The bytes of data in a slot, in one member's share of a slot, and in a ring. */
    size_t chunk, share, ring_bytes;
    size_t slot_stride, ring_stride, total_bytes;
    struct counter *arrivals;
    char *slots, *rings;
    /* Steps of collectives that this member has taken. */
    uint32_t steps;
};

enum outcome { DONE, GAVE_UP, SIGNATURES_DIFFER, SIZES_DIFFER };

/* One call. The fields after `waiter` explain SIZES_DIFFER. */
struct call {
    struct waiter waiter;
    struct group *group;
    int sender, receiver;
    uint64_t sent, expected;
};

/* `memory` must be zeroed and aligned to a page. Pass NULL to compute only the sizes. */
struct group lay_out(char *memory, int rank, int size);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t whole_lines(size_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

/* The signature that `member` wrote in the last step. */
struct signature last_signature(const struct group *group, int member);

/* In all of these, `sig.bytes` is the size of one member's part. A member passes NULL for a
 * buffer that it does not have. */
enum outcome barrier(struct call *call, struct signature sig);
enum outcome broadcast(struct call *call, struct signature sig, char *data);
enum outcome reduce(struct call *call, struct signature sig, char *data);
enum outcome gather(struct call *call, struct signature sig, char *out, const char *in);
enum outcome scatter(struct call *call, struct signature sig, char *out, const char *in);
enum outcome reduce_scatter(struct call *call, struct signature sig, char *out, const char *in);
enum outcome all_to_all(struct call *call, char *out, const char *in, const uint64_t *out_bytes,
                        const uint64_t *in_bytes);

enum outcome send_message(struct call *call, const char *data, size_t bytes, int receiver);
enum outcome receive_message(struct call *call, char *data, size_t bytes, int sender);
