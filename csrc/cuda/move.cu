/* Row copies: gather, assignment, and the gradient of min and max. A block's x runs across a row,
 * and each thread has several rows in flight. */
#include "cuda/index.cuh"
#include "cuda/rows.cuh"

struct move_plan {
    so_rows out, src, arg;
    so_entries entries;
    int64_t rows;  /* outer x length */
    int64_t packs; /* in a row */
    scatterops_scalar alpha;
    bool assign, widens;
    so_recorder recorder;
};

/* One row to move. `from` is -1 for zeros, and `to` is -1 for nothing. */
struct route {
    int64_t outer, from, to;
};

/* ---- What is done to a pack on its way ---- */

template <typename Word>
struct copying {
    typedef Word pack;
    static __device__ pack load(const move_plan &plan, route row, int64_t column) {
        return so_load<pack>(so_address(plan.src, row.outer, row.from, column));
    }
    static __device__ void store(const move_plan &plan, route row, int64_t column, pack value) {
        so_store(so_address(plan.out, row.outer, row.to, column), value);
    }
};

template <typename Number, int V>
struct scaling : copying<so_stored<Number, V>> {
    static __device__ void store(const move_plan &plan, route row, int64_t column,
                                 so_stored<Number, V> value) {
        /* Zeros stay zeros, even beside an infinite alpha. */
        const auto alpha = row.from < 0 ? 1 : Number::scalar(plan.alpha);
        so_write_out<Number, V>(so_address(plan.out, row.outer, row.to, column),
                                so_scale<Number, V>(value, alpha), plan.widens);
    }
};

template <typename T, int V>
struct picking : copying<so_pack<T, V>> {
    static __device__ so_pack<T, V> load(const move_plan &plan, route row, int64_t column) {
        so_pack<T, V> value = copying<so_pack<T, V>>::load(plan, row, column);
        const auto args =
            so_load<so_pack<int64_t, V>>(so_address(plan.arg, row.outer, row.from, column));
#pragma unroll
        for (int at = 0; at < V; ++at)
            value.at[at] = args.at[at] == row.to ? value.at[at] : T();
        return value;
    }
};

/* ---- Kernel ---- */

static __device__ __forceinline__ void find_routes(route (&routes)[SO_MOVE_BATCH],
                                                   const move_plan &plan) {
    const so_entries &entries = plan.entries;
    const int64_t first = (int64_t)blockIdx.x * blockDim.y * SO_MOVE_BATCH + threadIdx.y;
    int32_t places[SO_MOVE_BATCH], next_places[SO_MOVE_BATCH];
#pragma unroll
    for (int at = 0; at < SO_MOVE_BATCH; ++at) {
        const int64_t row = so_min(first + at * blockDim.y, plan.rows - 1);
        routes[at].outer = row < entries.length ? 0 : row / entries.length;
        places[at] = (int32_t)(row - routes[at].outer * entries.length);
        next_places[at] = min(places[at] + 1, (int32_t)entries.length - 1);
    }
    int64_t ids[SO_MOVE_BATCH], next_ids[SO_MOVE_BATCH], entry[SO_MOVE_BATCH];
    so_get_many(ids, entries.group, places);
    so_get_many(entry, entries.entry, places);
    if (plan.assign)
        so_get_many(next_ids, entries.group, next_places);
#pragma unroll
    for (int at = 0; at < SO_MOVE_BATCH; ++at) {
        route &row = routes[at];
        row.from = so_safe_group(ids[at], entries.size);
        row.to = so_safe_entry(entry[at], entries.length);
        if (plan.assign) {
            const bool last = next_places[at] == places[at] || next_ids[at] != ids[at];
            row = {row.outer, row.to, last ? row.from : -1};
        } else {
            so_record(plan.recorder, so_judge_id(ids[at], row.to, entries.size));
        }
        if (first + at * blockDim.y >= plan.rows || row.to < 0)
            row.from = row.to = -1;
    }
}

template <typename Mover>
static __global__ void __launch_bounds__(SO_BLOCK) move(move_plan plan) {
    route routes[SO_MOVE_BATCH];
    find_routes(routes, plan);
#pragma unroll 1
    for (int64_t column = blockIdx.y * blockDim.x + threadIdx.x; column < plan.packs;
         column += gridDim.y * blockDim.x) {
        typename Mover::pack values[SO_MOVE_BATCH] = {};
#pragma unroll
        for (int at = 0; at < SO_MOVE_BATCH; ++at)
            if (routes[at].from >= 0)
                values[at] = Mover::load(plan, routes[at], column);
#pragma unroll
        for (int at = 0; at < SO_MOVE_BATCH; ++at)
            if (routes[at].to >= 0)
                Mover::store(plan, routes[at], column, values[at]);
    }
}

/* ---- Launchers ---- */

template <typename Mover>
static scatterops_status launch_move(so_call *call, const so_move_job *job, int64_t elements) {
    /* With nothing to write, the ids are still checked. */
    const move_plan plan = {.out = so_rows_of(job->out, elements),
                            .src = so_rows_of(job->src, elements),
                            .arg = so_rows_of(job->arg, elements),
                            .entries = job->entries,
                            .rows = (job->out.data ? job->out.outer : 1) * job->entries.length,
                            .packs = job->out.data ? job->out.inner / elements : 0,
                            .alpha = job->alpha,
                            .assign = job->assign,
                            .widens = job->out.dtype != job->src.dtype,
                            .recorder = so_recorder_of(call)};
    const int lanes = so_lanes(plan.packs, SO_MOVE_LANES);
    const dim3 block(lanes, SO_BLOCK / lanes);
    const dim3 grid(so_blocks(plan.rows, block.y * SO_MOVE_BATCH),
                    (unsigned)so_max(1, so_min(so_ceil_div(plan.packs, lanes), SO_MAX_GRID_Y)));
    return so_launch(call, move<Mover>, grid, block, plan);
}

static bool packs(const so_move_job *job, int64_t elements) {
    return so_packs(job->out, elements) && so_packs(job->src, elements) &&
           so_packs(job->arg, elements);
}

template <typename Number, int V>
static scatterops_status launch_typed(so_call *call, const so_move_job *job) {
    typedef typename Number::stored T;
    return job->scales ? launch_move<scaling<Number, V>>(call, job, V)
                       : launch_move<picking<T, V>>(call, job, V);
}

scatterops_status so_cuda_move(so_call *call, const so_move_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->src.dtype == SCATTEROPS_##NAME && (job->scales || job->arg.data))                     \
        return packs(job, so_##name::vector)                                                       \
                   ? launch_typed<so_##name, so_##name::vector>(call, job)                         \
                   : launch_typed<so_##name, 1>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
    const int bytes = so_element_bytes(job->src.dtype);
#define WIDTH(width)                                                                               \
    if (packs(job, width / bytes))                                                                 \
        return launch_move<copying<so_word<width>::type>>(call, job, width / bytes);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* one element always packs */
}
