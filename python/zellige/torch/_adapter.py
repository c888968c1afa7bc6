"""All that the rest of the package asks of PyTorch. See _frameworks.py."""

from torch import are_deterministic_algorithms_enabled as wants_determinism

from zellige.torch._attention import attend_in_graph
from zellige.torch._decomposed import decomposed
from zellige.torch._library import TORCH as LIBRARY
from zellige.torch._library import is_tracing
from zellige.torch._mask import RecordedPlan
from zellige.torch._op import call, call_unseen

__all__ = [
    "LIBRARY",
    "RecordedPlan",
    "attend_in_graph",
    "call",
    "call_unseen",
    "decomposed",
    "is_tracing",
    "wants_determinism",
]
