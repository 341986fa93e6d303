// NCCL, which moves nothing and waits for nobody. Each rank logs its calls, so that the logs can be compared.
#include "shared.h"

enum { VERSION = 23007, REMOTE_ERROR = 6, FLOAT32 = 7 };

typedef struct {
  char bytes[128];
} UniqueId;

static int own_rank, rank_count;

ANSWERS(ncclGetVersion, VERSION, int* out)
ANSWERS(ncclGetUniqueId, (UniqueId){{1}}, UniqueId* out)
ANSWERS(ncclCommCount, rank_count, void* communicator, int* out)
ANSWERS(ncclCommUserRank, own_rank, void* communicator, int* out)
ANSWERS(ncclCommGetAsyncError, has_fault("nccl") ? REMOTE_ERROR : 0, void* communicator, int* out)

int ncclCommInitRankConfig(void** communicator, int count, UniqueId id, int rank) {
  *communicator = new_handle();
  rank_count = count;
  own_rank = rank;
  log_line("collectives", "rank %d on card %d", rank, current_card());
  return use_card();
}

static size_t bytes_in(size_t count, int dtype) {
  static const int itemsizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // in the order of `ncclDataType_t`
  return count * itemsizes[dtype];
}

static int collective(const char* name, size_t count, int dtype, void* stream) {
  ++stand_in_counts.collectives;
  stand_in_counts.captured_collectives += is_captured(stream);
  log_line("collectives", "%s %zu", name, bytes_in(count, dtype));
  return 0;
}

int ncclAllReduce(void* from, void* to, size_t count, int dtype, int op, void* communicator, void* stream) {
  if (dtype == FLOAT32) scale_upload(to, count, rank_count);
  return collective("all_reduce", count, dtype, stream);
}

int ncclReduce(void* from, void* to, size_t count, int dtype, int op, int root, void* communicator, void* stream) {
  return collective("reduce", count, dtype, stream);
}

int ncclReduceScatter(void* from, void* to, size_t count, int dtype, int op, void* communicator, void* stream) {
  return collective("reduce_scatter", count, dtype, stream);
}

int ncclBcast(void* memory, size_t count, int dtype, int root, void* communicator, void* stream) {
  stand_in_counts.broadcast_bytes += bytes_in(count, dtype);
  return collective("broadcast", count, dtype, stream);
}

int ncclBroadcast(void* from, void* to, size_t count, int dtype, int root, void* communicator, void* stream) {
  return ncclBcast(to, count, dtype, root, communicator, stream);
}

int ncclAllGather(void* from, void* to, size_t count, int dtype, void* communicator, void* stream) {
  return collective("all_gather", count, dtype, stream);
}

int ncclAlltoAll(void* from, void* to, size_t count, int dtype, void* communicator, void* stream) {
  return collective("all_to_all", count, dtype, stream);
}

int ncclGather(void* from, void* to, size_t count, int dtype, int root, void* communicator, void* stream) {
  return collective("gather", count, dtype, stream);
}

int ncclScatter(void* from, void* to, size_t count, int dtype, int root, void* communicator, void* stream) {
  return collective("scatter", count, dtype, stream);
}

// Torch spells its other collectives in these. Each send must meet a receive of the same size.

static int with_peer(const char* name, size_t count, int dtype, int peer, void* stream) {
  char line[32];
  snprintf(line, sizeof line, "%s %d", name, peer);
  return collective(line, count, dtype, stream);
}

int ncclSend(void* from, size_t count, int dtype, int peer, void* communicator, void* stream) {
  return with_peer("send", count, dtype, peer, stream);
}

int ncclRecv(void* to, size_t count, int dtype, int peer, void* communicator, void* stream) {
  return with_peer("receive", count, dtype, peer, stream);
}
