// Reductions, through doubles. Narrow floats are right only for zero and for normal numbers that they hold exactly.
#include "standin.h"

enum { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2, TYPE_COUNT };
enum { SUM, PRODUCT, MAX, MIN, AVERAGE };

static const struct { int width, exponent_bits; } types[TYPE_COUNT] = {
    {1}, {1}, {4}, {4}, {8}, {8}, [F16] = {2, 5}, {4}, {8}, [BF16] = {2, 8}, [E4M3] = {1, 4}, [E5M2] = {1, 5},
};

size_t width_of(int type) { return type >= 0 && type < TYPE_COUNT ? types[type].width : 0; }

#define NATIVE(X) X(I8, int8_t) X(U8, uint8_t) X(I32, int32_t) X(U32, uint32_t) X(I64, int64_t) X(U64, uint64_t) X(F32, float) X(F64, double)

typedef union { double value; uint64_t bits; } Double;
typedef struct { int sign_at, shift; uint64_t rebias; } Narrow;

static Narrow narrow(int type) {
    int sign_at = 8 * types[type].width - 1, exponent_bits = types[type].exponent_bits;
    return (Narrow){sign_at, 52 - (sign_at - exponent_bits), (1024ull - (1 << (exponent_bits - 1))) << 52};
}

static double load(const char *at, int type) {
#define LOAD(name, T) if (type == name) return *(const T *)at;
    NATIVE(LOAD)
    Narrow n = narrow(type);
    uint64_t bits = 0;
    memcpy(&bits, at, width_of(type));
    uint64_t magnitude = bits & ((1u << n.sign_at) - 1);
    return (Double){.bits = bits >> n.sign_at << 63 | (magnitude ? (magnitude << n.shift) + n.rebias : 0)}.value;
}

static void store(char *at, int type, double value) {
#define STORE(name, T) if (type == name) { *(T *)at = value; return; }
    NATIVE(STORE)
    Narrow n = narrow(type);
    uint64_t bits = (Double){value}.bits, magnitude = bits << 1 >> 1;
    bits = bits >> 63 << n.sign_at | (magnitude ? (magnitude - n.rebias) >> n.shift : 0);
    memcpy(at, &bits, width_of(type));
}

void reduce(char *dst, Op **ops, int ranks, size_t first) {
    int type = ops[0]->type, how = ops[0]->reduction;
    size_t width = width_of(type);
    for (size_t i = 0; i < ops[0]->count; i++) {
        double total = load(ops[0]->src + (first + i) * width, type);
        for (int r = 1; r < ranks; r++) {
            double x = load(ops[r]->src + (first + i) * width, type);
            if (how == MAX || how == MIN) total = (x > total) == (how == MAX) ? x : total;
            else total = how == PRODUCT ? total * x : total + x;
        }
        store(dst + i * width, type, how == AVERAGE ? total / ranks : total);
    }
}
