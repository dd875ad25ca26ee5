#include "reductions.h"

#include <stdint.h>
#include <string.h>

/* A tensor made from a buffer can start at any address. */
#define LOOSE __attribute__((aligned(1), may_alias))
typedef float loose_f32 LOOSE;
typedef double loose_f64 LOOSE;
typedef int16_t loose_i16 LOOSE;
typedef int32_t loose_i32 LOOSE;
typedef int64_t loose_i64 LOOSE;
typedef uint16_t loose_u16 LOOSE;
typedef uint32_t loose_u32 LOOSE;
typedef uint64_t loose_u64 LOOSE;

/* An output is either exactly one of the inputs, or does not overlap them. Unrolling is limited
 * because GCC does not vectorise a short loop that it has fully unrolled. */
#ifdef __clang__
#define INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep") _Pragma("GCC unroll 2")
#endif

/* Elements per block. A block's partial results stay in the L1 cache. */
enum { BLOCK = 1024 };
enum { AHEAD = 2048 }; /* Bytes. */

/* One type's loops. A type with `widen` is combined and divided as float32. */
struct loops {
    size_t itemsize;
    void (*combine[OP_COUNT])(char *out, char *copy, const char *left, const char *right,
                              size_t bytes);
    void (*divide)(void *values, int divisor, size_t count);
    void (*widen)(float *out, const loose_u16 *in, size_t count);
    void (*narrow)(loose_u16 *out, const float *in, size_t count);
};

/* Prefetches a line of shared memory for writing, and a line of the tensor into the L2 cache. A
 * prefetch past the end of a buffer does not fault. */
#define fetch_ahead(shared, tensor)                                                                \
    (__builtin_prefetch((void *)((uintptr_t)(shared) + AHEAD), 1, 3),                              \
     __builtin_prefetch((void *)((uintptr_t)(tensor) + 2 * AHEAD), 0, 2))

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* float32 has 13 more bits of fraction than float16, and an exponent bias that is 112 higher. */
enum { EXTRA_BITS = 13, REBIAS = 112 << 23 };

static void widen_f16_portable(float *out, const loose_u16 *in, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t size = in[i] & 0x7fffu, sign = (in[i] & 0x8000u) << 16;
        uint32_t normal = (size << EXTRA_BITS) + (size >= 0x7c00 ? 2u * REBIAS : REBIAS);
        uint32_t subnormal = bits_of_float((float)(int32_t)size * 0x1p-24f);
        out[i] = float_from_bits(sign | (size < 0x400 ? subnormal : normal));
    }
}

static void narrow_f16_portable(loose_u16 *out, const float *in, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(in[i]), size = bits & 0x7fffffff;
        uint32_t half = (size - REBIAS + 0xfff + (size >> EXTRA_BITS & 1)) >> EXTRA_BITS;
        /* Adding 0.5 makes float32 round to the spacing of float16's subnormals. */
        uint32_t subnormal = bits_of_float(float_from_bits(size) + 0.5f) - bits_of_float(0.5f);
        half = size < bits_of_float(0x1p-14f) ? subnormal : half;
        half = size >= bits_of_float(0x1p16f) ? 0x7c00 : half;
        half = size > 0x7f800000 ? 0x7e00 : half;
        out[i] = (uint16_t)(half | (bits >> 16 & 0x8000));
    }
}

#define NAMED(name) name##_portable
#define TARGET
#include "loops.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c,prfchw")))

AVX2 static void widen_f16_avx2(float *out, const loose_u16 *in, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(in + i))));
    for (; i < count; i++) out[i] = _cvtsh_ss(in[i]);
}

AVX2 static void narrow_f16_avx2(loose_u16 *out, const float *in, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((void *)(out + i), halves);
    }
    for (; i < count; i++) out[i] = _cvtss_sh(in[i], _MM_FROUND_TO_NEAREST_INT);
}

#define NAMED(name) name##_avx2
#define TARGET AVX2
#include "loops.h"

static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

static const struct loops *chosen = loops_portable;
void (*relay)(char *, char *, const char *, size_t);

const char *choose_loops(bool portable) {
    chosen = loops_portable, relay = relay_portable;
#ifdef __x86_64__
    if (!portable && has_avx2()) {
        chosen = loops_avx2, relay = relay_avx2;
        return "avx2";
    }
#endif
    (void)portable;
    return "portable";
}

bool is_valid(struct reduction how, size_t bytes) {
    return (unsigned)how.type < TYPE_COUNT && (unsigned)how.op < OP_COUNT &&
           chosen[how.type].combine[how.op] && bytes % chosen[how.type].itemsize == 0;
}

static void fold_block(const struct loops *loops, enum op op, char *out, char *copy,
                       const char **parts, int count, size_t at, size_t bytes) {
    _Alignas(64) char total[BLOCK * sizeof(uint64_t)];
    const char *so_far = parts[0] + at;
    for (int part = 1; part < count - 1; part++, so_far = total)
        loops->combine[op](total, NULL, so_far, parts[part] + at, bytes);
    loops->combine[op](out, copy, so_far, parts[count - 1] + at, bytes);
    if (op == AVG) {
        loops->divide(out, count, bytes / loops->itemsize);
        if (copy) memcpy(copy, out, bytes);
    }
}

static void fold_block_widely(const struct loops *loops, enum op op, char *out, char *copy,
                              const char **parts, int count, size_t at, size_t bytes) {
    _Alignas(64) float total[BLOCK], next[BLOCK];
    size_t items = bytes / loops->itemsize;
    loops->widen(total, (const void *)(parts[0] + at), items);
    for (int part = 1; part < count; part++) {
        loops->widen(next, (const void *)(parts[part] + at), items);
        loops->combine[op]((char *)total, NULL, (char *)total, (char *)next, items * sizeof(float));
    }
    if (op == AVG) loops->divide(total, count, items);
    loops->narrow((void *)out, total, items);
    if (copy) memcpy(copy, out, bytes);
}

void fold(struct reduction how, char *out, char *copy, const char **parts, int count,
          size_t bytes) {
    const struct loops *loops = &chosen[how.type];
    size_t step = BLOCK * loops->itemsize;
    for (size_t at = 0; at < bytes; at += step) {
        (loops->widen ? fold_block_widely : fold_block)(loops, how.op, out + at,
                                                        copy ? copy + at : NULL, parts, count, at,
                                                        bytes - at < step ? bytes - at : step);
    }
}
