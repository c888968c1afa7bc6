#include "zellige/sharding.h"

#include "bindings.h"
#include "options.h"

namespace zellige::python {
namespace {

// Each of these adds to the core's function what keeps the options' arrays alive.
class HeldShardedAttention {
 public:
  HeldShardedAttention(const std::vector<Array>& shards, int64_t devices, int64_t chunks, const Options& options,
                       std::vector<Mask> conjuncts)
      : kept_(options.kept),
        whole_(shards.at(0), shards.at(1), shards.at(2), devices, chunks, options, std::move(conjuncts)) {}

  std::vector<std::vector<bool>> seen(const std::vector<int64_t>& query_chunks) const {
    return whole_.seen(query_chunks);
  }

  Options piece(const Array& place, const Array* kv_lens, bool with_sinks, const Stream& stream) const {
    const auto lengths = kv_lens != nullptr ? std::optional<ArrayView>(*kv_lens) : std::nullopt;
    Options options{whole_.piece(place, lengths, with_sinks, stream), kept_};
    options.keep(place);
    if (kv_lens != nullptr) options.keep(*kv_lens);
    return options;
  }

 private:
  std::vector<Array> kept_;
  ShardedAttention whole_;
};

Options held_on_shard(const Options& options, const std::vector<Array>& tables, const std::vector<Array>& parts,
                      const Array& place, int64_t last_sample, int64_t last_head) {
  Options moved{on_shard(options, tables, parts, place, last_sample, last_head), options.kept};
  moved.keep(place);
  return moved;
}

}  // namespace

void bind_sharding(nb::module_& module) {
  nb::class_<HeldShardedAttention>(module, "ShardedAttention")
      .def(nb::init<const std::vector<Array>&, int64_t, int64_t, const Options&, std::vector<Mask>>(), WithoutGil())
      .def("seen", &HeldShardedAttention::seen, WithoutGil())
      .def("piece", &HeldShardedAttention::piece, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
  module.def("axes_read", [](const Options& options, const Array& table) { return axes_read(options, table); });
  module.def("on_shard", held_on_shard);
}

}  // namespace zellige::python
