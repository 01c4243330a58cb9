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
 * one partial result of a pack.
 *
 * The kernel has two policies, which are structs that hold their own arguments.
 *
 * A Loader says what each entry contributes:
 * - `partial`: the type of a partial result, with the interface of so_partial;
 * - `index`: a tile_index, and `shared`: whatever else the loader keeps in shared memory;
 * - `blocks_per_sm`: caps the registers;
 * - `can_use_slabs`: false saves the registers that the choice of `in_slabs` takes;
 * - `prepare(shared, self, tile, count)`: fills `shared`, and is called by the whole block;
 * - `reduce(team, shared)`: adds a team's entries to `team.run`, and calls `team.end_run` after the
 *   last entry of each run. Most loaders leave that loop to reduce_entry_by_entry.
 *
 * A Writer says what becomes of a run's result:
 * - `write(self, id, run)`: writes it;
 * - `prefetch(self, id)`: is called shortly before, if `reads_old()`. */
#ifndef SO_CUDA_TILES_CUH
#define SO_CUDA_TILES_CUH

#include "cuda/index.cuh"
#include "cuda/partial.cuh"

struct tile_plan {
    /* The caller sets these. */
    so_entries runs;
    so_ids sources; /* the row to read at each place */
    int64_t source_rows;
    int64_t packs, columns; /* packs in the inner dimension, and in outer x inner */
    int lanes;              /* threads in a team */
    bool fills_empty;       /* also write the rows of empty groups; needs offsets */
    /* A block takes one tile and one chunk of `lanes` columns. Normally a tile's chunks run
     * together. In slabs, all tiles of a chunk run before the next chunk, so that those columns of
     * the source stay in the L2 cache. */
    bool in_slabs;

    int teams;              /* in a block */
    int team_entries;       /* the entries that each team reduces */
    int small_team_entries; /* the same, in the tiles from `first_small_tile` on */
    unsigned first_small_tile;
    unsigned tiles, chunks;

    /* Indexed by boundary. Boundary b lies between tiles b and b + 1. */
    so_slots carry_outs, carry_ins;
    uint32_t *carry_out_counts, *carry_in_counts; /* entries; 0 if there is no carry-out */
    int64_t *boundary_ids;                        /* the id of the first entry past the boundary */
};

/* What a thread works on. */
struct thread_position {
    unsigned block; /* among those of its chunk: the tile's number in reduce_tiles */
    int lane, team, team_entries;
    int64_t column, outer, pack;
    bool active;
};

static __device__ __forceinline__ thread_position find_position(const tile_plan &plan,
                                                                bool in_slabs) {
    const unsigned period = in_slabs ? plan.tiles : plan.chunks;
    const unsigned slow = blockIdx.x / period, fast = blockIdx.x % period;
    thread_position self;
    self.block = in_slabs ? fast : slow;
    self.team_entries =
        self.block < plan.first_small_tile ? plan.team_entries : plan.small_team_entries;
    self.lane = threadIdx.x % plan.lanes;
    self.team = threadIdx.x / plan.lanes;
    self.column = (int64_t)(in_slabs ? slow : fast) * plan.lanes + self.lane;
    self.outer = self.column < plan.packs ? 0 : self.column / plan.packs;
    self.pack = self.column - self.outer * plan.packs;
    self.active = self.team < plan.teams && self.column < plan.columns;
    return self;
}

/* ---- Within a tile ---- */

enum : uint32_t { ENDS_RUN = 1U << 31, MAX_TEAMS = SO_TILE_ENTRIES / SO_TILE_BATCH };

typedef so_pack<uint32_t, SO_TILE_BATCH> row_batch;

/* A tile of up to CAPACITY entries. If they are a graph's edges, all of the index is int32, and the
 * tile also holds each edge's position in the caller's order. */
template <bool OF_EDGES, int CAPACITY = SO_TILE_ENTRIES>
struct tile_index {
    static constexpr int capacity = CAPACITY;
    typedef std::conditional_t<OF_EDGES, int32_t, int64_t> id_type;

    /* The row of the source that each entry reads, with the ENDS_RUN bit set on the last entry of a
     * run. An entry in no group is a run of its own and reads row 0, which stays in the cache. */
    alignas(row_batch) uint32_t rows_to_read[CAPACITY];
    alignas(row_batch) uint32_t edges[OF_EDGES ? CAPACITY : 1];
    id_type ids_around[CAPACITY + 2];
    uint32_t carry_in_counts[MAX_TEAMS];
    int length; /* of a tile of edges; the last is padded with entries that are in no group */

    /* The id at position `at` of the tile, which may be from -1 to one past its end. */
    __device__ id_type id(int at) const {
        return ids_around[at + 1];
    }
    __device__ bool continues(int at) const {
        return id(at) >= 0 && id(at) == id(at - 1);
    }
};

/* Loads a tile of a graph's edges into shared memory. `edges` is filled only if the runs have an
 * order. */
template <int CAPACITY>
static __device__ __forceinline__ void
load_tile_index(tile_index<true, CAPACITY> &tile, const tile_plan &plan, int64_t start, int count) {
    constexpr int N = CAPACITY / SO_BLOCK;
    const int remaining = (int)(plan.runs.length - start), length = min(count, remaining);
    const int32_t *groups = (const int32_t *)plan.runs.group.data + start;
    const int32_t *sources = (const int32_t *)plan.sources.data + start;
    const int32_t *order = (const int32_t *)plan.runs.entry.data;
    const auto valid_or = [](int32_t value, int64_t bound, int32_t otherwise) {
        return (uint32_t)value < (uint32_t)bound ? value : otherwise;
    };
    int32_t ids[N], next_ids[N], rows[N], edges[N];
#pragma unroll
    for (int turn = 0; turn < N; ++turn) {
        const int at = turn * SO_BLOCK + threadIdx.x;
        ids[turn] = at < length ? __ldcs(groups + at) : -1;
        next_ids[turn] = at < length && at + 1 < remaining ? __ldcs(groups + at + 1) : -1;
        rows[turn] = at < length ? __ldcs(sources + at) : 0;
        edges[turn] = at < length && order ? __ldcs(order + start + at) : 0;
    }
    if (threadIdx.x == 0) {
        tile.length = length;
        tile.ids_around[0] = start > 0 ? valid_or(groups[-1], plan.runs.size, -1) : -1;
    }
#pragma unroll
    for (int turn = 0; turn < N; ++turn) {
        const int at = turn * SO_BLOCK + threadIdx.x;
        const int32_t id = valid_or(ids[turn], plan.runs.size, -1);
        if (at == 0)
            tile.ids_around[1] = id;
        tile.ids_around[at + 2] = valid_or(next_ids[turn], plan.runs.size, -1);
        tile.rows_to_read[at] = (id < 0 ? 0 : valid_or(rows[turn], plan.source_rows, 0)) |
                                (id >= 0 && id == next_ids[turn] ? 0 : ENDS_RUN);
        tile.edges[at] = valid_or(edges[turn], plan.runs.length, 0);
    }
    __syncthreads();
}

/* The same for any index. */
static __device__ __forceinline__ void
load_tile_index(tile_index<false> &tile, const tile_plan &plan, int64_t start, int count) {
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

/* A team's progress through its entries, which are at positions [first, last) of the tile. */
template <typename Partial, typename Tile, typename Writer>
struct team_state {
    const thread_position &self;
    Tile &tile;
    const Writer &writer;
    so_slots carry_ins;
    int first, last;
    bool in_carry_in; /* the current run began before the team's entries */
    Partial run;

    __device__ __forceinline__ void store_carry_in() {
        run.store(carry_ins, threadIdx.x);
        if (self.lane == 0)
            tile.carry_in_counts[self.team] = run.count;
        in_carry_in = false;
        run.count = 0;
    }

    /* `at` is the position of the run's last entry. */
    __device__ __forceinline__ void end_run(int at) {
        if (in_carry_in)
            store_carry_in();
        else if (tile.id(at) >= 0)
            writer.write(self, tile.id(at), run);
        run.count = 0;
    }
};

/* Goes through a team's entries in batches, whatever their runs. `load(first, rows)` starts the
 * loads of the batch at position `first`. `contribution(first, at, row)` then gives the partial
 * result of its entry number `at`. */
template <typename Team, typename Load, typename Contribution>
static __device__ __forceinline__ void reduce_entry_by_entry(Team &team, Load load,
                                                             Contribution contribution) {
#pragma unroll 1
    for (int first = team.first; first < team.last; first += SO_TILE_BATCH) {
        const row_batch marked = *(const row_batch *)&team.tile.rows_to_read[first];
        row_batch rows;
#pragma unroll
        for (int at = 0; at < SO_TILE_BATCH; ++at)
            rows.at[at] = marked.at[at] & ~ENDS_RUN;
        load(first, rows);
        if (team.writer.reads_old()) { /* or each short run would stall */
#pragma unroll
            for (int at = 0; at < SO_TILE_BATCH; ++at)
                if (marked.at[at] & ENDS_RUN && team.tile.id(first + at) >= 0)
                    team.writer.prefetch(team.self, team.tile.id(first + at));
        }
#pragma unroll
        for (int at = 0; at < SO_TILE_BATCH; ++at) {
            team.run.append(contribution(first, at, rows.at[at]));
            if (marked.at[at] & ENDS_RUN)
                team.end_run(first + at);
        }
    }
}

/* The parts of a Loader that keeps nothing in shared memory. */
struct unprepared_loader {
    struct shared {};
    template <typename Tile>
    __device__ void prepare(shared &, const thread_position &, const Tile &, int) const {}
};

/* The parts of a Writer that does not read its output. */
struct overwriting_writer {
    static __device__ constexpr bool reads_old() {
        return false;
    }
    __device__ void prefetch(const thread_position &, int64_t) const {}
};

/* With many teams, a long run has many carry-ins, so these are merged as a binary tree. The whole
 * block calls this. `spans_team` says that the run covers all of this team's entries and continues
 * after them. */
template <typename Partial, typename Tile>
static __device__ __forceinline__ void
merge_carries_in_pairs(bool spans_team, const tile_plan &plan, const thread_position &self,
                       Tile &tile, so_slots carry_ins) {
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
template <typename Partial, typename Tile>
static __device__ __forceinline__ bool
merge_team_carries(Partial &run, int team, const tile_plan &plan, const thread_position &self,
                   const Tile &tile, so_slots carry_ins) {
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

template <typename Loader, typename Writer>
static __global__ void SO_LAUNCH_BOUNDS(SO_BLOCK, Loader::blocks_per_sm)
    reduce_tiles(const __grid_constant__ tile_plan plan, const __grid_constant__ Loader loader,
                 const __grid_constant__ Writer writer) {
    typedef typename Loader::partial Partial;
    __shared__ typename Loader::index tile;
    __shared__ typename Loader::shared prepared;
    __shared__ typename Partial::shared carry_ins;
    const thread_position self = find_position(plan, Loader::can_use_slabs && plan.in_slabs);
    const int count = plan.teams * self.team_entries;
    const int64_t large_tiles = min(self.block, plan.first_small_tile);
    load_tile_index(
        tile, plan,
        large_tiles * plan.teams * plan.team_entries + (self.block - large_tiles) * count, count);
    loader.prepare(prepared, self, tile, count);

    const bool writes_boundary = self.column == 0 && self.block + 1 < plan.tiles;
    if (writes_boundary && self.team == 0) {
        plan.boundary_ids[self.block] = tile.id(count);
        plan.carry_out_counts[self.block] = 0;
    }
    Partial carry_out = {};
    if (self.active) {
        const int first = self.team * self.team_entries;
        team_state<Partial, typename Loader::index, Writer> team = {self,
                                                                    tile,
                                                                    writer,
                                                                    carry_ins.slots(),
                                                                    first,
                                                                    first + self.team_entries,
                                                                    tile.continues(first)};
        loader.reduce(team, prepared);
        if (team.in_carry_in)
            team.store_carry_in();
        carry_out = team.run;
    }
    /* If a team ends within a run and has no carry-out, all its entries are its carry-in. */
    const bool spans_team =
        self.active && plan.teams > SO_TILE_FEW_TEAMS && carry_out.count == 0 &&
        !(tile.rows_to_read[(self.team + 1) * self.team_entries - 1] & ENDS_RUN);
    merge_carries_in_pairs<Partial>(spans_team, plan, self, tile, carry_ins.slots());

    if (carry_out.count > 0) {
        const int64_t id = tile.id((self.team + 1) * self.team_entries);
        if (merge_team_carries(carry_out, self.team + 1, plan, self, tile, carry_ins.slots())) {
            writer.write(self, id, carry_out);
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
template <typename Partial, typename Writer>
static __device__ __forceinline__ void
fill_empty_groups(const tile_plan &plan, const Writer &writer, const thread_position &self) {
    const int64_t teams = (int64_t)(gridDim.x / plan.chunks) * plan.teams;
    for (int64_t id = (int64_t)self.block * plan.teams + self.team; id < plan.runs.size;
         id += teams)
        if (plan.runs.offsets[id] == plan.runs.offsets[id + 1])
            writer.write(self, id, Partial::of_empty_group());
}

/* Each team takes one boundary, and finishes the run whose carry-out is there. Runs that cross many
 * boundaries are then finished by the whole block. */
template <typename Partial, typename Writer>
static __global__ void __launch_bounds__(SO_BLOCK)
    merge_tile_carries(const __grid_constant__ tile_plan plan,
                       const __grid_constant__ Writer writer) {
    __shared__ int crossings[MAX_TEAMS];
    __shared__ uint32_t slice_counts[MAX_TEAMS];
    __shared__ typename Partial::shared slices;
    const thread_position self = find_position(plan, false);
    const int64_t first = (int64_t)self.block * plan.teams;
    if constexpr (Partial::can_fill_empty)
        if (plan.fills_empty && self.active)
            fill_empty_groups<Partial>(plan, writer, self);

    const int own_crossings = self.active ? count_crossings(plan, first + self.team) : 0;
    if (own_crossings > 0 && own_crossings <= SO_TILE_SHORT_CROSSING) {
        const int64_t boundary = first + self.team;
        Partial run = carry_out_at<Partial>(plan, self, boundary);
        append_carry_ins(run, plan, self, boundary, boundary + own_crossings);
        writer.write(self, plan.boundary_ids[boundary], run);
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
            writer.write(self, plan.boundary_ids[boundary], run);
        }
        __syncthreads();
    }
}

/* ---- Launchers ---- */

/* Whether it pays to read a source of this many rows in slabs of this width. */
static inline bool so_slabs_pay(int64_t rows, int64_t edges, int slab_bytes) {
    return rows * slab_bytes <= SO_SLAB_MAX_BYTES && edges >= rows * SO_SLAB_MIN_DEGREE;
}

/* Chooses the sizes of tiles for teams of `plan->lanes`. They fix the order of a sum, so the lanes
 * and `chunks` must depend on shapes, and not on alignment. */
static void choose_tiles(tile_plan *plan, int64_t chunks, int capacity) {
    plan->teams = (int)so_min(SO_BLOCK / plan->lanes, MAX_TEAMS);
    /* in entries; the counts below are in batches */
    const int64_t batch = plan->teams * SO_TILE_BATCH;
    const int64_t all = so_ceil_div(plan->runs.length, batch);
    const int64_t fewest = so_ceil_div(SO_TILE_MIN_ENTRIES, batch);
    const int64_t batches =
        so_max(fewest, so_min(all * chunks / SO_TILE_MIN_BLOCKS, capacity / batch));
    /* The last tiles are smaller, so that the device does not idle while a few of them finish. */
    const int64_t small_batches = so_max(fewest, batches / SO_TILE_TAPER);
    const int64_t large_tiles = so_max(0, all / batches - SO_TILE_TAPER_BLOCKS / chunks);
    plan->team_entries = (int)batches * SO_TILE_BATCH;
    plan->small_team_entries = (int)small_batches * SO_TILE_BATCH;
    plan->first_small_tile = (unsigned)large_tiles;
    plan->tiles = plan->first_small_tile + so_blocks(all - large_tiles * batches, small_batches);
}

template <typename Partial>
static void take_carries(so_call *call, tile_plan *plan) {
    const int64_t boundaries = plan->tiles - 1, count = boundaries * plan->columns;
    for (so_slots *slots : {&plan->carry_outs, &plan->carry_ins}) {
        slots->values = so_take_workspace(call, count * sizeof(typename Partial::value_pack));
        slots->args = so_take_workspace(
            call, Partial::selects ? count * Partial::vector * sizeof(int32_t) : 0);
    }
    plan->carry_out_counts = (uint32_t *)so_take_workspace(call, boundaries * sizeof(uint32_t));
    plan->carry_in_counts = (uint32_t *)so_take_workspace(call, boundaries * sizeof(uint32_t));
    plan->boundary_ids = (int64_t *)so_take_workspace(call, boundaries * sizeof(int64_t));
}

/* There is at least one entry. `aligned_columns` is what `plan.columns` would be if every array
 * were aligned. */
template <typename Loader, typename Writer>
static scatterops_status launch_tiles(so_call *call, tile_plan plan, int64_t aligned_columns,
                                      const Loader &loader, const Writer &writer) {
    typedef typename Loader::partial Partial;
    choose_tiles(&plan, so_ceil_div(aligned_columns, plan.lanes), Loader::index::capacity);
    plan.chunks = so_blocks(plan.columns, plan.lanes);
    take_carries<Partial>(call, &plan);
    SO_TRY(so_launch(call, reduce_tiles<Loader, Writer>, plan.tiles * plan.chunks, SO_BLOCK, plan,
                     loader, writer));
    const int64_t teams = so_max(
        plan.tiles - 1, plan.fills_empty ? so_ceil_div(plan.runs.size, SO_TILE_FILL_GROUPS) : 0);
    return so_launch(call, merge_tile_carries<Partial, Writer>,
                     so_blocks(teams, plan.teams) * plan.chunks, SO_BLOCK, plan, writer);
}

#endif
