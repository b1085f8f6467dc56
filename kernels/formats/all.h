// Includes every format. Each header registers its formats with MTA_FORMAT.
#pragma once

#include "formats/dynamic.h"
#include "formats/floats.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/masters.h"
#include "formats/minifloat.h"
