/* The tile kernel for each type and reducer. */
#include "cuda/tiles.cuh"

scatterops_status so_cuda_reduce(so_call *call, const so_reduce_job *job) {
    if (job->links.neighbours && (job->links.weights.data || job->arg.data))
        return so_cuda_reduce_linked(call, job);
#define CHOICE(REDUCE, stays, NAME, name)                                                          \
    if (job->src.dtype == SCATTEROPS_##NAME && job->reduce == SCATTEROPS_##REDUCE)                 \
        return launch_packed<so_##name, so_reducer_##REDUCE, false>(call, job);
#define FOLD(REDUCE, op, identity, NAME, name) CHOICE(REDUCE, op, NAME, name)
#define NUMBER(NAME, name, ...) SO_FOLDS(FOLD, NAME, name) SO_CHOICES(CHOICE, NAME, name)
    SO_NUMBERS(NUMBER)
#undef NUMBER
#undef FOLD
#undef CHOICE
    __builtin_unreachable(); /* the API layer checked both */
}
