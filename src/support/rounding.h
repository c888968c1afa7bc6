#pragma once

#include "zellige/support.h"
