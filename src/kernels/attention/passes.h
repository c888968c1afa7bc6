// The steps of attention.h's functions, once there is a Problem.
#pragma once

#include "attention/problem.h"

namespace zellige::attend {

AttentionResult allocate_results(const Problem& problem, bool with_lse);
AttentionGradients allocate_gradients(const Problem& problem, const std::vector<ArrayView>& tables);
AttentionGradientViews views_of(const AttentionGradients& gradients, const std::vector<ArrayView>& tables);

void run_forward(Problem& problem, const AttentionOutputs& outputs);
void run_backward(Problem& problem, const AttentionGradientViews& gradients, const AttentionCotangents& cotangents,
                  const AttentionOutputs& outputs);

AttentionListing explain_forward(Problem& problem, const Target& target);
AttentionListing explain_backward(Problem& problem, const Target& target, const std::vector<ArrayView>& tables);

}  // namespace zellige::attend
