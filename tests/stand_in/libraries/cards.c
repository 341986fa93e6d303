// The machine's cards: how many there are, which a process can see, which it has opened, and what each is like.
#include "shared.h"

#include <unistd.h>

enum { MOST_CARDS = 16, CUDA_VERSION = 13000 };

static pid_t started_by;
static int visible[MOST_CARDS], visible_count;
static bool is_open[MOST_CARDS];
static __thread int current;  // an index into `visible`

static int card_count(void) { return setting("STAND_IN_CARDS", 4); }
static int major_version(void) { return setting("STAND_IN_SM", 8); }
size_t card_bytes(void) { return setting("STAND_IN_GIB", 80) * (1ul << 30); }
int current_card(void) { return visible[current]; }

// Every byte of card k's UUID is k + 1, so the first card is GPU-01010101-0101-0101-0101-010101010101.
static int card_named(const char* name) {
  int byte;
  return sscanf(name, "GPU-%2x", &byte) == 1 ? byte - 1 : atoi(name);
}

// As in CUDA, CUDA_VISIBLE_DEVICES is read once, and ends at the first name that is no card's.
int start_cuda(void) {
  if (started_by) return started_by == getpid() ? 0 : cudaErrorInitializationError;
  started_by = getpid();
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  if (!chosen) {
    for (; visible_count < card_count(); ++visible_count) visible[visible_count] = visible_count;
    return 0;
  }
  char *names = strdup(chosen), *rest = names;
  for (char* name; (name = strsep(&rest, ",")) && *name;) {
    int card = card_named(name);
    if (card < 0 || card >= card_count()) break;
    visible[visible_count++] = card;
  }
  free(names);
  return 0;
}

int use_card(void) {
  if (!is_open[current]) {
    TRY(start_cuda());
    if (has_fault("busy")) return cudaErrorDevicesUnavailable;
    is_open[current] = true;
    log_line("cards", "%d", current_card());
  }
  return has_fault("assert") ? cudaErrorAssert : 0;
}

// Torch learns of a failed launch by asking afterwards.
int cudaGetLastError(void) { return has_fault("assert") ? cudaErrorAssert : 0; }
int cudaPeekAtLastError(void) { return cudaGetLastError(); }

int cudaGetDeviceCount(int* count) {
  start_cuda();
  *count = visible_count;
  return visible_count ? 0 : cudaErrorNoDevice;
}
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }

int cudaGetDevice(int* index) {
  *index = current;
  return started_by ? 0 : start_cuda();
}

int cudaSetDevice(int index) {
  TRY(start_cuda());
  if (index < 0 || index >= visible_count) return cudaErrorInvalidDevice;
  current = index;
  return is_open[index] ? 0 : use_card();
}

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = is_open[index];
  return 0;
}

// The figures are an A100's.
int cudaGetDeviceProperties(struct cudaDeviceProp* properties, int index) {
  TRY(start_cuda());
  *properties = (struct cudaDeviceProp){
      .major = major_version(),
      .totalGlobalMem = card_bytes(),
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .multiProcessorCount = 108,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 166912,
      .sharedMemPerMultiprocessor = 167936,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .l2CacheSize = 40 << 20,
      .pciBusID = visible[index],
      .unifiedAddressing = 1,
  };
  strcpy(properties->name, major_version() == 9 ? "Stand-in H100" : "Stand-in A100");
  memset(&properties->uuid, 1 + visible[index], sizeof properties->uuid);
  return 0;
}

static int attribute_of(const struct cudaDeviceProp* card, enum cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return card->major;
    case cudaDevAttrComputeCapabilityMinor: return card->minor;
    case cudaDevAttrMultiProcessorCount: return card->multiProcessorCount;
    case cudaDevAttrMaxThreadsPerBlock: return card->maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card->maxThreadsPerMultiProcessor;
    case cudaDevAttrWarpSize: return card->warpSize;
    case cudaDevAttrMaxSharedMemoryPerBlock: return card->sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card->sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card->sharedMemPerMultiprocessor;
    case cudaDevAttrMaxGridDimX: return card->maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return card->maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return card->maxGridSize[2];
    default: return 1;  // most others say whether something is supported
  }
}

int cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int index) {
  static __thread struct cudaDeviceProp card;
  if (!card.major) TRY(cudaGetDeviceProperties(&card, index));
  *value = attribute_of(&card, attribute);
  return 0;
}
int cuDeviceGetAttribute(int* value, int attribute, int index) { return cudaDeviceGetAttribute(value, attribute, index); }

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes) {
  int version = 10 * major_version();
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

ANSWERS(cudaDriverGetVersion, CUDA_VERSION, int* out)
ANSWERS(cudaRuntimeGetVersion, CUDA_VERSION, int* out)
ANSWERS(cuDriverGetVersion, CUDA_VERSION, int* out)
ANSWERS(cudaDeviceCanAccessPeer, true, int* out)
ANSWERS(cuCtxGetDevice, current, int* out)
ANSWERS(cuCtxGetLimit, 1 << 24, size_t* out)
ANSWERS(cuDeviceGet, index, int* out, int index)
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
int cuCtxSetLimit(void) { return 0; }
int cuInit(void) { return 0; }

// NVML, by which torch counts cards without starting CUDA. It knows all the machine's, and a handle is a number.
enum { NVML_NOT_SUPPORTED = 3 };

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
ANSWERS(nvmlDeviceGetCount_v2, card_count(), int* out)
ANSWERS(nvmlDeviceGetHandleByIndex_v2, 1 + card, int card, long* out)
ANSWERS(nvmlDeviceGetHandleByPciBusId_v2, 1, const char* bus, long* out)
ANSWERS(nvmlDeviceGetComputeRunningProcesses, 0, long handle, unsigned* out)
ANSWERS(nvmlSystemGetCudaDriverVersion_v2, CUDA_VERSION, int* out)
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return 0; }

int nvmlDeviceGetUUID(long handle, char* text) {
  text += sprintf(text, "GPU");
  for (int byte = 0; byte < 16; ++byte) {
    bool starts_group = byte == 0 || byte == 4 || byte == 6 || byte == 8 || byte == 10;
    text += sprintf(text, starts_group ? "-%02lx" : "%02lx", handle);
  }
  return 0;
}
