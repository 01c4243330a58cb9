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

/* It ignores NaN. */
SO_INLINE double so_median(const double *three) {
    return fmax(fmin(three[0], three[1]), fmin(fmax(three[0], three[1]), three[2]));
}

/* A median of medians of nine points, so that outliers and padding do not move it. They are spread
 * by the golden ratio, which follows no pattern in the rows. */
SO_INLINE void so_find_centre(const so_point_tree *tree, so_range range, double *centre) {
    const scatterops_array *rows = &tree->points.rows;
    for (int axis = 0; axis < 3; ++axis) {
        double samples[9];
        for (uint32_t at = 0; at < 9; ++at) {
            const uint64_t fraction = (uint32_t)((at + 1) * 0x9e3779b9U);
            const int64_t row = range.start + (int64_t)(fraction * (range.end - range.start) >> 32);
            samples[at] = axis < rows->inner ? so_coordinate(rows, row, axis) : 0;
        }
        const double medians[3] = {so_median(samples), so_median(samples + 3),
                                   so_median(samples + 6)};
        centre[axis] = isfinite(so_median(medians)) ? so_median(medians) : 0;
    }
    const so_lattice *lattice = so_lattice_of(tree, range.cloud);
    int32_t wraps[3];
    if (lattice)
        so_wrap(lattice, centre, wraps);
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
