// The instruction that the extension writes and reads: one call of an operator, described in full.
//
// It starts with a zero byte, which no marshalled instruction does. The rest is a series of variable-length integers:
// the numbers to drop, the operator, the line or 0, whether gradients are on, the cut, the numbers that the call
// writes to, its results, and its arguments. Windows are the whole tensor's, so no part grows with the devices but the cut.
#pragma once

#include <atomic>

#include "objects.h"

namespace abreast {

enum Tag {
  kNone, kInt, kBool, kFloat, kText, kDevice, kList,
  kOwnLength,  // the device's number of rows
  kNoTensor,
  kEmpty,
  kNumber,     // a Python number that stands for a tensor
  kInline,     // a small whole tensor, with its bytes
  kAsHeld,
  kWindow,     // on a mirror
  kTerm,       // a window on a term of a sum, which may be of a wider type than the sum
  kRows,       // of a split tensor, in a part
  kNarrowed,   // the device's rows of the whole tensor that follows
};

class Encoder {
 public:
  c10::SmallVector<char, 512> bytes;

  template <typename... Numbers>
  void put(Numbers... each) {
    (put_one(static_cast<int64_t>(each)), ...);
  }
  void put_all(c10::IntArrayRef numbers) {
    put(numbers.size());
    for (int64_t each : numbers) put(each);
  }
  void put_window(c10::IntArrayRef size, c10::IntArrayRef stride, int64_t offset) {
    put_all(size), put_all(stride), put(offset);
  }
  void put_data(const void* data, size_t count) {
    put(count);
    bytes.append(static_cast<const char*>(data), static_cast<const char*>(data) + count);
  }
  void append(const Encoder& other) { bytes.append(other.bytes); }

 private:
  void put_one(int64_t number) {
    uint64_t rest = (static_cast<uint64_t>(number) << 1) ^ static_cast<uint64_t>(number >> 63);
    for (; rest >= 0x80; rest >>= 7) bytes.push_back(static_cast<char>(rest | 0x80));
    bytes.push_back(static_cast<char>(rest));
  }
};

class Decoder {
 public:
  explicit Decoder(const char* start) : at_(start) {}

  int64_t number() {
    uint64_t read = 0;
    for (int shift = 0;; shift += 7) {
      auto byte = static_cast<uint8_t>(*at_++);
      read |= static_cast<uint64_t>(byte & 0x7f) << shift;
      if (byte < 0x80) return static_cast<int64_t>(read >> 1) ^ -static_cast<int64_t>(read & 1);
    }
  }
  at::DimVector numbers() {
    at::DimVector all(number());
    for (int64_t& each : all) each = number();
    return all;
  }
  Window window() {
    at::DimVector size = numbers(), stride = numbers();
    return Window(size, stride, number());
  }
  std::string_view data() {
    size_t count = number();
    return {std::exchange(at_, at_ + count), count};
  }

 private:
  const char* at_;
};

// An end of a ring of `_comm/ring.py`.
class Ring {
 public:
  static constexpr size_t kWritten = 0, kAsleep = 8, kFirstReader = 16, kLine = 8, kMostBytes = 1 << 19;
  struct Header {
    uint32_t message, payload;
  };
  int64_t size, readers;

  explicit Ring(py::handle end) : mapping_(end.attr("mapping")) {
    memory_ = static_cast<char*>(PyMemoryView_GET_BUFFER(mapping_[0].ptr())->buf);
    start_ = mapping_[1].cast<int64_t>(), size = mapping_[2].cast<int64_t>();
    readers = (start_ / sizeof(int64_t) - kFirstReader) / kLine;
  }
  std::atomic<int64_t>& mark(size_t index) const { return reinterpret_cast<std::atomic<int64_t>*>(memory_)[index]; }
  std::atomic<int64_t>& place_of(size_t reader) const { return mark(kFirstReader + kLine * reader); }
  char* at(int64_t place) const { return memory_ + start_ + place % size; }

 private:
  py::tuple mapping_;
  char* memory_;
  int64_t start_;
};

}  // namespace abreast
