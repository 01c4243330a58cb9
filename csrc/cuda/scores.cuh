/* The score policies of attention, for one column of one edge and head.
 *
 * `add_term` adds a column's part to a sum over the head's columns. `finish` makes the score of
 * that sum. A score's derivative by a column of the key is `slope` times `key_derivative`, and
 * likewise for the query. `factor` is the negative slope, or the scale.
 *
 * `scores_rows` says that the key and the query are rows, and not one number a head. `has_vector`
 * says that the score takes GATv2's vector, and no key. */
#ifndef SO_CUDA_SCORES_CUH
#define SO_CUDA_SCORES_CUH

#include "cuda/cuda.cuh"

/* What an edge reads in one column. A score ignores the inputs that it does not have. */
template <typename A>
struct edge_column {
    A value, key, query, features, vector, grad, factor;
};

template <typename A>
struct edge_score {
    A value, slope, bias_derivative;
};

/* Its key and query are one number a head. `finish` is given their sum. */
struct gat_score {
    static constexpr bool scores_rows = false, has_vector = false;

    template <typename A>
    static __device__ A message(edge_column<A> column) {
        return column.value;
    }
    template <typename A>
    static __device__ edge_score<A> finish(A sum, A bias, A factor) {
        const A slope = sum + bias > 0 ? 1 : factor;
        return {(sum + bias) * slope, slope, slope};
    }
};

/* Its key is its value, and a score has the same derivative by that as by the query. */
struct gatv2_score {
    static constexpr bool scores_rows = true, has_vector = true;

    template <typename A>
    static __device__ A message(edge_column<A> column) {
        return column.value;
    }
    template <typename A>
    static __device__ A summed(edge_column<A> column) {
        return column.value + column.query + column.features;
    }
    /* Multiplies a number by the slope that the leaky ReLU has at `summed`. */
    template <typename A>
    static __device__ A times_slope(A number, edge_column<A> column) {
        return summed(column) > 0 ? number : number * column.factor;
    }
    template <typename A>
    static __device__ A add_term(A sum, edge_column<A> column) {
        return fma(query_derivative(column), summed(column), sum);
    }
    template <typename A>
    static __device__ edge_score<A> finish(A sum, A, A) {
        return {sum, 1, 0};
    }
    template <typename A>
    static __device__ A query_derivative(edge_column<A> column) {
        return times_slope(column.vector, column);
    }
};

struct dot_score {
    static constexpr bool scores_rows = true, has_vector = false;

    template <typename A>
    static __device__ A message(edge_column<A> column) {
        return column.value + column.features;
    }
    template <typename A>
    static __device__ A add_term(A sum, edge_column<A> column) {
        return fma(column.query, query_derivative(column), sum);
    }
    template <typename A>
    static __device__ edge_score<A> finish(A sum, A bias, A factor) {
        return {fma(factor, sum, bias), factor, 1};
    }
    template <typename A>
    static __device__ A key_derivative(edge_column<A> column) {
        return column.query;
    }
    template <typename A>
    static __device__ A query_derivative(edge_column<A> column) {
        return column.key + column.features;
    }
};

#endif
