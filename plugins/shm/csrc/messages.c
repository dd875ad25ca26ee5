/* A message is one cache line that holds its size, followed by its bytes, padded to whole lines. It
 * streams through the pair's ring in pieces, so that both sides copy at the same time. */
#include <string.h>

#include "group.h"

static struct ring *ring_between(const struct group *group, int sender, int receiver) {
    int index = sender * (group->size - 1) + receiver - (receiver > sender);
    return (struct ring *)(group->rings + (size_t)index * group->ring_stride);
}

static size_t offset_of(const struct group *group, uint32_t count) {
    return count & (group->ring_bytes - LINE);
}

static size_t next_piece(const struct group *group, uint32_t count, size_t left) {
    size_t before_the_end = group->ring_bytes - offset_of(group, count);
    return smaller(left, smaller(group->ring_bytes / 4, before_the_end));
}

enum outcome send_message(struct call *call, const char *data, size_t bytes, int receiver) {
    const struct group *group = call->group;
    struct ring *ring = ring_between(group, group->rank, receiver);
    uint32_t written = atomic_load_explicit(&ring->written.value, memory_order_relaxed);
    size_t at = 0;
    do {
        uint32_t header = at ? 0 : LINE;
        size_t length = next_piece(group, written + header, bytes - at);
        uint32_t taken = header + (uint32_t)whole_lines(length);
        uint32_t must_be_read = written + taken - (uint32_t)group->ring_bytes;
        if (!await_count(&call->waiter, &ring->read, must_be_read, receiver)) return GAVE_UP;
        if (header) memcpy(ring->data + offset_of(group, written), &(uint64_t){bytes}, 8);
        if (length) memcpy(ring->data + offset_of(group, written + header), data + at, length);
        advance(&ring->written, taken, written += taken);
        at += length;
    } while (at < bytes);
    return DONE;
}

enum outcome receive_message(struct call *call, char *data, size_t bytes, int sender) {
    const struct group *group = call->group;
    struct ring *ring = ring_between(group, sender, group->rank);
    uint32_t read = atomic_load_explicit(&ring->read.value, memory_order_relaxed);
    size_t at = 0;
    do {
        /* The sender makes a whole piece visible at once. */
        if (!await_count(&call->waiter, &ring->written, read + LINE, sender)) return GAVE_UP;
        uint32_t header = at ? 0 : LINE;
        if (header) {
            memcpy(&call->sent, ring->data + offset_of(group, read), 8);
            call->sender = sender, call->receiver = group->rank, call->expected = bytes;
            if (call->sent != bytes) return SIZES_DIFFER;
        }
        size_t length = next_piece(group, read + header, bytes - at);
        uint32_t taken = header + (uint32_t)whole_lines(length);
        if (length) memcpy(data + at, ring->data + offset_of(group, read + header), length);
        advance(&ring->read, taken, read += taken);
        at += length;
    } while (at < bytes);
    return DONE;
}
