"""The inference engine: scheduler, sampler and speculative decoding, on top of a runner."""
