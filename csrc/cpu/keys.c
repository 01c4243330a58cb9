/* Numbers distinct keys, as common/keys.h describes. */
#include "cpu/cpu.h"

static inline int64_t first_slot(const so_numbering *numbering, uint64_t hash) {
    return (int64_t)((hash >> 32) * (uint64_t)numbering->slots >> 32);
}

static inline int64_t next_slot(const so_numbering *numbering, int64_t slot) {
    return slot + 1 == numbering->slots ? 0 : slot + 1;
}

enum { ENTRIES_PER_TASK = SO_ELEMENTS_PER_TASK / 4, BATCH = 32 };

typedef struct probe {
    int64_t slot; /* the first slot to probe, or -1 for an entry that is skipped */
    uint32_t claim;
} probe;

static inline probe probe_of(const so_numbering *numbering, int64_t entry) {
    const so_number_job *job = &numbering->job;
    bool negative = false;
    uint64_t hash = 0;
    for (int64_t column = 0; column < job->keys.inner; ++column) {
        const int64_t value = so_get(so_row_of(&job->keys, entry), column);
        negative |= value < 0;
        hash = so_hash(hash, value);
    }
    const bool takes_part = so_is_unmasked(job, entry) && !(negative && job->skips_negative);
    return (probe){takes_part ? first_slot(numbering, hash) : -1,
                   so_slot_value(numbering, entry, hash)};
}

static inline bool exchange(uint32_t *word, uint32_t *seen, int64_t value) {
    return __atomic_compare_exchange_n(word, seen, (uint32_t)value, false, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
}

static inline int64_t find_owner(const so_numbering *numbering, int64_t entry, probe start) {
    for (int64_t slot = start.slot;; slot = next_slot(numbering, slot)) {
        uint32_t seen = __atomic_load_n(&numbering->table[slot], __ATOMIC_RELAXED);
        if (!seen && exchange(&numbering->table[slot], &seen, start.claim))
            return entry;
        const int64_t owner = so_matching_owner(numbering, seen, start.claim);
        if (owner >= 0)
            return owner;
    }
}

/* Prefetches the slots of a whole batch before it probes the first. */
static inline void insert(so_numbering numbering, int64_t first, int64_t last) {
    for (; first < last; first += BATCH) {
        const int64_t count = so_min(BATCH, last - first);
        probe probes[BATCH];
        for (int64_t at = 0; at < count; ++at) {
            probes[at] = probe_of(&numbering, first + at);
            __builtin_prefetch(&numbering.table[so_max(probes[at].slot, 0)]);
        }
        for (int64_t at = 0; at < count; ++at) {
            const int64_t entry = first + at;
            const int64_t owner =
                probes[at].slot < 0 ? -1 : find_owner(&numbering, entry, probes[at]);
            numbering.owners[entry] = (int32_t)owner;
            for (uint32_t seen = 0; seen < owner - entry;)
                if (exchange(&numbering.earlier[owner], &seen, owner - entry))
                    break;
        }
    }
}

/* Dense int64 keys get their own inlined copy of the loop, in which their layout is constant. */
static __attribute__((flatten)) void insert_task(int64_t first, int64_t last, void *state) {
    so_numbering numbering = *(const so_numbering *)state;
    scatterops_array *keys = &numbering.job.keys;
    if (keys->dtype == SCATTEROPS_INT64 && keys->inner == 1 && so_is_dense(keys) && keys->data) {
        *keys = (scatterops_array){keys->data, SCATTEROPS_INT64, 1, keys->rows, 1, 0, 1, 1};
        insert(numbering, first, last);
    } else {
        insert(numbering, first, last);
    }
}

static void merge(const scatterops_array *keys, int32_t *to, const int32_t *from, int64_t middle,
                  int64_t end) {
    for (int64_t at = 0, left = 0, right = middle; at < end; ++at) {
        const bool takes_left =
            right == end || (left < middle && so_compare_keys(keys, from[left], from[right]) < 0);
        to[at] = from[takes_left ? left : right];
        left += takes_left;
        right += !takes_left;
    }
}

/* Merge-sorts the first entries by key. The hash table is no longer needed, and its two halves are
 * the buffers. */
static void renumber_by_value(const so_numbering *numbering) {
    const int64_t count = numbering->numbers[numbering->length];
    int32_t *firsts = (int32_t *)numbering->table;
    int32_t *spare = firsts + numbering->length;
    for (int64_t entry = 0; entry < numbering->length; ++entry)
        if (numbering->numbers[entry + 1] != numbering->numbers[entry])
            firsts[numbering->numbers[entry]] = (int32_t)entry;
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t start = 0; start < count; start += 2 * width)
            merge(&numbering->job.keys, spare + start, firsts + start, so_min(width, count - start),
                  so_min(2 * width, count - start));
        int32_t *merged = spare;
        spare = firsts;
        firsts = merged;
    }
    for (int64_t number = 0; number < count; ++number)
        numbering->numbers[firsts[number]] = (int32_t)number;
}

/* Voxels get their own inlined copy of the loop, in which most options are constant. */
static __attribute__((flatten)) void write_ids_task(int64_t first, int64_t last, void *state) {
    const so_numbering numbering = *(const so_numbering *)state;
    const so_number_job *job = &numbering.job;
    if (first == 0)
        so_write_numbering(&numbering, first++);
    if (!job->distinct.data && !job->frames.offsets.data && job->ids.is_int64)
        for (; first < so_min(last, numbering.length); ++first)
            so_write_entry_id(&numbering, first);
    for (; first < last; ++first)
        so_write_numbering(&numbering, first);
}

scatterops_status so_cpu_number_keys(so_call *call, const so_number_job *job) {
    const so_numbering numbering = so_take_numbering(call, job);
    if (call->sizing)
        return SCATTEROPS_OK;
    SO_TRY(so_cpu_locate_points(call, &job->locate));
    memset(numbering.table, 0, (size_t)so_cleared_bytes(&numbering));
    SO_TRY(so_cpu_for(call, numbering.length, ENTRIES_PER_TASK, insert_task, &numbering));
    numbering.owners[numbering.length] = -1;
    int32_t keys = 0;
    for (int64_t entry = 0; entry <= numbering.length; ++entry) {
        numbering.numbers[entry] = keys;
        keys += so_is_first(&numbering, entry);
    }
    if (job->sorted)
        renumber_by_value(&numbering);
    for (int64_t at = 0, total = 0; job->frames.offsets.data && at <= job->frames.count; ++at)
        job->offsets[at] = total += so_kept_in_frame_before(&numbering, at);
    return so_cpu_for(call, so_numbering_items(&numbering), ENTRIES_PER_TASK, write_ids_task,
                      &numbering);
}
