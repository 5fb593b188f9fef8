/* What AVX2 and AVX-512 share. Needs i_load_part, and X86_INTEGER to name integer intrinsics. */
typedef uint64_t lvec __attribute__((vector_size(4 * LANES)));

CIRCLET_INLINE vec v_fma(vec a, vec b, vec c) { return X86(fmadd)(a, b, c); }
CIRCLET_INLINE vec v_fma_exact(vec a, vec b, vec c) { return v_fma(a, b, c); }

CIRCLET_INLINE ivec i_load(const int32_t *from, int count) {
    ivec value = {0};
    if (count < LANES) return i_load_part(from, count);
    memcpy(&value, from, (size_t)count * sizeof *from);
    return value;
}

CIRCLET_INLINE ivec i_max(ivec a, ivec b) { return X86_INTEGER(max_epi32, a, b); }
CIRCLET_INLINE ivec i_min(ivec a, ivec b) { return X86_INTEGER(min_epi32, a, b); }
CIRCLET_INLINE ivec i_dot(ivec sum, ivec a, ivec b) {
    return i_add(sum, X86_INTEGER(madd_epi16, a, b));
}

CIRCLET_INLINE ivec i_multiply_high(ivec a, ivec b) {
    const lvec even = (lvec)X86_INTEGER(mul_epi32, a, b) + (1 << 30);
    const lvec odd = (lvec)X86_INTEGER(mul_epi32, (lvec)a >> 32, (lvec)b >> 32) + (1 << 30);
    return (ivec)((even >> 31 & 0xffffffffu) | (odd << 1 & ~(uint64_t)0xffffffffu));
}
