# V-JEPA 2's video encoder and masked predictor. With `--device cpu`, a short clip takes seconds.
version: 1
model: vjepa2

checkpoints:
  vjepa2: facebook/vjepa2-vitl-fpc64-256

partitions:
  video: {nodes: [encoder, predictor], device: cuda}
