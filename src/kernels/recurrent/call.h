// The host's side of one pass of a recurrent layer. It checks each array as it is named, launches the layer's kernel on
// them all, and finishes the results. Name the inputs first, then the results, or the cotangents and the gradients.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "linear/checks.h"
#include "linear/site.h"
#include "recurrent/parameters.h"
#include "zellige/recurrent.h"

namespace zellige::recurrent {

using linear::Shape;
using OptionalView = std::optional<ArrayView>;

class Call {
 public:
  // `values` is the input whose shape the output has, and `axes` describes that shape.
  Call(std::string name, std::string_view values_name, const ArrayView& values, const std::vector<const char*>& axes,
       const RecurrentOptions& options);

  const linear::Checks& checks() const { return checks_; }
  bool is_cpu() const { return site_.is_cpu(); }
  int shared_bytes() const { return site_.target.shared_bytes; }
  int64_t sequences() const { return sequences_; }
  // Whether the sequences are too short for chunks to pay, as when decoding.
  bool has_few_tokens() const;
  // Into how many parts, up to `most`, to cut each of so many pieces of a sequence's work, to keep the device busy.
  int64_t parts_to_fill(int64_t pieces, int64_t most) const;
  // Refuses an array without these axes, or with nothing along any but batch and T.
  void require_axes(std::string_view name, const ArrayView& array, const std::vector<const char*>& axes) const;
  int state_size(std::string_view what, int64_t size) const;

  void input(std::string_view name, const OptionalView& array, const Shape& shape);
  void token_input(std::string_view name, const OptionalView& array, Shape after_batch_and_tokens);
  void number(std::string_view name, const Argument& value);
  void state(Shape of_one_sequence);

  RecurrentResult allocate(DType state_dtype = DType::F32) const;
  void results(const RecurrentViews& results);

  void cotangents(const RecurrentViews& cotangents, const OptionalView& initial_state_gradient);
  void gradient(std::string_view of, const OptionalView& gradient);
  // The kernel gets a float32 array [parts, ...] in the gradient's place. The parts are then added up, in order.
  void gradient_in_parts(std::string_view of, const OptionalView& gradient, int64_t parts);

  template <class Trace, class... Options>
  void run(std::string_view suffix, Trace trace, const Options&... options) const {
    site_.launch(cached_kernel(concat(name_, suffix), trace, signature_, options...), arguments_);
    finish();
  }

 private:
  struct Known {
    std::string_view name;
    ArrayView array;
    bool has_tokens = false;
    std::optional<ArrayView> parts;
  };

  void check_sequences();
  void pass(Role role, std::string_view name, const OptionalView& array);
  // The input, if the call has it.
  const Known* check_gradient(std::string_view of, const OptionalView& gradient);
  ArrayView temporary(DType dtype, const Shape& shape);
  void finish() const;

  std::string name_;
  const RecurrentOptions& options_;
  ArrayView values_;
  linear::Checks checks_;
  linear::Site site_;
  int64_t sequences_ = 0;
  bool may_have_strays_ = false;  // tokens of no sequence, or a faulty table
  Shape state_shape_;
  Signature signature_;
  std::vector<Argument> arguments_;
  std::vector<Known> inputs_, written_;
  std::vector<Array> temporaries_;
};

}  // namespace zellige::recurrent
