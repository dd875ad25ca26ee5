/* A group's shared memory, and the operations on it. Nothing here knows Python.
 *
 * Every length and offset comes from the calling member's own arguments and the group's size, and
 * none from shared memory. Members that disagree can therefore not reach out of bounds. */
#pragma once

#include <stddef.h>

#include "reductions.h"
#include "waiting.h"

enum { MOST_MEMBERS = 256, LINE = 64, EVERY_MEMBER = -1 };

/* _codes.py lists them in the same order. */
enum operation {
    BARRIER, BROADCAST, ALL_REDUCE, REDUCE, ALL_GATHER, GATHER, REDUCE_SCATTER, SCATTER, ALL_TO_ALL
};

/* What a member says that it is doing. All members' must be equal. */
struct claim {
    uint64_t bytes;
    int32_t operation, root, type, op;
};

/* Where a member puts its data for one step of a collective. */
struct slot {
    struct claim claim;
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
    /* Bytes of data in a slot, of a member's share of that, and of data in a ring. */
    size_t chunk, share, ring_bytes;
    size_t slot_stride, ring_stride, total_bytes;
    struct counter *arrivals;
    char *slots, *rings;
    /* Steps of collectives that this member has taken. */
    uint32_t steps;
};

enum outcome { DONE, GAVE_UP, CLAIMS_DIFFER, SIZES_DIFFER };

/* One call. The fields after `waiter` explain SIZES_DIFFER. */
struct call {
    struct waiter waiter;
    struct group *group;
    int sender, receiver;
    uint64_t sent, expected;
};

/* `memory` is zeroed and aligned to a page. It may be NULL, to learn the sizes alone. */
struct group lay_out(char *memory, int rank, int size);

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t whole_lines(size_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

/* What `member` claimed in the last step. */
struct claim last_claim(const struct group *group, int member);

/* In all of these, `claim.bytes` is the size of one member's part. A member passes NULL for a
 * buffer that it does not have. */
enum outcome barrier(struct call *call, struct claim claim);
enum outcome broadcast(struct call *call, struct claim claim, char *data);
enum outcome reduce(struct call *call, struct claim claim, char *data);
enum outcome gather(struct call *call, struct claim claim, char *out, const char *in);
enum outcome scatter(struct call *call, struct claim claim, char *out, const char *in);
enum outcome reduce_scatter(struct call *call, struct claim claim, char *out, const char *in);
enum outcome all_to_all(struct call *call, char *out, const char *in, const uint64_t *out_bytes,
                        const uint64_t *in_bytes);

enum outcome send_message(struct call *call, const char *data, size_t bytes, int receiver);
enum outcome receive_message(struct call *call, char *data, size_t bytes, int sender);
