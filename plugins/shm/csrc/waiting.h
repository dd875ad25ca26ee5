/* Waiting for another process: spin, then yield, then sleep on a futex. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { ANY_MEMBER = -1 };

/* A count in shared memory that only grows, modulo 2^32. It has a pair of cache lines to itself,
 * since processors fetch them in pairs. */
struct counter {
    _Alignas(128) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
};

/* The waits of one call. */
struct waiter {
    double timeout;
    /* 0 until the call first has to sleep, so that quick calls never read the clock. */
    double deadline;
    /* Whether members outnumber cores. Spinning would then keep the awaited member off its core. */
    bool oversubscribed;
    /* Called every 50 ms, and after a signal. Returns whether to stop waiting for `member`. */
    bool (*gives_up)(struct waiter *self, int member, bool overdue, struct counter *counter,
                     uint32_t target);
};

static inline bool has_reached(struct counter *counter, uint32_t target) {
    return (int32_t)(atomic_load_explicit(&counter->value, memory_order_acquire) - target) >= 0;
}

/* Adds to the count. Sleepers are woken if it has then reached `awaited`. */
void advance(struct counter *counter, uint32_t amount, uint32_t awaited);

/* Returns false if the waiter gave up first. */
bool await_count(struct waiter *waiter, struct counter *counter, uint32_t target, int member);
