/* Reduces runs by equal tiles of sorted entries, so that a long run costs no more than short ones.
 *
 * A block takes a tile, and splits it evenly among teams of threads; a team spans a stretch of
 * columns. A run that crosses the end of a team's share leaves a tail there, and a head in each
 * share that it goes on into. Teams join these in shared memory. Tiles leave heads and tails too,
 * which a second kernel joins. All is joined in order, so a call always gives the same bits. */
#ifndef SO_CUDA_TILES_CUH
#define SO_CUDA_TILES_CUH

#include "cuda/index.cuh"
#include "cuda/partial.cuh"

struct tile_plan {
    so_rows out, src, arg;
    so_entries runs;
    scatterops_scalar alpha;
    bool mean, with_old, widens;

    int64_t packs, columns; /* in the inner dimension, and in all of a row */
    int lanes, teams;       /* threads in a team, and teams in a block */
    int share;              /* entries of a team */
    int late_share;         /* likewise, in the tiles from `first_late` on */
    unsigned first_late;
    unsigned tiles, chunks; /* a chunk is `lanes` columns */

    /* By border, which lies between its tile and the next. */
    so_slots tails, heads;
    uint32_t *tail_counts, *head_counts; /* no tail: 0 */
    int64_t *border_ids;                 /* the id of the first entry past the border */

    so_ids sources; /* the row of src at each place */
    int64_t source_rows;
    so_rows weights; /* optional, for a LINKED kernel */
    int64_t head_packs;

    /* For a statistic. The gradient of its entries is so many bytes from src; of its groups, `arg`.
     */
    so_statistic statistic;
    int64_t grad_offset;
};

/* A thread's place. Blocks that are next to each other take chunks of the same rows. */
struct worker {
    unsigned block;
    int lane, team, share;
    int64_t column, outer, pack;
    bool active;
};

static __device__ __forceinline__ worker find_worker(const tile_plan &plan) {
    worker self;
    self.block = blockIdx.x / plan.chunks;
    self.share = self.block < plan.first_late ? plan.share : plan.late_share;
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
static __device__ __forceinline__ void finish(const tile_plan &plan, const worker &self, int64_t id,
                                              so_partial<Number, Reducer, V> run) {
    typedef decltype(run) Partial;
    char *out = so_address(plan.out, self.outer, id, self.pack);
    if (plan.with_old) {
        Partial old = Partial::of_entry(so_read_out<Number, V>(out, plan.widens), -1);
        old.append(run);
        run = old;
    }
    if (!Partial::chooses && plan.mean) {
#pragma unroll
        for (int at = 0; at < V; ++at)
            run.values.at[at] = Number::mean(run.values.at[at], run.count);
    }
    so_write_out<Number, V>(out, run.values, plan.widens);
    if (Partial::chooses && plan.arg.data) {
        so_pack<int64_t, V> args;
#pragma unroll
        for (int at = 0; at < V; ++at)
            args.at[at] = run.args.at[at];
        so_store(so_address(plan.arg, self.outer, id, self.pack), args);
    }
}

/* ---- Within a tile ---- */

enum : uint32_t { ENDS_RUN = 1U << 31, MAX_TEAMS = SO_TILE_ENTRIES / SO_TILE_BATCH };

typedef so_pack<uint32_t, SO_TILE_BATCH> step_batch;

struct tile_index {
    /* Each entry's row of src, with ENDS_RUN. An entry in no group is a run of its own, and reads
     * row 0, which stays in the cache. */
    alignas(step_batch) uint32_t steps[SO_TILE_ENTRIES];
    int64_t ids_around[SO_TILE_ENTRIES + 2];
    uint32_t head_counts[MAX_TEAMS];

    /* From -1 to one past the tile. */
    __device__ int64_t id(int at) const {
        return ids_around[at + 1];
    }
    __device__ bool continues(int at) const {
        return id(at) >= 0 && id(at) == id(at - 1);
    }
};

/* `entries` is null, or gets the entry at each place. */
static __device__ __forceinline__ void
stage_index(tile_index &tile, uint32_t *entries, const tile_plan &plan, int64_t start, int count) {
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
            tile.steps[entry] =
                (tile.id(entry) < 0 ? 0 : so_safe_entry(rows[at], plan.source_rows)) |
                (tile.continues(entry + 1) ? 0 : ENDS_RUN);
    }
    __syncthreads();
}

/* Finishes the runs that lie within a team's share, stores its head, and returns its tail. */
template <typename Partial, bool LINKED>
static __device__ __forceinline__ Partial reduce_share(const tile_plan &plan, const worker &self,
                                                       tile_index &tile, const uint32_t *entries,
                                                       so_slots heads) {
    typedef typename Partial::number Number;
    typedef typename Number::accumulator A;
    const A alpha = LINKED ? 1 : Number::scalar(plan.alpha);
    const char *weights = LINKED && plan.weights.data
                              ? so_address(plan.weights, 0, 0, self.pack / plan.head_packs)
                              : nullptr;
    const char *src = so_address(plan.src, self.outer, 0, self.pack);
    const int first = self.team * self.share;
    bool in_head = tile.continues(first);
    Partial run = {};
    const auto store_head = [&] {
        run.store(heads, threadIdx.x);
        if (self.lane == 0)
            tile.head_counts[self.team] = run.count;
        in_head = false;
        run.count = 0;
    };
#pragma unroll 1
    for (int entry = first; entry < first + self.share; entry += SO_TILE_BATCH) {
        const step_batch steps = *(const step_batch *)&tile.steps[entry];
        typename Partial::row rows[SO_TILE_BATCH];
        A factors[SO_TILE_BATCH];
#pragma unroll
        for (int at = 0; at < SO_TILE_BATCH; ++at) {
            rows[at] = Partial::read(src + (steps.at[at] & ~ENDS_RUN) * plan.src.row_stride,
                                     plan.grad_offset);
            factors[at] = weights
                              ? so_load<A>(weights + entries[entry + at] * plan.weights.row_stride)
                              : alpha;
        }
        if (plan.with_old) { /* or each short run would wait its turn for memory */
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at)
                if (steps.at[at] & ENDS_RUN && tile.id(entry + at) >= 0)
                    asm volatile("prefetch.global.L2 [%0];" ::"l"(
                        so_address(plan.out, self.outer, tile.id(entry + at), self.pack)));
        }
#pragma unroll
        for (int at = 0; at < SO_TILE_BATCH; ++at) {
            run.append(Partial::of_row(rows[at], factors[at],
                                       LINKED ? entries[entry + at] : steps.at[at] & ~ENDS_RUN));
            if (!(steps.at[at] & ENDS_RUN))
                continue;
            if (in_head)
                store_head();
            else if (tile.id(entry + at) >= 0)
                finish(plan, self, tile.id(entry + at), run);
            run.count = 0;
        }
    }
    if (in_head)
        store_head();
    return run;
}

/* Among many teams, a long run has many heads. Those that fill their shares are joined in pairs,
 * and so on up. The whole block calls this; `fills` tells that the thread's head goes on past its
 * share. */
template <typename Partial>
static __device__ __forceinline__ void join_in_pairs(bool fills, const tile_plan &plan,
                                                     const worker &self, tile_index &tile,
                                                     so_slots heads) {
    for (int span = 1;
         __syncthreads_or(fills &= !(self.team & span) && self.team + span < plan.teams);
         span *= 2) {
        if (!fills)
            continue;
        const uint32_t later = tile.head_counts[self.team + span];
        Partial run = Partial::load(heads, threadIdx.x, span * self.share);
        run.append(Partial::load(heads, threadIdx.x + span * plan.lanes, later));
        run.store(heads, threadIdx.x);
        if (self.lane == 0)
            tile.head_counts[self.team] = run.count;
        fills = !(tile.steps[self.team * self.share + run.count - 1] & ENDS_RUN);
    }
}

/* Appends the heads of a run from `team` on, and returns whether the run ends within the tile. */
template <typename Partial>
static __device__ __forceinline__ bool join_teams(Partial &run, int team, const tile_plan &plan,
                                                  const worker &self, const tile_index &tile,
                                                  so_slots heads) {
    for (int at = team * self.share; team < plan.teams;) {
        const uint32_t count = tile.head_counts[team];
        run.append(Partial::load(heads, team * plan.lanes + self.lane, count));
        at += count;
        if (tile.steps[at - 1] & ENDS_RUN)
            return true;
        team += count == self.share ? 1 : count / self.share;
    }
    return false;
}

template <typename Partial, bool LINKED>
static __global__ void SO_RESIDENT(SO_BLOCK, SO_TILE_BLOCKS_PER_SM - Partial::is_bulky)
    reduce_tiles(const __grid_constant__ tile_plan plan) {
    __shared__ tile_index tile;
    alignas(step_batch) __shared__ uint32_t entries[LINKED ? SO_TILE_ENTRIES : 1];
    __shared__ typename Partial::shared heads;
    const worker self = find_worker(plan);
    const int count = plan.teams * self.share;
    const int64_t early = min(self.block, plan.first_late);
    stage_index(tile, LINKED ? entries : nullptr, plan,
                early * plan.teams * plan.share + (self.block - early) * count, count);

    const bool notes_border = self.column == 0 && self.block + 1 < plan.tiles;
    if (notes_border && self.team == 0) {
        plan.border_ids[self.block] = tile.id(count);
        plan.tail_counts[self.block] = 0;
    }
    Partial tail = {};
    if (self.active)
        tail = reduce_share<Partial, LINKED>(plan, self, tile, entries, heads.slots());
    /* With no tail, a share that ends within a run is all head. */
    const bool fills = self.active && plan.teams > SO_TILE_FEW_TEAMS && tail.count == 0 &&
                       !(tile.steps[(self.team + 1) * self.share - 1] & ENDS_RUN);
    join_in_pairs<Partial>(fills, plan, self, tile, heads.slots());

    if (tail.count > 0) {
        const int64_t id = tile.id((self.team + 1) * self.share);
        if (join_teams(tail, self.team + 1, plan, self, tile, heads.slots())) {
            finish(plan, self, id, tail);
        } else {
            tail.store(plan.tails, self.block * plan.columns + self.column);
            if (notes_border)
                plan.tail_counts[self.block] = tail.count;
        }
    }
    if (self.active && self.team == 0 && tile.continues(0)) {
        Partial head = {};
        join_teams(head, 0, plan, self, tile, heads.slots());
        head.store(plan.heads, (self.block - 1) * plan.columns + self.column);
        if (self.column == 0)
            plan.head_counts[self.block - 1] = head.count;
    }
}

/* ---- Across tiles ---- */

template <typename Partial>
static __device__ __forceinline__ Partial tail_at(const tile_plan &plan, const worker &self,
                                                  int64_t border) {
    return Partial::load(plan.tails, border * plan.columns + self.column, plan.tail_counts[border]);
}

template <typename Partial>
static __device__ __forceinline__ void
append_heads(Partial &run, const tile_plan &plan, const worker &self, int64_t first, int64_t last) {
#pragma unroll 4
    for (int64_t border = first; border < last; ++border)
        run.append(Partial::load(plan.heads, border * plan.columns + self.column,
                                 plan.head_counts[border]));
}

/* How many borders the run with its tail at `border` crosses. */
static __device__ __forceinline__ int count_crossings(const tile_plan &plan, int64_t border) {
    const int64_t borders = plan.tiles - 1;
    if (border >= borders)
        return 0;
    const int64_t id = plan.border_ids[border];
    const bool goes_on = border + 1 < borders && plan.border_ids[border + 1] == id;
    if (plan.tail_counts[border] == 0)
        return 0;
    const so_ids ids = so_ids_at(plan.border_ids, true);
    return goes_on ? (int)(so_search(ids, border + 2, borders, id + 1) - border) : 1;
}

/* Each team takes a border, and the run whose tail is there. */
template <typename Partial>
static __global__ void __launch_bounds__(SO_BLOCK)
    join_tiles(const __grid_constant__ tile_plan plan) {
    __shared__ int crossings[MAX_TEAMS];
    __shared__ uint32_t slice_counts[MAX_TEAMS];
    __shared__ typename Partial::shared slices;
    const worker self = find_worker(plan);
    const int64_t first = (int64_t)self.block * plan.teams;

    const int own = self.active ? count_crossings(plan, first + self.team) : 0;
    if (own > 0 && own <= SO_TILE_SHORT_CROSSING) {
        const int64_t border = first + self.team;
        Partial run = tail_at<Partial>(plan, self, border);
        append_heads(run, plan, self, border, border + own);
        finish(plan, self, plan.border_ids[border], run);
    }
    if (self.active && self.lane == 0)
        crossings[self.team] = own;
    if (!__syncthreads_or(own > SO_TILE_SHORT_CROSSING))
        return;

    for (int owner = 0; owner < plan.teams; ++owner) {
        const int length = crossings[owner];
        if (length <= SO_TILE_SHORT_CROSSING)
            continue;
        const int64_t border = first + owner;
        const int slice = (int)so_ceil_div(length, plan.teams);
        if (self.active) {
            Partial part = {};
            append_heads(part, plan, self, border + self.team * slice,
                         border + min((self.team + 1) * slice, length));
            part.store(slices.slots(), threadIdx.x);
            if (self.lane == 0)
                slice_counts[self.team] = part.count;
        }
        __syncthreads();
        if (self.active && self.team == 0) {
            Partial run = tail_at<Partial>(plan, self, border);
            for (int team = 0; team * slice < length; ++team)
                run.append(Partial::load(slices.slots(), team * plan.lanes + self.lane,
                                         slice_counts[team]));
            finish(plan, self, plan.border_ids[border], run);
        }
        __syncthreads();
    }
}

/* ---- Launchers ---- */

/* Sets the teams and the tiles. `columns` comes from the shape and not from the alignment,
 * which therefore changes no bit of a result. */
static void choose_tiles(tile_plan *plan, int64_t columns) {
    plan->lanes = so_lanes(columns, SO_TILE_LANES);
    plan->teams = (int)so_min(SO_BLOCK / plan->lanes, MAX_TEAMS);
    const int64_t batch = plan->teams * SO_TILE_BATCH; /* entries; what follows counts batches */
    const int64_t chunks = so_ceil_div(columns, plan->lanes);
    const int64_t all = so_ceil_div(plan->runs.length, batch);
    const int64_t fewest = so_ceil_div(SO_TILE_MIN_ENTRIES, batch);
    const int64_t batches =
        so_max(fewest, so_min(all * chunks / SO_TILE_MIN_BLOCKS, SO_TILE_ENTRIES / batch));
    /* The last tiles are smaller, so that the device does not idle while a few of them finish. */
    const int64_t late_batches = so_max(fewest, batches / SO_TILE_TAPER);
    const int64_t early = so_max(0, all / batches - SO_TILE_TAPER_BLOCKS / chunks);
    plan->share = (int)batches * SO_TILE_BATCH;
    plan->late_share = (int)late_batches * SO_TILE_BATCH;
    plan->first_late = (unsigned)early;
    plan->tiles = plan->first_late + so_blocks(all - early * batches, late_batches);
}

template <typename Partial>
static void take_borders(so_call *call, tile_plan *plan, const so_reduce_job *job) {
    const int64_t borders = plan->tiles - 1;
    const int64_t elements = borders * job->src.outer * job->src.inner;
    for (so_slots *slots : {&plan->tails, &plan->heads}) {
        slots->values =
            so_take(call, elements * sizeof(typename Partial::value_pack) / Partial::vector);
        slots->args = so_take(call, Partial::chooses ? elements * sizeof(int32_t) : 0);
    }
    plan->tail_counts = (uint32_t *)so_take(call, borders * sizeof(uint32_t));
    plan->head_counts = (uint32_t *)so_take(call, borders * sizeof(uint32_t));
    plan->border_ids = (int64_t *)so_take(call, borders * sizeof(int64_t));
}

template <typename Partial, bool LINKED>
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
                      .packs = job->src.inner / V,
                      .columns = elements / V,
                      .sources = job->links.neighbours ? so_ids_at(job->links.neighbours, false)
                                                       : job->runs.entry,
                      .source_rows = job->src.rows,
                      .weights = so_rows_of(job->links.weights, 1),
                      .head_packs = so_head_width(&job->links, &job->src) / V,
                      .statistic = statistic,
                      .grad_offset = grad_offset};
    choose_tiles(&plan, job->src.inner % widest ? elements : elements / widest);
    plan.chunks = so_blocks(plan.columns, plan.lanes);
    take_borders<Partial>(call, &plan, job);
    SO_TRY(
        so_launch(call, reduce_tiles<Partial, LINKED>, plan.tiles * plan.chunks, SO_BLOCK, plan));
    return so_launch(call, join_tiles<Partial>, so_blocks(plan.tiles - 1, plan.teams) * plan.chunks,
                     SO_BLOCK, plan);
}

template <typename Number, typename Reducer, bool LINKED>
static scatterops_status launch_packed(so_call *call, const so_reduce_job *job) {
    constexpr int V = Number::vector;
    const bool packs = so_packs(job->out, V) && so_packs(job->src, V) && so_packs(job->arg, V);
    return packs && so_head_width(&job->links, &job->src) % V == 0
               ? launch_tiles<so_partial<Number, Reducer, V>, LINKED>(call, job)
               : launch_tiles<so_partial<Number, Reducer, 1>, LINKED>(call, job);
}

/* For a job whose entries need their own numbers beside their neighbours'. */
scatterops_status so_cuda_reduce_linked(so_call *call, const so_reduce_job *job);

#endif
