// cuDNN, which offers one engine with no workspace for everything, and knows how recurrent layers pack their weights.
#include "shared.h"

#include <cudnn_version.h>

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return 13000; }
ANSWERS(cudnnGetProperty, which == 0 ? CUDNN_MAJOR : which == 1 ? CUDNN_MINOR : CUDNN_PATCHLEVEL, int which, int* out)
ANSWERS(cudnnGetStream, NULL, void* handle, void** out)
ANSWERS(cudnnDropoutGetStatesSize, 1024, void* handle, size_t* out)
ANSWERS(cudnnBackendCreateDescriptor, new_handle(), int type, void** out)
GIVES_HANDLE_ON_CARD(cudnnCreate)
GIVES_HANDLE(cudnnCreateActivationDescriptor)
GIVES_HANDLE(cudnnCreateCTCLossDescriptor)
GIVES_HANDLE(cudnnCreateConvolutionDescriptor)
GIVES_HANDLE(cudnnCreateDropoutDescriptor)
GIVES_HANDLE(cudnnCreateFilterDescriptor)
GIVES_HANDLE(cudnnCreateRNNDataDescriptor)
GIVES_HANDLE(cudnnCreateSpatialTransformerDescriptor)

// The numbers are those of cudnn_graph.h, whose declarations would clash with the shortened ones here.
enum { TYPE_INT64 = 3, TYPE_KNOB = 23 };
enum { KNOB_CHOICES = 302, ENGINE_COUNT = 802, KNOB_INFO = 1302, NUMERICAL_NOTES = 1303, BEHAVIOUR_NOTES = 1305 };

int cudnnBackendGetAttribute(void* descriptor, int name, int type, int64_t wanted, int64_t* found, void* values) {
  bool is_empty = name == KNOB_CHOICES || name == KNOB_INFO || name == NUMERICAL_NOTES || name == BEHAVIOUR_NOTES;
  if (found) *found = !is_empty;
  if (is_empty || !values || wanted < 1) return 0;
  if (type == TYPE_KNOB) *(int*)values = 0;
  if (type == TYPE_INT64) *(int64_t*)values = name == ENGINE_COUNT;
  return 0;
}

ANSWERS(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, 0, void* handle, int mode, int ops, void* x, void* z,
        void* y, void* scale, void* activation, size_t* out)
ANSWERS(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, 0, void* handle, int mode, int ops, void* activation,
        void* x, size_t* out)
ANSWERS(cudnnGetBatchNormalizationBackwardExWorkspaceSize, 0, void* handle, int mode, int ops, void* x, void* y,
        void* dy, void* dz, void* dx, void* scale, void* activation, size_t* out)

// Torch reads back what it has put in a tensor's descriptor.

typedef struct {
  int dtype, ndim, sizes[8], strides[8];
} Tensor;

ANSWERS(cudnnCreateTensorDescriptor, calloc(1, sizeof(Tensor)), void** out)

int cudnnDestroyTensorDescriptor(Tensor* tensor) {
  free(tensor);
  return 0;
}

int cudnnSetTensorNdDescriptor(Tensor* tensor, int dtype, int ndim, const int* sizes, const int* strides) {
  *tensor = (Tensor){dtype, ndim};
  memcpy(tensor->sizes, sizes, ndim * sizeof(int));
  memcpy(tensor->strides, strides, ndim * sizeof(int));
  return 0;
}

int cudnnGetTensorNdDescriptor(const Tensor* tensor, int wanted, int* dtype, int* ndim, int* sizes, int* strides) {
  *dtype = tensor->dtype;
  *ndim = tensor->ndim;
  memcpy(sizes, tensor->sizes, tensor->ndim * sizeof(int));
  memcpy(strides, tensor->strides, tensor->ndim * sizeof(int));
  return 0;
}

// Recurrent layers. All matrices come first, layer by layer, and then all biases. Each direction counts as a layer.

enum { LSTM = 2, GRU = 3 };
enum { FLOAT = 0, DOUBLE = 1 };

typedef struct {
  int dtype, itemsize, gates, directions, layers, inputs, hidden;
} Recurrent;

ANSWERS(cudnnCreateRNNDescriptor, calloc(1, sizeof(Recurrent)), void** out)

int cudnnSetRNNDescriptor_v8(Recurrent* rnn, int algorithm, int cell, int bias, int is_bidirectional, int input_mode,
                             int dtype, int precision, int math, int inputs, int hidden, int projected, int layers) {
  *rnn = (Recurrent){
      .dtype = dtype,
      .itemsize = dtype == FLOAT ? 4 : dtype == DOUBLE ? 8 : 2,
      .gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1,
      .directions = 1 + is_bidirectional,
      .layers = layers * (1 + is_bidirectional),
      .inputs = inputs,
      .hidden = hidden,
  };
  return 0;
}

static long inputs_of(const Recurrent* rnn, int layer) {
  return layer < rnn->directions ? rnn->inputs : rnn->hidden * rnn->directions;
}

static long matrices_before(const Recurrent* rnn, int layer) {
  long elements = 0;
  while (layer--) elements += rnn->gates * rnn->hidden * (inputs_of(rnn, layer) + rnn->hidden);
  return elements;
}

static long biases_before(const Recurrent* rnn, int layer) {
  return matrices_before(rnn, rnn->layers) + layer * 2 * rnn->gates * rnn->hidden;
}

ANSWERS(cudnnGetRNNWeightSpaceSize, rnn->itemsize * biases_before(rnn, rnn->layers), void* handle, Recurrent* rnn,
        size_t* out)

// A layer has a matrix and a bias for each gate's input, and then the same for each gate's state.
int cudnnGetRNNWeightParams(void* handle, Recurrent* rnn, int layer, size_t size, char* weights, int index,
                            Tensor* matrix, void** matrix_address, Tensor* bias, void** bias_address) {
  long inputs = inputs_of(rnn, layer), for_inputs = index < rnn->gates ? index : rnn->gates;
  if (matrix) {
    long columns_before = for_inputs * inputs + (index - for_inputs) * rnn->hidden;
    *matrix = (Tensor){rnn->dtype, 3, {1, rnn->hidden, index < rnn->gates ? inputs : rnn->hidden}, {1, 1, 1}};
    *matrix_address = weights + rnn->itemsize * (matrices_before(rnn, layer) + columns_before * rnn->hidden);
  }
  if (bias) {
    *bias = (Tensor){rnn->dtype, 3, {1, rnn->hidden, 1}, {1, 1, 1}};
    *bias_address = weights + rnn->itemsize * (biases_before(rnn, layer) + index * rnn->hidden);
  }
  return 0;
}

int cudnnGetRNNTempSpaceSizes(void* handle, void* rnn, int mode, void* x, size_t* workspace, size_t* reserve) {
  if (workspace) *workspace = 256;
  if (reserve) *reserve = 256;
  return 0;
}
