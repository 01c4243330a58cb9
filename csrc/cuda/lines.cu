/* Scatters elements along an axis that is short. An entry stays within its line, so a block takes
 * whole lines into shared memory, and needs neither a sort nor a pass to copy the data. */
#include "cuda/atomic.cuh"
#include "cuda/tuples.cuh"

/* A block takes `outers` x `width` lines, or fewer at the far ends. */
struct line_plan {
    so_line_job job;
    uint32_t outers, width;
    unsigned across; /* blocks along the inner dimension */
    so_recorder recorder;
};

/* ---- What a cell of shared memory holds ---- */

template <typename Word>
struct assigning {
    typedef Word stored;
    typedef int32_t cell; /* the last entry, or -1 */
    static constexpr bool reads_first = false;
    static __device__ cell start(Word) {
        return -1;
    }
    static __device__ cell term(uint32_t entry, const char *) {
        return entry;
    }
    static __device__ void take(cell *cells, int at, cell entry) {
        const int next = __shfl_down_sync(UINT32_MAX, at, 1);
        if (at >= 0 && (next != at || threadIdx.x % SO_WARP == SO_WARP - 1))
            atomicMax(&cells[at], entry);
    }
    static __device__ Word finish(const so_line_job &job, cell entry, int64_t element) {
        const Word *from = entry >= 0 ? (const Word *)job.src.data + entry * job.src.row_stride
                           : job.data ? (const Word *)job.data + element
                                      : nullptr;
        return from ? __ldg(from) : Word();
    }
};

template <typename Number>
struct adding {
    typedef typename Number::stored stored;
    typedef so_sum_type<Number> cell;
    static constexpr bool reads_first = true;
    static __device__ cell start(stored old) {
        return (cell)Number::widen(old);
    }
    static __device__ cell term(uint32_t, const char *src) {
        return start(so_load<stored, SO_READ_ONCE>(src));
    }
    /* Additions to one cell queue up, so a warp with only one adds in registers. */
    static __device__ void take(cell *cells, int at, cell value) {
        if (__all_sync(UINT32_MAX, at == __shfl_sync(UINT32_MAX, at, 0))) {
            for (int distance = SO_WARP / 2; distance > 0; distance /= 2)
                value += __shfl_xor_sync(UINT32_MAX, value, distance);
            at = threadIdx.x % SO_WARP ? -1 : at;
        }
        if (at >= 0)
            atomicAdd(&cells[at], value);
    }
    static __device__ stored finish(const so_line_job &, cell sum, int64_t) {
        return Number::narrow((typename Number::accumulator)sum);
    }
};

/* ---- Kernel ---- */

/* A block's lines. Its items, cells or entries, are numbered by outer, place and column. */
struct line_tile {
    int64_t outer, column, inner;
    uint32_t outers, width;

    __device__ explicit line_tile(const line_plan &plan) : inner(plan.job.inner) {
        outer = (int64_t)(blockIdx.x / plan.across) * plan.outers;
        column = (int64_t)(blockIdx.x % plan.across) * plan.width;
        outers = (uint32_t)so_min(plan.outers, plan.job.outer - outer);
        width = (uint32_t)so_min(plan.width, inner - column);
    }
    /* Where an item is in an array with lines of `length`. */
    __device__ int64_t position(uint32_t item, int64_t length) const {
        return (outer * length + item / width) * inner + column + item % width;
    }
};

/* Stores what `load` gives for each of so many cells, with a batch of loads in flight. */
template <typename Load, typename Store>
static __device__ __forceinline__ void each_cell(uint32_t count, Load load, Store store) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += SO_LINE_THREADS * SO_LINE_BATCH) {
        decltype(load(0)) values[SO_LINE_BATCH];
#pragma unroll
        for (int at = 0; at < SO_LINE_BATCH; ++at)
            values[at] = load(min(first + at * SO_LINE_THREADS, count - 1));
#pragma unroll
        for (int at = 0; at < SO_LINE_BATCH; ++at)
            if (first + at * SO_LINE_THREADS < count)
                store(first + at * SO_LINE_THREADS, values[at]);
    }
}

template <typename Kind>
static __device__ __forceinline__ void take_entries(typename Kind::cell *cells,
                                                    const line_plan &plan, const line_tile &tile) {
    const so_line_job &job = plan.job;
    const uint32_t length = (uint32_t)job.length, count = tile.outers * length * tile.width;
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += SO_LINE_THREADS * SO_LINE_BATCH) {
        uint32_t entries[SO_LINE_BATCH];
        typename Kind::cell terms[SO_LINE_BATCH];
        int64_t places[SO_LINE_BATCH];
#pragma unroll
        for (int at = 0; at < SO_LINE_BATCH; ++at) {
            const uint32_t item = min(first + at * SO_LINE_THREADS + threadIdx.x, count - 1);
            entries[at] = (uint32_t)tile.position(item, length);
            terms[at] =
                Kind::term(entries[at], (const char *)((const typename Kind::stored *)job.src.data +
                                                       entries[at] * job.src.row_stride));
        }
        so_find_places(places, job.tuples, entries, plan.recorder);
#pragma unroll
        for (int at = 0; at < SO_LINE_BATCH; ++at) {
            const uint32_t item = first + at * SO_LINE_THREADS + threadIdx.x;
            const uint32_t row =
                item / tile.width / length * (uint32_t)job.size + (uint32_t)places[at];
            const int cell = row * tile.width + item % tile.width;
            Kind::take(cells, item < count && places[at] >= 0 ? cell : -1, terms[at]);
        }
    }
}

template <typename Kind>
static __global__ void SO_RESIDENT(SO_LINE_THREADS, SO_LINE_BLOCKS_PER_SM)
    scatter_lines(const __grid_constant__ line_plan plan) {
    typedef typename Kind::stored T;
    __shared__ typename Kind::cell cells[SO_LINES_BYTES / sizeof(typename Kind::cell)];
    const so_line_job &job = plan.job;
    const line_tile tile(plan);
    const uint32_t count = tile.outers * (uint32_t)job.size * tile.width;
    const T *data = Kind::reads_first ? (const T *)job.data : nullptr;
    each_cell(
        count, [&](uint32_t at) { return data ? __ldcs(data + tile.position(at, job.size)) : T(); },
        [&](uint32_t at, T old) { cells[at] = Kind::start(old); });
    __syncthreads();
    take_entries<Kind>(cells, plan, tile);
    __syncthreads();
    each_cell(
        count,
        [&](uint32_t at) { return Kind::finish(job, cells[at], tile.position(at, job.size)); },
        [&](uint32_t at, T value) {
            __stcs((T *)job.out.data + tile.position(at, job.size), value);
        });
}

/* ---- Launchers ---- */

template <typename Kind>
static scatterops_status launch_lines(so_call *call, const so_line_job *job) {
    const int64_t fitting = SO_LINES_BYTES / sizeof(typename Kind::cell) / job->size;
    const int64_t wanted = so_ceil_div(SO_LINE_ITEMS, so_max(job->size, job->length));
    const int64_t lines = so_min(fitting, so_max(wanted, SO_LINES_MIN_WIDTH));
    const int64_t width =
        job->inner <= lines ? job->inner : lines / SO_LINES_MIN_WIDTH * SO_LINES_MIN_WIDTH;
    const int64_t outers = so_max(1, so_min(fitting, wanted) / width);
    const line_plan plan = {*job, (uint32_t)outers, (uint32_t)width, so_blocks(job->inner, width),
                            so_recorder_of(call)};
    return so_launch(call, scatter_lines<Kind>, so_blocks(job->outer, outers) * plan.across,
                     SO_LINE_THREADS, plan);
}

scatterops_status so_cuda_scatter_lines(so_call *call, const so_line_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->adds && job->src.dtype == SCATTEROPS_##NAME)                                          \
        return launch_lines<adding<so_##name>>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
#define WIDTH(width)                                                                               \
    if (so_element_bytes(job->src.dtype) == width)                                                 \
        return launch_lines<assigning<so_word<width>::type>>(call, job);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* every dtype has a width */
}
