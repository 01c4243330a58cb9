/* Reading tuples of coordinates, several at a time. */
#ifndef SO_CUDA_TUPLES_CUH
#define SO_CUDA_TUPLES_CUH

#include "cuda/cuda.cuh"

/* Ravels the coordinates of N tuples, with a batch of loads in flight. A bad tuple gets -1, and is
 * recorded as a fault. */
template <int N, typename Number>
static __device__ __forceinline__ void
so_ravel_coordinates(int64_t (&places)[N], const so_tuples &tuples, const Number (&numbers)[N],
                     so_fault_recorder recorder) {
    constexpr int COLUMNS = N < SO_TUPLE_BATCH ? SO_TUPLE_BATCH / N : 1;
    const scatterops_array &coords = tuples.coords;
    uint32_t stored[N];
#pragma unroll
    for (int at = 0; at < N; ++at)
        places[at] = 0, stored[at] = so_stored_tuple(&tuples, numbers[at]);
    const auto take = [&](auto *data) {
#pragma unroll 1
        for (int dim = 0; dim < coords.inner; dim += COLUMNS) {
            int64_t values[COLUMNS][N] = {};
#pragma unroll
            for (int at = 0; at < COLUMNS * N; ++at)
                if (dim + at / N < coords.inner)
                    values[at / N][at % N] = __ldcs(data + stored[at % N] * coords.row_stride +
                                                    (dim + at / N) * coords.inner_stride);
#pragma unroll
            for (int at = 0; at < COLUMNS * N; ++at)
                if (dim + at / N < coords.inner)
                    places[at % N] = so_append_coord(&tuples, places[at % N], dim + at / N,
                                                     values[at / N][at % N]);
        }
    };
    if (coords.dtype == SCATTEROPS_INT64)
        take((const int64_t *)coords.data);
    else
        take((const int32_t *)coords.data);
#pragma unroll
    for (int at = 0; at < N; ++at)
        if (places[at] < 0)
            so_record_fault(recorder, so_check_coordinates(&tuples, stored[at]));
}

#endif
