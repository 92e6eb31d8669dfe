"""Turns weights and rows into losses and gradients.

Start at `engine`, the interface that the handlers use. `exact.engine` implements it in exact
arithmetic. `float_engine` does so in float32 and bfloat16: it holds a `lora_model`, gets a
`backend` from `backend_selector`, and ends a step with `clipping`. Both use `micro_batching`.
"""
