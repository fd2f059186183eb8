# pi0.5 on one GPU of 12 GB or more. Pass your fine-tune as --checkpoint: the base has no statistics for any robot.
version: 1
model: pi05

checkpoints:
  pi05: lerobot/pi05_base

partitions:
  prefix: {nodes: [robot, vision, prefix], device: cuda}
  expert: {nodes: [expert], device: cuda}

nodes:
  # For a checkpoint with no tokenizer of its own. This one is gated; a path to a tokenizer.model does too.
  robot: {tokenizer: google/paligemma-3b-pt-224}
