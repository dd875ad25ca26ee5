#include "group.h"

enum {
    /* Four slots (two members) and the tensor's own chunk fit in a 1 MiB cache. */
    CHUNK = 128 << 10,
    /* For all of one member's outgoing rings together. */
    RING_BUDGET = 2 << 20,
    LARGEST_RING = 256 << 10,
};

struct group lay_out(char *memory, int rank, int size) {
    struct group group = {.rank = rank, .size = size, .chunk = CHUNK, .ring_bytes = LARGEST_RING};
    size_t members = (size_t)size;
    while (group.ring_bytes * (members - 1) > RING_BUDGET) group.ring_bytes /= 2;
    group.share = group.chunk / members / LINE * LINE;
    /* After its data, a slot has room for the two lists of sizes of an all_to_all. */
    size_t slot_bytes = sizeof(struct slot) + group.chunk + 2 * members * sizeof(uint64_t);
    group.slot_stride = whole_lines((slot_bytes + 1) / 2) * 2;
    group.ring_stride = sizeof(struct ring) + group.ring_bytes;
    size_t rings_at = sizeof(struct counter) + 2 * members * group.slot_stride;
    group.total_bytes = rings_at + members * (members - 1) * group.ring_stride;
    if (memory) {
        group.arrivals = (struct counter *)memory;
        group.slots = memory + sizeof(struct counter);
        group.rings = memory + rings_at;
    }
    return group;
}
