// Streams, events, graphs and kernels. A kernel does nothing, so all work is done as soon as it is launched.
#include "shared.h"

static bool is_capturing;

// Streams that join a capture are not followed, so every stream but the default one is taken to have joined.
bool is_captured(void* stream) { return is_capturing && stream; }

GIVES_HANDLE_ON_CARD(cudaStreamCreate)
GIVES_HANDLE_ON_CARD(cudaStreamCreateWithFlags)
GIVES_HANDLE_ON_CARD(cudaStreamCreateWithPriority)
GIVES_HANDLE_ON_CARD(cudaEventCreate)
GIVES_HANDLE_ON_CARD(cudaEventCreateWithFlags)
ANSWERS(cudaEventElapsedTime, 1, float* out)

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaEventRecord(void) { return use_card(); }
int cudaEventRecordWithFlags(void) { return use_card(); }

// Any thread may ask, so these open no card.
int cudaGetLastError(void);
int cudaEventQuery(void) { return has_fault("hang") ? cudaErrorNotReady : cudaGetLastError(); }

int cudaEventSynchronize(void) {
  ++stand_in_counts.host_waits;
  return cudaGetLastError();
}

int cudaStreamSynchronize(void* stream) {
  ++stand_in_counts.host_waits;
  return is_captured(stream) ? cudaErrorStreamCaptureUnsupported : use_card();
}

int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(new_handle()); }

// Graphs

int cudaStreamBeginCapture(void) {
  is_capturing = true;
  return 0;
}

int cudaStreamEndCapture(void* stream, void** graph) {
  is_capturing = false;
  *graph = new_handle();
  return 0;
}

ANSWERS(cudaStreamIsCapturing, is_captured(stream), void* stream, int* out)
ANSWERS(cudaGraphGetNodes, 1, void* graph, void* nodes, size_t* out)
GIVES_HANDLE(cudaGraphInstantiateWithFlags)

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* capture) {
  if (capture) *capture = 1;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphLaunch(void) {
  ++stand_in_counts.graph_launches;
  return use_card();
}

// Kernels

#define LAUNCHES(name)          \
  int name(void) {              \
    ++stand_in_counts.launches; \
    return use_card();          \
  }

LAUNCHES(cudaLaunchKernel)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemm_v2)

GIVES_HANDLE(__cudaGetKernel)
GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleGetFunction)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2, int* out)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2, int* out)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2, int* out)

enum { MOST_THREADS_IN_A_BLOCK = 0, REGISTERS = 4 };
ANSWERS(cuFuncGetAttribute, what == MOST_THREADS_IN_A_BLOCK ? 1024 : what == REGISTERS ? 32 : 0, int* out, int what)

// Torch compiles some kernels as it runs.

GIVES_HANDLE(nvrtcCreateProgram)
ANSWERS(nvrtcGetCUBINSize, 8, void* program, size_t* out)
ANSWERS(nvrtcGetPTXSize, 8, void* program, size_t* out)
int nvrtcCompileProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }
int nvrtcGetCUBIN(void) { return 0; }
int nvrtcGetPTX(void) { return 0; }
