/* Draws a token from each row of logits. sampling.py has the same in torch, as the reference.
 *
 * Nothing is sorted. A token's gap is how far its logit lies below the best, over the temperature,
 * and tokens rank by gap and then by id. Top-k selects by bisection. Top-p draws a winner, and
 * draws again among the tokens that rank before it for as long as the winner is beyond top-p.
 */
#include "native.h"

#include <math.h>

/* As in sampling_constants.py. */
enum { NO_TOKEN = -1 };
static const float MIN_TEMPERATURE = 1e-5f;

/* A block is tested with vectors, and looked at one by one only if it has a contender. */
enum { BLOCK = 64, INFINITY_BITS = 0x7F800000 };

/* The tokens that can still be drawn, in order of id. `ids` is NULL while they are all there. */
typedef struct {
    float *gaps;
    int32_t *ids;
    int count;
} Candidates;

INLINE int32_t bits_of(float value) { return (Word){value}.bits; }
INLINE int32_t id_at(Candidates candidates, int i) { return candidates.ids ? candidates.ids[i] : i; }

/* Maps a float's bits to an integer that sorts as the float does, and back again. */
INLINE int32_t sortable(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

/* Returns the first of the largest logits, or NO_TOKEN if that is not finite or any is a NaN. */
VECTORISED static int best_token(const void *logits, int width, bool narrow) {
    int32_t highest = INT32_MIN, widest = 0;
    EACH(i, width, {
        int32_t bits = bits_of(GET(logits, i));
        highest = sortable(bits) > highest ? sortable(bits) : highest;
        widest = (bits & INT32_MAX) > widest ? bits & INT32_MAX : widest;
    });
    float best = (Word){.bits = sortable(highest)}.value;
    if (widest > INFINITY_BITS || isinf(best)) return NO_TOKEN;

    int token = 0;
    for (; token + BLOCK < width; token += BLOCK) {
        int found = 0;
        EACH(i, BLOCK, found |= GET(logits, token + i) == best);
        if (found) break;
    }
    while (GET(logits, token) != best) token++;
    return token;
}

VECTORISED static void measure_gaps(float *restrict gaps, const void *logits, int width, float best,
                                    float temperature, bool narrow) {
    EACH(i, width, gaps[i] = fabsf(best - GET(logits, i)) / temperature);
}

INLINE int count_below(const float *gaps, int count, int32_t limit_bits) {
    int below = 0;
    for (int i = 0; i < count; i++) below += bits_of(gaps[i]) < limit_bits;
    return below;
}

/* Finds the k-th smallest gap a bit at a time, since such floats sort as their bits do. */
INLINE float kth_gap(const float *gaps, int count, int k) {
    int32_t bits = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
        if (count_below(gaps, count, bits | bit) < k) bits |= bit;
    }
    return (Word){.bits = bits}.value;
}

/* Keeps the gaps below `limit`, and the first `ties` that equal it. `ids` has room for them. */
INLINE Candidates keep_up_to(Candidates all, int32_t *ids, float limit, int ties) {
    int kept = 0;
    for (int first = 0; first < all.count; first += BLOCK) {
        int end = min(first + BLOCK, all.count), contenders = 0;
        for (int i = first; i < end; i++) contenders |= all.gaps[i] <= limit;
        for (int i = first; contenders && i < end; i++) {
            float gap = all.gaps[i];
            if (gap > limit || (gap == limit && ties-- <= 0)) continue;
            all.gaps[kept] = gap;
            ids[kept++] = id_at(all, i);
        }
    }
    return (Candidates){all.gaps, ids, kept};
}

/* `spare` has room for four bytes for each candidate. */
VECTORISED static Candidates keep_top_k(Candidates all, void *spare, int k) {
    /* With the gaps folded into columns, the k-th of the columns' minima rules most of them out. */
    size columns = divided_up(4 * (size)k, BLOCK) * BLOCK;
    if (2 * columns <= all.count) {
        float *restrict minima = memcpy(spare, all.gaps, columns * sizeof(float));
        for (size first = columns; first < all.count; first += columns) {
            const float *gaps = all.gaps + first;
            for (size i = 0; i < min(columns, all.count - first); i++)
                minima[i] = gaps[i] < minima[i] ? gaps[i] : minima[i];
        }
        all = keep_up_to(all, spare, kth_gap(minima, columns, k), k);
    }
    float limit = kth_gap(all.gaps, all.count, k);
    return keep_up_to(all, spare, limit, k - count_below(all.gaps, all.count, bits_of(limit)));
}

/* A place in the ranking: that of the candidate at `index`, whose gap is `gap`. */
typedef struct { float gap; int index; } Rank;

INLINE bool ranks_before(float gap, int index, Rank rank) {
    return (gap < rank.gap) | ((gap == rank.gap) & (index < rank.index));
}

/* Sums the unnormalised probabilities of the candidates that rank before `rank`. */
VECTORISED static float mass_before(Candidates candidates, Rank rank) {
    double sums[BLOCK] = {0}, sum = 0;
    for (int first = 0; first < candidates.count; first += BLOCK) {
        const float *gaps = candidates.gaps + first;
        for (int i = 0, count = min(BLOCK, candidates.count - first); i < count; i++) {
            float mass = exponential(-gaps[i]);
            sums[i] += ranks_before(gaps[i], first + i, rank) ? mass : 0;
        }
    }
    for (int i = 0; i < BLOCK; i++) sum += sums[i];
    return sum;
}

INLINE float uniform(uint32_t key, uint32_t id) {
    uint32_t bits = key + id * 0x9E3779B9;
    bits = (bits ^ bits >> 16) * 0x21F0AAAD;
    bits = (bits ^ bits >> 15) * 0x735A2D97;
    return ((int32_t)((bits ^ bits >> 15) >> 9) + 0.5f) * 0x1p-23f;
}

/* At least the Gumbel noise of `u`. That is below -log(1 - u), which a float's bits bound. */
INLINE float noise_bound(float u) {
    return (bits_of(1) - bits_of(1 - u)) * (0.69314718f * 0x1p-23f) + 0.001f;
}

/* Returns the index of the best noisy score among the candidates that rank before `limit`. */
VECTORISED static int winner_before(Candidates candidates, uint32_t key, Rank limit) {
    /* The best token has no gap, and no noise is as low as this. */
    float highest = -3;
    int winner = 0;
    for (int first = 0; first < candidates.count; first += BLOCK) {
        int count = min(BLOCK, candidates.count - first), contenders = 0;
        float bounds[BLOCK];
        for (int i = first; i < first + count; i++) {
            float gap = candidates.gaps[i];
            float bound = noise_bound(uniform(key, id_at(candidates, i))) - gap;
            bounds[i - first] = ranks_before(gap, i, limit) ? bound : -INFINITY;
            contenders |= bounds[i - first] > highest;
        }
        for (int i = first; contenders && i < first + count; i++) {
            if (bounds[i - first] <= highest) continue;
            float noisy = -logf(-logf(uniform(key, id_at(candidates, i)))) - candidates.gaps[i];
            if (noisy > highest) {
                highest = noisy;
                winner = i;
            }
        }
    }
    return winner;
}

static int draw_within_top_p(Candidates candidates, uint32_t key, float top_p, int best) {
    Rank limit = {INFINITY, 0};
    int winner = winner_before(candidates, key, limit);
    if (top_p > 1 || id_at(candidates, winner) == best) return id_at(candidates, winner);

    float allowed = top_p * mass_before(candidates, limit);
    while (id_at(candidates, winner) != best) {
        limit = (Rank){candidates.gaps[winner], winner};
        if (mass_before(candidates, limit) < allowed) break;
        winner = winner_before(candidates, key, limit);
    }
    return id_at(candidates, winner);
}

/* `floats` is [rows][temperature, top_p], and `integers` is [rows][top_k, key]. `most` limits every
 * row's top-k. If it is 0 no row has a top-k or a top-p, and if it is 1 neither table is read.
 */
EXPORT(draw_tokens) {
    int64_t *tokens;
    const float(*floats)[2];
    const int64_t(*integers)[2];
    size logits, stride, rows, width, most, key_offset;
    int narrow;
    if (!PyArg_ParseTuple(arguments, "nnnnnnnnnp", &tokens, &logits, &stride, &floats, &integers,
                          &rows, &width, &most, &key_offset, &narrow))
        return NULL;

    bool out_of_memory = false;
#pragma omp parallel if (rows > 1 && rows * width > WORTH_THREADS / 2)
    {
        float *gaps = NULL;
#pragma omp for schedule(static, 1) nowait
        for (size row = 0; row < rows; row++) {
            const void *own = AT(logits, row * stride);
            int best = tokens[row] = best_token(own, width, narrow);
            if (best == NO_TOKEN || most == 1 || !(floats[row][0] >= MIN_TEMPERATURE)) continue;
            if (!gaps && !(gaps = malloc(2 * width * sizeof(float)))) {
                out_of_memory = true;
                continue;
            }

            measure_gaps(gaps, own, width, GET(own, best), floats[row][0], narrow);
            Candidates candidates = {gaps, NULL, width};
            size top_k = most ? max(min(integers[row][0], most), 1) : width;
            if (top_k < width) candidates = keep_top_k(candidates, gaps + width, top_k);
            uint32_t key = integers[row][1] + key_offset;
            tokens[row] = draw_within_top_p(candidates, key, most ? floats[row][1] : 2, best);
        }
        free(gaps);
    }
    if (out_of_memory) return PyErr_NoMemory();
    Py_RETURN_NONE;
}
