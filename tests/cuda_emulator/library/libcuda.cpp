// One library replaces both the CUDA driver and the CUDA runtime.
#include "driver.h"
#include "runtime.h"
#include "store_log.h"
