/* Plain loops for the compiler to vectorise. This file is included once for each instruction set,
 * with NAMED(name) giving that set's names and TARGET its attribute. */

#define ELEMENTS(T, count, expression, also)                                                       \
    INDEPENDENT_ITERATIONS                                                                         \
    for (size_t i = 0; i < count; i++) {                                                           \
        T a = ((const T *)left)[i], b = ((const T *)right)[i];                                     \
        also((T *)out)[i] = (T)(expression);                                                       \
    }

/* When also writing a copy, it works one cache line at a time and prefetches both outputs. */
#define COMBINE(name, T, expression)                                                               \
    TARGET static void NAMED(name)(char *out, char *copy, const char *left, const char *right,     \
                                   size_t bytes) {                                                 \
        if (!copy) {                                                                               \
            ELEMENTS(T, bytes / sizeof(T), expression, )                                           \
            return;                                                                                \
        }                                                                                          \
        for (; bytes >= 64; bytes -= 64, out += 64, copy += 64, left += 64, right += 64) {         \
            fetch_ahead(copy, out);                                                                \
            ELEMENTS(T, 64 / sizeof(T), expression, ((T *)copy)[i] =)                              \
        }                                                                                          \
        ELEMENTS(T, bytes / sizeof(T), expression, ((T *)copy)[i] =)                               \
    }

/* As in torch, the result is NaN if either operand is. */
#define FLOAT_LOOPS(name, T)                                                                       \
    COMBINE(sum_##name, T, a + b)                                                                  \
    COMBINE(prod_##name, T, a * b)                                                                 \
    COMBINE(min_##name, T, (a < b) | (a != a) ? a : b)                                             \
    COMBINE(max_##name, T, (a > b) | (a != a) ? a : b)                                             \
    TARGET static void NAMED(divide_##name)(void *values, int divisor, size_t count) {             \
        for (size_t i = 0; i < count; i++) ((T *)values)[i] /= (T)divisor;                         \
    }

/* Sums and products are unsigned, so that they wrap. */
#define INTEGER_LOOPS(name, T, UNSIGNED)                                                           \
    COMBINE(sum_##name, UNSIGNED, a + b)                                                           \
    COMBINE(prod_##name, UNSIGNED, 1u * a * b)                                                     \
    COMBINE(min_##name, T, a < b ? a : b)                                                          \
    COMBINE(max_##name, T, a > b ? a : b)                                                          \
    COMBINE(band_##name, UNSIGNED, a & b)                                                          \
    COMBINE(bor_##name, UNSIGNED, a | b)                                                           \
    COMBINE(bxor_##name, UNSIGNED, a ^ b)

FLOAT_LOOPS(f32, loose_f32)
FLOAT_LOOPS(f64, loose_f64)
INTEGER_LOOPS(u8, uint8_t, uint8_t)
INTEGER_LOOPS(i8, int8_t, uint8_t)
INTEGER_LOOPS(i16, loose_i16, loose_u16)
INTEGER_LOOPS(i32, loose_i32, loose_u32)
INTEGER_LOOPS(i64, loose_i64, loose_u64)

TARGET static void NAMED(widen_bf16)(float *out, const loose_u16 *in, size_t count) {
    for (size_t i = 0; i < count; i++) out[i] = float_from_bits((uint32_t)in[i] << 16);
}

TARGET static void NAMED(narrow_bf16)(loose_u16 *out, const float *in, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of_float(in[i]);
        uint32_t to_even = bits + 0x7fff + (bits >> 16 & 1);
        out[i] = (uint16_t)((in[i] != in[i] ? 0x7fc00000 : to_even) >> 16);
    }
}

TARGET static void NAMED(relay)(char *out, char *shared, const char *in, size_t bytes) {
    typedef char piece __attribute__((vector_size(32), aligned(1), may_alias));
    for (size_t at = 0; at < bytes; at += 64) {
        fetch_ahead(shared + at, in + at);
        for (size_t i = at; i < at + 64; i += sizeof(piece)) {
            *(piece *)(out + i) = *(piece *)(shared + i);
            *(piece *)(shared + i) = *(const piece *)(in + i);
        }
    }
}

#define FLOAT_ROW(name)                                                                            \
    { NAMED(sum_##name), NAMED(sum_##name), NAMED(prod_##name), NAMED(min_##name),                 \
      NAMED(max_##name) }
#define INTEGER_ROW(name)                                                                          \
    { NAMED(sum_##name), NULL, NAMED(prod_##name), NAMED(min_##name), NAMED(max_##name),           \
      NAMED(band_##name), NAMED(bor_##name), NAMED(bxor_##name) }

static const struct loops NAMED(loops)[TYPE_COUNT] = {
    [F32] = {4, FLOAT_ROW(f32), NAMED(divide_f32), NULL, NULL},
    [F64] = {8, FLOAT_ROW(f64), NAMED(divide_f64), NULL, NULL},
    [F16] = {2, FLOAT_ROW(f32), NAMED(divide_f32), NAMED(widen_f16), NAMED(narrow_f16)},
    [BF16] = {2, FLOAT_ROW(f32), NAMED(divide_f32), NAMED(widen_bf16), NAMED(narrow_bf16)},
    [U8] = {1, INTEGER_ROW(u8), NULL, NULL, NULL},
    [I8] = {1, INTEGER_ROW(i8), NULL, NULL, NULL},
    [I16] = {2, INTEGER_ROW(i16), NULL, NULL, NULL},
    [I32] = {4, INTEGER_ROW(i32), NULL, NULL, NULL},
    [I64] = {8, INTEGER_ROW(i64), NULL, NULL, NULL},
};

#undef NAMED
#undef TARGET
