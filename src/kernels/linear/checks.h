#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "linear/axes.h"
#include "zellige/support.h"

namespace zellige::linear {

// Refuses bad arguments in the name of one call. Every array must be of floats, on the device of the first.
class Checks {
 public:
  Checks(std::string call, std::string_view first_name, const ArrayView& first);

  template <class Error = std::invalid_argument, class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail<Error>("[", call_, "] ", parts...);
  }

  void floats(std::string_view name, DType dtype) const;
  void input(std::string_view name, const std::optional<ArrayView>& array);
  void input(std::string_view name, const std::optional<ArrayView>& array, const Shape& shape,
             std::optional<DType> dtype = {});
  // After all the inputs. A call may take several kernels, so none of them can tell whether a result overlaps.
  void output(std::string_view name, const std::optional<ArrayView>& array, const Shape& shape, DType dtype);
  void gradient(std::string_view of, const std::optional<ArrayView>& gradient, const std::optional<ArrayView>& array);

 private:
  std::string call_;
  std::vector<std::pair<std::string, ArrayView>> seen_;
};

}  // namespace zellige::linear
