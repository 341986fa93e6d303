// cuBLAS, which offers one algorithm for every product.
#include "shared.h"

enum { BYTES_OF_A_HEURISTIC_RESULT = 96 };

GIVES_HANDLE_ON_CARD(cublasCreate_v2)
GIVES_HANDLE(cublasLtMatmulDescCreate)
GIVES_HANDLE(cublasLtMatmulPreferenceCreate)
GIVES_HANDLE(cublasLtMatrixLayoutCreate)
ANSWERS(cublasGetMathMode, 0, void* handle, int* out)
ANSWERS(cublasGetPointerMode_v2, 0, void* handle, int* out)
size_t cublasLtGetVersion(void) { return 130101; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
  memset(results, 0, BYTES_OF_A_HEURISTIC_RESULT);
  *found = 1;
  return 0;
}
