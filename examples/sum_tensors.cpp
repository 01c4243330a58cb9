// Passes libtorch tensors to the C ABI, on the GPU if there is one. See the Makefile beside it.
#include <iostream>

#include <ATen/ATen.h>
#include <c10/cuda/CUDAStream.h>

#include "scatterops.h"

static void check(scatterops_status status) {
    TORCH_CHECK(status == SCATTEROPS_OK, scatterops_last_error());
}

// Any strides will do, so a transposed or sliced matrix needs no copy.
static scatterops_array array_of(const at::Tensor &matrix) {
    TORCH_CHECK(matrix.dim() == 2, "needs a matrix");
    return {matrix.data_ptr<float>(), SCATTEROPS_FLOAT32, 1, matrix.size(0), matrix.size(1), 0,
            matrix.stride(0),         matrix.stride(1)};
}

// On CUDA this skips bad ids silently. sum_rows.c shows how to hear of them.
static at::Tensor sum_by_id(const at::Tensor &src, const at::Tensor &ids, int64_t size) {
    TORCH_CHECK(ids.dim() == 1 && ids.device() == src.device(), "needs a vector of ids beside src");
    const scatterops_array rows = array_of(src);
    const at::Tensor out = src.new_empty({size, src.size(1)});
    const scatterops_array sums = array_of(out);
    const scatterops_index index = {sizeof index,     ids.size(0),  size, ids.data_ptr<int64_t>(),
                                    SCATTEROPS_INT64, ids.stride(0)};
    const scatterops_scatter_options options = {sizeof options, SCATTEROPS_SUM, SCATTEROPS_FILL};

    scatterops_context context = {sizeof context, SCATTEROPS_CPU};
    if (src.is_cuda()) {
        context.device = src.get_device();
        context.stream = c10::cuda::getCurrentCUDAStream(src.get_device()).stream();
    }
    check(scatterops_scatter_workspace(&context, &sums, &rows, &index, &options,
                                       &context.workspace_bytes));
    // PyTorch's allocator orders its reuse on the stream, so this may go before the kernels end.
    const at::Tensor workspace = src.new_empty({context.workspace_bytes}, at::kByte);
    context.workspace = workspace.data_ptr();
    check(scatterops_scatter(&context, &sums, &rows, &index, &options));
    return out;
}

int main() {
    const at::TensorOptions options(at::hasCUDA() ? at::kCUDA : at::kCPU);
    const int64_t length = 100000, width = 64, size = 1000;
    const at::Tensor src = at::randint(-8, 9, {width, length}, options.dtype(at::kFloat)).t();
    const at::Tensor ids = at::randint(size, {length}, options.dtype(at::kLong));
    const bool same =
        sum_by_id(src, ids, size).equal(src.new_zeros({size, width}).index_add_(0, ids, src));
    std::cout << src.device().type() << (same ? ": equal to" : ": differs from") << " index_add_\n";
    return !same;
}
