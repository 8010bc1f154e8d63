// A stand-in for cuBLAS that multiplies on the CPU, column-major as the real one does.
#define EXPORT __attribute__((visibility("default")))

static int the_handle;

EXPORT int cublasCreate_v2(int **handle) { return *handle = &the_handle, 0; }
EXPORT int cublasDestroy_v2(int *handle) { return handle != &the_handle; }
EXPORT int cublasSetStream_v2(int *handle, void *stream) { return handle != &the_handle || !stream; }

EXPORT int cublasSgemm_v2(int *handle, int trans_a, int trans_b, int m, int n, int k, const float *alpha, const float *a,
                          int lda, const float *b, int ldb, const float *beta, float *c, int ldc) {
    if (handle != &the_handle || trans_a || trans_b || lda < m || ldb < k || ldc < m || *beta) return 7;
    for (int column = 0; column < n; column++)
        for (int row = 0; row < m; row++) {
            float sum = 0;
            for (int i = 0; i < k; i++) sum += a[row + i * lda] * b[i + column * ldb];
            c[row + column * ldc] = *alpha * sum;
        }
    return 0;
}
