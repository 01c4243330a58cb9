/* Reading tuples of coordinates, several at a time. */
#ifndef SO_CUDA_TUPLES_CUH
#define SO_CUDA_TUPLES_CUH

#include "cuda/cuda.cuh"

/* The places of N tuples, with each coordinate's loads in flight together. Records a bad one. */
template <int N>
static __device__ __forceinline__ void so_find_places(int64_t (&places)[N], const so_tuples &tuples,
                                                      const uint32_t (&numbers)[N],
                                                      so_recorder recorder) {
    const scatterops_array &coords = tuples.coords;
#pragma unroll
    for (int at = 0; at < N; ++at)
        places[at] = 0;
    const auto take = [&](auto *column) {
#pragma unroll 1
        for (int dim = 0; dim < coords.inner; ++dim, column += coords.inner_stride) {
            int64_t values[N];
#pragma unroll
            for (int at = 0; at < N; ++at)
                values[at] = __ldg(column + numbers[at] * coords.row_stride);
#pragma unroll
            for (int at = 0; at < N; ++at)
                places[at] = so_take_coord(&tuples, places[at], dim, values[at]);
        }
    };
    if (coords.dtype == SCATTEROPS_INT64)
        take((const int64_t *)coords.data);
    else
        take((const int32_t *)coords.data);
#pragma unroll
    for (int at = 0; at < N; ++at)
        if (places[at] < 0)
            so_record(recorder, so_judge_tuple(&tuples, numbers[at]));
}

#endif
