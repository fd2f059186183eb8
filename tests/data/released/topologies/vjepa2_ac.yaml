# The action-conditioned world model, on one GPU. Its checkpoint is one file, which is not on the Hub:
# download https://dl.fbaipublicfiles.com/vjepa2/vjepa2-ac-vitg.pt and pass it as --checkpoint.
version: 1
model: vjepa2_ac

checkpoints:
  vjepa2_ac: ~/vjepa2-ac-vitg.pt

partitions:
  encoder: {nodes: [encoder], device: cuda}
  predictor: {nodes: [predictor], device: cuda}

nodes:
  # A candidate's frame takes 258 tokens, or 25 MB. Planning rolls out as many candidates at once as fit.
  predictor: {kv_cache_tokens: 65536}
