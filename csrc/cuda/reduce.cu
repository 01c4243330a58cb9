/* The tile kernel for each type and reducer. */
#include "cuda/tiles.cuh"

scatterops_status so_cuda_reduce_runs(so_call *call, const so_reduce_job *job) {
    if (job->spmm.neighbours &&
        (job->spmm.weights.data || so_has_sizes(job->spmm.divisors) || job->arg.data))
        return so_cuda_spmm_by_edge(call, job);
#define SELECTING(REDUCE, stays, NAME, name)                                                       \
    if (job->src.dtype == SCATTEROPS_##NAME && job->reduce == SCATTEROPS_##REDUCE)                 \
        return launch_vectorized<so_##name, so_reducer_##REDUCE, false>(call, job);
#define ARITHMETIC(REDUCE, op, identity, NAME, name) SELECTING(REDUCE, op, NAME, name)
#define NUMBER(NAME, name, ...)                                                                    \
    SO_ARITHMETIC_REDUCTIONS(ARITHMETIC, NAME, name) SO_SELECTING_REDUCTIONS(SELECTING, NAME, name)
    SO_NUMBERS(NUMBER)
#undef NUMBER
#undef ARITHMETIC
#undef SELECTING
    __builtin_unreachable(); /* the API layer checked both */
}
