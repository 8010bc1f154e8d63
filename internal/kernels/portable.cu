// The collectives for every GPU.
#include "norm.cuh"
#include "signals.cuh"
