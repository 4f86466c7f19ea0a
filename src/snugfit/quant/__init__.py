"""The packed weight layout, and the quantization solvers: RTN, HQQ, GPTQ and the default."""
