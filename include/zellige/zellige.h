#pragma once

#include "zellige/array.h"
#include "zellige/attention.h"
#include "zellige/errors.h"
#include "zellige/function.h"
#include "zellige/kernel.h"
#include "zellige/language.h"
#include "zellige/linear.h"
#include "zellige/masks.h"
#include "zellige/paged.h"
#include "zellige/plan.h"
#include "zellige/stats.h"
#include "zellige/visits.h"
