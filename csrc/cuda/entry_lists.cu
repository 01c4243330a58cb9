/* Lists the first entries of each group, such as the points of each voxel, without a sort. For a
 * short index, this saves the sort's many launches.
 *
 * A warp takes 32 consecutive entries, and appends one record to the list of each group among them:
 * the warp's number, and a mask of its lanes in that group. Records arrive in any order. An entry's
 * rank is the number of lanes in the records of earlier warps, plus its rank within its own warp.
 * One thread reads a short list whole. A long list gets a whole block, which lays the counts out by
 * warp number and takes their prefix sum. */
#include <cub/block/block_scan.cuh>

#include "cuda/cooperative.cuh"

struct alignas(8) record {
    uint32_t warp, lanes;
};

/* A list's entries and records. One 64-bit atomic updates both. */
struct alignas(8) list_counts {
    union {
        uint32_t entries;
        int32_t start; /* replaces `entries` once the list has its space */
    };
    uint32_t records;
};

struct list_plan {
    so_entry_list_job job;
    /* [size + 1] the last one counts the space that is reserved so far, and the long lists */
    list_counts *counts_by_group;
    int32_t *ends, *listed; /* the buffers of the resulting so_entry_lists */
    uint32_t *arrivals;     /* [length] each record's position in its list, at its first entry */
    record *records;        /* [length] from each list's start */
    int32_t *long_lists;    /* the groups that have long lists */
    unsigned long_blocks;
    so_fault_recorder recorder;
};

/* An entry, among those of its warp. */
struct warp_entry {
    int64_t id;     /* as given */
    int32_t group;  /* or -1 */
    uint32_t peers; /* the lanes with that group */
    int rank;       /* among them */

    __device__ warp_entry(const so_entries &entries, int64_t entry) {
        id = entry < entries.length ? so_get(entries.group, entry) : -1;
        group = (int32_t)so_safe_group(id, entries.size);
        peers = __match_any_sync(UINT32_MAX, group);
        rank = __popc(peers & ((1u << threadIdx.x % SO_WARP) - 1));
    }
    __device__ bool leads() const {
        return group >= 0 && rank == 0;
    }
};

/* ---- Kernels ---- */

static __device__ __forceinline__ void count_record(const list_plan &plan, int64_t entry) {
    const so_entries &entries = plan.job.entries;
    const warp_entry self(entries, entry);
    so_record_fault(plan.recorder, so_check_id(self.id, entry, entries.size));
    if (!self.leads())
        return;
    const uint64_t before = atomicAdd((unsigned long long *)&plan.counts_by_group[self.group],
                                      1ull << 32 | __popc(self.peers));
    plan.arrivals[entry] = before >> 32;
    if (before >> 32 == SO_LIST_SHORT)
        plan.long_lists[atomicAdd(&plan.counts_by_group[entries.size].records, 1u)] = self.group;
}

/* The whole block calls this, and reserves the space for all its lists with one atomic. */
static __device__ __forceinline__ void reserve_list_space(const list_plan &plan, int64_t group) {
    typedef cub::BlockScan<uint32_t, SO_COOPERATIVE_THREADS, cub::BLOCK_SCAN_WARP_SCANS> scanner;
    __shared__ scanner::TempStorage storage;
    const int64_t size = plan.job.entries.size;
    const uint32_t entries = group < size ? plan.counts_by_group[group].entries : 0;
    auto take = [&](uint32_t total) {
        return threadIdx.x == 0 ? atomicAdd(&plan.counts_by_group[size].entries, total) : 0;
    };
    uint32_t start;
    scanner(storage).ExclusiveSum(entries, start, take);
    __syncthreads();
    if (group < size) {
        plan.counts_by_group[group].start = start;
        plan.ends[group] = start + entries;
    }
}

/* Entries of a long list get rank -1 here, as its block later writes only the kept ones. */
static __device__ __forceinline__ void write_record(const list_plan &plan, int64_t entry) {
    const warp_entry self(plan.job.entries, entry);
    if (self.group < 0)
        return;
    const list_counts list = plan.counts_by_group[self.group];
    if (plan.job.ranks && list.records > SO_LIST_SHORT)
        plan.job.ranks[entry] = -1;
    if (self.leads() && list.records > 1)
        plan.records[list.start + plan.arrivals[entry]] = {(uint32_t)(entry / SO_WARP), self.peers};
}

enum { LIST_STAGES = 4 };

static __global__ void SO_COOPERATIVE_BOUNDS make_lists(const __grid_constant__ list_plan plan,
                                                        int stage) {
    const int64_t length = plan.job.entries.length, size = plan.job.entries.size;
    so_run_stages(
        stage, [&] { so_clear_vectors(plan.counts_by_group, (size + 1) * sizeof(list_counts)); },
        [&] { so_grid_stride_loop(length, [&](int64_t entry) { count_record(plan, entry); }); },
        [&] { so_grid_stride_loop(size, [&](int64_t group) { reserve_list_space(plan, group); }); },
        [&] { so_grid_stride_loop(length, [&](int64_t entry) { write_record(plan, entry); }); });
}

/* Visits every `step`th record from `first`, with a batch of them in flight. */
template <typename Visit>
static __device__ __forceinline__ void each_record(const record *list, uint32_t count,
                                                   uint32_t first, uint32_t step, Visit visit) {
    for (; first < count; first += step * SO_LIST_BATCH) {
        record batch[SO_LIST_BATCH] = {};
#pragma unroll
        for (int at = 0; at < SO_LIST_BATCH; ++at)
            if (first + at * step < count)
                batch[at] = list[first + at * step];
#pragma unroll
        for (int at = 0; at < SO_LIST_BATCH; ++at)
            if (first + at * step < count)
                visit(batch[at]);
    }
}

static __device__ __forceinline__ void rank_short_list(const list_plan &plan, int64_t entry) {
    const warp_entry self(plan.job.entries, entry);
    const list_counts list = self.group < 0 ? list_counts() : plan.counts_by_group[self.group];
    if (entry >= plan.job.entries.length || list.records > SO_LIST_SHORT)
        return;
    const uint32_t warp = (uint32_t)(entry / SO_WARP);
    uint32_t rank = self.rank;
    if (list.records > 1)
        each_record(plan.records + list.start, list.records, 0, 1,
                    [&](record other) { rank += other.warp < warp ? __popc(other.lanes) : 0; });
    const bool kept = self.group >= 0 && rank < plan.job.limit;
    if (kept)
        plan.listed[list.start + rank] = (int32_t)entry;
    if (plan.job.ranks)
        plan.job.ranks[entry] = kept ? (int64_t)rank : -1;
}

/* The whole block calls this. It ranks a window of warps at a time, each window starting at the
 * first warp that is not yet ranked. */
static __device__ __forceinline__ void rank_long_list(const list_plan &plan, int32_t group) {
    constexpr uint32_t WINDOW = SO_BLOCK * SO_LIST_WINDOW;
    typedef cub::BlockScan<uint32_t, SO_BLOCK, cub::BLOCK_SCAN_WARP_SCANS> scanner;
    __shared__ scanner::TempStorage storage;
    __shared__ uint32_t by_warp[WINDOW];
    __shared__ uint32_t next;
    const list_counts list = plan.counts_by_group[group];
    const int64_t kept = so_min(plan.ends[group] - list.start, plan.job.limit);
    const auto each = [&](auto visit) {
        each_record(plan.records + list.start, list.records, threadIdx.x, SO_BLOCK, visit);
    };
    for (uint32_t ranked = 0, end = 0; ranked < kept;) {
        if (threadIdx.x == 0)
            next = UINT32_MAX;
        for (uint32_t at = threadIdx.x; at < WINDOW; at += SO_BLOCK)
            by_warp[at] = 0;
        uint32_t low = UINT32_MAX;
        each([&](record one) { low = one.warp >= end ? min(low, one.warp) : low; });
        __syncthreads();
        if (low != UINT32_MAX)
            atomicMin(&next, low);
        __syncthreads();
        low = next;
        /* Thread t scans the warps from t * SO_LIST_WINDOW on. This layout avoids bank
         * conflicts. */
        const auto counter = [&](record one) -> uint32_t & {
            const uint32_t at = one.warp - low;
            return by_warp[at % SO_LIST_WINDOW * SO_BLOCK + at / SO_LIST_WINDOW];
        };
        each([&](record one) {
            if (one.warp - low < WINDOW)
                counter(one) = __popc(one.lanes);
        });
        __syncthreads();
        uint32_t counts[SO_LIST_WINDOW], total;
#pragma unroll
        for (int at = 0; at < SO_LIST_WINDOW; ++at)
            counts[at] = by_warp[at * SO_BLOCK + threadIdx.x];
        scanner(storage).ExclusiveSum(counts, counts, total);
#pragma unroll
        for (int at = 0; at < SO_LIST_WINDOW; ++at)
            by_warp[at * SO_BLOCK + threadIdx.x] = ranked + counts[at];
        __syncthreads();
        each([&](record one) {
            if (one.warp - low < WINDOW)
                for (uint32_t rank = counter(one); one.lanes && rank < kept;
                     one.lanes &= one.lanes - 1, ++rank) {
                    const int32_t entry = one.warp * SO_WARP + __ffs(one.lanes) - 1;
                    plan.listed[list.start + rank] = entry;
                    if (plan.job.ranks)
                        plan.job.ranks[entry] = rank;
                }
        });
        __syncthreads();
        ranked += total;
        end = low + WINDOW;
    }
}

/* The first blocks take the long lists, so that those start first. */
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, SO_LIST_BLOCKS_PER_SM)
    rank_lists(const __grid_constant__ list_plan plan) {
    if (blockIdx.x >= plan.long_blocks)
        return rank_short_list(plan, so_thread() - plan.long_blocks * SO_BLOCK);
    const uint32_t count = plan.counts_by_group[plan.job.entries.size].records;
    for (uint32_t at = blockIdx.x; at < count; at += plan.long_blocks)
        rank_long_list(plan, plan.long_lists[at]);
}

/* ---- Launchers ---- */

scatterops_status so_cuda_list_entries(so_call *call, const so_entry_list_job *job,
                                       so_entry_lists *lists) {
    const int64_t length = job->entries.length, size = job->entries.size;
    const int64_t most_long = so_min(length / (SO_LIST_SHORT + 1), size);
    const list_plan plan = {
        .job = *job,
        .counts_by_group = (list_counts *)so_take_workspace(call, (size + 1) * sizeof(list_counts)),
        .ends = (int32_t *)so_take_workspace(call, size * sizeof(int32_t)),
        .listed = (int32_t *)so_take_workspace(call, length * sizeof(int32_t)),
        .arrivals = (uint32_t *)so_take_workspace(call, length * sizeof(uint32_t)),
        .records = (record *)so_take_workspace(call, length * sizeof(record)),
        .long_lists = (int32_t *)so_take_workspace(call, most_long * sizeof(int32_t)),
        .long_blocks = (unsigned)so_min(most_long, SO_LIST_BLOCKS),
        .recorder = so_fault_recorder_of(call)};
    *lists = {length,    size, so_ids_at(plan.listed, false), &plan.counts_by_group->start,
              plan.ends, 2};
    SO_TRY(so_launch_stages(call, make_lists, LIST_STAGES, so_max(length, size + 1), plan));
    return so_launch(call, rank_lists, plan.long_blocks + so_blocks(length, SO_BLOCK), SO_BLOCK,
                     plan);
}
