/* Paged attention, for decoding and prompts alike. This file shares the queries among threads; flash.h computes. */
#include "attention.h"

#include <omp.h>

typedef void Kernel(const Task *task);

static Kernel *best_kernel(bool narrow, size head_size) {
#if defined(__x86_64__)
    if (narrow && head_size % 2 == 0 && instructions >= WITH_BF16) return attend_bf16;
    if (instructions >= WITH_AVX512) return attend_avx512;
    if (instructions >= WITH_AVX2) return attend_avx2;
#endif
    return attend_plain;
}

/* Each sequence has `rows` rows, which are its last entries. `firsts` may be 0, and `window` is 0 if there is none. */
EXPORT(attend) {
    const int64_t *pages, *lengths, *firsts;
    const bool *causal;
    size out, query, row_stride, keys, values, page_stride, entry_stride;
    size sequences, rows, heads, kv_heads, head_size, pages_each, page_size, window;
    float scale;
    int narrow;
    if (!PyArg_ParseTuple(arguments, "n(nn)(nnnn)(nnnn)(nnnnnnnn)fp", &out, &query, &row_stride, &keys, &values, &page_stride,
                          &entry_stride, &pages, &lengths, &causal, &firsts, &sequences, &rows, &heads, &kv_heads, &head_size,
                          &pages_each, &page_size, &window, &scale, &narrow))
        return NULL;
    if (head_size > MAX_HEAD_SIZE || heads % kv_heads)
        return PyErr_Format(PyExc_ValueError, "cannot attend with %zd/%zd heads of %zd", heads, kv_heads, head_size);
    if (!sequences || !rows) Py_RETURN_NONE;

    /* The heads that share a key go together, so that it is read once, unless that would leave threads idle. */
    size group = heads / kv_heads, queries = rows * group;
    size parts_for_threads = min(queries, omp_get_max_threads() / (sequences * kv_heads));
    size parts = max(divided_up(queries, MAX_QUERIES), parts_for_threads);
    Kernel *kernel = best_kernel(narrow, head_size);
#pragma omp parallel for schedule(dynamic)
    for (size index = 0; index < sequences * kv_heads * parts; index++) {
        size sequence = index / parts / kv_heads, kv_head = index / parts % kv_heads, part = index % parts;
        size first = part * queries / parts, length = lengths[sequence];
        Task task;
        task.count = (part + 1) * queries / parts - first;
        task.keys = AT(keys, kv_head * head_size);
        task.values = AT(values, kv_head * head_size);
        task.page_stride = page_stride;
        task.entry_stride = entry_stride;
        task.pages = pages + sequence * pages_each;
        task.page_size = page_size;
        task.head_size = head_size;
        task.scale = scale;
        task.narrow = narrow;
        for (size place = 0; place < task.count; place++) {
            size row = (first + place) / group, head = kv_head * group + (first + place) % group;
            size after_own = length - rows + row + 1;
            size start = max(window ? after_own - window : 0, firsts ? firsts[sequence] : 0);
            task.queries[place] = (Query){
                .vector = AT(query, (sequence * rows + row) * row_stride + head * head_size),
                .out = AT(out, ((sequence * rows + row) * heads + head) * head_size),
                .start = max(start, 0),
                .stop = causal[sequence] ? after_own : length,
            };
        }
        kernel(&task);
    }
    Py_RETURN_NONE;
}
