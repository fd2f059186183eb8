"""The constants that the torch, Triton and C samplers must agree on."""

NO_TOKEN = -1
"""The token that is sampled from logits that are not finite."""
MIN_TEMPERATURE = 1e-5
"""A lower temperature is greedy."""
DRAW_STRIDE = 0x632BE5AB
"""A row's noise key advances by this much from one draw to the next."""
