/* Element-wise reductions of several buffers, in a fixed order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* _codes.py lists both in the same order. */
enum type { F32, F64, F16, BF16, U8, I8, I16, I32, I64, TYPE_COUNT };
enum op { SUM, AVG, PROD, MIN, MAX, BAND, BOR, BXOR, OP_COUNT };

struct reduction {
    enum type type;
    enum op op;
};

/* Chooses the best loops for this processor, or the portable ones. Returns their name. */
const char *choose_loops(bool portable);

bool is_valid(struct reduction how, size_t bytes);

/* Copies `shared` to `out`, and then `in` to `shared`, in one pass. `bytes` is a multiple of 64. */
extern void (*relay)(char *out, char *shared, const char *in, size_t bytes);

/* out = (parts[0] op parts[1]) op parts[2] ..., and the same into `copy` unless that is NULL.
 * `out` and `copy` may each be one of the parts. There are at least two. */
void fold(struct reduction how, char *out, char *copy, const char **parts, int count, size_t bytes);
