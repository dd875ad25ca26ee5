#define _GNU_SOURCE
#include "waiting.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPINS = 100 };
/* Seconds. Waking a sleeping process takes tens of microseconds, so a short wait only yields. A
 * slow yield means that another process wants this core, and the wait then sleeps sooner. */
static const double YIELDING = 300e-6, YIELDING_IF_CONTENDED = 30e-6, SLOW_YIELD = 4e-6;
static const double CHECK_INTERVAL = 0.05;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

void advance(struct counter *counter, uint32_t amount, uint32_t awaited) {
    /* Both sides write and then read, sequentially consistent, so one of them sees the other. */
    uint32_t value = atomic_fetch_add(&counter->value, amount) + amount;
    if ((int32_t)(value - awaited) >= 0 && atomic_load(&counter->sleepers))
        syscall(SYS_futex, &counter->value, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static void sleep_on(struct counter *counter, uint32_t target, double seconds) {
    struct timespec longest = {0, (long)(seconds * 1e9)};
    atomic_fetch_add(&counter->sleepers, 1);
    uint32_t seen = atomic_load(&counter->value);
    if ((int32_t)(seen - target) < 0)
        syscall(SYS_futex, &counter->value, FUTEX_WAIT, seen, &longest, NULL, 0);
    atomic_fetch_sub(&counter->sleepers, 1);
}

bool await_count(struct waiter *waiter, struct counter *counter, uint32_t target, int member) {
    for (int spin = waiter->oversubscribed ? SPINS : 0; spin <= SPINS; spin++) {
        if (has_reached(counter, target)) return true;
        relax();
    }
    double began = now(), time = began;
    for (double limit = YIELDING; time - began < limit;) {
        double before = time;
        sched_yield();
        if (has_reached(counter, target)) return true;
        if ((time = now()) - before > SLOW_YIELD) limit = YIELDING_IF_CONTENDED;
    }

    if (!waiter->deadline) waiter->deadline = began + waiter->timeout;
    for (double next_check = time + CHECK_INTERVAL;;) {
        errno = 0;
        sleep_on(counter, target, next_check - time);
        bool signalled = errno == EINTR;
        if (has_reached(counter, target)) return true;
        if ((time = now()) < next_check && !signalled) continue;
        if (waiter->gives_up(waiter, member, time >= waiter->deadline, counter, target))
            return false;
        next_check = (time = now()) + CHECK_INTERVAL;
    }
}
