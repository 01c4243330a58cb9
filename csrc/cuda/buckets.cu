/* The host's share of the split into buckets, which buckets.cuh describes. */
#include <cub/device/device_scan.cuh>

#include "cuda/buckets.cuh"
#include "cuda/cub.cuh"

so_buckets so_take_buckets(so_call *call, int64_t length, int64_t keys, int64_t cells,
                           int64_t part_length, int payload_bytes) {
    const int64_t tiles = so_ceil_div(length, SO_TILE_SLOTS), count = so_ceil_div(keys, cells);
    const int64_t slots = tiles * SO_TILE_SLOTS;
    return {.length = (uint32_t)length,
            .tiles = (uint32_t)tiles,
            .count = (uint32_t)count,
            .cells = so_divider_of(cells),
            .part_length = (uint32_t)part_length,
            .segments = (uint32_t *)so_take_workspace(call, count * tiles * sizeof(uint32_t)),
            .starts = (uint32_t *)so_take_workspace(call, (count * tiles + 1) * sizeof(uint32_t)),
            .cell_by_slot = (uint16_t *)so_take_workspace(call, slots * sizeof(uint16_t)),
            .payload_by_slot = so_take_workspace(call, slots * payload_bytes)};
}

struct segment_length {
    const uint32_t *segments;
    int64_t count;
    __host__ __device__ uint32_t operator()(int64_t at) const {
        return at < count ? segments[at] & UINT16_MAX : 0;
    }
};

scatterops_status so_scan_segments(so_call *call, const so_buckets &buckets) {
    const segment_length lengths = {buckets.segments, (int64_t)buckets.count * buckets.tiles};
    return so_run_cub(call, [&](void *scratch, size_t &bytes) {
        return cub::DeviceScan::ExclusiveSum(scratch, bytes, so_values_of(lengths), buckets.starts,
                                             (uint32_t)lengths.count + 1, so_stream(call));
    });
}
