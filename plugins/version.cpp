#include "diffdet.h"

#ifdef DIFFDET_TENSORRT
#include <NvInferVersion.h>
int diffdet_tensorrt_major() { return NV_TENSORRT_MAJOR; }
#else
int diffdet_tensorrt_major() { return 0; }
#endif
