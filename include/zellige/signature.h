// Kernels whose parameters have names, and which state their results:
//
//   const Kernel twice = trace_kernel("twice", [] {
//     const Ref x = input("x", DType::F32, {kAnySize});
//     const Ref y = result("y", DType::F32, {x.size(0)});
//     grid(tiled(x.size(0), 1024), [&](const TileRange& r) { y.store({cols(r)}, 2 * x.load({cols(r)})); });
//   });
//   const Array y = call(twice, {{"x", x}}).at("y");
#pragma once

#include <map>
#include <string>
#include <vector>

#include "zellige/language.h"

namespace zellige::lang {

// As in language.h, with a name.
Ref input(const std::string& name, DType dtype, const std::vector<int64_t>& shape);
Ref output(const std::string& name, DType dtype, const std::vector<int64_t>& shape);
Expr parameter(const std::string& name, DType dtype);

// An output that the kernel must write all of. Its sizes come from those of earlier parameters, and from integer
// parameters. A call by position passes an array of that shape in its place.
Ref result(const std::string& name, DType dtype, const std::vector<Expr>& shape);

// Runs the kernel, and gives its results. It allocates those that are not passed, on the device of the arrays that are.
std::map<std::string, Array> call(const Kernel& kernel, const std::map<std::string, Argument>& arguments,
                                  const Stream& stream = {});

}  // namespace zellige::lang
