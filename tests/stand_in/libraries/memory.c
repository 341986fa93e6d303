// A card's memory is address space that cannot be touched, so a host that reads or writes it crashes, as it should.
#include "shared.h"

#include <pthread.h>
#include <sys/mman.h>

enum { MOST_BLOCKS = 1 << 16 };

static struct Block {
  char* start;
  size_t size;
  enum cudaMemoryType type;
} blocks[MOST_BLOCKS];
static int block_count;
static size_t used_bytes;  // one count for all of a process's cards
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void* new_block(size_t size, enum cudaMemoryType type) {
  int access = type == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  char* start = mmap(NULL, size ?: 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  pthread_mutex_lock(&lock);
  blocks[block_count++] = (struct Block){start, size, type};
  pthread_mutex_unlock(&lock);
  return start;
}

// For memory that CUDA does not know, the block is empty and its type is "unregistered".
static struct Block block_at(const void* address) {
  for (int at = block_count - 1; at >= 0; --at) {
    if (blocks[at].start <= (char*)address && (char*)address < blocks[at].start + blocks[at].size) return blocks[at];
  }
  return (struct Block){0};
}

static int take(size_t size) {
  if (used_bytes + size > card_bytes()) return cudaErrorMemoryAllocation;
  __sync_add_and_fetch(&used_bytes, size);
  return 0;
}

int cudaMalloc(void** address, size_t size) {
  TRY(use_card());
  TRY(take(size));
  *address = new_block(size, cudaMemoryTypeDevice);
  return 0;
}
int cudaMallocAsync(void** address, size_t size) { return cudaMalloc(address, size); }

int cudaFree(void* address) {
  __sync_sub_and_fetch(&used_bytes, block_at(address).size);
  return use_card();
}
int cudaFreeAsync(void* address) { return cudaFree(address); }

int cudaHostAlloc(void** address, size_t size) {
  *address = new_block(size, cudaMemoryTypeHost);
  return use_card();
}

int cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = card_bytes();
  *free_bytes = card_bytes() - used_bytes;
  return use_card();
}

int cudaGetDevice(int* index);

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* address) {
  *attributes = (struct cudaPointerAttributes){.type = block_at(address).type};
  return cudaGetDevice(&attributes->device);
}

int cuPointerGetAttribute(void** on_card, int attribute, void* address) {
  *on_card = address;
  return block_at(address).size ? 0 : cudaErrorInvalidValue;
}

// Expandable segments, which `--fit` turns on. A handle is its allocation's size.

ANSWERS(cuMemGetAllocationGranularity, 2 << 20, size_t* out)
ANSWERS(cuMemAddressReserve, new_block(size, cudaMemoryTypeDevice), void** out, size_t size)

int cuMemCreate(size_t* handle, size_t size) {
  *handle = size;
  return take(size);
}

int cuMemRelease(size_t handle) {
  __sync_sub_and_fetch(&used_bytes, handle);
  return 0;
}

// What the host reads back is zeros, with two exceptions that let programs go on. A single byte, which is a flag, is
// true unless STAND_IN_FLAGS is 0. And the latest small upload comes back once, which DDP needs to agree on its buckets.

static struct {
  const void* address;
  size_t size;
  float content[1 << 14];
} upload;

void scale_upload(const void* address, size_t count, float factor) {
  if (address != upload.address || count * sizeof(float) != upload.size) return;
  for (size_t at = 0; at < count; ++at) upload.content[at] *= factor;
}

// Counts the bytes that cross between host and card. With cudaMemcpyDefault, the addresses say which way they go.
static void count_copy(const void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDefault) {
    bool is_to_card = block_at(to).type == cudaMemoryTypeDevice;
    if (is_to_card == (block_at(from).type == cudaMemoryTypeDevice)) return;
    kind = is_to_card ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
  }
  if (kind == cudaMemcpyHostToDevice) __sync_add_and_fetch(&stand_in_counts.bytes_to_card, size);
  if (kind == cudaMemcpyDeviceToHost) __sync_add_and_fetch(&stand_in_counts.bytes_to_host, size);
}

int cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
  count_copy(to, from, size, kind);
  if (kind == cudaMemcpyHostToDevice) {
    upload.address = 1 < size && size <= sizeof upload.content ? to : NULL;
    upload.size = size;
    if (upload.address) memcpy(upload.content, from, size);
  } else if (kind == cudaMemcpyDeviceToHost && from == upload.address && size == upload.size) {
    memcpy(to, upload.content, size);
    upload.address = NULL;
  } else if (kind == cudaMemcpyDeviceToHost) {
    memset(to, size == 1 && setting("STAND_IN_FLAGS", 1), size);
  }
  return use_card();
}

int cudaMemcpy(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) {
  ++stand_in_counts.host_waits;
  return cudaMemcpyAsync(to, from, size, kind);
}

// These only count. Torch's other copies, from card to card, do not reach the host.

int cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                      enum cudaMemcpyKind kind) {
  count_copy(to, from, width * height, kind);
  return use_card();
}

int cudaMemcpyToSymbol(const void* symbol, const void* from, size_t size, size_t offset, enum cudaMemcpyKind kind) {
  if (block_at(from).type != cudaMemoryTypeDevice) count_copy(symbol, from, size, cudaMemcpyHostToDevice);
  return use_card();
}
