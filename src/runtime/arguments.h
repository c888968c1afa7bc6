// Checking a call's arguments against a program, and sorting them into the classes that code is compiled for.
#pragma once

#include <string>
#include <vector>

#include "ir/frame.h"
#include "ir/ir.h"
#include "zellige/kernel.h"

namespace zellige::runtime {

struct ArgumentClasses {
  Device device;
  std::string classes;  // a letter for each argument
};

// Which values, by id, are float arrays that are read or written in two-dimensional tiles, or loaded in a loop beside a
// dot. Only TMA cares for alignment, and it takes only those; classing the others by it would compile again for every
// fourth length.
std::vector<bool> tiled_arrays(const ir::Program& program);

char class_of(const ArrayView& array, bool alignment_matters);
void set_class(ir::Type& type, char letter);
// The array with those strides, for its axes of size 1, that the type's class promises.
ArrayView suited_to(const ir::Type& type, ArrayView array);

// Throws std::invalid_argument or TypeError.
ArgumentClasses check_arguments(const ir::Program& program, Arguments arguments, const std::vector<bool>& tiled);

// The same for each of the first arguments by itself.
void check_first_arguments(const ir::Program& program, Arguments first);

// For a CPU, whose code is the same either way.
void forget_alignment(std::string& classes);

// The same, but only for the arrays whose elements may share memory, as those of a broadcast one do.
std::string unaligned_where_overlapping(std::string classes);

// The program with its array parameters' classes filled in.
ir::Program specialize(ir::Program program, const std::string& classes);

// A frame that holds the checked arguments of a program that is specialised for them.
ir::Frame bind_arguments(const ir::Program& program, Arguments arguments);

}  // namespace zellige::runtime
