/* Periodic cells. Points are wrapped into the cell, and a query then visits each image of the cell
 * that its radius reaches. All of this is in float64, and the same on both devices.
 *
 * The caller's vectors may be very skewed, and would then need far too many images. So both steps
 * use a reduced basis: short vectors that span the same lattice. Shifts are converted back. */
#ifndef SO_COMMON_LATTICE_H
#define SO_COMMON_LATTICE_H

#include <math.h>

#include "common/fault.h"
#include "common/types.h"

/* A pair's shift is the sum of three numbers, which must each stay under this. */
enum { SO_MAX_SHIFT = 1 << 29 };

typedef struct so_lattice {
    double vectors[3][3];     /* the reduced basis; zeros for an axis that is not periodic */
    double multiples[3][3];   /* each of those, in multiples of the caller's vectors */
    double reciprocals[3][3]; /* their products with a point are its fractional coordinates */
    double reach[3];          /* the radius in fractional coordinates; 0 if not periodic */
    bool is_valid;
} so_lattice;

/* Makes a lattice for each cell. If either array has one row, that serves all lattices. */
typedef struct so_lattice_job {
    scatterops_array cell;
    scatterops_array pbc; /* optional */
    int32_t open_axes;
    double radius;
    int64_t count;
    so_lattice *lattices; /* null without a cell */
} so_lattice_job;

SO_INLINE double so_dot(const double *a, const double *b) {
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
}

/* NaN gives `low`. */
SO_INLINE double so_clamp(double value, double low, double high) {
    return value > high ? high : value > low ? value : low;
}

/* Component `axis` of a weighted sum of three rows. */
SO_INLINE double so_combine(const double *weights, const double (*rows)[3], int axis) {
    return weights[0] * rows[0][axis] + weights[1] * rows[1][axis] + weights[2] * rows[2][axis];
}

/* Sets the reciprocal vectors, by the inverse of the Gram matrix. Returns false if the periodic
 * vectors are not finite, or are linearly dependent within rounding. */
SO_INLINE bool so_find_reciprocals(so_lattice *lattice, const bool *is_periodic) {
    double gram[3][3];
    double cofactors[3][3];
    for (int i = 0; i < 3; ++i)
        for (int j = 0; j < 3; ++j)
            gram[i][j] =
                i == j && !is_periodic[i] ? 1 : so_dot(lattice->vectors[i], lattice->vectors[j]);
    for (int i = 0; i < 3; ++i)
        for (int j = 0; j < 3; ++j)
            cofactors[i][j] = gram[(i + 1) % 3][(j + 1) % 3] * gram[(i + 2) % 3][(j + 2) % 3] -
                              gram[(i + 1) % 3][(j + 2) % 3] * gram[(i + 2) % 3][(j + 1) % 3];
    const double determinant = so_dot(gram[0], cofactors[0]);
    const so_lattice *basis = lattice;
    for (int i = 0; i < 3; ++i)
        for (int axis = 0; axis < 3; ++axis)
            lattice->reciprocals[i][axis] =
                so_combine(cofactors[i], basis->vectors, axis) / determinant;
    return determinant > 1e-13 * gram[0][0] * gram[1][1] * gram[2][2];
}

/* Subtracts multiples of the two other vectors from vector `i`, if that makes it shorter. */
SO_INLINE bool so_shorten(so_lattice *lattice, int i, double of_next, double of_last) {
    const so_lattice *basis = lattice;
    double weights[3];
    weights[i] = 1;
    weights[(i + 1) % 3] = -of_next;
    weights[(i + 2) % 3] = -of_last;
    double shorter[3];
    for (int axis = 0; axis < 3; ++axis)
        shorter[axis] = so_combine(weights, basis->vectors, axis);
    if (!(so_dot(shorter, shorter) < 0.99 * so_dot(basis->vectors[i], basis->vectors[i])))
        return false;
    for (int axis = 0; axis < 3; ++axis) {
        lattice->vectors[i][axis] = shorter[axis];
        lattice->multiples[i][axis] = so_combine(weights, basis->multiples, axis);
    }
    return true;
}

SO_INLINE double so_nearest_multiple(const double *vector, const double *of) {
    return so_dot(of, of) > 0 ? rint(so_dot(vector, of) / so_dot(of, of)) : 0;
}

SO_INLINE void so_reduce_basis(so_lattice *lattice) {
    enum { MOST_ROUNDS = 100 }; /* any basis gives right results; a longer one only takes longer */
    bool has_changed = true;
    for (int round = 0; has_changed && round < MOST_ROUNDS; ++round) {
        has_changed = false;
        for (int i = 0; i < 3; ++i) {
            const double *own = lattice->vectors[i];
            const double *next = lattice->vectors[(i + 1) % 3];
            const double *last = lattice->vectors[(i + 2) % 3];
            has_changed |= so_shorten(lattice, i, so_nearest_multiple(own, next), 0);
            has_changed |= so_shorten(lattice, i, 0, so_nearest_multiple(own, last));
            for (int signs = 0; signs < 4; ++signs)
                has_changed |= so_shorten(lattice, i, signs & 1 ? 1 : -1, signs & 2 ? 1 : -1);
        }
    }
}

SO_INLINE bool so_is_periodic(const so_lattice_job *job, int64_t number, int axis) {
    const scatterops_array *pbc = &job->pbc;
    const int64_t at = number * pbc->row_stride + axis * pbc->inner_stride;
    return !(job->open_axes >> axis & 1) && (!pbc->data || ((const uint8_t *)pbc->data)[at]);
}

SO_INLINE so_index_error so_prepare_lattice(const so_lattice_job *job, int64_t number) {
    const scatterops_array *cell = &job->cell;
    so_lattice lattice;
    bool is_periodic[3];
    for (int i = 0; i < 3; ++i) {
        is_periodic[i] = so_is_periodic(job, number, i);
        const int64_t row = number * cell->outer_stride + i * cell->row_stride;
        for (int axis = 0; axis < 3; ++axis) {
            lattice.vectors[i][axis] =
                is_periodic[i] ? so_float_at(cell, row + axis * cell->inner_stride) : 0;
            lattice.multiples[i][axis] = is_periodic[i] && i == axis;
        }
    }
    so_index_error error = {SO_NO_FAULT, number, 0, SCATTEROPS_MAX_IMAGES};
    const bool seems_singular = !so_find_reciprocals(&lattice, is_periodic); /* or is very skewed */
    so_reduce_basis(&lattice);
    if (!so_find_reciprocals(&lattice, is_periodic))
        error.kind = SO_CELL_SINGULAR;
    double images = 1;
    double largest_shift = 0;
    for (int i = 0; i < 3; ++i) {
        const double reach =
            job->radius * sqrt(so_dot(lattice.reciprocals[i], lattice.reciprocals[i]));
        lattice.reach[i] = is_periodic[i] ? reach * (1 + 1e-5) + 1e-3 : 0; /* beyond rounding */
        images *= is_periodic[i] ? floor(2 * lattice.reach[i]) + 2 : 1;
        largest_shift += (reach + 2) * sqrt(so_dot(lattice.multiples[i], lattice.multiples[i]));
    }
    if (!error.kind && !(images <= SCATTEROPS_MAX_IMAGES && largest_shift < SO_MAX_SHIFT))
        error.kind = seems_singular ? SO_CELL_SINGULAR : SO_TOO_MANY_IMAGES;
    lattice.is_valid = !error.kind;
    job->lattices[number] = lattice;
    return error;
}

/* Moves a point into the cell, and gives how many of the caller's vectors that subtracted. Returns
 * false if those are too many. The cell is centred on the origin, so that a point near that keeps
 * its digits however large the cell is. */
SO_INLINE bool so_wrap(const so_lattice *lattice, double *point, int32_t *wraps) {
    double cells[3];
    for (int i = 0; i < 3; ++i)
        cells[i] = rint(so_dot(lattice->reciprocals[i], point));
    bool fits = true;
    for (int axis = 0; axis < 3; ++axis) {
        const double count = so_combine(cells, lattice->multiples, axis);
        fits &= fabs(count) < SO_MAX_SHIFT;
        wraps[axis] = fits ? (int32_t)count : 0;
        point[axis] -= so_combine(cells, lattice->vectors, axis);
    }
    return fits;
}

/* The images of the cell that one query visits: a box of them, numbered from 0 to count - 1. */
typedef struct so_images {
    int32_t first[3], sizes[3];
    int32_t count;
} so_images;

SO_INLINE so_images so_images_near(const so_lattice *lattice, const double *wrapped_query) {
    so_images images = {{0, 0, 0}, {1, 1, 1}, 1};
    for (int i = 0; lattice && i < 3; ++i) {
        const double at = so_clamp(so_dot(lattice->reciprocals[i], wrapped_query) + 0.5, 0, 1);
        images.first[i] = (int32_t)floor(at - lattice->reach[i]);
        images.sizes[i] = (int32_t)floor(at + lattice->reach[i]) - images.first[i] + 1;
        images.count *= images.sizes[i];
    }
    return images;
}

typedef struct so_image {
    double offset[3]; /* what it adds to a point */
    int32_t shift[3]; /* the same, in the caller's vectors */
    bool is_own;      /* it is the cell itself */
} so_image;

SO_INLINE so_image so_image_at(const so_lattice *lattice, const so_images *images, int32_t number) {
    so_image image = {{0, 0, 0}, {0, 0, 0}, true};
    if (!lattice)
        return image;
    double cells[3];
    for (int i = 0; i < 3; number /= images->sizes[i++]) {
        const int32_t cell = images->first[i] + number % images->sizes[i];
        cells[i] = cell;
        image.is_own &= cell == 0;
    }
    for (int axis = 0; !image.is_own && axis < 3; ++axis) {
        image.offset[axis] = so_combine(cells, lattice->vectors, axis);
        image.shift[axis] = (int32_t)so_combine(cells, lattice->multiples, axis);
    }
    return image;
}

#endif
