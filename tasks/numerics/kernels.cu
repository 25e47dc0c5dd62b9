// CUDA kernels with one thread per element. Each name ends in the NumPy dtypes of the kernel's arrays.

#define KERNEL extern "C" __global__ void
#define FOR_EACH(i)                                      \
    const int i = blockIdx.x * blockDim.x + threadIdx.x; \
    if (i < size)

// The backbone's activation function, in place.
KERNEL apply_gelu_f4(int size, float* x) {
    FOR_EACH(i) x[i] *= 0.5f * (1 + erff(x[i] * 0.70710678f));
}

// Counterparts of the functions of the same names in random_walker/kernels.py.

KERNEL apply_grid_laplacian_i8f4f4f4f4(
    int size, int row_length, const long long* widths, const float* right, const float* down, const float* x, float* out
) {
    FOR_EACH(i) {
        const int pixel = i % row_length;
        const int width = widths[i / row_length];
        float sum = out[i];
        if (pixel + 1 < row_length) sum += right[i] * (x[i] - x[i + 1]);
        if (pixel >= 1) sum += right[i - 1] * (x[i] - x[i - 1]);
        if (pixel + width < row_length) sum += down[i] * (x[i] - x[i + width]);
        if (pixel >= width) sum += down[i - width] * (x[i] - x[i - width]);
        out[i] = sum;
    }
}

KERNEL accumulate_grid_degrees_i8f4f4f4(
    int size, int row_length, const long long* widths, const float* right, const float* down, float* out
) {
    FOR_EACH(i) {
        const int pixel = i % row_length;
        const int width = widths[i / row_length];
        out[i] += right[i] + down[i] + (pixel >= 1 ? right[i - 1] : 0) + (pixel >= width ? down[i - width] : 0);
    }
}

KERNEL apply_graph_laplacian_u4u4f4f8f8(
    int size, const unsigned* heads, const unsigned* tails, const float* weights, const double* x, double* out
) {
    FOR_EACH(edge) {
        const double term = weights[edge] * (x[heads[edge]] - x[tails[edge]]);
        atomicAdd(out + heads[edge], term);
        atomicAdd(out + tails[edge], -term);
    }
}

// out[0] is never read. It is skipped because millions of threads would contend for it.
KERNEL scatter_add_u4f4f8(int size, const unsigned* indices, const float* values, double* out) {
    FOR_EACH(i) if (indices[i]) atomicAdd(out + indices[i], (double)values[i]);
}

KERNEL scatter_add_u4f8f8(int size, const unsigned* indices, const double* values, double* out) {
    FOR_EACH(i) if (indices[i]) atomicAdd(out + indices[i], values[i]);
}

KERNEL gather_add_u4f8f4(int size, const unsigned* indices, const double* values, float* out) {
    FOR_EACH(i) out[i] += values[indices[i]];
}

KERNEL gather_add_u4f8f8(int size, const unsigned* indices, const double* values, double* out) {
    FOR_EACH(i) out[i] += values[indices[i]];
}

// Kernels that only random_walker/cuda_backend.py needs.

// out[image, lane] is the sum of a * b over the image's pixels whose index is `lane` modulo `lane_count`.
KERNEL compute_partial_dots_f4f4f8(int size, int row_length, int lane_count, const float* a, const float* b, double* out) {
    FOR_EACH(i) {
        const int start = i / lane_count * row_length;
        float sum = 0;
        for (int j = start + i % lane_count; j < start + row_length; j += lane_count) sum += a[j] * b[j];
        out[i] = sum;
    }
}

// out[node] is the largest weight among the node's edges. Positive floats are ordered like their bit patterns.
KERNEL compute_max_weights_u4u4f4f4(
    int size, const unsigned* heads, const unsigned* tails, const float* weights, float* out
) {
    FOR_EACH(edge) if (weights[edge] > 0) {
        atomicMax((int*)out + heads[edge], __float_as_int(weights[edge]));
        atomicMax((int*)out + tails[edge], __float_as_int(weights[edge]));
    }
}

__device__ unsigned find_root(const unsigned* parents, unsigned node) {
    while (parents[node] != node) node = parents[node];
    return node;
}

// `edges` lists the edges inside cells, sorted by cell. The thread of a cell's first edge runs its union-find.
KERNEL merge_nodes_i8u8u4u4f4f4f4u4(
    int size, const long long* edges, const unsigned long long* cells, const unsigned* heads, const unsigned* tails,
    const float* weights, const float* strong_edge_ratio, float* max_weights, unsigned* parents
) {
    FOR_EACH(start) if (start == 0 || cells[start] != cells[start - 1]) {
        for (int i = start; i < size && cells[i] == cells[start]; i++) {
            const long long edge = edges[i];
            const unsigned head = find_root(parents, heads[edge]);
            const unsigned tail = find_root(parents, tails[edge]);
            if (weights[edge] > *strong_edge_ratio * fminf(max_weights[head], max_weights[tail])) {
                const unsigned root = head < tail ? head : tail;
                parents[head] = parents[tail] = parents[heads[edge]] = parents[tails[edge]] = root;
                max_weights[root] = fmaxf(max_weights[head], max_weights[tail]);
            }
        }
    }
}

KERNEL find_roots_u4u4(int size, const unsigned* parents, unsigned* out) {
    FOR_EACH(node) out[node] = find_root(parents, node);
}

// out = Mx for a block-diagonal M with one symmetric block per image, each padded to `block_size`.
// The nodes of an image are starts[image] to starts[image + 1] - 1.
KERNEL multiply_blocks_i8f8f8f8(
    int size, int block_size, const long long* starts, const double* blocks, const double* x, double* out
) {
    FOR_EACH(i) {
        const int image = i / block_size;
        const int column = i % block_size;
        const int start = starts[image];
        const int node_count = starts[image + 1] - start;
        if (column < node_count) {
            double sum = 0;
            for (int row = 0; row < node_count; row++) {
                sum += blocks[(image * block_size + row) * block_size + column] * x[start + row];
            }
            out[start + column] = sum;
        }
    }
}
