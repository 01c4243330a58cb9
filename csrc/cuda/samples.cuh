/* Streams the samples of a histogram. */
#ifndef SO_CUDA_SAMPLES_CUH
#define SO_CUDA_SAMPLES_CUH

#include "cuda/rows.cuh"

#define SO_SAMPLE(NAME, name, T, A, widen_value, ...)                                              \
    struct so_sample_##name {                                                                      \
        typedef T stored;                                                                          \
        typedef A value;                                                                           \
        static __device__ auto widen(T sample) {                                                   \
            return widen_value(sample);                                                            \
        }                                                                                          \
    };
SO_SAMPLES(SO_SAMPLE)
#undef SO_SAMPLE

/* Visits each sample with its position: whole batches of aligned vectors, and then the rest. */
template <typename Sample, bool VECTORS = true, typename Visit>
static __device__ __forceinline__ void so_each_sample(const scatterops_array &samples,
                                                      Visit visit) {
    typedef typename Sample::stored T;
    constexpr int V = sizeof(T) < 8 ? 4 : 2;
    typedef so_pack<T, V> vector;
    constexpr int BATCH = SO_BIN_THREADS * SO_BIN_BATCH * V;
    const T *data = (const T *)samples.data;
    const int64_t head = so_min(-(uintptr_t)data % sizeof(vector) / sizeof(T), samples.rows);
    const int64_t body =
        VECTORS && samples.row_stride == 1 ? (samples.rows - head) / BATCH * BATCH : 0;
    /* As each vector is used, one of the next batch is loaded, so a whole batch stays in flight. */
    const int64_t stride = (int64_t)gridDim.x * BATCH, own = head + threadIdx.x * V;
    const auto load = [&](int64_t first, int at) {
        return so_load<vector>((const char *)(data + own + first + at * SO_BIN_THREADS * V));
    };
    vector vectors[SO_BIN_BATCH] = {};
#pragma unroll
    for (int at = 0; at < SO_BIN_BATCH; ++at)
        if (VECTORS && blockIdx.x * (int64_t)BATCH < body)
            vectors[at] = load(blockIdx.x * (int64_t)BATCH, at);
#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * BATCH; VECTORS && first < body; first += stride) {
#pragma unroll
        for (int at = 0; at < SO_BIN_BATCH; ++at) {
            const vector taken = vectors[at];
            if (first + stride < body)
                vectors[at] = load(first + stride, at);
#pragma unroll
            for (int element = 0; element < V; ++element)
                visit(Sample::widen(taken.at[element]),
                      own + first + at * SO_BIN_THREADS * V + element);
        }
    }
    const int64_t rest = samples.rows - body, step = (int64_t)gridDim.x * SO_BIN_THREADS;
#pragma unroll 1
    for (int64_t first = (int64_t)blockIdx.x * SO_BIN_THREADS + threadIdx.x; first < rest;
         first += step * SO_BIN_BATCH) {
        const auto position = [&](int64_t at) { return at < head ? at : at + body; };
        T values[SO_BIN_BATCH];
#pragma unroll
        for (int at = 0; at < SO_BIN_BATCH; ++at)
            values[at] =
                __ldcs(data + position(so_min(first + at * step, rest - 1)) * samples.row_stride);
#pragma unroll
        for (int at = 0; at < SO_BIN_BATCH; ++at)
            if (first + at * step < rest)
                visit(Sample::widen(values[at]), position(first + at * step));
    }
}

#endif
