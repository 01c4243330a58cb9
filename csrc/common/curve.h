/* The keys by which the points of a tree are sorted. From its high bits to its low ones, a key has:
 *
 * - the cloud, as its first row divided by SO_SMALL_CLOUD. A smaller cloud has only this part, and
 *   so keeps its order. This needs no count of the clouds, and no two larger ones share it.
 * - a shell: the power of two that bounds the point's distance from a centre within its cloud.
 * - the point's cell along a Hilbert curve through the cube of that size.
 *
 * So cells grow with the distance from the centre. That needs no bounding box, and an outlier does
 * not make the other points' cells coarser. */
#ifndef SO_COMMON_CURVE_H
#define SO_COMMON_CURVE_H

#include "common/point_tree.h"

enum { SO_SMALL_CLOUD = 256, SO_SHELL_BITS = 7, SO_LARGEST_EXPONENT = 63 };

/* At each level the curve visits the eight octants in the order of a Gray code, after it has
 * reflected and swapped the axes so that it joins the previous octant (Skilling, 2004). */
SO_INLINE uint64_t so_hilbert_position(uint32_t *cell, int bits) {
    uint64_t gray = 0;
    for (int bit = bits - 1; bit >= 0; --bit) {
        const uint32_t lower = (1U << bit) - 1;
        for (int axis = 0; axis < 3; ++axis) {
            const uint32_t is_upper = cell[axis] >> bit & 1;
            const uint32_t swapped = (cell[0] ^ cell[axis]) & lower & (is_upper - 1);
            cell[0] ^= swapped | (lower & -is_upper);
            cell[axis] ^= swapped;
            gray = gray << 1 | is_upper;
        }
    }
    for (int shift = 1; shift < 64; shift *= 2)
        gray ^= gray >> shift;
    return gray;
}

/* The median of three of the cloud's points in each axis, so that one outlier does not move it. */
SO_INLINE void so_find_centre(const so_point_tree *tree, so_range range, double *centre) {
    so_point samples[3];
    for (int at = 0; at < 3; ++at) {
        const int64_t row = range.start + (int64_t)(range.end - range.start) * (at + 1) / 4;
        samples[at] = so_load_point(&tree->points.rows, row, so_lattice_of(tree, range.cloud));
    }
    for (int axis = 0; axis < 3; ++axis) {
        const double a = samples[0].at[axis];
        const double b = samples[1].at[axis];
        const double median = fmax(fmin(a, b), fmin(fmax(a, b), samples[2].at[axis]));
        centre[axis] = isfinite(median) ? median : 0;
    }
}

/* `range` is the point's cloud, and `centre` has been found if that is not small. */
SO_INLINE int64_t so_curve_key(const so_tree_job *job, int64_t row, so_range range,
                               const double *centre) {
    const so_point_tree *tree = &job->tree;
    const int bits = job->cell_bits;
    const int64_t first_row = range.start < range.end ? range.start : row;
    const int64_t cloud_part = first_row / SO_SMALL_CLOUD << SO_SHELL_BITS;
    if (range.end - range.start < SO_SMALL_CLOUD)
        return cloud_part << 3 * bits;
    so_point point = so_load_point(&tree->points.rows, row, so_lattice_of(tree, range.cloud));
    if (!point.is_valid) /* a shell of their own, after all others */
        return (cloud_part + (1 << SO_SHELL_BITS) - 1) << 3 * bits;
    double distance = 0x1p-64;
    for (int axis = 0; axis < 3; ++axis) {
        point.at[axis] = so_clamp(point.at[axis] - centre[axis], -0x1p62, 0x1p62);
        distance = fabs(point.at[axis]) > distance ? fabs(point.at[axis]) : distance;
    }
    int exponent;
    const double half = 1 << (bits - 1);
    const double scale = frexp(distance, &exponent) / distance * half;
    uint32_t cell[3];
    for (int axis = 0; axis < 3; ++axis)
        cell[axis] = (uint32_t)so_clamp(point.at[axis] * scale + half, 0, 2 * half - 1);
    return (cloud_part + exponent + SO_LARGEST_EXPONENT) << 3 * bits |
           (int64_t)so_hilbert_position(cell, bits);
}

#endif
