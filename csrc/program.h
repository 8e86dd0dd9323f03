// A recorded forward pass: kernel calls with their buffers bound, replayed for each step.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels.h"

namespace relight {

class Program {
 public:
  using Operation = std::function<void(const Step&)>;

  void append(Operation operation) { operations_.push_back(std::move(operation)); }

  // `progress` holds the running operation's index, or else -1, so that another process can tell where this one died.
  void replay(const Step& step, volatile std::int64_t* progress) const {
    for (std::size_t index = 0; index < operations_.size(); ++index) {
      *progress = static_cast<std::int64_t>(index);
      operations_[index](step);
    }
    *progress = -1;
  }

 private:
  std::vector<Operation> operations_;
};

}  // namespace relight
