// The collectives for compute capability 9.0 and above, which converts in hardware and can use an NVSwitch.
// Accumulating there in float32 came with PTX 8.2.
// nvcc: -arch=compute_90
// compiler: $NVCC_12_2
#include "norm.cuh"
#include "signals.cuh"
