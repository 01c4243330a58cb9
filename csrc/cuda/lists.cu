/* Finds the first entries of each group without a sort, whose many launches a short index feels.
 *
 * A warp takes 32 entries in a row, and adds one record to the list of each group among them. Lists
 * fill in any order, but a record tells where its warp is, so an entry's rank is what the records
 * of earlier warps count, plus its rank in the warp. A thread reads a short list whole. A block
 * takes a long one: it spreads the counts over a window of warps, and scans that. */
#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/cub.cuh"

struct alignas(8) record {
    uint32_t warp, lanes;
};

/* Updated by one atomic, as a 64-bit number. */
struct alignas(8) tally {
    uint32_t entries, records;
};

struct list_plan {
    so_list_job job;
    tally *tallies;      /* [size + 1] the last has no entries, and counts the long lists */
    uint32_t *arrivals;  /* [length] a record's place in its list, by its first entry */
    record *records;     /* [length] each list starts where its group's run does */
    int32_t *long_lists; /* their groups */
    unsigned long_blocks;
    so_recorder recorder;
};

/* An entry, among those of its warp. */
struct member {
    int64_t id;     /* as given */
    int32_t group;  /* or -1 */
    uint32_t peers; /* the lanes with that group */
    int rank;       /* among them */

    __device__ member(const so_entries &entries, int64_t entry) {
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

static __global__ void count_records(const __grid_constant__ list_plan plan) {
    const so_entries &entries = plan.job.entries;
    const member self(entries, so_thread());
    so_record(plan.recorder, so_judge_id(self.id, so_thread(), entries.size));
    if (!self.leads())
        return;
    const uint64_t before =
        atomicAdd((unsigned long long *)&plan.tallies[self.group], 1ull << 32 | __popc(self.peers));
    plan.arrivals[so_thread()] = before >> 32;
    if (before >> 32 == SO_LIST_SHORT)
        plan.long_lists[atomicAdd(&plan.tallies[entries.size].records, 1u)] = self.group;
}

struct entries_of {
    const tally *tallies;
    __host__ __device__ int32_t operator()(int64_t group) const {
        return (int32_t)tallies[group].entries;
    }
};

static __global__ void write_records(const __grid_constant__ list_plan plan) {
    const so_list_job &job = plan.job;
    const member self(job.entries, so_thread());
    if (job.ranks && so_thread() < job.entries.length)
        job.ranks[so_thread()] = -1;
    if (self.leads())
        plan.records[job.runs.offsets[self.group] + plan.arrivals[so_thread()]] = {
            (uint32_t)(so_thread() / SO_WARP), self.peers};
}

static __device__ __forceinline__ void deliver(const so_list_job &job, int32_t start, int32_t entry,
                                               uint32_t rank) {
    ((int32_t *)job.runs.entry.data)[start + rank] = entry;
    if (job.ranks)
        job.ranks[entry] = rank;
}

/* Visits every `step`th record from `first`, with a batch of them in flight. */
template <typename Visit>
static __device__ __forceinline__ void each_record(const record *list, uint32_t count,
                                                   uint32_t first, uint32_t step, Visit visit) {
    for (; first < count; first += step * SO_LIST_BATCH) {
        record batch[SO_LIST_BATCH];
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
    const member self(plan.job.entries, entry);
    if (self.group < 0)
        return;
    const uint32_t count = plan.tallies[self.group].records;
    const int32_t start = plan.job.runs.offsets[self.group];
    if (count > SO_LIST_SHORT)
        return;
    const uint32_t warp = (uint32_t)(entry / SO_WARP);
    uint32_t rank = self.rank;
    each_record(plan.records + start, count, 0, 1,
                [&](record other) { rank += other.warp < warp ? __popc(other.lanes) : 0; });
    if (rank < plan.job.limit)
        deliver(plan.job, start, (int32_t)entry, rank);
}

/* The whole block calls this. Each window starts at the first warp that is still to be ranked. */
static __device__ __forceinline__ void rank_long_list(const list_plan &plan, int32_t group) {
    constexpr uint32_t WINDOW = SO_BLOCK * SO_LIST_WINDOW;
    typedef cub::BlockScan<uint32_t, SO_BLOCK, cub::BLOCK_SCAN_WARP_SCANS> scanner;
    __shared__ scanner::TempStorage storage;
    __shared__ uint32_t by_warp[WINDOW];
    __shared__ uint32_t next;
    const tally whole = plan.tallies[group];
    const int32_t start = plan.job.runs.offsets[group];
    const auto each = [&](auto visit) {
        each_record(plan.records + start, whole.records, threadIdx.x, SO_BLOCK, visit);
    };
    for (uint32_t ranked = 0, end = 0; ranked < so_min(whole.entries, plan.job.limit);) {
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
        /* Thread t scans warps from t * SO_LIST_WINDOW on, which this keeps in one bank. */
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
                for (uint32_t rank = counter(one); one.lanes && rank < plan.job.limit;
                     one.lanes &= one.lanes - 1)
                    deliver(plan.job, start, one.warp * SO_WARP + __ffs(one.lanes) - 1, rank++);
        });
        __syncthreads();
        ranked += total;
        end = low + WINDOW;
    }
}

/* The first blocks take the long lists, so that those start first. */
static __global__ void __launch_bounds__(SO_BLOCK)
    rank_lists(const __grid_constant__ list_plan plan) {
    if (blockIdx.x >= plan.long_blocks)
        return rank_short_list(plan, so_thread() - plan.long_blocks * SO_BLOCK);
    const uint32_t count = plan.tallies[plan.job.entries.size].records;
    for (uint32_t at = blockIdx.x; at < count; at += plan.long_blocks)
        rank_long_list(plan, plan.long_lists[at]);
}

/* ---- Launchers ---- */

scatterops_status so_cuda_list(so_call *call, const so_list_job *job) {
    const int64_t length = job->entries.length, size = job->entries.size;
    const int64_t most_long = so_min(length / (SO_LIST_SHORT + 1), size);
    const list_plan plan = {.job = *job,
                            .tallies = (tally *)so_take(call, (size + 1) * sizeof(tally)),
                            .arrivals = (uint32_t *)so_take(call, length * sizeof(uint32_t)),
                            .records = (record *)so_take(call, length * sizeof(record)),
                            .long_lists = (int32_t *)so_take(call, most_long * sizeof(int32_t)),
                            .long_blocks = (unsigned)so_min(most_long, SO_LIST_BLOCKS),
                            .recorder = so_recorder_of(call)};
    const unsigned blocks = so_blocks(length, SO_BLOCK);
    SO_TRY(so_clear(call, plan.tallies, (size + 1) * sizeof(tally)));
    SO_TRY(so_launch(call, count_records, blocks, SO_BLOCK, plan));
    SO_TRY(so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::ExclusiveSum(scratch, bytes, so_values_of(entries_of{plan.tallies}),
                                             job->runs.offsets, (uint32_t)size + 1,
                                             so_stream(call));
    }));
    SO_TRY(so_launch(call, write_records, blocks, SO_BLOCK, plan));
    return so_launch(call, rank_lists, plan.long_blocks + blocks, SO_BLOCK, plan);
}
