// Scores in an online softmax. A key that is masked, or not there, has the dead score.
#pragma once
#include "engine/ptx.cuh"

DEVICE float dead_score() { return __int_as_float(0xff800000); }

// The exponent of a key's weight. A dead key's stays dead, even where the top score is.
DEVICE float below_top(float score, float top) { return score - (top == dead_score() ? 0.f : top); }
