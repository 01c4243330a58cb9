/* The tile kernel: a segmented reduction that splits the sorted entries into equal tiles, so that
 * one long run costs no more than many short ones.
 *
 * A block takes one tile, and splits its entries evenly among teams of threads. The threads of a
 * team take adjacent packs of each row. A run that starts in a team's entries and continues past
 * them leaves a partial result, the team's carry-out. Each later team that the run reaches has a
 * carry-in: the partial result of its first entries. Teams merge these in shared memory. Whole
 * tiles have carry-outs and carry-ins too, which a second kernel merges. The order of merging is
 * fixed, so a call always gives the same bits.
 *
 * A place is a position in sorted order. A pack is the elements of one vector load. A slot holds
 * one partial result of a pack. */
#ifndef SO_CUDA_TILES_CUH
#define SO_CUDA_TILES_CUH

#include "cuda/index.cuh"
#include "cuda/partial.cuh"

struct tile_plan {
    so_rows out, src, arg;
    so_entries runs;
    scatterops_scalar alpha;
    bool mean, with_old, widens, fills_empty;

    int64_t packs, columns; /* packs in the inner dimension, and in outer x inner */
    int lanes, teams;       /* threads in a team, and teams in a block */
    int team_entries;       /* the entries that each team reduces */
    int small_team_entries; /* the same, in the tiles from `first_small_tile` on */
    unsigned first_small_tile;
    unsigned tiles, chunks; /* a block takes one tile and one chunk of `lanes` columns */

    /* Indexed by boundary. Boundary b lies between tiles b and b + 1. */
    so_slots carry_outs, carry_ins;
    uint32_t *carry_out_counts, *carry_in_counts; /* entries; 0 if there is no carry-out */
    int64_t *boundary_ids;                        /* the id of the first entry past the boundary */

    so_ids sources; /* the row of src at each place */
    int64_t source_rows;
    so_rows weights; /* optional, for an SpMM */
    int64_t head_packs;
    so_group_sizes divisors; /* optional, for an SpMM */

    /* For a statistic's backward pass, a gradient by entry lies `grad_offset` bytes from src, and a
     * gradient by group is passed as `arg`. */
    so_statistic statistic;
    int64_t grad_offset;
};

/* What a thread works on. Consecutive blocks take chunks of the same tile. */
struct thread_position {
    unsigned block;
    int lane, team, team_entries;
    int64_t column, outer, pack;
    bool active;
};

static __device__ __forceinline__ thread_position find_position(const tile_plan &plan) {
    thread_position self;
    self.block = blockIdx.x / plan.chunks;
    self.team_entries =
        self.block < plan.first_small_tile ? plan.team_entries : plan.small_team_entries;
    self.lane = threadIdx.x % plan.lanes;
    self.team = threadIdx.x / plan.lanes;
    self.column = (int64_t)(blockIdx.x % plan.chunks) * plan.lanes + self.lane;
    self.outer = self.column < plan.packs ? 0 : self.column / plan.packs;
    self.pack = self.column - self.outer * plan.packs;
    self.active = self.team < plan.teams && self.column < plan.columns;
    return self;
}

/* Writes a whole run's result. */
template <typename Number, typename Reducer, int V>
static __device__ __forceinline__ void write_result(const tile_plan &plan,
                                                    const thread_position &self, int64_t id,
                                                    so_partial<Number, Reducer, V> run) {
    typedef decltype(run) Partial;
    char *out = so_address(plan.out, self.outer, id, self.pack);
    if (plan.with_old) {
        Partial old = Partial::of_entry(so_read_out<Number, V>(out, plan.widens), -1);
        old.append(run);
        run = old;
    }
    if (!Partial::selects && plan.mean) {
#pragma unroll
        for (int at = 0; at < V; ++at)
            run.values.at[at] = Number::mean(run.values.at[at], run.count);
    }
    so_write_out<Number, V>(out, run.values, plan.widens);
    if (Partial::selects && plan.arg.data) {
        so_pack<int64_t, V> args;
#pragma unroll
        for (int at = 0; at < V; ++at)
            args.at[at] = run.args.at[at];
        so_store(so_address(plan.arg, self.outer, id, self.pack), args);
    }
}

/* ---- Within a tile ---- */

enum : uint32_t { ENDS_RUN = 1U << 31, MAX_TEAMS = SO_TILE_ENTRIES / SO_TILE_BATCH };

typedef so_pack<uint32_t, SO_TILE_BATCH> row_batch;

struct tile_index {
    /* The row of src that each entry reads, with the ENDS_RUN bit set on the last entry of a run.
     * An entry in no group is a run of its own and reads row 0, which stays in the cache. */
    alignas(row_batch) uint32_t rows_to_read[SO_TILE_ENTRIES];
    int64_t ids_around[SO_TILE_ENTRIES + 2];
    uint32_t carry_in_counts[MAX_TEAMS];

    /* The id at position `at` of the tile, which may be from -1 to one past its end. */
    __device__ int64_t id(int at) const {
        return ids_around[at + 1];
    }
    __device__ bool continues(int at) const {
        return id(at) >= 0 && id(at) == id(at - 1);
    }
};

/* Loads a tile's ids and rows into shared memory. If `entries` is not null, it receives the entry
 * at each place. */
static __device__ __forceinline__ void load_tile_index(tile_index &tile, uint32_t *entries,
                                                       const tile_plan &plan, int64_t start,
                                                       int count) {
    const so_entries &runs = plan.runs;
    constexpr int N = SO_TILE_ENTRIES / SO_BLOCK + 1;
    int32_t places[N];
    int64_t ids[N], rows[N];
#pragma unroll
    for (int at = 0; at < N; ++at) {
        const int64_t place = start - 1 + min(at * SO_BLOCK + (int)threadIdx.x, count + 1);
        places[at] = (int32_t)so_max(0, so_min(place, runs.length - 1));
    }
    so_get_many(rows, plan.sources, places);
    if (entries) {
        so_get_many(ids, runs.entry, places);
#pragma unroll
        for (int at = 0; at < N; ++at)
            if (so_within(at * SO_BLOCK + (int)threadIdx.x - 1, count))
                entries[at * SO_BLOCK + threadIdx.x - 1] =
                    (uint32_t)so_safe_entry(ids[at], runs.length);
    }
    if (runs.group.data) {
        so_get_many(ids, runs.group, places);
    } else {
        const so_window offsets = so_offsets_near(runs, start - 1, start + count);
#pragma unroll
        for (int at = 0; at < N; ++at)
            if (at * SO_BLOCK + (int)threadIdx.x < count + 2)
                ids[at] = so_group_at(offsets, places[at], runs.size);
    }
#pragma unroll
    for (int at = 0; at < N; ++at) {
        const int slot = at * SO_BLOCK + threadIdx.x;
        if (slot < count + 2)
            tile.ids_around[slot] =
                places[at] == start - 1 + slot ? so_safe_group(ids[at], runs.size) : -1;
    }
    __syncthreads();
#pragma unroll
    for (int at = 0; at < N; ++at) {
        const int entry = at * SO_BLOCK + threadIdx.x - 1;
        if (entry >= 0 && entry < count)
            tile.rows_to_read[entry] =
                (tile.id(entry) < 0 ? 0 : so_safe_entry(rows[at], plan.source_rows)) |
                (tile.continues(entry + 1) ? 0 : ENDS_RUN);
    }
    __syncthreads();
}

/* What an SpMM keeps for each entry of a tile, beyond its tile_index. */
template <typename Partial, bool SPMM>
struct tile_edges {
    typedef typename Partial::number::accumulator A;
    static constexpr bool can_divide = SPMM && !Partial::selects && std::is_floating_point_v<A>;

    alignas(row_batch) uint32_t entries[SPMM ? SO_TILE_ENTRIES : 1];
    A reciprocals[can_divide ? SO_TILE_ENTRIES
                             : 1]; /* of the divisors of the rows that they read */

    __device__ __forceinline__ bool divides(const tile_plan &plan) const {
        return can_divide && so_has_sizes(plan.divisors);
    }
    /* The whole block calls this. */
    __device__ __forceinline__ void load_reciprocals(const tile_plan &plan, const tile_index &tile,
                                                     int count) {
        for (int at = threadIdx.x; at < count; at += SO_BLOCK)
            reciprocals[at] =
                1 / (A)so_mean_divisor(plan.divisors, tile.rows_to_read[at] & ~ENDS_RUN);
        __syncthreads();
    }
};

/* Writes the results of the runs that lie within a team's entries, stores its carry-in, and returns
 * its carry-out. */
template <typename Partial, bool SPMM>
static __device__ __forceinline__ Partial
reduce_team_entries(const tile_plan &plan, const thread_position &self, tile_index &tile,
                    const tile_edges<Partial, SPMM> &edges, so_slots carry_ins) {
    typedef typename Partial::number Number;
    typedef typename Number::accumulator A;
    const A alpha = SPMM ? 1 : Number::scalar(plan.alpha);
    const char *weights = SPMM && plan.weights.data
                              ? so_address(plan.weights, 0, 0, self.pack / plan.head_packs)
                              : nullptr;
    const char *src = so_address(plan.src, self.outer, 0, self.pack);
    const int first = self.team * self.team_entries;
    bool in_carry_in = tile.continues(first);
    Partial run = {};
    const auto store_carry_in = [&] {
        run.store(carry_ins, threadIdx.x);
        if (self.lane == 0)
            tile.carry_in_counts[self.team] = run.count;
        in_carry_in = false;
        run.count = 0;
    };
#pragma unroll 1
    for (int entry = first; entry < first + self.team_entries; entry += SO_TILE_BATCH) {
        const row_batch rows_to_read = *(const row_batch *)&tile.rows_to_read[entry];
        typename Partial::row rows[SO_TILE_BATCH];
        A factors[SO_TILE_BATCH];
#pragma unroll
        for (int at = 0; at < SO_TILE_BATCH; ++at) {
            rows[at] = Partial::read(src + (rows_to_read.at[at] & ~ENDS_RUN) * plan.src.row_stride,
                                     plan.grad_offset);
            factors[at] =
                weights ? so_load<A>(weights + edges.entries[entry + at] * plan.weights.row_stride)
                        : alpha;
        }
        if (edges.divides(plan)) {
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at)
                factors[at] *= edges.reciprocals[entry + at];
        }
        if (plan.with_old) { /* prefetch old values, or each short run would stall */
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at)
                if (rows_to_read.at[at] & ENDS_RUN && tile.id(entry + at) >= 0)
                    asm volatile("prefetch.global.L2 [%0];" ::"l"(
                        so_address(plan.out, self.outer, tile.id(entry + at), self.pack)));
        }
#pragma unroll
        for (int at = 0; at < SO_TILE_BATCH; ++at) {
            run.append(Partial::of_row(rows[at], factors[at],
                                       SPMM ? edges.entries[entry + at]
                                            : rows_to_read.at[at] & ~ENDS_RUN));
            if (!(rows_to_read.at[at] & ENDS_RUN))
                continue;
            if (in_carry_in)
                store_carry_in();
            else if (tile.id(entry + at) >= 0)
                write_result(plan, self, tile.id(entry + at), run);
            run.count = 0;
        }
    }
    if (in_carry_in)
        store_carry_in();
    return run;
}

/* With many teams, a long run has many carry-ins, so these are merged as a binary tree. The whole
 * block calls this. `spans_team` says that the run covers all of this team's entries and continues
 * after them. */
template <typename Partial>
static __device__ __forceinline__ void
merge_carries_in_pairs(bool spans_team, const tile_plan &plan, const thread_position &self,
                       tile_index &tile, so_slots carry_ins) {
    for (int span = 1;
         __syncthreads_or(spans_team &= !(self.team & span) && self.team + span < plan.teams);
         span *= 2) {
        if (!spans_team)
            continue;
        const uint32_t later = tile.carry_in_counts[self.team + span];
        Partial run = Partial::load(carry_ins, threadIdx.x, span * self.team_entries);
        run.append(Partial::load(carry_ins, threadIdx.x + span * plan.lanes, later));
        run.store(carry_ins, threadIdx.x);
        if (self.lane == 0)
            tile.carry_in_counts[self.team] = run.count;
        spans_team = !(tile.rows_to_read[self.team * self.team_entries + run.count - 1] & ENDS_RUN);
    }
}

/* Appends a run's carry-ins from `team` on, and returns whether the run ends within the tile. */
template <typename Partial>
static __device__ __forceinline__ bool
merge_team_carries(Partial &run, int team, const tile_plan &plan, const thread_position &self,
                   const tile_index &tile, so_slots carry_ins) {
    for (int at = team * self.team_entries; team < plan.teams;) {
        const uint32_t count = tile.carry_in_counts[team];
        run.append(Partial::load(carry_ins, team * plan.lanes + self.lane, count));
        at += count;
        if (tile.rows_to_read[at - 1] & ENDS_RUN)
            return true;
        team += count == self.team_entries ? 1 : count / self.team_entries;
    }
    return false;
}

template <typename Partial, bool SPMM>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK,
                                        SO_TILE_BLOCKS_PER_SM - Partial::needs_more_registers)
    reduce_tiles(const __grid_constant__ tile_plan plan) {
    __shared__ tile_index tile;
    __shared__ tile_edges<Partial, SPMM> edges;
    __shared__ typename Partial::shared carry_ins;
    const thread_position self = find_position(plan);
    const int count = plan.teams * self.team_entries;
    const int64_t large_tiles = min(self.block, plan.first_small_tile);
    load_tile_index(
        tile, SPMM ? edges.entries : nullptr, plan,
        large_tiles * plan.teams * plan.team_entries + (self.block - large_tiles) * count, count);
    if (edges.divides(plan))
        edges.load_reciprocals(plan, tile, count);

    const bool writes_boundary = self.column == 0 && self.block + 1 < plan.tiles;
    if (writes_boundary && self.team == 0) {
        plan.boundary_ids[self.block] = tile.id(count);
        plan.carry_out_counts[self.block] = 0;
    }
    Partial carry_out = {};
    if (self.active)
        carry_out = reduce_team_entries<Partial, SPMM>(plan, self, tile, edges, carry_ins.slots());
    /* If a team ends within a run and has no carry-out, all its entries are its carry-in. */
    const bool spans_team =
        self.active && plan.teams > SO_TILE_FEW_TEAMS && carry_out.count == 0 &&
        !(tile.rows_to_read[(self.team + 1) * self.team_entries - 1] & ENDS_RUN);
    merge_carries_in_pairs<Partial>(spans_team, plan, self, tile, carry_ins.slots());

    if (carry_out.count > 0) {
        const int64_t id = tile.id((self.team + 1) * self.team_entries);
        if (merge_team_carries(carry_out, self.team + 1, plan, self, tile, carry_ins.slots())) {
            write_result(plan, self, id, carry_out);
        } else {
            carry_out.store(plan.carry_outs, self.block * plan.columns + self.column);
            if (writes_boundary)
                plan.carry_out_counts[self.block] = carry_out.count;
        }
    }
    if (self.active && self.team == 0 && tile.continues(0)) {
        Partial carry_in = {};
        merge_team_carries(carry_in, 0, plan, self, tile, carry_ins.slots());
        carry_in.store(plan.carry_ins, (self.block - 1) * plan.columns + self.column);
        if (self.column == 0)
            plan.carry_in_counts[self.block - 1] = carry_in.count;
    }
}

/* ---- Across tiles ---- */

template <typename Partial>
static __device__ __forceinline__ Partial carry_out_at(const tile_plan &plan,
                                                       const thread_position &self,
                                                       int64_t boundary) {
    return Partial::load(plan.carry_outs, boundary * plan.columns + self.column,
                         plan.carry_out_counts[boundary]);
}

template <typename Partial>
static __device__ __forceinline__ void append_carry_ins(Partial &run, const tile_plan &plan,
                                                        const thread_position &self, int64_t first,
                                                        int64_t last) {
#pragma unroll 4
    for (int64_t boundary = first; boundary < last; ++boundary)
        run.append(Partial::load(plan.carry_ins, boundary * plan.columns + self.column,
                                 plan.carry_in_counts[boundary]));
}

/* How many boundaries are crossed by the run whose carry-out is at `boundary`. */
static __device__ __forceinline__ int count_crossings(const tile_plan &plan, int64_t boundary) {
    const int64_t boundaries = plan.tiles - 1;
    if (boundary >= boundaries)
        return 0;
    const int64_t id = plan.boundary_ids[boundary];
    const bool goes_on = boundary + 1 < boundaries && plan.boundary_ids[boundary + 1] == id;
    if (plan.carry_out_counts[boundary] == 0)
        return 0;
    const so_ids ids = so_ids_at(plan.boundary_ids, true);
    return goes_on ? (int)(so_search(ids, boundary + 2, boundaries, id + 1) - boundary) : 1;
}

/* Each team tests a few groups, and writes the rows of the empty ones. */
template <typename Partial>
static __device__ __forceinline__ void fill_empty_groups(const tile_plan &plan,
                                                         const thread_position &self) {
    const int64_t teams = (int64_t)(gridDim.x / plan.chunks) * plan.teams;
    for (int64_t id = (int64_t)self.block * plan.teams + self.team; id < plan.runs.size;
         id += teams)
        if (plan.runs.offsets[id] == plan.runs.offsets[id + 1])
            write_result(plan, self, id, Partial::of_empty_group());
}

/* Each team takes one boundary, and finishes the run whose carry-out is there. Runs that cross many
 * boundaries are then finished by the whole block. */
template <typename Partial>
static __global__ void __launch_bounds__(SO_BLOCK)
    merge_tile_carries(const __grid_constant__ tile_plan plan) {
    __shared__ int crossings[MAX_TEAMS];
    __shared__ uint32_t slice_counts[MAX_TEAMS];
    __shared__ typename Partial::shared slices;
    const thread_position self = find_position(plan);
    const int64_t first = (int64_t)self.block * plan.teams;
    if constexpr (Partial::can_fill_empty)
        if (plan.fills_empty && self.active)
            fill_empty_groups<Partial>(plan, self);

    const int own_crossings = self.active ? count_crossings(plan, first + self.team) : 0;
    if (own_crossings > 0 && own_crossings <= SO_TILE_SHORT_CROSSING) {
        const int64_t boundary = first + self.team;
        Partial run = carry_out_at<Partial>(plan, self, boundary);
        append_carry_ins(run, plan, self, boundary, boundary + own_crossings);
        write_result(plan, self, plan.boundary_ids[boundary], run);
    }
    if (self.active && self.lane == 0)
        crossings[self.team] = own_crossings;
    if (!__syncthreads_or(own_crossings > SO_TILE_SHORT_CROSSING))
        return;

    for (int owner = 0; owner < plan.teams; ++owner) {
        const int length = crossings[owner];
        if (length <= SO_TILE_SHORT_CROSSING)
            continue;
        const int64_t boundary = first + owner;
        const int slice = (int)so_ceil_div(length, plan.teams);
        if (self.active) {
            Partial part = {};
            append_carry_ins(part, plan, self, boundary + self.team * slice,
                             boundary + min((self.team + 1) * slice, length));
            part.store(slices.slots(), threadIdx.x);
            if (self.lane == 0)
                slice_counts[self.team] = part.count;
        }
        __syncthreads();
        if (self.active && self.team == 0) {
            Partial run = carry_out_at<Partial>(plan, self, boundary);
            for (int team = 0; team * slice < length; ++team)
                run.append(Partial::load(slices.slots(), team * plan.lanes + self.lane,
                                         slice_counts[team]));
            write_result(plan, self, plan.boundary_ids[boundary], run);
        }
        __syncthreads();
    }
}

/* ---- Launchers ---- */

/* Chooses the sizes of teams and tiles. `columns` must depend on the shape and not on alignment, so
 * that alignment does not change the order of a sum. */
static void choose_tiles(tile_plan *plan, int64_t columns) {
    plan->lanes = so_lanes(columns, SO_TILE_LANES);
    plan->teams = (int)so_min(SO_BLOCK / plan->lanes, MAX_TEAMS);
    /* in entries; the counts below are in batches */
    const int64_t batch = plan->teams * SO_TILE_BATCH;
    const int64_t chunks = so_ceil_div(columns, plan->lanes);
    const int64_t all = so_ceil_div(plan->runs.length, batch);
    const int64_t fewest = so_ceil_div(SO_TILE_MIN_ENTRIES, batch);
    const int64_t batches =
        so_max(fewest, so_min(all * chunks / SO_TILE_MIN_BLOCKS, SO_TILE_ENTRIES / batch));
    /* The last tiles are smaller, so that the device does not idle while a few of them finish. */
    const int64_t small_batches = so_max(fewest, batches / SO_TILE_TAPER);
    const int64_t large_tiles = so_max(0, all / batches - SO_TILE_TAPER_BLOCKS / chunks);
    plan->team_entries = (int)batches * SO_TILE_BATCH;
    plan->small_team_entries = (int)small_batches * SO_TILE_BATCH;
    plan->first_small_tile = (unsigned)large_tiles;
    plan->tiles = plan->first_small_tile + so_blocks(all - large_tiles * batches, small_batches);
}

template <typename Partial>
static void take_carries(so_call *call, tile_plan *plan, const so_reduce_job *job) {
    const int64_t boundaries = plan->tiles - 1;
    const int64_t elements = boundaries * job->src.outer * job->src.inner;
    for (so_slots *slots : {&plan->carry_outs, &plan->carry_ins}) {
        slots->values = so_take_workspace(call, elements * sizeof(typename Partial::value_pack) /
                                                    Partial::vector);
        slots->args = so_take_workspace(call, Partial::selects ? elements * sizeof(int32_t) : 0);
    }
    plan->carry_out_counts = (uint32_t *)so_take_workspace(call, boundaries * sizeof(uint32_t));
    plan->carry_in_counts = (uint32_t *)so_take_workspace(call, boundaries * sizeof(uint32_t));
    plan->boundary_ids = (int64_t *)so_take_workspace(call, boundaries * sizeof(int64_t));
}

template <typename Partial, bool SPMM>
static scatterops_status launch_tiles(so_call *call, const so_reduce_job *job,
                                      so_statistic statistic = {}, int64_t grad_offset = 0) {
    constexpr int V = Partial::vector;
    constexpr int widest = Partial::widest;
    const int64_t elements = job->src.outer * job->src.inner;
    tile_plan plan = {.out = so_rows_of(job->out, V),
                      .src = so_rows_of(job->src, V),
                      .arg = so_rows_of(job->arg, V),
                      .runs = job->runs,
                      .alpha = job->alpha,
                      .mean = job->mean,
                      .with_old = job->with_old,
                      .widens = job->out.dtype != job->src.dtype,
                      .fills_empty = job->fills_empty,
                      .packs = job->src.inner / V,
                      .columns = elements / V,
                      .sources = job->spmm.neighbours ? so_ids_at(job->spmm.neighbours, false)
                                                      : job->runs.entry,
                      .source_rows = job->src.rows,
                      .weights = so_rows_of(job->spmm.weights, 1),
                      .head_packs = so_head_width(&job->spmm, &job->src) / V,
                      .divisors = job->spmm.divisors,
                      .statistic = statistic,
                      .grad_offset = grad_offset};
    choose_tiles(&plan, job->src.inner % widest ? elements : elements / widest);
    plan.chunks = so_blocks(plan.columns, plan.lanes);
    take_carries<Partial>(call, &plan, job);
    SO_TRY(so_launch(call, reduce_tiles<Partial, SPMM>, plan.tiles * plan.chunks, SO_BLOCK, plan));
    const int64_t teams = so_max(
        plan.tiles - 1, plan.fills_empty ? so_ceil_div(plan.runs.size, SO_TILE_FILL_GROUPS) : 0);
    return so_launch(call, merge_tile_carries<Partial>, so_blocks(teams, plan.teams) * plan.chunks,
                     SO_BLOCK, plan);
}

template <typename Number, typename Reducer, bool SPMM>
static scatterops_status launch_vectorized(so_call *call, const so_reduce_job *job) {
    constexpr int V = Number::vector;
    const bool packs = so_can_vectorize(job->out, V) && so_can_vectorize(job->src, V) &&
                       so_can_vectorize(job->arg, V);
    return packs && so_head_width(&job->spmm, &job->src) % V == 0
               ? launch_tiles<so_partial<Number, Reducer, V>, SPMM>(call, job)
               : launch_tiles<so_partial<Number, Reducer, 1>, SPMM>(call, job);
}

/* An SpMM with a weight, a divisor or an arg for each edge. */
scatterops_status so_cuda_spmm_by_edge(so_call *call, const so_reduce_job *job);

#endif
