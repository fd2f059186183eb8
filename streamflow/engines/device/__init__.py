"""Running steps on a device: streams, CUDA graphs, input staging and tensor parallelism."""
