/* Scatters single elements along a short axis. Each entry stays within its slice (see
 * common/tuples.h), so a block keeps whole slices of the output in shared memory. That takes no
 * sort, and no separate copy of the data. */
#include "cuda/atomic.cuh"
#include "cuda/tuples.cuh"

/* A block takes `outers` x `width` slices, or fewer at the end of a dimension. */
struct axis_plan {
    so_axis_scatter_job job;
    uint32_t outers;
    so_divider width, last_width, length;
    unsigned across; /* blocks along the inner dimension */
    so_fault_recorder recorder;
};

/* ---- Policies: what is kept in shared memory for each output element, called a cell ---- */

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
    static __device__ Word finish(const so_axis_scatter_job &job, cell entry, int64_t element) {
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
    /* Atomics on one cell are serialised, so a warp that adds to only one sums in registers
     * first. */
    static __device__ void take(cell *cells, int at, cell value) {
        if (__all_sync(UINT32_MAX, at == __shfl_sync(UINT32_MAX, at, 0))) {
            value = so_sum_of_lanes(value, SO_WARP);
            at = threadIdx.x % SO_WARP ? -1 : at;
        }
        if (at >= 0)
            atomicAdd(&cells[at], value);
    }
    static __device__ stored finish(const so_axis_scatter_job &, cell sum, int64_t) {
        return Number::narrow((typename Number::accumulator)sum);
    }
};

/* ---- Kernel ---- */

/* A block's slices. Their cells, and their entries, are numbered by outer index, position along the
 * axis, and column. */
struct slice_tile {
    int64_t outer, column, inner;
    uint32_t outers;
    so_divider width;

    __device__ explicit slice_tile(const axis_plan &plan) : inner(plan.job.inner) {
        outer = (int64_t)(blockIdx.x / plan.across) * plan.outers;
        column = (int64_t)(blockIdx.x % plan.across) * plan.width.divisor;
        outers = (uint32_t)so_min(plan.outers, plan.job.outer - outer);
        width = blockIdx.x % plan.across == plan.across - 1 ? plan.last_width : plan.width;
    }
    /* The offset of an item in an array whose axis has `length` elements. */
    __device__ int64_t position(uint32_t item, int64_t length) const {
        const so_division in_row = so_divide(item, width);
        return (outer * length + in_row.quotient) * inner + column + in_row.remainder;
    }
};

/* Stores what `load` gives for each of `count` cells, with a batch of loads in flight. */
template <typename Load, typename Store>
static __device__ __forceinline__ void each_cell(uint32_t count, Load load, Store store) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += SO_AXIS_THREADS * SO_AXIS_BATCH) {
        decltype(load(0)) values[SO_AXIS_BATCH];
#pragma unroll
        for (int at = 0; at < SO_AXIS_BATCH; ++at)
            values[at] = load(min(first + at * SO_AXIS_THREADS, count - 1));
#pragma unroll
        for (int at = 0; at < SO_AXIS_BATCH; ++at)
            if (first + at * SO_AXIS_THREADS < count)
                store(first + at * SO_AXIS_THREADS, values[at]);
    }
}

template <typename Kind>
static __device__ __forceinline__ void take_entries(typename Kind::cell *cells,
                                                    const axis_plan &plan, const slice_tile &tile) {
    const so_axis_scatter_job &job = plan.job;
    const uint32_t length = (uint32_t)job.length, count = tile.outers * length * tile.width.divisor;
#pragma unroll 1
    for (uint32_t first = 0; first < count; first += SO_AXIS_THREADS * SO_AXIS_BATCH) {
        uint32_t entries[SO_AXIS_BATCH];
        typename Kind::cell terms[SO_AXIS_BATCH];
        int64_t places[SO_AXIS_BATCH];
#pragma unroll
        for (int at = 0; at < SO_AXIS_BATCH; ++at) {
            const uint32_t item = min(first + at * SO_AXIS_THREADS + threadIdx.x, count - 1);
            entries[at] = (uint32_t)tile.position(item, length);
            terms[at] =
                Kind::term(entries[at], (const char *)((const typename Kind::stored *)job.src.data +
                                                       entries[at] * job.src.row_stride));
        }
        so_ravel_coordinates(places, job.tuples, entries, plan.recorder);
#pragma unroll
        for (int at = 0; at < SO_AXIS_BATCH; ++at) {
            const uint32_t item = first + at * SO_AXIS_THREADS + threadIdx.x;
            const so_division in_row = so_divide(item, tile.width);
            const uint32_t outer = so_divide(in_row.quotient, plan.length).quotient;
            const uint32_t row = outer * (uint32_t)job.size + (uint32_t)places[at];
            const int cell = row * tile.width.divisor + in_row.remainder;
            Kind::take(cells, item < count && places[at] >= 0 ? cell : -1, terms[at]);
        }
    }
}

template <typename Kind>
static __global__ void SO_LAUNCH_BOUNDS(SO_AXIS_THREADS, SO_AXIS_BLOCKS_PER_SM)
    scatter_along_axis(const __grid_constant__ axis_plan plan) {
    typedef typename Kind::stored T;
    __shared__ typename Kind::cell cells[SO_AXIS_SHARED_BYTES / sizeof(typename Kind::cell)];
    const so_axis_scatter_job &job = plan.job;
    const slice_tile tile(plan);
    const uint32_t count = tile.outers * (uint32_t)job.size * tile.width.divisor;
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
static scatterops_status launch_axis_scatter(so_call *call, const so_axis_scatter_job *job) {
    const int64_t fitting = SO_AXIS_SHARED_BYTES / sizeof(typename Kind::cell) / job->size;
    const int64_t wanted = so_ceil_div(SO_AXIS_ITEMS, so_max(job->size, job->length));
    const int64_t slices = so_min(fitting, so_max(wanted, SO_AXIS_MIN_SLICES));
    const int64_t width =
        job->inner <= slices ? job->inner : slices / SO_AXIS_MIN_SLICES * SO_AXIS_MIN_SLICES;
    const int64_t outers = so_max(1, so_min(fitting, wanted) / width);
    const axis_plan plan = {*job,
                            (uint32_t)outers,
                            so_divider_of(width),
                            so_divider_of((job->inner - 1) % width + 1),
                            so_divider_of(job->length),
                            so_blocks(job->inner, width),
                            so_fault_recorder_of(call)};
    return so_launch(call, scatter_along_axis<Kind>, so_blocks(job->outer, outers) * plan.across,
                     SO_AXIS_THREADS, plan);
}

scatterops_status so_cuda_scatter_along_axis(so_call *call, const so_axis_scatter_job *job) {
#define NUMBER(NAME, name, ...)                                                                    \
    if (job->adds && job->src.dtype == SCATTEROPS_##NAME)                                          \
        return launch_axis_scatter<adding<so_##name>>(call, job);
    SO_NUMBERS(NUMBER)
#undef NUMBER
#define WIDTH(width)                                                                               \
    if (so_element_bytes(job->src.dtype) == width)                                                 \
        return launch_axis_scatter<assigning<so_word<width>::type>>(call, job);
    SO_WIDTHS(WIDTH)
#undef WIDTH
    __builtin_unreachable(); /* every dtype has a width */
}
