#include "zellige/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "masks/host_masks.h"
#include "masks/plan_cache.h"
#include "masks/png.h"
#include "masks/read_check.h"
#include "masks/sorting.h"
#include "zellige/interrupt.h"
#include "zellige/support.h"

namespace zellige {

using namespace masking;

namespace {

constexpr BlockShape kShape;
constexpr int64_t kMaxDenseElements = int64_t{1} << 33;
constexpr int64_t kPictureWidth = 48, kPictureHeight = 24, kImageSide = 1024;

void require_size(std::string_view name, std::optional<int64_t> size, int64_t highest) {
  if (size && (*size < 0 || *size > highest)) fail("[plan] ", name, " must be from 0 to ", highest, ", not ", *size);
}

void set_sorting(MaskData& mask, const SortBy& sort_by) {
  if (const auto* choice = std::get_if<Sort>(&sort_by)) {
    if (*choice == Sort::Auto) return;
    mask.sort_keys.clear();
    mask.seeks_sort_keys = false;
    return;
  }
  const auto at = [](masking::Parameter position, const SortKey& key) {
    return MaskData::trace([&](const std::vector<lang::Expr>& all) {
      return key.function()({all[kBatch], all[kHead], all[position]});
    });
  };
  const auto* both = std::get_if<SortKey>(&sort_by);
  const auto [queries, keys] =
      both != nullptr ? std::pair(*both, *both) : std::get<std::pair<SortKey, SortKey>>(sort_by);
  mask.sort_keys = {at(kQuery, queries), at(kKey, keys)};
}

const Extents& extents_of(const Mask& plan) { return MaskData::of(plan)->plan->extents; }

// A visited block, cut to the lengths.
struct Block {
  int64_t first_query, end_query, first_key, end_key;
  const int32_t* bits;  // null if all of it is visible

  uint64_t keys_seen_by(int64_t query) const {
    if (bits == nullptr) return ~uint64_t{0};
    const int32_t* low = bits + (query - first_query);
    return static_cast<uint32_t>(low[0]) | uint64_t{static_cast<uint32_t>(low[kShape.queries])} << kWordBits;
  }
};
static_assert(kShape.keys == 64);

std::shared_ptr<const Visits> host_visits(const Mask& mask, const Extents& extents) {
  return visits_for(*MaskData::of(mask), {extents, {}, kShape, Device::cpu()}, {});
}

// What only a GPU could tell when the plan was made.
void check_reads_on_host(const Mask& plan) {
  const MaskData& data = *MaskData::of(plan);
  if (data.plan->sound_offset == 0) return;
  const Reading reading(data.buffers, {});
  check_reads(moved_to(Device::cpu(), data.function, {}), {data.plan->extents}, "[plan] the mask");
  data.plan->sound_offset = 0;
}

std::shared_ptr<const Sorting> host_sorting(const Mask& plan) {
  return sorting_for(*MaskData::of(plan), {extents_of(plan)}, {});
}

void for_each_block(const Mask& plan, int64_t batch, int64_t head, const std::function<void(const Block&)>& visit) {
  const Extents& extents = extents_of(plan);
  if (batch < 0 || head < 0 || batch >= extents.batch.value_or(INT64_MAX) || head >= extents.heads.value_or(INT64_MAX))
    fail("[plan] it has no sample ", batch, " and head ", head);
  check_reads_on_host(plan);
  const std::shared_ptr<const Visits> visits = host_visits(plan, extents);
  const auto words_of = [](const Array& table) { return static_cast<const int32_t*>(table.data); };
  const Array& rows = visits->rows;
  const int32_t* row =
      words_of(rows) + batch % rows.shape[0] * rows.strides[0] + head % rows.shape[1] * rows.strides[1];
  for (int64_t number = 0; number < rows.shape[2]; ++number, row += kRowFields) {
    check_interrupt();
    for (int32_t at = row[kFirstVisit]; at < row[kFirstVisit] + row[kVisitCount]; ++at) {
      const int64_t query = row[kRowStart], key = words_of(visits->starts)[at], tile = words_of(visits->tiles)[at];
      visit({query, std::min(query + kShape.queries, extents.q_len), key, std::min(key + kShape.keys, extents.kv_len),
             tile == kWholeBlock ? nullptr : words_of(visits->bits) + tile * visits->bits.strides[0]});
    }
  }
}

// Positions [0, length), divided into nearly equal cells.
struct Cells {
  int64_t count, length;

  int64_t of(int64_t position) const { return position * count / length; }
  int64_t start(int64_t cell) const { return ceil_div(cell * length, count); }
  int64_t size(int64_t cell) const { return start(cell + 1) - start(cell); }
};

}  // namespace

lang::Function SortKey::traced(const Body& body) {
  using enum DType;
  return lang::Function::trace({I64, I64, I64}, [&](const std::vector<lang::Expr>& at) {
    const lang::Expr key = body(at[0], at[1], at[2]);
    if (is_float(key.dtype()))
      fail<CompileError>("a key to sort by must be an integer or a boolean, not ", name_of(key.dtype()),
                         "; scale it and convert it");
    return cast(key, I64);
  });
}

Plan::Plan(const Mask& mask, int64_t q_len, int64_t kv_len, std::optional<int64_t> batch, std::optional<int64_t> heads,
           const Stream& stream, const SortBy& sort_by) {
  require_size("q_len", q_len, kMaxLength);
  require_size("kv_len", kv_len, kMaxLength);
  require_size("batch", batch, kMaxAxisSize);
  require_size("heads", heads, kMaxAxisSize);
  const Extents extents{batch, heads, q_len, kv_len};
  MaskData data = MaskData::copy_of(mask);
  if (data.plan) check_plan(*data.plan, extents, "plan");
  set_sorting(data, sort_by);
  check_mask(data, extents, 0, "plan");

  const Reading reading(std::exchange(data.buffers, {}), stream);
  data.replace_tables([&](const Array& table) {
    return table.device.kind == Device::Kind::Abstract ? table : snapshot(table, table.device, data.buffers, stream);
  });
  // Calls could not look at such tables, and the plan's answers must be theirs even if it is later shown the values.
  data.seeks_sort_keys &= !reads_device(data.function);
  data.holds_host_answers |= !data.host_masks.empty();
  data = evaluate_host_masks(data, extents, {}, stream);
  data.plan = std::make_shared<PlanState>(extents);
  for (const lang::Function& key : data.sort_keys) check_reads(key, {extents}, "[plan] sort_by");
  if (check_reads(data.function, {extents}, "[plan] the mask")) data.plan->sound_offset = 0;
  mask_ = MaskData::wrap(std::move(data));
}

int64_t Plan::q_len() const { return extents_of(mask_).q_len; }
int64_t Plan::kv_len() const { return extents_of(mask_).kv_len; }
std::optional<int64_t> Plan::batch() const { return extents_of(mask_).batch; }
std::optional<int64_t> Plan::heads() const { return extents_of(mask_).heads; }

bool Plan::is_sorted() const { return host_sorting(mask_) != nullptr; }

double Plan::density() const {
  check_reads_on_host(mask_);
  const std::shared_ptr<const Sorting> sorting = host_sorting(mask_);
  const std::shared_ptr<const Visits> visits = host_visits(sorting ? sorting->mask : mask_, extents_of(mask_));
  const int64_t blocks = visits->rows.size() / kRowFields * ceil_div(kv_len(), kShape.keys);
  return blocks == 0 ? 0 : static_cast<double>(visits->starts.size()) / static_cast<double>(blocks);
}

Array Plan::to_dense() const {
  const std::vector<int64_t> shape{batch().value_or(1), heads().value_or(1), q_len(), kv_len()};
  if (const ArrayView view(nullptr, DType::Bool, shape); view.size() > kMaxDenseElements)
    fail("[plan] to_dense gives at most 2^33 elements, not ", to_string(view), "; draw the plan instead");
  Array dense = Array::empty(DType::Bool, shape);
  std::memset(dense.data, 0, dense.size());
  for (int64_t plane = 0; plane < shape[0] * shape[1] && dense.size() > 0; ++plane) {
    uint8_t* visible = static_cast<uint8_t*>(dense.data) + plane * dense.strides[1];
    for_each_block(mask_, plane / shape[1], plane % shape[1], [&](const Block& block) {
      for (int64_t i = block.first_query; i < block.end_query; ++i)
        for (int64_t j = block.first_key; j < block.end_key; ++j)
          visible[i * shape[3] + j] = block.keys_seen_by(i) >> (j - block.first_key) & 1;
    });
  }
  return dense;
}

Array Plan::coverage(int64_t rows, int64_t cols, int64_t batch, int64_t head) const {
  if (rows < 1 || cols < 1 || rows > q_len() || cols > kv_len() || rows * cols > kMaxDenseElements / 32)
    fail("[plan] ", q_len(), " x ", kv_len(), " pairs cannot be shown as ", rows, " x ", cols, " cells");
  const Cells down{rows, q_len()}, across{cols, kv_len()};
  std::vector<int64_t> pairs(rows * cols);
  for_each_block(mask_, batch, head, [&](const Block& block) {
    for (int64_t row = down.of(block.first_query); down.start(row) < block.end_query; ++row) {
      const int64_t top = std::max(down.start(row), block.first_query),
                    bottom = std::min(down.start(row + 1), block.end_query);
      for (int64_t col = across.of(block.first_key); across.start(col) < block.end_key; ++col) {
        const int64_t left = std::max(across.start(col), block.first_key);
        const int64_t width = std::min(across.start(col + 1), block.end_key) - left;
        int64_t& seen = pairs[row * cols + col];
        if (block.bits == nullptr) seen += (bottom - top) * width;
        for (int64_t i = top; i < bottom && block.bits != nullptr; ++i)
          seen += std::popcount(block.keys_seen_by(i) >> (left - block.first_key) << (64 - width));
      }
    }
  });
  Array shares = Array::empty(DType::F32, {rows, cols});
  for (int64_t cell = 0; cell < rows * cols; ++cell) {
    static_cast<float*>(shares.data)[cell] =
        static_cast<float>(pairs[cell]) / static_cast<float>(down.size(cell / cols) * across.size(cell % cols));
  }
  return shares;
}

std::string Plan::picture() const {
  const int64_t per_mille = std::llround(density() * 1000);
  const std::shared_ptr<const Sorting> sorting = host_sorting(mask_);
  std::string text = concat("Plan(q_len=", q_len(), ", kv_len=", kv_len(), batch() ? concat(", batch=", *batch()) : "",
                            heads() ? concat(", heads=", *heads()) : "", ", density=", per_mille / 10, ".",
                            per_mille % 10, "%", sorting ? ", sorted by " + sorting->description : "", ")");
  if (q_len() == 0 || kv_len() == 0 || batch() == 0 || heads() == 0) return text;
  // A letter is about twice as tall as it is wide.
  const int64_t step = std::max(ceil_div(q_len(), kPictureHeight), ceil_div(kv_len(), kPictureWidth / 2));
  const int64_t rows = ceil_div(q_len(), step), letters = 2 * ceil_div(kv_len(), step);
  const int64_t cols = step == 1 ? kv_len() : std::min(letters, kv_len());
  const Array shares = coverage(rows, cols);
  constexpr std::string_view kShades[] = {"·", "░", "▒", "▓", "█"};
  for (int64_t row = 0; row < rows; ++row) {
    text += '\n';
    for (int64_t letter = 0; letter < letters; ++letter) {
      const float share = static_cast<const float*>(shares.data)[row * cols + letter * cols / letters];
      text += kShades[share == 0 ? 0 : 1 + static_cast<int>(share * 3)];
    }
  }
  return text;
}

void Plan::save_image(const std::string& path, int64_t batch, int64_t head) const {
  if (q_len() == 0 || kv_len() == 0) fail("[plan] a plan of ", q_len(), " x ", kv_len(), " pairs has no picture");
  const int64_t longest = std::max(q_len(), kv_len());
  const int64_t step = ceil_div(longest, kImageSide), zoom = std::max<int64_t>(kImageSide / 2 / longest, 1);
  const int64_t rows = ceil_div(q_len(), step), cols = ceil_div(kv_len(), step);
  const Array shares = coverage(rows, cols, batch, head);
  constexpr Colour kHidden{246, 243, 235}, kVisible{16, 76, 140};
  write_png(path, static_cast<int>(cols * zoom), static_cast<int>(rows * zoom), [&](int x, int y) {
    const float share = static_cast<const float*>(shares.data)[y / zoom * cols + x / zoom];
    // A thin line stays visible however small its share of a pixel.
    const float ink = share == 0 ? 0 : 0.2f + 0.8f * share;
    Colour colour;
    for (int i = 0; i < 3; ++i)
      colour[i] = static_cast<uint8_t>(std::lround(kHidden[i] + (kVisible[i] - kHidden[i]) * ink));
    return colour;
  });
}

}  // namespace zellige
